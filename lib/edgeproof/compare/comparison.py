"""The judge's findings for one case, and the gates that need all cases together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from edgeproof.compare import metrics, tasks
from edgeproof.compare.limits import PRECISIONS, Limits
from edgeproof.steps.gates import Check, worst_of

# A part of an output may exceed its noise by more than the whole may: the fewer its values, the
# more chance has to do with both. These multiply the limit on the excess.
ROW_ALLOWANCE, VALUE_ALLOWANCE = 4, 10
_FEWEST_IN_A_CHANNEL, _FEWEST_PEAKS = 16, 4
_FEWEST_NEIGHBOURS, _MOST_NEIGHBOURS = 8, 512
_SMALLEST_CLASS = 1e-3  # its share of the pixels: a few stray ones come and go with any rounding


@dataclass
class Totals:
    """Sums over the values of one output of one case."""

    count: int
    signal: float
    error: float
    noise: float
    rounding_margin_db: float  # by which the noise, or the error, lies within the precision's
    rows: int
    peak_excess: float  # squared, of each row's largest value
    channels: dict[tuple[int, int], np.ndarray]  # by axis and size: see `channel_sums`
    embeddings: tuple[np.ndarray, np.ndarray] | None = None
    overlaps: np.ndarray | None = None  # see `tasks.overlaps`
    may_be_quantities: bool = False  # though it is scored as logits, by its largest value alone

    @property
    def excess(self) -> float:
        return excess_of(self.error, self.noise)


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


@dataclass
class Comparison:
    """Of one case, or of all. `outputs` holds the measures of each output, for the report."""

    checks: list[Check] = field(default_factory=list)
    outputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    unexplained: list[Check] = field(default_factory=list)  # failures that are no rounding
    doubt: float = 0.0  # over 1, a gate fails that more noise would open: by this factor
    totals: dict[str, Totals] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def excess(self) -> float:
        """Of a case's worst output."""
        return max((totals.excess for totals in self.totals.values()), default=0.0)

    def add(self, where: str, *checks: Check, bug: bool = False, doubt: float = 0.0) -> None:
        """With `bug`, a failure of these is one that rounding does not explain."""
        for check in checks:
            placed = replace(check, detail=": ".join(filter(None, (where, check.detail))))
            self.checks.append(placed)
            if not check.passed:
                self.unexplained += [placed] if bug else []
                self.doubt = max(self.doubt, doubt)


