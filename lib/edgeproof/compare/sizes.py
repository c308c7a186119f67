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


def _median_sizes(by_case: np.ndarray) -> np.ndarray:
    """Of the values in each row that are not 0. It is 0 where there is none."""
    if not by_case.size:
        return np.zeros(len(by_case))
    count = np.count_nonzero(by_case, 1)
    middles = by_case.shape[1] - 1 - count // 2
    ordered = np.partition(np.abs(by_case), np.unique(middles), 1)
    return np.asarray(ordered[np.arange(len(by_case)), middles])


def mean_of(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return total / np.maximum(count, 1)


def _at_least(typical: np.ndarray | float, count: np.ndarray | int) -> np.ndarray:
    """The least size that `count` values are believed to have: it halves with each value."""
    return typical * 0.5 ** np.clip(np.asarray(count) - 1, 0, 64)


@dataclass(frozen=True)
class Sizes:
    """Of the rows of one case, or of a group's cases end to end."""

    of_values: np.ndarray
    of_rows: np.ndarray
    of_cases: np.ndarray  # the size of a typical value

    def by_case(self, values: np.ndarray) -> np.ndarray:
        """With a row for each case."""
        return values.reshape(len(self.of_cases), -1)

    def for_rows(self, of_cases: np.ndarray) -> np.ndarray:
        """Each case's figure, once for each of its rows."""
        return np.repeat(of_cases, len(self.of_rows) // len(self.of_cases))


class Scale:
    """The sizes of one output, learned from every case. Values that do not count are 0."""

    def __init__(self, softmax: bool, lone: float) -> None:
        """`lone` is the part of the typical size that a value with no peers is granted."""
        self._softmax, self._lone = softmax, lone
        self._medians: list[float] = []
        self._typical: float | None = None
        # By width, for each column: the sums of squares, of values, of nonzero and counted ones.
        self._columns: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((4, 1)))

    def learn(self, rows: np.ndarray, counted: np.ndarray, cases: int = 1) -> None:
        sums = np.stack([part.sum(0) for part in (np.square(rows), rows, rows != 0, counted)])
        self._columns[rows.shape[1]] = self._columns[rows.shape[1]] + sums
        self._medians += _median_sizes(rows.reshape(cases, -1)).tolist()

    def sizes(self, rows: np.ndarray, cases: int = 1) -> Sizes:
        """A case of zeros has no size at all: only an absolute limit can allow an error in it."""
        if self._typical is None:
            self._typical = float(_median_sizes(np.array([self._medians]))[0])
        power, count = np.square(rows).sum(1), np.count_nonzero(rows, 1)
        case_power, case_count = (x.reshape(cases, -1).sum(1) for x in (power, count))
        of_cases = np.maximum(
            _median_sizes(rows.reshape(cases, -1)),
            _at_least(self._typical, case_count) * (case_count > 0),
        )
        typical, floor = (
            np.repeat(x, len(rows) // cases)
            for x in (of_cases, _FINEST * np.sqrt(mean_of(case_power, case_count)))
        )
        # A softmax magnifies errors in its tail, so that is measured against the row's peak.
        least = np.minimum(rows.max(1), _PROBABILITY_SIZE) if self._softmax else floor
        row = np.sqrt(mean_of(power, count))
        column_power, _, column_count, _ = self._columns[rows.shape[1]]
        column = np.sqrt(mean_of(column_power, column_count))
        peers = np.minimum(
            np.maximum(row, self._lone * _at_least(typical, count))[:, None],
            np.maximum(column, self._lone * _at_least(typical[:, None], column_count)),
        )
        return Sizes(
            np.maximum(np.abs(rows), np.maximum(peers, least[:, None])),
            np.maximum(row, np.maximum(_at_least(typical, count), floor)),
            of_cases,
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
