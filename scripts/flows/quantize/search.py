"""Try the recipes, keep the fewest layers in float if need be, and choose the best at a goal.

Nothing here knows of the held-out cases.
"""

import math
import shutil
from bisect import bisect_left
from collections.abc import Collection, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from edgeproof.compare.gates import Check
from edgeproof.compare.judge import Judge
from edgeproof.console import chatter_to, say
from edgeproof.errors import StepError
from edgeproof.graphs import Graph, read_graph
from edgeproof.running.examine import examine
from edgeproof.running.feeds import feed_for
from edgeproof.running.loop import CheckLoop
from edgeproof.running.workload import Workload
from edgeproof.runtimes.options import RunOptions
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from flows.models import litert_export
from flows.models.cost import GOALS, measure_cost
from flows.onnx_tools.ranking import rank_nodes
from flows.quantize import feedback, kernels, layers
from flows.quantize.layers import Layer
from flows.quantize.litert_layers import ranked_layers
from flows.quantize.recipes import RECIPES, Recipe

_FEEDS_FOR_RANKING = 3
_MOST_PRUNED = 12
_MEMORY_NOISE = 8 << 20  # by which the peak of one graph differs between runs

Trial = dict[str, Any]


def _litert_recipe(
    name: str, source: Path, target: Path, in_float: Collection[Layer], _: object
) -> None:
    litert_export.quantize(name, source, target, [layer.weight for layer in in_float])


