"""ONNX and ONNX Runtime, as the rest of edgeproof sees them."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgeproof.backends.onnx.decoder_layout import read_layout
from edgeproof.backends.onnx.fp16_copy import RoundedCopy, has_fp16
from edgeproof.backends.onnx.identity import onnx_identity
from edgeproof.backends.onnx.placement import judge_provider
from edgeproof.backends.onnx.reading import read_onnx
from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import short_name
from edgeproof.backends.protocol import Backend, LoadedGraph, OnCpu, SessionFacts
from edgeproof.graphs import Graph
from edgeproof.graphs.copies import Exposed, Fp16Copy
from edgeproof.graphs.kv_cache import Decoder, Layout
from edgeproof.steps.step import Step

if TYPE_CHECKING:
    from edgeproof.graphs.quantized import InFloat, Reading


class Onnx(Backend):
    name = format = "onnx"
    suffixes = (".onnx",)
    package = module = "onnxruntime"
    emulated_packages = ("numpy", "onnxruntime")
    names_are_unique = True
    ranges_span_tokens = True

    def owns(self, path: Path) -> bool:
        return path.suffix.lower() in self.suffixes or self.is_a_package(path)

    def is_a_package(self, path: Path) -> bool:
        return path.is_dir()  # of onnxruntime-genai

    def read(self, path: Path, signature: str | None) -> Graph:
        return read_onnx(path)

    def read_decoder(self, path: Path, given: Collection[str]) -> Decoder:
        return read_layout(path, given)

    def target(self, provider: str) -> str:
        return short_name(provider)

    def fit(self, options: RunOptions) -> RunOptions:
        if options.on_cpu:
            options.refuse_options_of_no_provider()
        return options

    def identity(self, options: RunOptions) -> dict[str, Any]:
        return onnx_identity(options)

    def load(self, graph: Graph, options: RunOptions, log: Path) -> LoadedGraph:
        from edgeproof.backends.decoding import DecodingGraph
        from edgeproof.backends.engines import EngineGraph
        from edgeproof.backends.onnx.engine import GenAI

        if options.engine:  # it brings a runtime of its own
            return EngineGraph(GenAI(graph.path, options.threads))
        from edgeproof.backends.onnx.session import OnnxSession
        from edgeproof.backends.onnx.stepper import OnnxStepper

        if options.replays:
            from edgeproof.backends.onnx.replay import OnnxReplay

            return OnnxReplay(graph, options, log)
        if options.decoder:
            return DecodingGraph(OnnxStepper(graph, options, log, Layout.of(options.decoder)))
        return OnnxSession(graph, options, log)

    def judge_placement(
        self, step: Step, options: RunOptions, sessions: Sequence[SessionFacts], on_cpu: OnCpu
    ) -> None:
        judge_provider(step, sessions, on_cpu)

    def in_float(
        self, graph: Graph, reading: "Reading | None" = None, fp32_weights: Collection[str] = ()
    ) -> list["InFloat"]:
        from edgeproof.backends.onnx.in_float import OnnxInFloat
        from edgeproof.graphs.quantized import NotUnderstood

        if graph.is_compiled:
            raise NotUnderstood("it is compiled for a provider", "check the graph it was made from")
        return [OnnxInFloat(path, reading, fp32_weights) for path in graph.files if self.owns(path)]

    def inexact_operators(self, graph: Graph) -> "Reading":
        from edgeproof.backends.onnx.exact_forms import APPROXIMATIONS, LONG_SUMS
        from edgeproof.graphs.quantized import Reading

        held = graph.operators.keys()
        return Reading(not held.isdisjoint(APPROXIMATIONS), not held.isdisjoint(LONG_SUMS))

    def left_in_float(self, graph: Graph) -> list[str]:
        from edgeproof.backends.onnx.lowering import MOVES

        ends = [*graph.inputs.values(), *graph.outputs.values()]
        on_integers = ("Constant", "NhwcMaxPool", "QGemm", "QLinear", *MOVES)
        others = [name for name in graph.operators if not name.startswith(on_integers)]
        return others or ["its inputs or outputs"] * any("float" in end.dtype for end in ends)

    def expose(self, graph: Graph, folder: Path) -> Exposed:
        from edgeproof.backends.onnx.exposing import expose

        return expose(graph, folder)

    def fp16_copy(self, graph: Graph, root: Path) -> Fp16Copy | None:
        return RoundedCopy(graph, root) if has_fp16(graph) else None
