"""torch.onnx, onnxruntime's tools and our own recipes, as the flows see them."""

from collections.abc import Collection, Sequence
from pathlib import Path

from edgeproof.backends.options import RunOptions
from edgeproof.errors import require
from edgeproof.graphs import Graph
from edgeproof.recording.recorder import Recorder
from edgeproof.steps.step import Step
from flows.models.parts import Part
from flows.toolchains.example_code import part_of
from flows.toolchains.onnx import fp16, onnx_export
from flows.toolchains.protocol import Calibration, DecoderExporter, Quantizer, Toolchain

_EXAMPLES = Path(__file__).with_name("examples")


class OnnxToolchain(Toolchain):
    fixes_shapes = makes_integer_only = False
    compares_with_a_baseline = True
    recipes_for_two_graphs = ("mixed", "nbits8-32", "nbits8-exact")

    @property
    def decoders(self) -> DecoderExporter:
        from flows.toolchains.onnx.decoder_export import GenAIExporter

        return GenAIExporter()

    def export(self, part: Part, path: Path, **settings: bool) -> None:
        example = part.feeds.example
        _, outputs = Recorder(part.module).run(example)
        axes = onnx_export.varying_axes(part.feeds)
        onnx_export.export(part.module, example, list(outputs), axes, path, **settings)

    def write_fp16(
        self, step: Step, source: Path, target: Path, references: Sequence[Path], threads: int
    ) -> list[str]:
        return fp16.write_fp16(step, source, target, references, RunOptions(threads))

    def code_to_load(self, signature: str | None) -> str:
        return part_of(_EXAMPLES / "load.py")

    def code_to_generate(
        self, files: Collection[str], graph: str, context: int, chats: bool
    ) -> str:
        if "tokenizer.json" not in files:
            return ""
        return part_of(_EXAMPLES / "generate.py", CONTEXT=context, CHATS=chats)

    def recipe_names(self, variant: str) -> list[str]:
        require("onnx_ir", "onnx-tools")
        from flows.toolchains.onnx.quantizer import recipes_for
        from flows.toolchains.onnx.recipes.static import Static

        return list(recipes_for(variant, Static(Calibration([], lambda case: {}))))

    def quantizer(
        self, step: Step, graph: Graph, variant: str, calibration: Calibration, threads: int
    ) -> Quantizer:
        require("onnx_ir", "onnx-tools")
        from flows.toolchains.onnx.quantizer import OnnxQuantizer

        return OnnxQuantizer(step, graph, variant, calibration, threads)