class Search:
    """`judge` holds the search cases, and the limits with their headroom."""

    def __init__(
        self,
        step: Step,
        graph: Graph,
        judge: Judge,
        options: RunOptions,
        candidate: Path,
        goal: str,
    ) -> None:
        self._step, self._graph, self._judge, self._options = step, graph, judge, options
        self._source, self._candidate, self._log = graph.path, candidate, step.log()
        self._goal, self._precision = goal, judge.limits.precision
        self._worst_cases: list[str] = []  # of the latest candidate
        self.trials: list[Trial] = []
        self.baseline = self._cost(graph)

    def _known(self) -> tuple[dict[str, Recipe], list[str]]:
        """Every recipe, and those that the goal tries: the last is the most exact."""
        if self._graph.format != "onnx":
            names = litert_export.RECIPES[self._precision]
            return {name: partial(_litert_recipe, name) for name in names}, list(names)
        known = dict(kernels.KERNELS[self._precision])
        if self._precision != "int8":
            return known, list(known)
        tried = list(RECIPES) if self._goal == "size" else ["dynamic", *known]
        operators = self._graph.operators
        if self._goal != "size" and operators.get("Conv", 0) > operators.get("MatMul", 0):
            tried = ["static"]
        feeds = partial(map, self._feed, self._judge.reference.cases)
        return {**known, **RECIPES, "static": partial(kernels.static, feeds)}, tried

    def run(self, named: Sequence[str] = ()) -> Trial | None:
        """The trial that is chosen, whose graph is left at `candidate`; None if nothing holds."""
        self._recipes, tried = self._known()
        if unknown := set(named) - self._recipes.keys():
            raise StepError(
                f"{min(unknown)!r} is no recipe here. Choose of {', '.join(self._recipes)}."
            )
        onnx = self._graph.format == "onnx"
        found = layers.find_layers(layers.load(self._source)) if onnx else []
        if onnx and not found:
            raise StepError(
                f"{self._source} has no float32 weight of a matrix product, convolution or table. "
                "Give the fp32 graph."
            )
        for recipe in (tried := list(named) or tried):
            # Those of `RECIPES` are in the order of their size.
            if self._holds(recipe, ()) and self._goal == "size" and tried == list(RECIPES):
                break
        heavy = self._goal == "size" or bool(named)
        if not self._held(heavy):
            if failed := [check for check in self._measure(self._graph) if not check.passed]:
                raise StepError(
                    f"{self._source} itself misses the search's gates: {failed[0]}. "
                    "Fix the export or the reference first; `make check` compares them."
                )
            # Static quantization rounds between the layers too, so leaving some out gains little.
            if "error" not in self.trials[-1] and tried[-1] != "static":
                if not onnx:
                    feeds = map(self._feed, self._worst_cases)
                    with chatter_to(self._log):
                        found = ranked_layers(self._graph, feeds, self._precision)
                self._fewest_in_float(tried[-1], found)
        return self._best(self._held(heavy), found)

    def _held(self, heavy: bool) -> list[Trial]:
        """With `heavy`, also those that need more memory than the float graph."""
        most = math.inf if heavy else (self.baseline["peak_memory_bytes"] or 0) + _MEMORY_NOISE
        return [t for t in self.trials if t["passed"] and (t["peak_memory_bytes"] or 0) <= most]

    def _best(self, held: list[Trial], found: list[Layer]) -> Trial | None:
        if not held:
            return None
        # Of one recipe, fewer layers in float are better, whatever a timing says by chance.
        fewest = min(len(trial["float_layers"]) for trial in held)
        held = [trial for trial in held if len(trial["float_layers"]) == fewest]
        best = min(held, key=lambda trial: trial[GOALS[self._goal]] or 0)
        if best is not self.trials[-1]:
            self._build(best["recipe"], [x for x in found if x.weight in best["float_layers"]])
        return best

    def _fewest_in_float(self, recipe: str, found: list[Layer]) -> None:
        if len(found) < 2:
            return
        ranked = self._ranked(found) if self._graph.format == "onnx" else found
        counts = range(1, len(ranked))  # with every layer in float, nothing would be quantized
        place = bisect_left(counts, True, key=lambda count: self._holds(recipe, ranked[:count]))
        if place == len(counts):
            return
        kept = ranked[: counts[place]]
        # The ranking is by average error and the gates are on the worst, so some may be idle.
        for layer in kept[-2::-1][: _MOST_PRUNED if self._goal == "size" else _MOST_PRUNED // 3]:
            if self._holds(recipe, fewer := [other for other in kept if other != layer]):
                kept = fewer

    def _ranked(self, found: list[Layer]) -> list[Layer]:
        """The layers of the current candidate, those that harm the output most first."""
        feeds = [self._feed(case) for case in self._worst_cases]
        suspects = rank_nodes(self._candidate, self._source, feeds, self._log.parent)
        owners = {node: layer for layer in found for node in layer.nodes}
        blamed = [owners.get(s.baseline_name or "") or owners.get(s.name) for s in suspects]
        return list(dict.fromkeys([*filter(None, blamed), *found]))

    def _holds(self, recipe: str, in_float: Sequence[Layer]) -> bool:
        trial: Trial = {"recipe": recipe, "float_layers": [layer.weight for layer in in_float]}
        label = recipe + (f" with {len(in_float)} in float" if in_float else "")
        try:
            trial |= self._cost(graph := self._build(recipe, in_float))
            checks = [
                Check(f"{self._precision}_weight_share", graph.share(self._precision), ">", 0.0)
            ]
            checks += self._measure(graph)
        except StepError as error:
            trial.update(passed=False, error=str(error))
            say(f"{label}: unusable: {error}")
        else:
            failed = [check for check in checks if not check.passed]
            trial.update(passed=not failed, checks=[check.describe() for check in checks])
            cost = f"{trial['bytes'] / 1e6:.1f} MB, {trial['latency_ms']:.4g} ms"
            say(f"{label}, {cost}: {failed[0] if failed else 'holds'}")
        self.trials.append(trial)
        return bool(trial["passed"])

    def _build(self, recipe: str, in_float: Sequence[Layer]) -> Graph:
        shutil.rmtree(self._candidate.parent, ignore_errors=True)
        with chatter_to(self._log):
            self._recipes[recipe](self._source, self._candidate, in_float, lambda: self._moments)
        return read_graph(self._candidate)

    def _cost(self, graph: Graph) -> dict[str, Any]:
        log = self._log.with_suffix(".runtime.log")
        return measure_cost(graph, self._judge.reference, self._options, log)

    def _measure(self, graph: Graph) -> list[Check]:
        judge = self._judge.for_graph(graph.outputs)
        with CheckLoop(self._step, graph, self._options, keep=False) as loop:
            found = examine(loop, judge, Workload(graph, judge.reference), with_controls=False)

        def agreement(case: str) -> tuple[bool, float]:
            measures = found.cases[case].outputs.values()
            return found.cases[case].passed, min(m.get("worst_row_snr_db", 0) for m in measures)

        if graph.path == self._candidate:
            self._worst_cases = sorted(found.cases, key=agreement)[:_FEEDS_FOR_RANKING]
        return found.whole.checks

    @cached_property
    def _moments(self) -> Arrays:
        """From every other case, so that the rest measure a rounding not fitted to them."""
        feeds = map(self._feed, self._judge.reference.cases[1::2])
        work, log = self._candidate.parent.parent, self._log.with_suffix(".runtime.log")
        return feedback.input_moments(self._source, feeds, self._options, work, log)

    def _feed(self, case: str) -> Arrays:
        return feed_for(self._graph, self._judge.reference, case)