class Pool:
    """Takes the comparison of each case, and keeps only sums."""

    def __init__(self, limits: Limits, gates_noise: bool) -> None:
        self._limits, self._gates_noise = limits, gates_noise
        self._all = Comparison()
        self._totals: dict[str, list[Totals]] = defaultdict(list)
        self._channels: dict[str, dict[tuple[int, int], np.ndarray]] = defaultdict(dict)
        self._embeddings: dict[str, list[np.ndarray]] = defaultdict(list)

    def add(self, comparison: Comparison) -> None:
        self._all.checks = worst_of([*self._all.checks, *comparison.checks])
        self._all.unexplained = worst_of([*self._all.unexplained, *comparison.unexplained])
        for name, totals in comparison.totals.items():
            for key, sums in totals.channels.items():
                self._channels[name][key] = self._channels[name].get(key, 0) + sums
            if totals.embeddings:
                held, pairs = self._embeddings[name], np.stack(totals.embeddings, 1)
                alike = not held or held[0].shape == pairs.shape[1:]
                held += list(pairs[: _MOST_NEIGHBOURS - len(held)].copy()) if alike else []
            totals.channels, totals.embeddings = {}, None
            self._totals[name].append(totals)

    def result(self) -> Comparison:
        """Each gate's worst. `doubt` is that of the gates on all cases together."""
        whole = Comparison()
        for name, cases in self._totals.items():
            count, signal, error, noise = np.sum(
                [(t.count, t.signal, t.error, t.noise) for t in cases], 0
            )
            # Each case against its own noise, so that a noisy one cannot hide the others.
            excess = float(np.sqrt(sum(t.count * t.excess**2 for t in cases) / count))
            whole.outputs[name] = {"snr_db": float(metrics.decibels(signal, error))}
            if noise or not error:
                noise_snr_db = float(metrics.decibels(signal, noise))
                whole.outputs[name].update(noise_snr_db=noise_snr_db, excess=excess)
            if self._gates_noise:
                self._gate_noise(whole, name, excess, cases)
            if self._limits.max_excess is not None and not self._limits.fixed_by_user:
                self._gate_channels(whole, name)
                self._gate_neighbours(whole, name)
            if overlaps := [t.overlaps for t in cases if t.overlaps is not None]:
                self._gate_classes(whole, name, *np.sum(overlaps, 0))
        whole.checks = [*self._all.checks, *worst_of(whole.checks)]
        whole.unexplained = worst_of([*whole.unexplained, *self._all.unexplained])
        return whole

    def _gate_noise(self, whole: Comparison, name: str, excess: float, cases: list[Totals]) -> None:
        limits, where = self._limits, f"output {name}"
        assert limits.max_excess is not None
        check = Check("excess", excess, "<=", limits.max_excess)
        whole.add(where, check, bug=True, doubt=excess / limits.max_excess)
        if (rows := sum(totals.rows for totals in cases)) >= _FEWEST_PEAKS:
            peaks = float(np.sqrt(sum(totals.peak_excess for totals in cases) / rows))
            check = Check("peak_excess", peaks, "<=", limits.max_case_excess)
            whole.add(where, check, bug=True, doubt=peaks / check.limit)
        # The middle case: a few inputs may magnify any rounding.
        margin = sorted(totals.rounding_margin_db for totals in cases)[(len(cases) - 1) // 2]
        least = limits.min_rounding_snr_db
        if limits.task_gate("min_rounding_snr_db") or not PRECISIONS[limits.precision].quantizes:
            whole.add(where, Check("rounding_snr_db", least + margin, ">=", least))

    def _gate_classes(
        self, whole: Comparison, name: str, shared: np.ndarray, union: np.ndarray
    ) -> None:
        shares = np.where(union >= _SMALLEST_CLASS * union.sum(), shared / np.maximum(union, 1), 1)
        worst, kind = float(shares.min()), int(shares.argmin())
        whole.outputs[name].update(class_iou=worst, worst_class=kind)
        if self._limits.task_gate("min_class_iou"):
            check = Check("class_iou", worst, ">=", self._limits.min_class_iou, f"class {kind}")
            whole.add(f"output {name}", check)

    def _gate_channels(self, whole: Comparison, name: str) -> None:
        limits = self._limits
        for (axis, _), (count, nonzero, signal, error, noise) in self._channels[name].items():
            # A channel that is mostly zeros has few values, however many it holds.
            full = np.flatnonzero((nonzero >= _FEWEST_IN_A_CHANNEL) & (2 * nonzero > count))
            if not full.size:
                continue
            where = f"output {name}, axis {axis}"
            if self._gates_noise and limits.max_excess:
                excess, limit = excess_of(error, noise)[full], ROW_ALLOWANCE * limits.max_excess
                worst, place = float(excess.max()), f"channel {full[excess.argmax()]}"
                check = Check("channel_excess", worst, "<=", limit, place)
                whole.add(where, check, bug=True, doubt=worst / limit)
            escapes_the_score = self._totals[name][0].may_be_quantities
            gated = (limits.task_gate("min_channel_snr_db") or escapes_the_score) and signal.any()
            if limits.min_channel_snr_db is not None and gated:
                snr = metrics.decibels(signal, error)[full]
                least, place = limits.min_channel_snr_db, f"channel {full[snr.argmin()]}"
                whole.add(where, Check("channel_snr_db", float(snr.min()), ">=", least, place))

    def _gate_neighbours(self, whole: Comparison, name: str) -> None:
        pairs, limit = self._embeddings[name], self._limits.max_neighbour_loss
        if len(pairs) >= _FEWEST_NEIGHBOURS and limit is not None:
            loss, kept = tasks.neighbour_loss(*np.stack(pairs, 1))
            whole.outputs[name]["same_nearest_neighbour"] = kept
            if self._limits.task_gate("max_neighbour_loss"):
                whole.add(f"output {name}", Check("neighbour_loss", loss, "<=", limit))
