"""Run a workload, measure its rounding noise where that can change the verdict, and judge it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from edgeproof.compare import budget, metrics, scores
from edgeproof.compare.comparison import Comparison
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import PRECISIONS
from edgeproof.errors import Incomplete, StepError
from edgeproof.graphs.nudge import DITHERS, Nudge, dithered
from edgeproof.proof.result import Proof
from edgeproof.running.controls import controls, run_wrong
from edgeproof.running.loop import StoredCases
from edgeproof.running.workers import Run
from edgeproof.running.workload import Workload
from edgeproof.steps.gates import Check, Control
from edgeproof.storage.arrays import Arrays

_FIRST_SAMPLE = 4  # cases: the one that looks worst, and cheap ones of several sizes
# By the number of copies: the factor by which a gate must be missed for more to be pointless.
_BEYOND_DOUBT = {0: np.inf, 1: np.inf, 2: 10.0, 4: 2.0, 8: 1.0}
_REPEATS_WITHIN_DB = 40  # above the noise that is plausible: a device may sum in any order
_FLOAT64_MAY_EXPLAIN_DB = 35
_BIASED_SUMS_REACH_DB = 60


@dataclass
class Examination:
    whole: Comparison = field(default_factory=Comparison)
    cases: dict[str, Comparison] = field(default_factory=dict)
    entries: dict[str, dict[str, Any]] = field(default_factory=dict)  # of the cases that are done
    copies: dict[str, int] = field(default_factory=dict)  # the nudged ones that ran each case
    controls: list[Control] = field(default_factory=list)
    unfinished: str = ""  # what is still to be run
    finding: tuple[str, str] | None = None  # of a further check that failed: a word and a sentence
    proof: Proof | None = None
    scores: dict[str, Any] | None = None
    outputs_of: Callable[[str], Arrays] = lambda case: {}

    def add_scores(self, judge: Judge) -> None:
        """And the budget's gate. Outputs of a wrong shape, or with NaN, have no score."""
        measured = (m for case in self.cases.values() for m in case.outputs.values())
        if self.unfinished or any("exact" not in m or m.get("nonfinite") for m in measured):
            return
        self.scores = scores.measure(judge, self.outputs_of)
        if self.scores and judge.limits.max_drop:
            self.whole.add("", *budget.checks(self.scores, judge.limits))
        elif judge.limits.max_drop and not judge.limits.one_of_a_pair:
            raise StepError("no sample has a score, so no drop is measured. Leave MAX_DROP= out.")

    def take(self, judge: Judge, compared: Iterable[tuple[str, Comparison]]) -> "Examination":
        pool = judge.pool()
        for case, comparison in compared:
            self.cases[case] = comparison
            pool.add(comparison)
        self.whole = pool.result()
        return self

    def failing(self) -> list[str]:
        """The cases that fail; or else those that stand out where all together fail."""
        failed = [case for case, comparison in self.cases.items() if not comparison.passed]
        if failed or self.whole.passed:
            return failed
        excess = {case: comparison.excess for case, comparison in self.cases.items()}
        return [case for case in excess if excess[case] >= np.median(list(excess.values()))]


def examine(
    loop: StoredCases,
    judge: Judge,
    work: Workload,
    *,
    noise: bool = True,
    with_controls: bool = True,
    in_float: bool = False,
    while_loaded: Callable[[], None] = lambda: None,
) -> Examination:
    """Without `noise`, the precision's fixed limits decide. `judge` keeps the noise it learns.

    `while_loaded` may make further runs of the graph, before its nudged copies take its place.
    `in_float` says that no activation is rounded to integers, whatever the precision.
    """
    missing = {key.id for key in loop.missing(list(work.keys.values()))}
    noise = noise and judge.limits.max_excess is not None
    if noise and len(missing) == len(work.keys):
        loop.prepare(work.nudge(judge.limits.precision, 1))
    loop.run(work.runs([case for case, key in work.keys.items() if key.id in missing]), "cases")
    examiner = _Examiner(loop, judge, work)
    found = examiner.found
    examiner.judge_all(judge.screen)
    screened = found.whole
    # A wrong shape or a NaN needs no noise. A wrong id fails too, but may turn out to be rounding.
    certain = [] if any(c.doubt for c in found.cases.values()) else found.whole.unexplained
    try:
        if (done := len(found.entries)) < len(work.keys):
            raise Incomplete(f"{done} of {len(work.keys)} cases are done.")
        # Now, while the graph is loaded. The first one is nearly always enough.
        for _, _, run in islice(work.wrong_runs(), int(with_controls and not certain)):
            run_wrong(loop, run)
        while_loaded()
        if noise and not certain:
            examiner.measure_noise(in_float)
        else:
            examiner.judge_all(judge.compare)
        if with_controls and found.whole.passed:
            found.controls = controls(loop, judge, work)
    except Incomplete as stop:
        found.unfinished = str(stop)
        examiner.judge_all(judge.compare)
        found.whole.checks = found.whole.unexplained = certain
    if certain:  # the other outputs' noise was not measured, so their values are not judged
        found.whole.checks = screened.checks
    return found


