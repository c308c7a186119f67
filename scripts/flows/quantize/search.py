"""Give the candidates that hold on the search cases, in an order that is fixed beforehand: the
recipes from the best at the goal to the most exact, then ever more layers in float.

The held-out cases can fail a candidate, but never change the order.
"""

import math
import shutil
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.compare.budget import DROP_BOUND
from edgeproof.compare.judge import Judge
from edgeproof.console import chatter_to, say
from edgeproof.errors import StepError
from edgeproof.graphs import Graph, read_graph
from edgeproof.running.examine import Examination, examine
from edgeproof.running.feeds import feed_for
from edgeproof.running.loop import CheckLoop
from edgeproof.running.workload import Workload
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.keys import code_key, content_key
from edgeproof.storage.sealed import kept_folder
from flows.figures.cost import NOT_MEASURED, measure_cost
from flows.quantize.job import Job
from flows.toolchains.litert import litert_export
from flows.toolchains.litert.layer_ranking import ranked_layers
from flows.toolchains.onnx.ranking.suspects import rank_nodes
from flows.toolchains.onnx.recipes import kernels, layers
from flows.toolchains.onnx.recipes.by_size import RECIPES, Recipe
from flows.toolchains.onnx.recipes.layers import Layer
from flows.toolchains.onnx.recipes.moments import input_moments
from flows.toolchains.onnx.recipes.static import Static

_FEEDS_FOR_RANKING, _SLOW_MS = 3, 50
_MOST_PRUNED = 12
_MEMORY_NOISE = 8 << 20  # by which the peak of one graph differs between runs
# No noise can open these gates, so a trial that fails one needs no noise runs.
_OF_THE_TASK = {
    "changed_detections", "class_iou", "cosine", "depth_error", "drop", "drop_bound",
    "kl_divergence", "neighbour_loss", "probability_difference", "variation_snr_db",
}  # fmt: skip

Trial = dict[str, Any]


def _litert_recipe(
    name: str, source: Path, target: Path, in_float: Collection[Layer], _: object
) -> None:
    litert_export.quantize(name, source, target, [layer.weight for layer in in_float])


def onnx_recipes(variant: str, static: Static) -> dict[str, Recipe]:
    """All that a user can name."""
    if variant == "a16w8":
        return dict(static.for_npu(variant))
    known: dict[str, Recipe] = dict(kernels.KERNELS[variant])
    if variant == "int8":
        known |= {**RECIPES, **static.for_cpu(), **static.for_npu(variant)}
    return known


