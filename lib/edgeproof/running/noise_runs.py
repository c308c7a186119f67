"""Measure a graph's rounding noise with nudged copies: on a few cases first, and then on more
cases and with more copies, for as long as that could change the verdict."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from edgeproof.compare import metrics
from edgeproof.compare.judge import Judge
from edgeproof.errors import Incomplete
from edgeproof.graphs.copies import Nudged
from edgeproof.graphs.nudge import DITHERS, dithered
from edgeproof.graphs.precision import PRECISIONS
from edgeproof.running.controls import run_wrong
from edgeproof.running.examination import Examination
from edgeproof.running.loop import StoredCases
from edgeproof.running.workers import Run
from edgeproof.running.workload import Workload
from edgeproof.steps.gates import Check
from edgeproof.storage.arrays import Arrays

_FIRST_SAMPLE = 4  # cases: the one that looks worst, and cheap ones of several sizes
# By the number of copies: the factor by which a gate must be missed for more to be pointless.
_BEYOND_DOUBT = {0: np.inf, 1: np.inf, 2: 10.0, 4: 2.0, 8: 1.0}
_REPEATS_WITHIN_DB = 40  # above the noise that is plausible: a device may sum in any order
_FLOAT64_MAY_EXPLAIN_DB = 35
_BIASED_SUMS_REACH_DB = 60
_STANDS_OUT = 2  # times the noise
_NEARER_BY_DB = 6
_UNNUDGED = 0  # the number of the copy that is the graph itself

REPEATS = "repeat_snr_db"  # the name of a gate
CopiesWanted = dict[str, int]  # for each case, how many nudged copies are to run it


class NoiseRuns:
    def __init__(
        self, loop: StoredCases, judge: Judge, work: Workload, examined: Examination
    ) -> None:
        self._loop, self._judge, self._work, self._examined = loop, judge, work, examined
        self._dithered: dict[str, list[Arrays]] = {}

    def judge_against_noise(self, in_float: bool) -> None:
        examined, judge = self._examined, self._judge
        rounds_in_steps = not in_float and self._rounds_activations()
        wanted, most_cases = dict.fromkeys(self._first_sample(), 1), _FIRST_SAMPLE
        while True:
            examined.copies |= wanted
            for copy in range(1, max(wanted.values(), default=0) + 1):
                self._run_copy(copy, [case for case in wanted if wanted[case] >= copy])
            judge.learn_noise(examined.copies, lru_cache(1)(self._runs_of), rounds_in_steps)
            examined.judge_all(judge)
            wanted, most_cases = self._still_in_doubt(most_cases), 2 * most_cases
            if not (wanted or self._try_float64() or self._try_dither()):
                break
        if self._work.graph.may_draw_random_numbers and not judge.limits.fixed_by_user:
            self._check_repeats()

    def _rounds_activations(self) -> bool:
        graph = self._work.graph
        if not PRECISIONS[self._judge.limits.precision].quantizes:
            return False
        if not PRECISIONS[graph.precision].quantizes:
            return True  # a device quantizes this float graph by itself
        return graph.quantizes_activations or any(tensor.step for tensor in graph.outputs.values())

    def _first_sample(self) -> list[str]:
        worst = self._examined.worst_case()
        others = sorted((c for c in self._examined.cases if c != worst), key=self._work.size)
        cheap = others[: max(len(others) // 2, _FIRST_SAMPLE)]
        stride = max(len(cheap) // (_FIRST_SAMPLE - 1), 1)
        return [worst, *cheap[::stride]][:_FIRST_SAMPLE]

    def _nudge(self, copy: int) -> Nudged:
        return self._work.nudge(self._judge.limits.precision, copy)

    def _run_copy(self, copy: int, cases: Sequence[str]) -> None:
        loop, keys, nudge = self._loop, self._work.keys, self._nudge(copy)

        def with_nudged_inputs(run: Run) -> Run:
            return replace(run, feed=lambda: nudge.feed(run.feed()))

        missing = [case for case in cases if loop.missing([keys[case]], nudge)]
        loop.run(list(map(with_nudged_inputs, self._work.runs(missing))), "noise", nudge=nudge)
        if loop.missing([keys[case] for case in missing], nudge):
            raise Incomplete("the rounding noise is still to be measured.")

    def _runs_of(self, case: str) -> tuple[Arrays, list[Arrays]]:
        """The graph's own outputs, and those of each copy that ran the case."""
        copies = range(1, self._examined.copies.get(case, 0) + 1)
        stores = [self._loop.store_of(self._nudge(copy)) for copy in copies]
        nudged = [store.read(self._work.keys[case]) or {} for store in stores]
        own = self._examined.outputs_of(case) if nudged else {}
        return own, nudged + self._dithered.get(case, [])

    def _is_settled(self, case: str, doubt: float) -> bool:
        """Whether a gate is missed by so much that no further copy of this case could open it."""
        return doubt > _BEYOND_DOUBT[self._examined.copies.get(case, 0)]

    def _still_in_doubt(self, most_cases: int) -> CopiesWanted:
        """The worst cases whose failure more noise may explain, each with twice its copies."""
        doubts, copies = self._doubts(), self._examined.copies
        worst = sorted(doubts, key=lambda case: -doubts[case])[:most_cases]
        if worst and self._nudge(1).inputs_only:
            # Such a graph is slow to run and free to copy, so settle one case before the next.
            worst = [max(doubts, key=lambda case: (copies.get(case, 0), doubts[case]))]
        return {case: max(2 * copies.get(case, 0), 1) for case in worst}

    def _doubts(self) -> dict[str, float]:
        """By how much each case in doubt fails. Empty once any failure is settled."""
        cases, pooled_doubt = self._examined.cases, self._examined.whole.doubt
        own_doubts = {case: cases[case].doubt for case in cases if cases[case].doubt > 1}
        if any(self._is_settled(case, doubt) for case, doubt in own_doubts.items()):
            return {}
        if pooled_doubt <= 1:
            return own_doubts

        # All cases together fail, so those are in doubt too that stand out among them.
        limit = self._judge.limits.max_excess or 1
        times_over = {case: cases[case].excess / limit for case in cases}
        suspects = [case for case in cases if times_over[case] > 1] or list(cases)
        unsettled = [case for case in suspects if not self._is_settled(case, pooled_doubt)]
        if not unsettled:
            return {}
        return {case: times_over[case] for case in unsettled} | own_doubts

    def _try_float64(self) -> bool:
        """Run the model in float64 on cases that fail, and say whether its own rounding is newly
        known. That matters only beside the rounding of an fp32 graph."""
        examined, reference = self._examined, self._judge.reference
        if examined.whole.passed or self._judge.limits.precision != "fp32":
            return False
        settled = [c for c in examined.copies if self._is_settled(c, examined.cases[c].doubt)]
        # Each run may take minutes, and one case that fails with its own rounding known is enough.
        if any(map(self._knows_reference_rounding, settled)):
            return False
        suspects = list(examined.copies)
        if not self._fails_as_a_whole():
            suspects = [case for case in suspects if not examined.cases[case].passed]
        agreements = (m.get("snr_db", np.inf) for m in examined.measures(suspects))
        if not all(snr_db > _FLOAT64_MAY_EXPLAIN_DB for snr_db in agreements):
            return False
        for case in settled:
            if reference.run_in_float64(case):
                return True
        newly_known = [case for case in suspects if reference.run_in_float64(case)]
        return bool(newly_known)

    def _knows_reference_rounding(self, case: str) -> bool:
        return all(self._judge.reference.rounding(case, name) for name in self._judge.meanings)

    def _fails_as_a_whole(self) -> bool:
        whole = self._examined.whole
        failed = (check.name for check in whole.checks if not check.passed)
        return whole.doubt > 1 or "rounding_snr_db" in failed

    def _try_dither(self) -> bool:
        """Run a case that fails by little with dither, and say whether that showed rounding which
        nudges could not."""
        examined, limits = self._examined, self._judge.limits
        if examined.whole.passed or limits.precision != "fp32" or limits.fixed_by_user:
            return False
        for case in sorted(examined.copies, key=lambda case: -examined.cases[case].excess):
            if not self._fails_by_little(case):
                break
            if case not in self._dithered:
                for share in DITHERS:
                    self._dithered[case] = self._without_biased_sums(case, share)
                    if self._dithered[case]:
                        break
                return bool(self._dithered[case])
        return False

    def _fails_by_little(self, case: str) -> bool:
        """In every row: dither drowns a small row, and with it any fault that is confined to it."""
        least_db = self._judge.limits.min_rounding_snr_db
        return self._examined.cases[case].excess > _STANDS_OUT and all(
            measures.get("snr_db", np.inf) >= least_db
            and measures.get("worst_row_snr_db", np.inf) >= _BIASED_SUMS_REACH_DB
            for measures in self._examined.measures([case])
        )

    def _without_biased_sums(self, case: str, share: float) -> list[Arrays]:
        """The mean of two dithered runs, if it is nearer to the reference: a fault stays in it."""
        own, mean = self._examined.outputs_of(case), self._dithered_mean(case, share)
        if not mean:
            return []
        before = self._judge.compare(case, own, only=mean).outputs
        after = self._judge.compare(case, own | mean, only=mean).outputs
        nearer = {
            name: values
            for name, values in mean.items()
            if after[name].get("snr_db", 0) > before[name].get("snr_db", np.inf) + _NEARER_BY_DB
        }
        return [nearer] if nearer else []

    def _dithered_mean(self, case: str, share: float) -> Arrays:
        """Of each float output. Empty if the case has no input that can be dithered."""
        (run,) = self._work.runs([case])
        key = self._work.keys[case]
        pair = []
        for signed_share in (share, -share):
            feed = dithered(run.feed(), signed_share)
            if all(np.array_equal(feed[name], values) for name, values in run.feed().items()):
                return {}
            keys = [replace(key, id=f"{key.id} dither {signed_share:.1e}", control=True)]
            pair.append(run_wrong(self._loop, replace(run, keys=keys, feed=feed.copy)) or {})
        own, mean = self._examined.outputs_of(case), {}
        for name in self._judge.meanings:
            values = [outputs.get(name, ()) for outputs in pair]
            if own[name].dtype.kind == "f" and all(np.shape(x) == own[name].shape for x in values):
                mean[name] = np.mean(np.array(values, np.float64), 0)
        return mean

    def _check_repeats(self) -> None:
        """Random numbers would pass for noise, so the graph must repeat itself. The cases run in
        reverse, as a runtime's seed starts anew with each load."""
        cases = list(self._examined.entries)[::-1]
        self._run_copy(_UNNUDGED, cases)
        repeats, lowest_db = self._loop.store_of(self._nudge(_UNNUDGED)), np.inf
        for case in cases:
            first = self._examined.outputs_of(case)
            second = repeats.read(self._work.keys[case]) or {}
            for name in self._judge.meanings:
                lowest_db = min(lowest_db, metrics.agreement_db(first[name], second.get(name)))
        least = self._judge.limits.min_rounding_snr_db + _REPEATS_WITHIN_DB
        detail = "two runs of the graph on one input"
        self._examined.whole.add("", Check(REPEATS, lowest_db, ">=", least, detail), bug=True)
