"""How far rounding alone moves each value of an output: the yardstick for its error.

It is what a nudged copy of the graph gives, plus the reference's own rounding where a float64 run
shows that, and never less than the step of the output's type. A case that no copy ran gets the
typical noise of those that one did.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from functools import cached_property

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
    """Powers, for one output of one case or group."""

    of_values: np.ndarray
    of_rows: np.ndarray
    of_peaks: np.ndarray  # of each row's largest value, with nothing granted for its size
    of_cases: np.ndarray
    reference: Rounding  # its part of these


def moved_power(
    own: np.ndarray, copies: Iterable[np.ndarray], counted: np.ndarray, cases: int = 1
) -> np.ndarray | None:
    """The square of each value's move, at the level of the copy that moved its case most.

    Few values, or one sensitive token, make one copy a poor measure: by chance it may hardly move.
    So an error must stand out against every copy.
    """
    total, largest = np.zeros(counted.shape).reshape(cases, -1), np.zeros(cases)
    for copy in copies:
        if copy.shape == own.shape:
            with np.errstate(all="ignore"):
                power = np.square(copy - own.astype(np.float64))
            power = np.where(counted & np.isfinite(power), power, 0).reshape(cases, -1)
            total, largest = total + power, np.maximum(largest, power.sum(1))
    if not largest.any():
        return None
    return as_rows((total * _share(largest, total.sum(1))[:, None]).reshape(counted.shape))


class NoiseModel:
    """The noise of one output, learned from the cases that nudged copies ran."""

    def __init__(self, rows_share_steps: bool) -> None:
        """With `rows_share_steps`, a quantizer gives small rows the error of large ones."""
        self._rows_share_steps = rows_share_steps
        self._powers: list[float] = []
        self._shares: list[float] = []  # of the signal's power
        # By width: each column's shares of its cases' noise, summed, and the number of those cases.
        self._column_shares: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(1))
        self._moved_cases: Counter[int] = Counter()

    def learn(self, moved: np.ndarray | None, counted: np.ndarray, sizes: Sizes) -> None:
        cases, width = len(sizes.of_cases), counted.shape[1]
        powers = np.zeros(cases)
        if moved is not None:
            powers = sizes.by_case(moved).sum(1) / sizes.by_case(counted).sum(1)
            columns = mean_of(*(x.reshape(cases, -1, width).sum(1) for x in (moved, counted)))
            shares = _share(columns, powers[:, None]).sum(0)
            self._column_shares[width] = self._column_shares[width] + shares
            self._moved_cases[width] += int(np.count_nonzero(powers))
        self._powers += powers.tolist()
        self._shares += _share(powers, _signal_power(counted, sizes)).tolist()

    @cached_property
    def _medians(self) -> tuple[float, float]:
        """Of the cases' noise, and of its share of their signal. All cases are learned by then."""
        return float(np.median(self._powers or 0)), float(np.median(self._shares or 0))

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
        (power, share), signal = self._medians, _signal_power(counted, sizes)
        # A quiet case is not granted the noise of loud ones, nor the reverse.
        typical = np.minimum(power, share * signal)
        moved = np.zeros((len(counted), 1)) if moved is None else moved
        count, width = counted.sum(1), counted.shape[1]
        granted = sizes.for_rows(typical)
        if not self._rows_share_steps:  # a row far smaller than the rest must show its own noise
            row_share = _share(np.square(sizes.of_rows), sizes.for_rows(signal))
            granted = granted * np.minimum(row_share / _SMALL_ROW**2, 1)
        rows = np.maximum(mean_of(moved.sum(1), count), granted)
        # A value has its share of its row's noise: by its size, or as its column had elsewhere.
        by_size = np.square(sizes.of_values / np.maximum(sizes.of_rows, 1e-300)[:, None])
        by_column = self._column_shares[width] / max(self._moved_cases[width], 1)
        known = np.maximum(np.maximum(moved, floor), rows[:, None] * by_column)
        summed = np.maximum(sizes.by_case(moved).sum(1), sizes.by_case(floor).sum(1))
        of_cases = np.maximum(mean_of(summed, sizes.by_case(count).sum(1)), typical)
        return Noise(
            np.maximum(known, rows[:, None] * by_size) + reference.worst_value**2,
            np.maximum(rows, mean_of(floor.sum(1), count)) + reference.worst_row**2,
            np.maximum(known[np.arange(len(rows)), peaks], rows) + reference.worst_value**2,
            of_cases + reference.overall**2,
            reference,
        )


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """0 where there is no whole."""
    return np.asarray(part / np.where(whole > 0, whole, np.inf))


def _signal_power(counted: np.ndarray, sizes: Sizes) -> np.ndarray:
    """Of each case."""
    count = counted.sum(1)
    return mean_of(*(sizes.by_case(x).sum(1) for x in (np.square(sizes.of_rows) * count, count)))


def least_noise(sizes: Sizes, mantissa_bits: int, step: float, unit: np.ndarray) -> np.ndarray:
    """The power of the rounding of an output's own type, or of its quantizer's `step`.

    A small value that is a difference of larger ones has their error: that of the size `unit`,
    which is given for each case.
    """
    relative = max(2.0**-mantissa_bits / 4, _FLOAT32_ERROR)
    absolute = sizes.for_rows(np.maximum(step / np.sqrt(12), _FLOAT32_ERROR / 2 * unit))[:, None]
    return np.square(np.maximum(relative * sizes.of_values, absolute))
