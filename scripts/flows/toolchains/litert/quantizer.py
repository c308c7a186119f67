"""Which recipes suit a LiteRT graph, and which of its layers they harm most."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from edgeproof.backends.options import RunOptions
from edgeproof.console import chatter_to
from edgeproof.graphs import Graph
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from flows.toolchains.litert import litert_export
from flows.toolchains.litert.calibration import calibrate
from flows.toolchains.litert.layer_ranking import ranked_layers
from flows.toolchains.litert.static import STATIC_RECIPES
from flows.toolchains.protocol import Calibration, Quantizer
from flows.toolchains.rounding.ranges import Seen


class LiteRTQuantizer(Quantizer):
    def __init__(
        self, step: Step, graph: Graph, variant: str, calibration: Calibration, threads: int
    ) -> None:
        self._step, self._graph, self._variant = step, graph, variant
        self._calibration, self._threads = calibration, threads
        self._static = STATIC_RECIPES.get(variant, {})

    def usual_recipes(self, goal: str, for_npu: bool) -> list[str]:
        if self._static and (for_npu or self._variant == "a16w8"):
            return list(self._static)
        return list(litert_export.RECIPES[self._variant])

    def write(self, recipe: str, target: Path, float_layers: Sequence[str]) -> None:
        if static := self._static.get(recipe):
            static.write(self._graph, target, float_layers, self._seen, self._calibration)
        else:
            litert_export.quantize(recipe, self._graph.path, target, float_layers)

    def most_harmful_layers(
        self, quantized: Callable[[], Path], feeds: Sequence[Arrays]
    ) -> list[str]:
        with chatter_to(self._step.log()):
            return ranked_layers(self._graph, feeds, "int4" if self._variant == "int4" else "int8")

    def prepare_for_proof(self, quantized: Path, originals: Sequence[Path]) -> None:
        """Its recipes only round."""

    @cached_property
    def _seen(self) -> dict[int, Seen]:
        work, log = self._step.root / "cache", self._step.log().with_suffix(".runtime.log")
        return calibrate(self._graph, self._calibration, RunOptions(self._threads), work, log)
