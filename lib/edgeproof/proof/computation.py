"""Is a graph's computation the model's, once its rounding is taken out?"""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import backend_of
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import Limits
from edgeproof.console import say
from edgeproof.errors import Incomplete, StepError, first_line
from edgeproof.graphs import Graph
from edgeproof.graphs.precision import PRECISIONS
from edgeproof.graphs.quantized import NotUnderstood
from edgeproof.proof.restoring import Restored
from edgeproof.proof.settling import Chosen, Settler
from edgeproof.running.examination import Examination
from edgeproof.running.examine import examine
from edgeproof.running.loop import CheckLoop
from edgeproof.running.runner import RuntimeDied
from edgeproof.running.workers import Schedule
from edgeproof.running.workload import Workload
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays

_ROUNDS_OF_SETTLING = 6  # each adds the case that then agrees least
_MASKS_BELOW = -1e4  # converters clamp them to what fp16 holds


@dataclass(frozen=True)
class _Jittered:
    """A copy in which each weight that has no original is moved as its rounding moved it."""

    graph: Graph = field(compare=False)
    stored: Graph = field(compare=False)
    places: dict[str, Any] = field(compare=False)
    copy: int
    inputs_only = False

    @property
    def name(self) -> str:
        return f"jittered-{self.copy}"

    def feed(self, feed: Arrays) -> Arrays:
        return feed

    def write(self, folder: Path) -> Graph:
        copied, random = self.graph.copy_to(folder), np.random.default_rng(self.copy)
        weights = (
            w
            for one in backend_of(self.stored).in_float(self.stored)
            for w in one.weights
            if w.name in self.places
        )
        for weight in weights if self.copy else ():
            file, offset, dtype = self.places[weight.name]
            values = np.memmap(folder / file, dtype, "r+", offset, weight.shape or 1)
            steps = np.nan_to_num(weight.read().steps, posinf=0)
            values += (random.random(values.shape, np.float32) - 0.5) * steps
            values.flush()
        return copied


@dataclass
class Computed:
    examined: Examination
    is_the_model: bool  # to the rounding of fp32
    settings: dict[str, float] = field(default_factory=dict)

    @property
    def snr_db(self) -> float | None:
        return min((m["snr_db"] for m in self.examined.whole.outputs.values()), default=None)

    @property
    def unexplained(self) -> list[Check]:
        return [] if self.is_the_model else self.examined.whole.unexplained


class Computation:
    """Runs forms of one graph in fp32, on this machine's CPU."""

    def __init__(
        self,
        step: Step,
        judge: Judge,
        work: Workload,
        options: RunOptions,
        schedule: Schedule,
        is_a_trial: bool = False,
    ) -> None:
        """In a trial, the graph may refuse a case, and the smallest faults are not sought."""
        self._is_a_trial = is_a_trial
        self._step, self._judge, self._work, self._schedule = step, judge, work, schedule
        self.options = RunOptions(options.threads, decoder=options.decoder)
        self._unrounded_outputs = {n: replace(x, step=0.0) for n, x in judge.tensors.items()}

    def of(self, restored: Restored | None, settings: Chosen | None = None) -> Computed:
        """Without `restored`, of the graph itself. Raises `NotUnderstood` if it does not run."""
        try:
            return self._computed(restored, settings or {})
        except StepError as error:
            # Not in the report, which a bundle carries: it names paths.
            say(f"note: the proof did not run: {first_line(error, 400)}")
            remedy = "check it where its runtime is installed, or quantize it to QDQ"
            raise NotUnderstood("our form of it in fp32 does not run on the CPU", remedy) from error

    def _computed(self, restored: Restored | None, chosen: Chosen) -> Computed:
        graph = restored.graph(self._work.graph) if restored else self._work.graph
        files = restored.hashed if restored else list(map(self._step.input, graph.files))
        work, settings = self._work.on(graph), restored.settings if restored else []
        in_place = graph.is_large or bool(graph.other_signatures)  # each would copy the weights

        def loop_with(chosen: dict[str, float]) -> CheckLoop:
            options = replace(self.options, settings=chosen, weights_in_place=in_place)
            return CheckLoop(self._step, graph, options, self._schedule, aside=files)

        cases: list[str] = []
        for rounds_left in reversed(range(_ROUNDS_OF_SETTLING + 1)):
            with loop_with(chosen) as loop:
                if self._is_a_trial and not (work := _without_refused_cases(loop, work)).cases:
                    return Computed(Examination(), True)
                found = self._against_fp32(loop, work, chosen)
                if settings and rounds_left and not found.is_the_model:
                    cases.append(found.examined.worst_case())
                    settler = Settler(loop, self._judge, work, list(dict.fromkeys(cases)))
                    chosen = settler.settled(settings, chosen)
                if chosen == found.settings:
                    return (
                        found if found.is_the_model else self._by_noise(loop, work, restored, found)
                    )
        raise AssertionError("the last round changes no setting")

    def _against_fp32(self, loop: CheckLoop, work: Workload, chosen: dict[str, float]) -> Computed:
        """The fixed limits of fp32 lie far below the noise of integers, and need no noise runs."""
        by_noise = not (self._is_a_trial or PRECISIONS[self._judge.limits.precision].quantizes)
        examined = self._examine(loop, work, "fp32", by_noise)
        is_the_model = not examined.whole.unexplained if by_noise else examined.whole.passed
        return Computed(examined, is_the_model, chosen)

    def _by_noise(
        self, loop: CheckLoop, work: Workload, restored: Restored | None, found: Computed
    ) -> Computed:
        """That of the tensors which stay rounded, or else that of fp32 itself."""
        if not (restored and (unpaired := restored.facts["unpaired"])):
            examined = self._examine(loop, work, "fp32")
            return Computed(examined, not examined.whole.unexplained, found.settings)
        work = work.with_copies(partial(_Jittered, work.graph, self._work.graph, unpaired))
        are_tables = restored.facts["few_floats_are_unpaired"]
        examined = self._examine(loop, work, "fp32" if are_tables else self._judge.limits.precision)
        return Computed(examined, are_tables and not examined.whole.unexplained, found.settings)

    def _examine(
        self, loop: CheckLoop, work: Workload, precision: str, noise: bool = True
    ) -> Examination:
        """Only whether rounding explains the difference counts here."""
        own = self._judge.limits
        mask_below = _MASKS_BELOW if own.mask_below is None else own.mask_below
        limits = replace(Limits.of(precision), atol=own.atol, mask_below=mask_below)
        judge = self._judge.for_graph(self._unrounded_outputs, limits)
        found = examine(loop, judge, work, noise=noise, with_controls=False, in_float=True)
        if found.unfinished:
            raise Incomplete(f"the restored graph is still being checked: {found.unfinished}")
        return found


def _without_refused_cases(loop: CheckLoop, work: Workload) -> Workload:
    """One at which the runtime crashes or hangs counts as refused too."""
    for case in [case for case in work.cases if loop.missing([work.keys[case]])]:
        try:
            loop.run(work.runs([case]), "", skip_refused=True)
        except RuntimeDied as error:
            say(f"note: at the sizes of the case {case}, {first_line(error, 400)}")
            loop.unload()
    if loop.stopped_at_deadline:
        raise Incomplete("the cases of other sizes are still being checked.")
    taken = [case for case in work.cases if not loop.missing([work.keys[case]])]
    return Workload(work.graph, work.reference, taken)
