"""Which recipes suit an ONNX graph, and which of its layers they harm most."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import read_graph
from edgeproof.graphs import Graph
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from flows.toolchains.onnx.ranking.suspects import rank_nodes
from flows.toolchains.onnx.recipes import by_size, kernels, layers
from flows.toolchains.onnx.recipes.by_size import Recipe
from flows.toolchains.onnx.recipes.moments import input_moments
from flows.toolchains.onnx.recipes.static import Static
from flows.toolchains.onnx.tuning_note import note_tuned
from flows.toolchains.protocol import Calibration, Quantizer


def recipes_for(variant: str, static: Static) -> dict[str, Recipe]:
    if variant == "a16w8":
        return static.for_npu(variant)
    recipes: dict[str, Recipe] = dict(kernels.KERNELS[variant])
    if variant == "int8":
        recipes |= {**by_size.RECIPES, **static.for_cpu(), **static.for_npu(variant)}
    return recipes


class OnnxQuantizer(Quantizer):
    def __init__(
        self, step: Step, graph: Graph, variant: str, calibration: Calibration, threads: int
    ) -> None:
        self._step, self._graph, self._variant = step, graph, variant
        self._calibration, self._threads = calibration, threads
        self._static = Static(calibration)

    def usual_recipes(self, goal: str, for_npu: bool) -> list[str]:
        variant, operators = self._variant, self._graph.operators
        if variant == "a16w8" or (variant == "int8" and for_npu):
            return list(self._static.for_npu(variant))
        of_kernels = list(kernels.KERNELS[variant])
        if variant != "int8":
            return of_kernels
        if goal == "size":
            return list(by_size.RECIPES)
        if operators.get("Conv", 0) > operators.get("MatMul", 0):
            return list(self._static.for_cpu())
        if "LSTM" in operators:
            # `smooth` has the kernel of `dynamic` and is more exact, but leaves an LSTM in float.
            return ["dynamic", *of_kernels]
        return of_kernels

    def write(self, recipe: str, target: Path, float_layers: Sequence[str]) -> None:
        kept = [self._layers[name] for name in float_layers]
        write = recipes_for(self._variant, self._static)[recipe]
        write(self._graph.path, target, kept, lambda: self._moments)

    def most_harmful_layers(
        self, quantized: Callable[[], Path], feeds: Sequence[Arrays]
    ) -> list[str]:
        if len(self._layers) < 2:
            return []
        suspects = rank_nodes(quantized(), self._graph.path, feeds, self._step.log().parent)
        owners = {node: name for name, layer in self._layers.items() for node in layer.nodes}
        blamed = [owners.get(s.baseline_name or "") or owners.get(s.name) for s in suspects]
        return list(dict.fromkeys([*filter(None, blamed), *self._layers]))

    def prepare_for_proof(self, quantized: Path, originals: Sequence[Path]) -> None:
        note_tuned(self._step.root, read_graph(quantized), originals)

    @cached_property
    def _layers(self) -> dict[str, layers.Layer]:
        return {layer.weight: layer for layer in layers.find_layers(layers.load(self._graph.path))}

    @cached_property
    def _moments(self) -> Arrays:
        """From every other case, so that the rest measure a rounding not fitted to them."""
        feeds = map(self._calibration.feed, self._calibration.cases[1::2])
        work, log = self._step.root / "cache", self._step.log().with_suffix(".runtime.log")
        return input_moments(self._graph.path, feeds, RunOptions(self._threads), work, log)
