"""How large each value of a reference is meant to be, and how much it varies between inputs.

A value's own size will not do, as values cross zero; nor will the tensor's, behind which a small
token or a small column would hide. So a value is measured against its row or its column, whichever
is smaller. A size taken from few values may be small by chance, and is trusted less.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

_FINEST = 1e-4  # of the tensor's RMS: no value is measured against less
_PROBABILITY_SIZE = 0.1


def as_rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[-1] if values.ndim else 1)


def _median_size(values: np.ndarray) -> float:
    sizes = np.abs(values[values != 0])
    middle = (sizes.size - 1) // 2
    return float(np.partition(sizes, middle)[middle]) if sizes.size else 0.0


def mean_of(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return total / np.maximum(count, 1)


def _at_least(typical: float, count: np.ndarray | int) -> np.ndarray:
    """The least size that `count` values are believed to have: it halves with each value."""
    return typical * 0.5 ** np.clip(np.asarray(count) - 1, 0, 64)


@dataclass(frozen=True)
class Sizes:
    of_values: np.ndarray
    of_rows: np.ndarray
    typical: float


class Scale:
    """The sizes of one output, learned from every case. Values that do not count are 0."""

    def __init__(self, softmax: bool, lone: float) -> None:
        """`lone` is the part of the typical size that a value with no peers is granted."""
        self._softmax, self._lone = softmax, lone
        self._medians: list[float] = []
        self._typical: float | None = None
        # By width, for each column: the sums of squares, of values, of nonzero and counted ones.
        self._columns: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((4, 1)))

    def learn(self, rows: np.ndarray, counted: np.ndarray) -> None:
        sums = np.stack([part.sum(0) for part in (np.square(rows), rows, rows != 0, counted)])
        self._columns[rows.shape[1]] = self._columns[rows.shape[1]] + sums
        if median := _median_size(rows):
            self._medians.append(median)

    def sizes(self, rows: np.ndarray) -> Sizes:
        if self._typical is None:
            self._typical = _median_size(np.array(self._medians))
        power, count = np.square(rows).sum(1), np.count_nonzero(rows, 1)
        if not count.any():  # no size at all: only an absolute limit can allow an error
            return Sizes(np.abs(rows), np.zeros(len(rows)), 0.0)
        typical = max(_median_size(rows), float(_at_least(self._typical, count.sum())))
        floor = _FINEST * float(np.sqrt(power.sum() / count.sum()))
        # A softmax magnifies errors in its tail, so that is measured against the row's peak.
        least = (
            np.minimum(rows.max(1, keepdims=True), _PROBABILITY_SIZE) if self._softmax else floor
        )
        row = np.sqrt(mean_of(power, count))
        column_power, _, column_count, _ = self._columns[rows.shape[1]]
        column = np.sqrt(mean_of(column_power, column_count))
        peers = np.minimum(
            np.maximum(row, self._lone * _at_least(typical, count))[:, None],
            np.maximum(column, self._lone * _at_least(typical, column_count)),
        )
        return Sizes(
            np.maximum(np.abs(rows), np.maximum(peers, least)),
            np.maximum(row, np.maximum(_at_least(typical, count), floor)),
            typical,
        )

    def variation(self, rows: np.ndarray, counted: np.ndarray) -> np.ndarray:
        """For each row, the power by which the output differs between inputs. 0 if unknown."""
        sums = self._columns[rows.shape[1]]
        if sums[3].max() < 2:  # each column was seen once, so all values together must tell
            sums = np.hstack(list(self._columns.values())).sum(1, keepdims=True)
        power, total, _, count = sums
        mean = mean_of(total, count)
        spread = (power - total * mean).sum() / max(np.maximum(count - 1, 0).sum(), 1)
        if spread <= 1e-10 * mean_of(power.sum(), count.sum()):  # no more than rounding
            return np.zeros(len(rows))
        own = mean_of((np.square(rows - mean) * counted).sum(1), counted.sum(1))
        return np.maximum(own, spread)
