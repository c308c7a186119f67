"""Run the cases in their order as one stream, with the graph on its own state."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from edgeproof.compare.cases import OutputOptions
from edgeproof.compare.judge import Judge
from edgeproof.compare.metrics import agreement_db
from edgeproof.compare.output import dequantized
from edgeproof.compare.reference import Reference
from edgeproof.errors import Incomplete, StepError
from edgeproof.graphs import Graph
from edgeproof.graphs.state import State, state_of
from edgeproof.running.examination import Examination
from edgeproof.running.examine import examine, judge_as_cost
from edgeproof.running.feeds import converted, feed_for
from edgeproof.running.loop import CheckLoop
from edgeproof.running.references import open_unseen
from edgeproof.running.workers import Follows, Run
from edgeproof.running.workload import Workload
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.keys import content_key
from edgeproof.storage.store import CaseKey
from edgeproof.storage.unseen_file import STREAM

_SAME_STATE_DB = 100
_PLOTTED_STEPS = 400


@dataclass
class Stream:
    state: State
    examined: Examination
    judge: Judge

    def describe(self) -> dict[str, Any]:
        """With the SNR of the worst output along the steps, in stretches if they are many."""
        cases = self.examined.cases
        snr_db = [min(m.get("snr_db", 0) for m in self.examined.measures([c])) for c in cases]
        length = -(-len(snr_db) // _PLOTTED_STEPS)
        lowest = [min(snr_db[start : start + length]) for start in range(0, len(snr_db), length)]
        return {"state": dict(self.state), "steps": len(cases), "snr_db": lowest}


class _OnItsOwnState(Workload):
    """Each step's feed is read from the step before, so they must run in their order."""

    def __init__(self, loop: CheckLoop, reference: Reference, state: State) -> None:
        super().__init__(loop.graph, reference)
        self._store, self._state = loop.store, state
        self._before = dict(zip(self.cases[1:], self.cases, strict=False))

    @cached_property
    def keys(self) -> dict[str, CaseKey]:
        keys, key = {}, content_key(state=dict(self._state))
        for case in self.cases:
            key = content_key(before=key, feed=feed_for(self.graph, self.reference, case))
            keys[case] = CaseKey(f"stream {case}", key, control=True)
        return keys

    def runs(self, cases: Sequence[str]) -> list[Run]:
        runs = zip(cases, super().runs(cases), strict=True)
        return [replace(run, follows=self._follows(case)) for case, run in runs]

    def _follows(self, case: str) -> Follows | None:
        def other_inputs() -> Arrays:
            feed = feed_for(self.graph, self.reference, case)
            return {name: x for name, x in feed.items() if name not in self._state.values()}

        if case not in self._before:
            return None
        return Follows(self.keys[self._before[case]], self._state_as_it_comes, other_inputs)

    @cached_property
    def _state_as_it_comes(self) -> dict[str, str]:
        """Empty if any of it must be converted."""
        for output, name in self._state.items():
            given, taken = self.graph.outputs[output], self.graph.inputs[name]
            if given.dtype != taken.dtype or given.quantization or taken.quantization:
                return {}
        return dict(self._state)

    def feed(self, case: str) -> Arrays:
        feed = super().feed(case)
        if case not in self._before:
            return feed
        outputs = self._store.read(self.keys[self._before[case]]) or {}
        for output, name in self._state.items():
            values = dequantized(outputs[output], self.graph.outputs[output])
            feed[name] = converted(values, self.graph.inputs[name], f"the state {output}")
        return feed


def check_stream(step: Step, loop: CheckLoop, judge: Judge, work: Workload) -> Stream | None:
    """The task's gates or the budget judge the other outputs. Raises `Incomplete`."""
    assert isinstance(work.reference, Reference)
    if not (state := state_of(work.graph, judge.options.state)):
        return None
    if not (reference := _stream_of(step, judge, work.graph, work.reference, state)):
        words = (
            f"the cases do not follow from each other in {', '.join(state)}, so they give no "
            "stream. Give MODEL= in place of REFERENCE=, or say STATE=none."
        )
        if judge.options.state:
            raise StepError(f"STATE= is given, but {words}")
        step.notes.append(f"The graph seems to have a state, but {words}")
        return None
    reference.output_names = [name for name in reference.output_names if name not in state]
    reference.is_a_stream = True
    along, stream_judge = _OnItsOwnState(loop, reference, state), judge.on(reference)
    if loop.schedule.cluster:  # which would run them all at once
        for case in along.cases:
            loop.run(along.runs([case]) if loop.missing([along.keys[case]]) else [], "")
    examined = examine(loop, stream_judge, along, noise=False, with_controls=False)
    if examined.unfinished:
        raise Incomplete(f"the stream is still being checked: {examined.unfinished}")
    if not examined.whole.unexplained:
        judge_as_cost(stream_judge, examined)
        examined.whole.checks = [c for c in examined.whole.checks if c.name != "rounding_snr_db"]
        examined.add_scores(stream_judge)
    return Stream(state, examined, stream_judge)


def _stream_of(
    step: Step, judge: Judge, graph: Graph, reference: Reference, state: State
) -> Reference | None:
    """PyTorch's, for as long as its own rounding leaves that certain. It is the reference itself,
    with its labels, where each case's state is the last case's output."""
    steps = None
    with suppress(
        LookupError, TypeError, AttributeError
    ):  # as in a reference that another tool wrote
        by_precision = reference.about["unseen"]["steps"]
        steps = int(by_precision.get(judge.limits.precision, by_precision["lower"]))
    if _follow_from_each_other(reference, state):
        return reference.only(reference.cases[:steps])
    if not (unseen := open_unseen(step, reference, graph, judge.options)):
        return None
    own = {f"{STREAM}{case}" for case in reference.cases}
    certain = [case for case in unseen.cases if case.startswith(STREAM)][:steps]
    cases = [case for case in certain if case in own]
    return (
        unseen.only(cases)
        if len(cases) > 1 and _follow_from_each_other(unseen.only(cases), state)
        else None
    )


def _follow_from_each_other(reference: Reference, state: State) -> bool:
    if len(reference.cases) < 2 or not state.keys() <= set(reference.output_names):
        return False
    return all(
        agreement_db(reference.output(before, output), reference.inputs(case)[name])
        >= _SAME_STATE_DB
        for before, case in pairwise(reference.cases)
        for output, name in state.items()
    )


def with_state_as_intermediate(graph: Graph, options: OutputOptions | None) -> OutputOptions:
    """A state matters only through the other outputs, so it has no task and no score."""
    options = options or OutputOptions()
    left_out = {name for names in options.excluded(graph.outputs).values() for name in names}
    kept = (name for name in state_of(graph, options.state) if name not in left_out)
    return replace(options, meanings=dict.fromkeys(kept, "intermediate") | dict(options.meanings))