class _Examiner:
    def __init__(self, loop: StoredCases, judge: Judge, work: Workload) -> None:
        self._loop, self._judge, self._work = loop, judge, work
        entries = {case: loop.store.entry(key) for case, key in work.keys.items()}
        self._dithered: dict[str, list[Arrays]] = {}
        done = {case: entry for case, entry in entries.items() if entry}
        self.found = Examination(entries=done, outputs_of=self._outputs)

    def _outputs(self, case: str) -> Arrays:
        return self._loop.store.outputs(self._work.keys[case], self.found.entries[case])

    def judge_all(self, compare: Callable[[str, Arrays], Comparison]) -> None:
        compared = ((case, compare(case, self._outputs(case))) for case in self.found.entries)
        self.found.take(self._judge, compared)

    def measure_noise(self, in_float: bool) -> None:
        found, judge, batch = self.found, self._judge, _FIRST_SAMPLE
        wanted, graph = dict.fromkeys(self._first_sample(), 1), self._work.graph
        # A device may quantize a float graph by itself.
        in_steps = (
            not in_float
            and PRECISIONS[judge.limits.precision].quantizes
            and (
                graph.quantizes_activations
                or any(tensor.step for tensor in graph.outputs.values())
                or not PRECISIONS[graph.precision].quantizes
            )
        )
        while True:
            found.copies |= wanted
            for copy in range(1, max(wanted.values(), default=0) + 1):
                self._run_copy(copy, [case for case in wanted if wanted[case] >= copy])
            judge.learn_noise(found.copies, lru_cache(1)(self._noise_runs), in_steps)
            self.judge_all(judge.compare)
            wanted, batch = self._in_doubt(batch), 2 * batch
            if not (wanted or self._ran_in_float64() or self._ran_dithered()):
                break
        if self._work.graph.may_draw_random_numbers and not judge.limits.fixed_by_user:
            self._check_repeats()

    def _first_sample(self) -> list[str]:
        def agreement(case: str) -> float:
            measures = self.found.cases[case].outputs.values()
            return min(found.get("worst_row_snr_db", np.inf) for found in measures)

        worst = min(self.found.cases, key=agreement)
        others = sorted((case for case in self.found.cases if case != worst), key=self._work.size)
        cheap = others[: max(len(others) // 2, _FIRST_SAMPLE)]
        return [worst, *cheap[:: max(len(cheap) // (_FIRST_SAMPLE - 1), 1)]][:_FIRST_SAMPLE]

    def _nudge(self, copy: int) -> Nudge:
        return self._work.nudge(self._judge.limits.precision, copy)

    def _run_copy(self, copy: int, cases: Sequence[str]) -> None:
        loop, keys, nudge = self._loop, self._work.keys, self._nudge(copy)

        def nudged(run: Run) -> Run:
            return replace(run, feed=lambda: nudge.feed(run.feed()))

        missing = [case for case in cases if loop.missing([keys[case]], nudge)]
        loop.run(list(map(nudged, self._work.runs(missing))), "noise", nudge=nudge)
        if loop.missing([keys[case] for case in missing], nudge):
            raise Incomplete("the rounding noise is still to be measured.")

    def _noise_runs(self, case: str) -> tuple[Arrays, list[Arrays]]:
        copies = range(1, self.found.copies.get(case, 0) + 1)
        stores = [self._loop.store_of(self._nudge(copy)) for copy in copies]
        nudged = [store.read(self._work.keys[case]) or {} for store in stores]
        return self._outputs(case) if nudged else {}, nudged + self._dithered.get(case, [])

    def _in_doubt(self, batch: int) -> dict[str, int]:
        """The cases that fail, or make all together fail, and how many copies each is to have next.

        None, once one failure is beyond doubt.
        """
        found, limit = self.found, self._judge.limits.max_excess or 1

        def settled(case: str, doubt: float) -> bool:
            return doubt > _BEYOND_DOUBT[found.copies.get(case, 0)]

        doubts = {case: c.doubt for case, c in found.cases.items() if c.doubt > 1}
        if any(settled(*entry) for entry in doubts.items()):
            return {}
        if found.whole.doubt > 1:
            excess = {case: c.excess / limit for case, c in found.cases.items()}
            suspects = [case for case in excess if excess[case] > 1] or list(excess)
            if not (open_ := [case for case in suspects if not settled(case, found.whole.doubt)]):
                return {}
            doubts = {case: excess[case] for case in open_} | doubts
        worst = sorted(doubts, key=lambda case: -doubts[case])[:batch]
        if worst and self._nudge(1).inputs_only:  # runs are dear and copies free: settle one case
            worst = [max(doubts, key=lambda case: (found.copies.get(case, 0), doubts[case]))]
        return {case: max(2 * found.copies.get(case, 0), 1) for case in worst}

    def _ran_in_float64(self) -> bool:
        """The reference's own rounding matters only beside that of an fp32 graph."""
        found, judge = self.found, self._judge
        if found.whole.passed or judge.limits.precision != "fp32":
            return False
        # Each run may take minutes, and one case that fails with its own rounding known is enough.
        settled = [c for c, n in found.copies.items() if found.cases[c].doubt > _BEYOND_DOUBT[n]]
        if any(all(judge.reference.rounding(c, name) for name in judge.meanings) for c in settled):
            return False
        pooled = found.whole.doubt > 1 or any(
            check.name == "rounding_snr_db" and not check.passed for check in found.whole.checks
        )
        suspects = [case for case in found.copies if pooled or not found.cases[case].passed]
        outputs = (m for case in suspects for m in found.cases[case].outputs.values())
        near = all(m.get("snr_db", np.inf) > _FLOAT64_MAY_EXPLAIN_DB for m in outputs)
        run = judge.reference.run_in_float64
        return near and (any(map(run, settled)) or sum(map(run, suspects)) > 0)

    def _ran_dithered(self) -> bool:
        """Whether dither showed rounding that nudges could not, in a case that fails by little."""
        found, limits = self.found, self._judge.limits
        if found.whole.passed or limits.precision != "fp32" or limits.fixed_by_user:
            return False
        for case in sorted(found.copies, key=lambda case: -found.cases[case].excess):
            measures = found.cases[case].outputs.values()
            # In every row: dither drowns a small row, and with it any fault that is confined to it.
            slight = all(
                m.get("snr_db", np.inf) >= limits.min_rounding_snr_db
                and m.get("worst_row_snr_db", np.inf) >= _BIASED_SUMS_REACH_DB
                for m in measures
            )
            if not slight or found.cases[case].excess <= 2:
                break
            if case not in self._dithered:
                tries = (self._without_biased_sums(case, share) for share in DITHERS)
                self._dithered[case] = next(filter(None, tries), [])
                return bool(self._dithered[case])
        return False

    def _without_biased_sums(self, case: str, share: float) -> list[Arrays]:
        """The mean of two dithered runs, if it is nearer to the reference: a fault stays in it."""
        (run,), key, pair = self._work.runs([case]), self._work.keys[case], []
        for sign in (1, -1):
            feed = dithered(run.feed(), sign * share)
            if all(np.array_equal(feed[name], values) for name, values in run.feed().items()):
                return []
            keys = [replace(key, id=f"{key.id} dither {sign * share:.1e}", control=True)]
            pair.append(run_wrong(self._loop, replace(run, keys=keys, feed=feed.copy)) or {})
        own, mean = self._outputs(case), {}
        for name in self._judge.meanings:
            values = [outputs.get(name, ()) for outputs in pair]
            if own[name].dtype.kind == "f" and all(np.shape(x) == own[name].shape for x in values):
                mean[name] = np.mean(np.array(values, np.float64), 0)
        before, after = (
            self._judge.compare(case, outputs, mean).outputs for outputs in (own, own | mean)
        )
        nearer = [
            n for n in mean if after[n].get("snr_db", 0) > before[n].get("snr_db", np.inf) + 6
        ]
        return [{name: mean[name] for name in nearer}] if nearer else []

    def _check_repeats(self) -> None:
        """Random numbers would pass for noise. In another order, as a seed repeats with a load."""
        cases = list(self.found.entries)[::-1]
        self._run_copy(0, cases)
        again, lowest = self._loop.store_of(self._nudge(0)), np.inf
        for case in cases:
            first, second = self._outputs(case), again.read(self._work.keys[case]) or {}
            for name in self._judge.meanings:
                lowest = min(lowest, metrics.agreement_db(first[name], second.get(name)))
        least = self._judge.limits.min_rounding_snr_db + _REPEATS_WITHIN_DB
        check = Check("repeat_snr_db", lowest, ">=", least, "two runs of the graph on one input")
        self.found.whole.add("", check, bug=True)