class Search:
    """`judge` holds the search cases, and the limits with their headroom. `key` covers those two
    and the graph, so that each trial is stored."""

    def __init__(self, step: Step, graph: Graph, judge: Judge, job: Job, key: str) -> None:
        self._step, self._graph, self._judge, self._job, self._key = step, graph, judge, job, key
        self._log, self._here = step.log(), RunOptions(job.options.threads)
        self._folders: set[Path] = set()
        self.trials: list[Trial] = []
        self._recipes, usual = self._known()
        self.order = list(job.recipes) or usual
        self.baseline = job.fp32_cost or self._stored("fp32", lambda: self._cost(graph))

    def _known(self) -> tuple[dict[str, Recipe], list[str]]:
        """Every recipe, and those that the goal tries: the last is the most exact."""
        variant, operators = self._job.variant, self._graph.operators
        if self._graph.format != "onnx":
            if not (names := litert_export.RECIPES.get(variant)):
                raise StepError(f"{variant} is made for ONNX graphs only. Choose int8 or int4.")
            return {name: partial(_litert_recipe, name) for name in names}, list(names)
        static = Static(self._judge.reference.cases, self._feed)
        known = onnx_recipes(variant, static)
        if variant == "a16w8" or (self._job.for_npu and variant == "int8"):
            return known, list(static.for_npu(variant))
        usual = list(kernels.KERNELS[variant])
        if variant != "int8":
            return known, usual
        if self._by_size:
            return known, list(RECIPES)
        if operators.get("Conv", 0) > operators.get("MatMul", 0):
            return known, list(static.for_cpu())
        # `smooth` has the kernel of `dynamic`, and is more exact, but it leaves an LSTM in float.
        return known, ["dynamic", *usual] if "LSTM" in operators else usual

    @property
    def _by_size(self) -> bool:
        return self._job.goal == "size"

    def candidates(self) -> Iterator[Trial]:
        """The order decides, and never a timing: two speeds may differ by chance."""
        held: Iterator[Trial] = filter(self._serves, map(self._trial, self.order))
        if self._job.goal == "memory":
            held = iter(_leanest_first(list(held)))
        given = []
        for trial in held:
            given.append(trial)
            yield trial
        if not (usable := [trial for trial in self.trials if "checks" in trial]):
            return
        nearest = max(usable, key=lambda trial: trial["snr_db"] or 0)
        if not given:
            self._refuse_a_wrong_float_graph()
        if not self._job.for_npu:  # an NPU would leave a float layer to the CPU
            yield from filter(self._serves, self._with_layers_in_float(nearest))
        if not nearest["passed"]:  # it may have missed only the headroom
            yield self._with_cost(nearest)

    def _serves(self, trial: Trial) -> bool:
        """One that needs more memory than the float graph is taken only if no other would do."""
        if not trial["passed"]:
            return False
        memory, most = (
            t["peak_memory_bytes"] or 0 for t in (self._with_cost(trial), self.baseline)
        )
        is_wanted = self._by_size or self._job.recipes or self._job.for_npu
        return bool(is_wanted) or memory <= most + _MEMORY_NOISE

    def _refuse_a_wrong_float_graph(self) -> None:
        def failure() -> str:
            checks = self._examined(self._graph, self._here).whole.checks
            failed = (check for check in checks if not check.passed and check.name != DROP_BOUND)
            return str(next(failed, ""))

        if failed := self._stored("fp32 holds", failure):
            raise StepError(
                f"{self._graph.path} itself misses the search's gates: {failed}. "
                "Fix the export or the reference first; `make check` compares them."
            )

    def _with_layers_in_float(self, start: Trial) -> Iterator[Trial]:
        """The fewest that hold, and then twice as many each time."""
        recipe, ranked = start["recipe"], self._ranked(start)
        counts = range(1, len(ranked))  # with every layer in float, nothing would be quantized

        def holds(names: Sequence[str]) -> bool:
            return bool(self._trial(recipe, names)["passed"])

        place = 0 if start["passed"] else bisect_left(counts, True, key=lambda n: holds(ranked[:n]))
        if place == len(counts):
            return
        kept = ranked[: (count := counts[place])]
        # The ranking is by average error and the gates are on the worst, so some may be idle.
        for name in kept[-2::-1][: _MOST_PRUNED if self._by_size else _MOST_PRUNED // 3]:
            if holds(fewer := [other for other in kept if other != name]):
                kept = fewer
        yield self._trial(recipe, kept)
        while (count := 2 * count) < len(ranked):
            yield self._trial(recipe, ranked[:count])

    def _ranked(self, trial: Trial) -> list[str]:
        """The layers of that trial, those that harm the output most first."""

        def rank() -> list[str]:
            # Each layer costs a run of each feed.
            is_slow = (self.baseline["latency_ms"] or math.inf) > _SLOW_MS
            feeds = [self._feed(case) for case in trial["worst_cases"][: 1 if is_slow else None]]
            if self._graph.format != "onnx":
                with chatter_to(self._log):
                    found = ranked_layers(self._graph, feeds, self._job.limits.precision)
                return [layer.weight for layer in found]
            if len(self._layers) < 2:
                return []
            suspects = rank_nodes(self.built(trial), self._graph.path, feeds, self._log.parent)
            owners = {node: name for name, layer in self._layers.items() for node in layer.nodes}
            blamed = [owners.get(s.baseline_name or "") or owners.get(s.name) for s in suspects]
            return list(dict.fromkeys([*filter(None, blamed), *self._layers]))

        return list(self._stored(["ranking", trial["recipe"]], rank))

    @cached_property
    def _layers(self) -> dict[str, Layer]:
        return {x.weight: x for x in layers.find_layers(layers.load(self._graph.path))}

    def _stored(self, what: Any, compute: Any) -> Any:
        key = content_key(search=self._key, what=what)
        return self._step.cached(key, lambda: ([], compute()), quietly=True)

    def _trial(self, recipe: str, in_float: Sequence[str] = ()) -> Trial:
        trial: Trial = {"recipe": recipe, "float_layers": list(in_float)}
        if known := [t for t in self.trials if all(t[key] == trial[key] for key in trial)]:
            return known[0]
        trial |= NOT_MEASURED | self._stored(trial, lambda: self._tried(trial))
        label = recipe + (f" with {len(in_float)} in float" if in_float else "")
        say(f"{label}: {trial.get('error') or trial['failure'] or 'holds'}")
        self.trials.append(trial)
        return trial

    def _tried(self, trial: Trial) -> Trial:
        precision = self._job.limits.precision
        try:
            graph = read_graph(self.built(trial))
            found = self._examined(graph, self._job.options)
        except StepError as error:
            return {"passed": False, "error": str(error)}
        checks = [Check(f"{precision}_weight_share", graph.share(precision), ">", 0.0)]
        failed = [str(check) for check in (*checks, *found.whole.checks) if not check.passed]
        if failed:  # so that one graph is on the disk at a time
            shutil.rmtree(graph.path.parent)

        def agreement(case: str) -> tuple[bool, float]:
            measures = found.cases[case].outputs.values()
            return found.cases[case].passed, min(m.get("worst_row_snr_db", 0) for m in measures)

        return {
            "passed": not failed,
            "failure": min(failed[:1], default=""),
            "checks": [check.describe() for check in (*checks, *found.whole.checks)],
            "snr_db": min((m["snr_db"] for m in found.whole.outputs.values()), default=None),
            "worst_cases": sorted(found.cases, key=agreement)[:_FEEDS_FOR_RANKING],
        }

    def _examined(
        self, graph: Graph, options: RunOptions, judge: Judge | None = None
    ) -> Examination:
        """With another `judge`, only as far as the gates that need no noise."""
        noises = (False,) if judge else (False, True)
        judge = (judge or self._judge).for_graph(graph.outputs)
        work = Workload(graph, judge.reference)
        with CheckLoop(self._step, graph, options, keep=False) as loop:
            for noise in noises:
                found = examine(loop, judge, work, noise=noise, with_controls=False)
                if judge.limits.max_drop:
                    found.add_scores(judge)
                if not noise:
                    found.whole.checks = [c for c in found.whole.checks if c.name in _OF_THE_TASK]
                if not found.whole.passed:
                    break
        return found

    def costs_too_much(self, path: Path, judge: Judge) -> bool:
        """On other cases. Where runs are quick, this spares a candidate that fails its proof."""
        if self.baseline["latency_ms"] is None:
            return False

        def fails() -> bool:
            return not self._examined(read_graph(path), self._job.options, judge).whole.passed

        cases = self._step.input(judge.reference.path)
        return bool(self._stored([path.parent.name, cases, vars(judge.limits)], fails))

    def built(self, trial: Trial) -> Path:
        """Its graph, under cache/."""
        recipe, names = trial["recipe"], trial["float_layers"]
        key = content_key(search=self._key, recipe=recipe, layers=names, code=code_key())
        folder = self._step.root / "cache" / "quantize" / key[:20]

        def write_into(empty: Path) -> None:
            is_onnx = self._graph.format == "onnx"
            kept = [self._layers[n] if is_onnx else Layer(n, (n,), 0, None) for n in names]
            with chatter_to(self._log):
                target = empty / self._job.output.name
                self._recipes[recipe](self._graph.path, target, kept, lambda: self._moments)

        if folder not in self._folders or not folder.is_dir():
            self._folders.add(kept_folder(folder, write_into))
        return folder / self._job.output.name

    def remove_all_but(self, kept: Collection[Path]) -> None:
        for folder in self._folders - {path.parent for path in kept}:
            shutil.rmtree(folder, ignore_errors=True)

    def _with_cost(self, trial: Trial) -> Trial:
        what = ["cost", trial["recipe"], trial["float_layers"], self.baseline]
        trial |= self._stored(what, lambda: self._cost(read_graph(self.built(trial))))
        return trial

    def _cost(self, graph: Graph) -> Trial:
        log = self._step.log("cost.runtime.log")
        return measure_cost(
            graph, self._job.timed_on or self._judge.reference, self._job.options, log
        )

    @cached_property
    def _moments(self) -> Arrays:
        """From every other case, so that the rest measure a rounding not fitted to them."""
        feeds = map(self._feed, self._judge.reference.cases[1::2])
        work, log = self._step.root / "cache", self._log.with_suffix(".runtime.log")
        return input_moments(self._graph.path, feeds, self._here, work, log)

    def _feed(self, case: str) -> Arrays:
        return feed_for(self._graph, self._judge.reference, case)


def _leanest_first(trials: list[Trial]) -> list[Trial]:
    """Those within the noise of the leanest keep their order."""
    least = min((trial["peak_memory_bytes"] or 0 for trial in trials), default=0)
    return sorted(trials, key=lambda t: max((t["peak_memory_bytes"] or 0) - least, _MEMORY_NOISE))
