"""Make quantized graphs, and judge them on the search cases. Each result is stored."""

import math
import shutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import backend_of, read_graph
from edgeproof.compare.budget import DROP_BOUND
from edgeproof.compare.judge import Judge
from edgeproof.console import chatter_to, say
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.graphs.state import state_of
from edgeproof.running.examination import Examination
from edgeproof.running.examine import examine
from edgeproof.running.feeds import feed_for
from edgeproof.running.loop import CheckLoop
from edgeproof.running.workload import Workload
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.keys import code_key, content_key
from edgeproof.storage.sealed import kept_folder
from flows.figures.cost import Cost, measure_cost
from flows.quantize.job import Job
from flows.quantize.trial import Trial, TrialOutcome
from flows.toolchains.protocol import Calibration
from flows.toolchains.registry import toolchain_of

_WORST_CASES_KEPT = 3  # on which the layers are ranked
_SLOW_MS = 50
_EXACT_DB = 300.0  # JSON has no infinity
# No noise can open these gates, so a trial that fails one needs no noise runs.
_OF_THE_TASK = {
    "changed_detections", "class_iou", "cosine", "depth_error", "drop", "drop_bound",
    "kl_divergence", "neighbour_loss", "probability_difference", "variation_snr_db",
}  # fmt: skip


