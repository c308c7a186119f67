"""What the judge found in one case, or in all of them together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from edgeproof.compare.limits import Limits
from edgeproof.steps.gates import Check

# A part of an output may exceed its noise by more than the whole may: the fewer its values, the
# more chance has to do with both. These multiply the limit on the excess.
ROW_ALLOWANCE, VALUE_ALLOWANCE = 4, 10
SLIGHT_DOUBT = 1.01  # of a gate that any further noise may open
OF_THE_NOISE = ("excess", "worst_row_snr_db", "relative_error")  # how such gates' names end

# Of one output, as the report holds them. Until `Comparison.of_each_case`, an array holds a figure
# for each case.
Measures = dict[str, Any]


@dataclass(slots=True)
class Totals:
    """Sums over the values of one output of one case."""

    count: int
    signal: float
    error: float
    noise: float
    rounding_margin_db: float  # by which the noise, or the error, lies within the precision's
    rows: int
    peak_excess: float  # squared, of each row's largest value
    may_be_quantities: bool  # though it is scored as logits, by its largest value alone
    # The first case of a group holds these two for all: see `channel_sums` and `Kind.tally`.
    channels: dict[tuple[int, int], np.ndarray] | None = None
    tally: Any = None

    @property
    def excess(self) -> float:
        if not self.error:
            return 0.0
        return math.sqrt(self.error / self.noise) if self.noise else math.inf


def place(index: Sequence[Any], shape: tuple[int, ...], samples: Sequence[str]) -> str:
    """An index into an output, and the user's own name for the sample that it lies in."""
    text = f"at [{', '.join(map(str, index))}]"
    if len(samples) > 1 and index and shape[0] == len(samples):  # one alone names its whole case
        return f"{text}, for {samples[int(index[0])]!r}"
    return text


def excess_of(error: Any, noise: Any) -> Any:
    """Of two powers. No error is no excess, even with no noise."""
    with np.errstate(all="ignore"):
        excess = np.sqrt(np.where(error == 0, 0.0, np.divide(error, noise)))
    return excess if excess.ndim else float(excess)


def channel_sums(*parts: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
    """Along each axis but the batch's: of counted and nonzero values, signal, error and noise."""
    shape = parts[0].shape
    return {
        (axis, shape[axis]): np.stack([part.sum(others) for part in parts])
        for axis in range(1, len(shape))
        if shape[axis] > 1 and (others := tuple(n for n in range(len(shape)) if n != axis))
    }


@dataclass(slots=True)
class Comparison:
    """Of a case, a group or all. `outputs` holds the measures of each output, for the report."""

    checks: list[Check] = field(default_factory=list)
    outputs: dict[str, Measures] = field(default_factory=dict)
    unexplained: list[Check] = field(default_factory=list)  # failures that are no rounding
    doubt: float = 0.0  # over 1, a gate fails that more noise would open: by this factor
    totals: dict[str, list[Totals]] = field(default_factory=dict)  # one for each case

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def excess(self) -> float:
        """Of a case's worst output."""
        return max((one.excess for totals in self.totals.values() for one in totals), default=0.0)

    def of_each_case(self, cases: int) -> list["Comparison"]:
        """The gates are on the worst of them, and stay with the first."""
        parts = [replace(self, outputs={}, totals={}), *(Comparison() for _ in range(cases - 1))]
        for name, measures in self.outputs.items():
            columns = [
                x.tolist() if isinstance(x, np.ndarray) else [x] * cases for x in measures.values()
            ]
            for part, figures in zip(parts, zip(*columns, strict=True), strict=True):
                part.outputs[name] = dict(zip(measures, figures, strict=True))
        for name, totals in self.totals.items():
            for part, own in zip(parts, totals, strict=True):
                part.totals[name] = [own]
        return parts

    def drop_gates_of_the_noise(self, limits: Limits) -> None:
        """With the figures that they measured. What still fails is then no bug."""
        dropped: tuple[str, ...] = ("excess",) if limits.fixed_by_user else OF_THE_NOISE
        dropped += () if limits.task_gate("min_rounding_snr_db") else ("rounding_snr_db",)
        self.checks = [check for check in self.checks if not check.name.endswith(dropped)]
        self.unexplained = []
        for measures in self.outputs.values():
            measures.pop("excess", None)
            measures.pop("noise_snr_db", None)

    def add(self, where: str, *checks: Check, bug: bool = False, doubt: float = 0.0) -> None:
        """With `bug`, a failure of these is one that rounding does not explain."""
        for check in checks:
            placed = replace(check, detail=": ".join(filter(None, (where, check.detail))))
            self.checks.append(placed)
            if check.passed:
                continue
            self.doubt = max(self.doubt, doubt)
            if bug:
                self.unexplained.append(placed)
