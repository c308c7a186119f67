"""Export a language model with the exporter that its runtime's makers ship."""

import shutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from edgeproof import machine
from edgeproof.console import chatter_to, say
from edgeproof.errors import StepError, first_line, missing_extra
from edgeproof.graphs import read_graph
from edgeproof.graphs.kv_cache import read_decoder
from edgeproof.kit import SCRIPTS
from edgeproof.proof.restoring import note_tuned
from edgeproof.running.children import child_process
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.files import atomic_folder, atomic_path, exclusive
from edgeproof.storage.keys import content_key
from edgeproof.storage.recipes import RecipeRecord
from flows.decode.reference import FITTED
from flows.inputs.texts import Text
from flows.sources import checkpoints
from flows.toolchains.litert import decoder_export
from flows.toolchains.onnx import int4
from flows.toolchains.rounding import tuning

PRECISIONS = tuple(decoder_export.RECIPES)
GRAPH_NAMES = {"litert": "model.litertlm", "onnx": "model.onnx"}
_EXPORTERS = {
    "litert": ("litert-torch", "litert-lm-builder", "ai-edge-quantizer"),
    "onnx": ("onnxruntime-genai", "onnxruntime"),
}
_OUR_INT4 = "int4 with error feedback"
_MARK = ".edgeproof"  # in a folder that an export made, and so may replace


def export_decode(
    step: Step,
    model: str,
    runtime: str,
    precision: str,
    length: int,
    folder: Path,
    records: Sequence[Text] = (),
) -> None:
    """int4 is tuned on some of the `records`, beside the model's own samples."""
    records = records[FITTED] if precision == "int4" else []
    source = checkpoints.resolve(model, step.root)
    step.subject = source.subject(step, precision=precision)
    source.refuse_own_code()
    source.take_folder(step)
    slots = min(length, source.config.positions or length) if runtime == "litert" else None
    graph = folder / GRAPH_NAMES[runtime]
    packages = {
        name: machine.package_version(name)
        for name in (*_EXPORTERS[runtime], "torch", "transformers")
    }
    key = content_key(
        model=source.hashes(step),
        settings=[runtime, precision, slots, str(folder)],
        packages=packages,
        records=[(record.text, record.messages) for record in records],
    )
    if (
        runtime == "onnx"
        and folder.exists()
        and any(folder.iterdir())
        and not (folder / _MARK).exists()
    ):
        raise StepError(f"{folder} holds other files, and is left as it is. Give a new folder.")
    step.hold(exclusive(folder.resolve()))

    def build() -> tuple[list[Path], None]:
        say(f"exporting {source.name} with {_EXPORTERS[runtime][0]}; its output is in {step.log()}")
        try:
            if slots:
                with chatter_to(step.log()), atomic_path(graph) as partial:
                    decoder_export.export(
                        source, precision, slots, partial, step.scratch(), records
                    )
            else:
                _export_onnx(step, source, precision, folder, records)
        except (StepError, OSError):
            raise
        except Exception as error:  # an exporter raises anything from AssertionError up
            raise StepError(
                f"{_EXPORTERS[runtime][0]} does not export {source.name} ({first_line(error)}). "
                f"See {step.log()}, or try the other RUNTIME."
            ) from error
        return list(read_decoder(graph).files), None

    step.cached(key, build)
    if precision != "fp32":
        hashes = [step.output(file).sha256 for file in read_decoder(graph).graph.files]
        RecipeRecord(_recipe(source, runtime, precision), None).write(step.root, hashes)
    step.fields.update(graph=graph, runtime=runtime, precision=precision, slots=slots)
    step.env["packages"] = packages
    # A builder keeps float weights, with no word, where their sizes do not suit its blocks.
    step.checks.append(Check(f"{precision}_weight_share", _share(graph, precision), ">", 0.0))
    step.notes.append("The graph has not run yet; check_decode.py qualifies it.")


def _recipe(source: checkpoints.Source, runtime: str, precision: str) -> str:
    if runtime == "litert":
        return decoder_export.RECIPES[precision] or _OUR_INT4
    return _OUR_INT4 if _is_ours(source, precision) else f"onnxruntime-genai's {precision}"


def _is_ours(source: checkpoints.Source, precision: str) -> bool:
    """The builder packs experts into an operator of their own, and only if it quantizes them."""
    return precision == "int4" and not source.config.size("num_experts", "num_local_experts")


def _share(path: Path, precision: str) -> float:
    return read_decoder(path).graph.share(precision)


def _export_onnx(
    step: Step, source: checkpoints.Source, precision: str, folder: Path, records: Sequence[Text]
) -> None:
    if not find_spec("onnxruntime_genai"):
        raise missing_extra("onnxruntime-genai", "onnx-decode")
    is_ours = _is_ours(source, precision)
    with atomic_folder(folder) as partial:
        _build_with_genai(step, source, "fp32" if is_ours else precision, partial)
        if is_ours:
            floats, graph = step.scratch(), partial / GRAPH_NAMES["onnx"]
            for file in read_graph(graph).files:
                shutil.move(file, floats / file.name)
            with chatter_to(step.log()):
                tuned = tuning.tune(source, records, int4.STORAGE)
                int4.write(floats / graph.name, graph, tuned)
            note_tuned(step.root, read_graph(graph), source.weight_files)
        (partial / _MARK).touch()


def _build_with_genai(step: Step, source: checkpoints.Source, precision: str, folder: Path) -> None:
    (log := step.log()).parent.mkdir(parents=True, exist_ok=True)
    flags = ["-i", source.folder, "-o", folder, "-p", precision, "-e", "cpu", "-c", step.scratch()]
    command = [sys.executable, SCRIPTS / "flows/toolchains/onnx/genai_builder.py", *flags]
    with (
        log.open("wb") as stream,
        child_process(list(map(str, command)), stdout=stream, stderr=stream) as builder,
    ):
        code = builder.wait()
    if code:
        lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
        raise RuntimeError(lines[-1] if lines else "it stopped")