class Trials:
    """`judge` holds the search cases, and the limits with their headroom. `key` covers those two
    and the graph."""

    def __init__(self, step: Step, graph: Graph, judge: Judge, job: Job, key: str) -> None:
        self._step, self._graph, self._judge, self._job, self._key = step, graph, judge, job, key
        state = state_of(graph, job.outputs.state)
        calibration = Calibration(judge.reference.cases, self._feed, state)
        self.quantizer = toolchain_of(graph).quantizer(
            step, graph, job.variant, calibration, job.options.threads
        )
        self.made: list[Trial] = []
        self._folders: set[Path] = set()
        self.fp32_cost = job.fp32_cost or self._stored_cost("fp32", lambda: graph.path)

    def of(self, recipe: str, float_layers: Sequence[str] = ()) -> Trial:
        layers = list(float_layers)
        for trial in self.made:
            if (trial.recipe, trial.float_layers) == (recipe, layers):
                return trial
        stored = self._stored(["trial", recipe, layers], lambda: asdict(self._try(recipe, layers)))
        self.made.append(trial := Trial(recipe, layers, TrialOutcome(**stored)))
        say(str(trial))
        return trial

    def with_cost(self, trial: Trial) -> Trial:
        # Timings drift, so one is kept only beside the very timing of fp32 that it is set against.
        what = ["cost", trial.recipe, trial.float_layers, asdict(self.fp32_cost)]
        trial.cost = self._stored_cost(what, lambda: self.graph_of(trial))
        return trial

    def graph_of(self, trial: Trial) -> Path:
        """Under cache/."""
        return self._build(trial.recipe, trial.float_layers)

    def most_harmful_layers(self, trial: Trial) -> list[str]:
        def rank() -> list[str]:
            cases = trial.outcome.worst_cases
            if (self.fp32_cost.latency_ms or math.inf) > _SLOW_MS:
                cases = cases[:1]  # each layer costs a run of each case
            feeds = list(map(self._feed, cases))
            return self.quantizer.most_harmful_layers(lambda: self.graph_of(trial), feeds)

        return list(self._stored(["ranking", trial.recipe], rank))

    def refuse_a_wrong_float_graph(self) -> None:
        def first_failure() -> str:
            on_this_cpu = RunOptions(self._job.options.threads)
            checks = self._examine(self._graph, on_this_cpu, self._judge).whole.checks
            failed = (check for check in checks if not check.passed and check.name != DROP_BOUND)
            return str(next(failed, ""))

        if failure := self._stored("fp32 holds", first_failure):
            raise StepError(
                f"{self._graph.path} itself misses the search's gates: {failure}. "
                "Fix the export or the reference first; `make check` compares them."
            )

    def surely_fails(self, trial: Trial, judge: Judge) -> bool:
        """On that judge's cases, by the gates that need no noise. Where runs are quick, this saves
        the proof of a candidate that cannot pass."""
        if self.fp32_cost.latency_ms is None:
            return False  # an emulator's runs are slow
        path = self.graph_of(trial)

        def fails() -> bool:
            graph = read_graph(path)
            with CheckLoop(self._step, graph, self._job.options, keep=False) as loop:
                return not _by_task_gates(loop, judge.for_graph(graph.outputs)).whole.passed

        graph_key, reference_file = path.parent.name, self._step.input(judge.reference.path)
        return bool(self._stored([graph_key, reference_file, vars(judge.limits)], fails))

    def remove_all_but(self, kept: Collection[Path]) -> None:
        for folder in self._folders - {path.parent for path in kept}:
            shutil.rmtree(folder, ignore_errors=True)

    def _try(self, recipe: str, float_layers: list[str]) -> TrialOutcome:
        try:
            graph = read_graph(self._build(recipe, float_layers))
            self._refuse_unwanted_floats(graph)
            examined = self._examine(graph, self._job.options, self._judge)
        except StepError as error:
            return TrialOutcome(passed=False, error=str(error))
        precision = self._job.limits.precision
        is_quantized = Check(f"{precision}_weight_share", graph.share(precision), ">", 0.0)
        checks = [is_quantized, *examined.whole.checks]
        snrs_db = [measures["snr_db"] for measures in examined.whole.outputs.values()]
        failures = [str(check) for check in checks if not check.passed]
        if failures:  # so that one graph is on the disk at a time
            shutil.rmtree(graph.path.parent)
        return TrialOutcome(
            passed=not failures,
            failure=failures[0] if failures else "",
            checks=[check.describe() for check in checks],
            snr_db=min(min(snrs_db), _EXACT_DB) if snrs_db else None,
            worst_cases=_worst_first(examined)[:_WORST_CASES_KEPT],
        )

    def _refuse_unwanted_floats(self, graph: Graph) -> None:
        if self._job.limits.integer_only and (left := backend_of(graph).left_in_float(graph)):
            raise StepError(
                f"these operators stay in float: {', '.join(left)}. "
                "Replace them in the model, or leave INTEGER_ONLY out."
            )

    def _examine(self, graph: Graph, options: RunOptions, judge: Judge) -> Examination:
        """The task's gates come first. The noise is measured only if they hold."""
        judge = judge.for_graph(graph.outputs)
        with CheckLoop(self._step, graph, options, keep=False) as loop:
            examined = _by_task_gates(loop, judge)
            return _scored(loop, judge, noise=True) if examined.whole.passed else examined

    def _build(self, recipe: str, float_layers: list[str]) -> Path:
        key = content_key(search=self._key, recipe=recipe, layers=float_layers, code=code_key())
        folder, name = self._step.root / "cache" / "quantize" / key[:20], self._job.output.name

        def write_into(empty: Path) -> None:
            with chatter_to(self._step.log()):
                self.quantizer.write(recipe, empty / name, float_layers)

        if folder not in self._folders or not folder.is_dir():
            self._folders.add(kept_folder(folder, write_into))
        return folder / name

    def _stored(self, what: Any, compute: Callable[[], Any]) -> Any:
        key = content_key(search=self._key, what=what)
        return self._step.cached(key, lambda: ([], compute()), quietly=True)

    def _stored_cost(self, what: Any, graph: Callable[[], Path]) -> Cost:
        def measure() -> dict[str, Any]:
            cases, log = self._job.timed_on or self._judge.reference, "cost.runtime.log"
            options = self._job.options
            return asdict(measure_cost(read_graph(graph()), cases, options, self._step.log(log)))

        return Cost.read(self._stored(what, measure))

    def _feed(self, case: str) -> Arrays:
        return feed_for(self._graph, self._judge.reference, case)


def _by_task_gates(loop: CheckLoop, judge: Judge) -> Examination:
    examined = _scored(loop, judge, noise=False)
    examined.whole.checks = [check for check in examined.whole.checks if check.name in _OF_THE_TASK]
    return examined


def _scored(loop: CheckLoop, judge: Judge, noise: bool) -> Examination:
    work = Workload(loop.graph, judge.reference)
    examined = examine(loop, judge, work, noise=noise, with_controls=False)
    if judge.limits.max_drop:
        examined.add_scores(judge)
    return examined


def _worst_first(examined: Examination) -> list[str]:
    def agreement(case: str) -> tuple[bool, float]:
        lowest_db = min(m.get("worst_row_snr_db", 0) for m in examined.measures([case]))
        return examined.cases[case].passed, lowest_db

    return sorted(examined.cases, key=agreement)
