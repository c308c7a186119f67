"""Try recipes from the smallest up, then keep the fewest layers in float, until the gates hold.

Nothing here knows of the held-out cases.
"""

import shutil
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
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
from flows.onnx_tools.ranking import rank_nodes
from flows.quantize import feedback, layers
from flows.quantize.layers import Layer
from flows.quantize.recipes import RECIPES

_FEEDS_FOR_RANKING = 3
_MOST_PRUNED = 12

Trial = dict[str, Any]


class Search:
    """`judge` holds the search cases, and the limits with their headroom."""

    def __init__(
        self, step: Step, graph: Graph, judge: Judge, options: RunOptions, candidate: Path
    ) -> None:
        self._step, self._graph, self._judge, self._options = step, graph, judge, options
        self._source, self._candidate, self._log = graph.path, candidate, step.log()
        self._worst_cases: list[str] = []  # of the latest candidate
        self.trials: list[Trial] = []

    def run(self) -> Trial | None:
        """The trial that is chosen, whose graph is left at `candidate`; None if nothing holds."""
        found = layers.find_layers(layers.load(self._source))
        if not found:
            raise StepError(
                f"{self._source} has no float32 weight of a matrix product, convolution or table. "
                "Give the fp32 graph."
            )
        for recipe in RECIPES:
            if self._holds(recipe, ()):
                return self.trials[-1]
        if failed := [check for check in self._measure(self._graph) if not check.passed]:
            raise StepError(
                f"{self._source} itself misses the search's gates: {failed[0]}. "
                "Fix the export or the reference first; `make check` compares them."
            )
        finest = list(RECIPES)[-1]
        if "error" in self.trials[-1] or not (kept := self._fewest_in_float(finest, found)):
            return None
        if self.trials[-1]["float_layers"] != [layer.weight for layer in kept]:
            self._holds(finest, kept)
        return self.trials[-1]

    def _fewest_in_float(self, recipe: str, found: list[Layer]) -> list[Layer] | None:
        if len(found) == 1:
            return None
        ranked = self._ranked(found)
        counts = range(1, len(ranked))  # with every layer in float, nothing would be quantized
        place = bisect_left(counts, True, key=lambda count: self._holds(recipe, ranked[:count]))
        if place == len(counts):
            return None
        kept = ranked[: counts[place]]
        # The ranking is by average error and the gates are on the worst, so some may be idle.
        for layer in kept[-2::-1][:_MOST_PRUNED]:
            if self._holds(recipe, fewer := [other for other in kept if other != layer]):
                kept = fewer
        return kept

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
        shutil.rmtree(self._candidate.parent, ignore_errors=True)
        try:
            with chatter_to(self._log):
                RECIPES[recipe](self._source, self._candidate, in_float, lambda: self._moments)
            graph = read_graph(self._candidate)
            trial["bytes"] = sum(file.stat().st_size for file in graph.files)
            checks = [Check("int8_weight_share", graph.share("int8"), ">", 0.0)]
            checks += self._measure(graph)
        except StepError as error:
            trial.update(passed=False, error=str(error))
            say(f"{label}: unusable: {error}")
        else:
            failed = [check for check in checks if not check.passed]
            trial.update(passed=not failed, checks=[check.describe() for check in checks])
            say(f"{label}, {trial['bytes'] / 1e6:.1f} MB: {failed[0] if failed else 'holds'}")
        self.trials.append(trial)
        return bool(trial["passed"])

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
