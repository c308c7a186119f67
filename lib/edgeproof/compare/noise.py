"""How far rounding alone moves each value of an output: the yardstick for its error.

It is what a nudged copy of the graph gives, plus the reference's own rounding where a float64 run
shows that, and never less than the step of the output's type. A case that no copy ran gets the
typical noise of those that one did.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import astuple, dataclass

import numpy as np

from edgeproof.compare.sizes import Sizes, as_rows, mean_of

# Kernels approximate exp, tanh and erf to about two of float32's steps, and no nudge shows that.
_FLOAT32_ERROR = 2.0**-22
_SMALL_ROW = 0.1  # of its output's RMS


@dataclass(frozen=True)
class Rounding:
    """How far a reference lies from its own run in float64: RMS errors, and the largest."""

    overall: float = 0.0
    worst_row: float = 0.0
    worst_value: float = 0.0

    @classmethod
    def between(cls, recorded: np.ndarray, exact: np.ndarray, counted: np.ndarray) -> "Rounding":
        with np.errstate(all="ignore"):
            power = as_rows(np.where(counted, np.square(recorded - exact.astype(np.float64)), 0))
        rows = mean_of(power.sum(1), as_rows(counted).sum(1))
        found = mean_of(power.sum(), counted.sum()), rows.max(initial=0), power.max(initial=0)
        return cls(*np.sqrt(found).tolist())

    @classmethod
    def typical(cls, measured: Iterable["Rounding"]) -> "Rounding":
        table = np.sort([astuple(rounding) for rounding in measured] or [astuple(cls())], axis=0)
        return cls(*table[(len(table) - 1) // 2].tolist())


@dataclass(frozen=True)
class Noise:
    """Powers, for one output of one case."""

    of_values: np.ndarray
    of_rows: np.ndarray
    of_peaks: np.ndarray  # of each row's largest value, with nothing granted for its size
    overall: float
    reference: Rounding  # its part of these


def moved_power(
    own: np.ndarray, copies: Iterable[np.ndarray], counted: np.ndarray
) -> np.ndarray | None:
    """The square of each value's move, at the level of the copy that moved most.

    Few values, or one sensitive token, make one copy a poor measure: by chance it may hardly move.
    So an error must stand out against every copy.
    """
    total, largest = np.zeros(counted.shape), 0.0
    for copy in copies:
        if copy.shape == own.shape:
            with np.errstate(all="ignore"):
                power = np.square(copy - own.astype(np.float64))
            power = np.where(counted & np.isfinite(power), power, 0)
            total, largest = total + power, max(largest, float(power.sum()))
    return as_rows(np.asarray(total * (largest / total.sum()))) if largest else None


class NoiseModel:
    """The noise of one output, learned from the cases that nudged copies ran."""

    def __init__(self, rows_share_steps: bool) -> None:
        """With `rows_share_steps`, a quantizer gives small rows the error of large ones."""
        self._rows_share_steps = rows_share_steps
        self._powers: list[float] = []
        self._shares: list[float] = []  # of the signal's power
        self._columns: dict[int, list[np.ndarray]] = defaultdict(list)  # shares of a case's noise

    def learn(self, moved: np.ndarray | None, counted: np.ndarray, sizes: Sizes) -> None:
        power = 0.0 if moved is None else float(moved.sum() / counted.sum())
        self._powers.append(power)
        self._shares.append(power / (_signal_power(counted, sizes) or np.inf))
        if moved is not None:
            self._columns[moved.shape[1]].append(mean_of(moved.sum(0), counted.sum(0)) / power)

    def noise(
        self,
        moved: np.ndarray | None,
        counted: np.ndarray,
        sizes: Sizes,
        floor: np.ndarray,
        peaks: np.ndarray,
        reference: Rounding,
    ) -> Noise:
        """`floor` is each value's least power, and `peaks` the column of each row's largest."""
        typical = 0.0
        if self._powers:  # a quiet case is not granted the noise of loud ones, nor the reverse
            by_share = np.median(self._shares) * _signal_power(counted, sizes)
            typical = float(min(np.median(self._powers), by_share))
        moved = np.zeros((len(counted), 1)) if moved is None else moved
        count = counted.sum(1)
        granted = np.full(len(count), typical)
        if not self._rows_share_steps:  # a row far smaller than the rest must show its own noise
            share = np.square(sizes.of_rows) / (_signal_power(counted, sizes) or np.inf)
            granted *= np.minimum(share / _SMALL_ROW**2, 1)
        rows = np.maximum(mean_of(moved.sum(1), count), granted)
        # A value has its share of its row's noise: by its size, or as its column had elsewhere.
        by_size = np.square(sizes.of_values / np.maximum(sizes.of_rows, 1e-300)[:, None])
        by_column = np.mean(self._columns.get(counted.shape[1]) or [np.zeros(counted.shape[1])], 0)
        known = np.maximum(np.maximum(moved, floor), rows[:, None] * by_column)
        overall = max(float(mean_of(max(moved.sum(), floor.sum()), count.sum())), typical)
        return Noise(
            np.maximum(known, rows[:, None] * by_size) + reference.worst_value**2,
            np.maximum(rows, mean_of(floor.sum(1), count)) + reference.worst_row**2,
            np.maximum(known[np.arange(len(rows)), peaks], rows) + reference.worst_value**2,
            overall + reference.overall**2,
            reference,
        )


def _signal_power(counted: np.ndarray, sizes: Sizes) -> float:
    count = counted.sum(1)
    return float(mean_of(np.square(sizes.of_rows) @ count, count.sum()))


def least_noise(sizes: Sizes, mantissa_bits: int, step: float, unit: float) -> np.ndarray:
    """The power of the rounding of an output's own type, or of its quantizer's `step`.

    A small value that is a difference of larger ones has their error: that of the size `unit`.
    """
    relative = max(2.0**-mantissa_bits / 4, _FLOAT32_ERROR)
    absolute = max(step / np.sqrt(12), _FLOAT32_ERROR / 2 * unit)
    return np.square(np.maximum(relative * sizes.of_values, absolute))
