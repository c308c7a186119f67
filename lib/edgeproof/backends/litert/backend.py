"""LiteRT and its .tflite and .litertlm files, as the rest of edgeproof sees them."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgeproof import machine
from edgeproof.backends.litert.delegation import litert_target
from edgeproof.backends.litert.placement import judge_accelerator, judge_xnnpack
from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import CPU, CPU_PROVIDER
from edgeproof.backends.protocol import Backend, LoadedGraph, OnCpu, SessionFacts
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.graphs.copies import Exposed, Fp16Copy
from edgeproof.graphs.kv_cache import Decoder, Layout
from edgeproof.steps.step import Step

if TYPE_CHECKING:
    from edgeproof.graphs.quantized import InFloat, Reading


class LiteRT(Backend):
    name = "litert"
    format = "tflite"
    suffixes = (".tflite", ".litertlm")
    package = "ai-edge-litert"
    module = "ai_edge_litert"
    emulated_packages = ("numpy", "ai-edge-litert", "flatbuffers", "ml-dtypes", "typing-extensions")
    names_are_unique = False
    ranges_span_tokens = False

    def owns(self, path: Path) -> bool:
        return path.suffix.lower() in self.suffixes

    def is_a_package(self, path: Path) -> bool:
        return path.suffix.lower() == ".litertlm"

    def read(self, path: Path, signature: str | None) -> Graph:
        from edgeproof.backends.litert.reading import read_tflite

        return read_tflite(path, signature)

    def read_decoder(self, path: Path, given: Collection[str]) -> Decoder:
        from edgeproof.backends.litert.decoder_layout import read_layout

        return read_layout(path)

    def target(self, provider: str) -> str:
        return litert_target(provider)

    def fit(self, options: RunOptions) -> RunOptions:
        if self.target(options.provider) == CPU:
            options.refuse_options_of_no_provider()
            options = replace(options, provider=CPU_PROVIDER)
        if options.session_config or options.provider_library or options.device_type:
            raise StepError(
                "session options, --ep-dir and --device-type are ONNX Runtime's. Leave them out."
            )
        return options

    def identity(self, options: RunOptions) -> dict[str, Any]:
        version = machine.package_version(self.package)
        return {"runtime": self.package, "version": version, **options.hashes_of_named_files()}

    def load(self, graph: Graph, options: RunOptions, log: Path) -> LoadedGraph:
        from edgeproof.backends.decoding import DecodingGraph
        from edgeproof.backends.engines import EngineGraph
        from edgeproof.backends.litert.engine import LiteRTLM

        if options.engine:  # it brings a runtime of its own
            return EngineGraph(LiteRTLM(graph.path, options.threads))
        if options.replays:
            from edgeproof.backends.litert.replay import LiteRTReplay

            plain = replace(options, replays="", weights_in_place=bool(graph.other_signatures))
            return LiteRTReplay(
                graph, lambda copy: self.load(copy, plain, log), options.replays_step_too
            )
        if _needs_interpreter(graph, options) and not options.decoder:
            from edgeproof.backends.litert.interpreted import InterpretedGraph

            return InterpretedGraph(graph, options, log)
        from edgeproof.backends.litert.compiled import CompiledGraph
        from edgeproof.backends.litert.stepper import LiteRTStepper

        if options.decoder:
            return DecodingGraph(LiteRTStepper(graph, options, log, Layout.of(options.decoder)))
        return CompiledGraph(graph, options, log)

    def judge_placement(
        self, step: Step, options: RunOptions, sessions: Sequence[SessionFacts], on_cpu: OnCpu
    ) -> None:
        if options.on_cpu:
            judge_xnnpack(step, sessions, required=False)
            if given_back := next((facts.get("given_back") for facts in sessions), None):
                step.notes.append(
                    f"No operator computes {', '.join(given_back)}, so the graph ran on LiteRT's "
                    "Interpreter. Ship it with that: CompiledModel may leave such an output "
                    "unwritten."
                )
        else:
            judge_accelerator(step, self.target(options.provider), sessions)

    def in_float(
        self, graph: Graph, reading: "Reading | None" = None, fp32_weights: Collection[str] = ()
    ) -> list["InFloat"]:
        from edgeproof.backends.litert.in_float import TfliteInFloat

        return [TfliteInFloat(graph, reading, fp32_weights)]

    def inexact_operators(self, graph: Graph) -> "Reading":
        from edgeproof.graphs.quantized import Reading

        return Reading(exact_functions="GELU" in graph.operators)

    def left_in_float(self, graph: Graph) -> list[str]:
        from edgeproof.backends.litert.editing import TfliteEditor

        return TfliteEditor(graph).operators_on_floats()

    def expose(self, graph: Graph, folder: Path) -> Exposed:
        from edgeproof.backends.litert.exposing import expose

        return expose(graph, folder)

    def fp16_copy(self, graph: Graph, root: Path) -> Fp16Copy | None:
        return None


def _needs_interpreter(graph: Graph, options: RunOptions) -> bool:
    """CompiledModel cannot reset a graph's state, sizes its outputs before the run, and leaves an
    output unwritten that is also an input."""
    if options.on_cpu and graph.outputs_given_back:
        return True
    sized_by_values = {"NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "UNIQUE", "WHERE"}
    dynamic = any("?" in (tensor.shape or ()) for tensor in graph.outputs.values())
    return graph.stateful or dynamic or not sized_by_values.isdisjoint(graph.operators)
