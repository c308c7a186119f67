"""The gates that need all cases together."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edgeproof.compare import metrics
from edgeproof.compare.comparison import ROW_ALLOWANCE, Comparison, Measures, Totals, excess_of
from edgeproof.compare.kinds.registry import KINDS
from edgeproof.compare.limits import Limits
from edgeproof.compare.meaning import Meaning
from edgeproof.graphs.precision import PRECISIONS
from edgeproof.steps.gates import Check, worst_of

_FEWEST_IN_A_CHANNEL, _FEWEST_PEAKS = 16, 4


class Pool:
    """Takes the comparison of each case, and keeps only sums."""

    def __init__(self, meanings: Mapping[str, Meaning], limits: Limits, gates_noise: bool) -> None:
        self._kinds = {name: KINDS[meaning.kind] for name, meaning in meanings.items()}
        self._limits, self._gates_noise = limits, gates_noise
        self._of_cases = Comparison()
        self._totals: dict[str, list[Totals]] = defaultdict(list)
        self._channels: dict[str, dict[tuple[int, int], np.ndarray]] = defaultdict(dict)
        self._tallies: dict[str, Any] = {}

    def add(self, comparison: Comparison) -> None:
        held = self._of_cases
        if comparison.checks:
            held.checks = worst_of([*held.checks, *comparison.checks])
            held.unexplained = worst_of([*held.unexplained, *comparison.unexplained])
        for name, (totals,) in comparison.totals.items():
            for key, sums in (totals.channels or {}).items():
                self._channels[name][key] = self._channels[name].get(key, 0) + sums
            if totals.tally is not None:
                self._add_tally(name, totals.tally)
            totals.channels, totals.tally = None, None
            self._totals[name].append(totals)

    def _add_tally(self, name: str, tally: Any) -> None:
        if name in self._tallies:
            tally = self._kinds[name].joined(self._tallies[name], tally)
        self._tallies[name] = tally

    def result(self) -> Comparison:
        """Each gate's worst. `doubt` is that of the gates on all cases together."""
        whole = Comparison()
        for name, cases in self._totals.items():
            # Each case against its own noise, so that a noisy one cannot hide the others.
            count = sum(totals.count for totals in cases)
            excess = float(np.sqrt(sum(t.count * t.excess**2 for t in cases) / count))
            measures = whole.outputs[name] = _measures(cases, excess)
            if self._gates_noise:
                self._gate_noise(whole, name, excess, cases)
            if self._limits.gates_by_default:
                self._gate_channels(whole, name)
            if name in self._tallies:
                kind, tally = self._kinds[name], self._tallies[name]
                whole.add(f"output {name}", *kind.judge_all_cases(tally, self._limits, measures))
        whole.checks = [*self._of_cases.checks, *worst_of(whole.checks)]
        whole.unexplained = worst_of([*whole.unexplained, *self._of_cases.unexplained])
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


def _measures(cases: Sequence[Totals], excess: float) -> Measures:
    signal, error, noise = np.sum([(t.signal, t.error, t.noise) for t in cases], 0)
    measures = {"snr_db": float(metrics.decibels(signal, error))}
    if noise or not error:
        measures.update(noise_snr_db=float(metrics.decibels(signal, noise)), excess=excess)
    return measures
