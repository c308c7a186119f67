"""litert-torch and ai-edge-quantizer, as the flows see them."""

from collections.abc import Collection, Sequence
from pathlib import Path

from edgeproof.console import chatter_to
from edgeproof.graphs import Graph
from edgeproof.steps.step import Step
from flows.models.parts import Part
from flows.toolchains.example_code import part_of
from flows.toolchains.litert import litert_export
from flows.toolchains.protocol import Calibration, DecoderExporter, Quantizer, Toolchain

_EXAMPLES = Path(__file__).with_name("examples")


class LiteRTToolchain(Toolchain):
    fixes_shapes = makes_integer_only = True
    compares_with_a_baseline = False
    recipes_for_two_graphs = ()

    @property
    def decoders(self) -> DecoderExporter:
        from flows.toolchains.litert.decoder_export import LiteRTLMExporter

        return LiteRTLMExporter()

    def export(self, part: Part, path: Path, **settings: bool) -> None:
        litert_export.export(part.module, part.feeds.example, path)

    def write_fp16(
        self, step: Step, source: Path, target: Path, references: Sequence[Path], threads: int
    ) -> list[str]:
        """Only its weights are narrowed, so nothing can overflow."""
        with chatter_to(step.log()):
            litert_export.quantize("fp16", source, target)
        return []

    def code_to_load(self, signature: str | None) -> str:
        return part_of(_EXAMPLES / "load.py", SIGNATURE=signature)

    def code_to_generate(
        self, files: Collection[str], graph: str, context: int, chats: bool
    ) -> str:
        return part_of(_EXAMPLES / "generate.py", PACKAGE=graph, CONTEXT=context, CHATS=chats)

    def recipe_names(self, variant: str) -> list[str]:
        from flows.toolchains.litert.static import STATIC_RECIPES

        return [*litert_export.RECIPES.get(variant, ()), *STATIC_RECIPES.get(variant, ())]

    def quantizer(
        self, step: Step, graph: Graph, variant: str, calibration: Calibration, threads: int
    ) -> Quantizer:
        from flows.toolchains.litert.quantizer import LiteRTQuantizer

        return LiteRTQuantizer(step, graph, variant, calibration, threads)
