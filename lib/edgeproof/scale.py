"""How large each value of a reference is meant to be, so that an error can be judged against it.

A value's own size will not do, as values cross zero; nor will the tensor's, behind which a small
token or a small column would hide. So a value is judged against its row or its column, whichever
is smaller. A size taken from few values may be small by chance, and is trusted less.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

MASK_LEVEL = -9900.0  # additive masks are -1e4 or lower, and must not count as signal
DEEP_MASK_LEVEL = -1e8
_FINEST = 1e-4  # of the tensor's RMS: no value is judged against less
_PROBABILITY_SIZE = 0.1


def as_rows(values: np.ndarray) -> np.ndarray:
    return np.asarray(values, np.float64).reshape(-1, values.shape[-1] if values.ndim else 1)


def is_distribution(rows: np.ndarray) -> bool:
    """Whether these are probabilities that a softmax gave."""
    return rows.shape[1] > 1 and rows.min() >= 0 and bool(np.abs(rows.sum(1) - 1).max() < 1e-3)


def masks(rows: np.ndarray) -> np.ndarray:
    """Where masks are: -inf, and very low values that stand apart from all the others."""
    finite = rows[np.isfinite(rows)]
    lowest = finite.min(initial=0.0)
    for level in (MASK_LEVEL, DEEP_MASK_LEVEL):
        if lowest <= level:
            others = finite[finite > level]
            all_alike = finite.size > 1 and finite.max() <= 0.99 * lowest
            if np.abs(others).max() < -level / 10 if others.size else all_alike:
                return rows <= level
    return np.isneginf(rows)


def _signal(rows: np.ndarray) -> np.ndarray:
    return np.where(masks(rows), 0.0, rows)


def _median_size(signal: np.ndarray) -> float:
    sizes = np.sort(np.abs(signal[signal != 0]))
    return float(sizes[(sizes.size - 1) // 2]) if sizes.size else 0.0


def _rms(power: np.ndarray, count: np.ndarray) -> np.ndarray:
    return np.sqrt(power / np.maximum(count, 1))


def _by_chance(typical: float, count: np.ndarray | int) -> np.ndarray:
    """The least size that `count` values are believed to have: it halves with each value."""
    return typical * 0.5 ** np.clip(np.asarray(count) - 1, 0, 64)


@dataclass(frozen=True)
class Sizes:
    of_values: np.ndarray
    of_rows: np.ndarray  # RMS over the values that are no mask


class Scale:
    """The sizes of one output, learned from every case of the reference."""

    def __init__(self) -> None:
        self._medians: list[float] = []
        self._typical: float | None = None
        self._columns: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((2, 1)))

    def learn(self, values: np.ndarray) -> None:
        signal = _signal(as_rows(values))
        width = signal.shape[1]
        sums = np.stack([np.square(signal).sum(0), (signal != 0).sum(0)])
        self._columns[width] = self._columns[width] + sums
        if median := _median_size(signal):
            self._medians.append(median)

    def sizes(self, rows: np.ndarray, lone: float) -> Sizes:
        """`lone` is the part of the typical size against which a value with no peers is judged."""
        if self._typical is None:
            self._typical = _median_size(np.array(self._medians))
        signal = _signal(rows)
        power, count = np.square(signal).sum(1), (signal != 0).sum(1)
        if not count.any():  # no size at all: only an absolute limit can allow an error
            return Sizes(np.abs(rows), np.zeros(len(rows)))
        typical = max(_median_size(signal), float(_by_chance(self._typical, count.sum())))
        floor = _FINEST * float(_rms(power.sum(), count.sum()))
        # A softmax magnifies errors in its tail, so that is judged against the row's peak.
        peak = np.minimum(rows.max(1, keepdims=True), _PROBABILITY_SIZE)
        least = peak if is_distribution(rows) else floor
        row = _rms(power, count)
        column_power, column_count = self._columns[rows.shape[1]]
        column = np.maximum(
            _rms(column_power, column_count), lone * _by_chance(typical, column_count)
        )
        peers = np.minimum(np.maximum(row, lone * _by_chance(typical, count))[:, None], column)
        return Sizes(
            np.maximum(np.abs(rows), np.maximum(peers, least)),
            np.maximum(row, np.maximum(_by_chance(typical, count), floor)),
        )
