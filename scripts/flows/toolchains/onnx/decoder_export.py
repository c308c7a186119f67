"""Export a language model with onnxruntime-genai's builder, into a package's folder."""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from edgeproof.backends.registry import read_graph
from edgeproof.console import chatter_to
from edgeproof.errors import StepError, missing_extra
from edgeproof.running.children import child_process
from edgeproof.steps.step import Step
from edgeproof.storage.files import atomic_folder
from flows.sources.checkpoints import Source
from flows.toolchains.onnx import int4
from flows.toolchains.onnx.tuning_note import note_tuned
from flows.toolchains.protocol import DecoderExporter, DecoderJob
from flows.toolchains.rounding import tuning

_MARK = ".edgeproof"  # in a folder that an export made, and so may replace


class GenAIExporter(DecoderExporter):
    file_name = "model.onnx"
    packages = ("onnxruntime-genai", "onnxruntime")

    def refuse_folder(self, folder: Path) -> None:
        if folder.exists() and any(folder.iterdir()) and not (folder / _MARK).exists():
            raise StepError(f"{folder} holds other files, and is left as it is. Give a new folder.")

    def export(self, step: Step, job: DecoderJob) -> None:
        if not find_spec("onnxruntime_genai"):
            raise missing_extra("onnxruntime-genai", "onnx-decode")
        with atomic_folder(job.graph.parent) as partial:
            if _is_ours(job.source, job.precision):
                _build_with_genai(step, job.source, "fp32", partial)
                _tune_to_int4(step, job, partial / self.file_name)
            else:
                _build_with_genai(step, job.source, job.precision, partial)
            (partial / _MARK).touch()

    def recipe(self, source: Source, precision: str) -> str:
        return tuning.RECIPE if _is_ours(source, precision) else f"onnxruntime-genai's {precision}"


def _tune_to_int4(step: Step, job: DecoderJob, graph: Path) -> None:
    """The tuned graph takes the place of the float one."""
    floats = step.scratch()
    for file in read_graph(graph).files:
        shutil.move(file, floats / file.name)
    with chatter_to(step.log()):
        int4.write(floats / graph.name, graph, tuning.tune(job.source, job.records, int4.STORAGE))
    note_tuned(step.root, read_graph(graph), job.source.weight_files)


def _is_ours(source: Source, precision: str) -> bool:
    """The builder packs experts into an operator of their own, and only if it quantizes them."""
    return precision == "int4" and not source.config.size("num_experts", "num_local_experts")


def _build_with_genai(step: Step, source: Source, precision: str, folder: Path) -> None:
    (log := step.log()).parent.mkdir(parents=True, exist_ok=True)
    flags = ["-i", source.folder, "-o", folder, "-p", precision, "-e", "cpu", "-c", step.scratch()]
    command = [sys.executable, Path(__file__).with_name("genai_builder.py"), *flags]
    with (
        log.open("wb") as stream,
        child_process(list(map(str, command)), stdout=stream, stderr=stream) as builder,
    ):
        code = builder.wait()
    if code:
        lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
        raise RuntimeError(lines[-1] if lines else "it stopped")
