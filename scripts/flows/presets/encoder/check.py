"""Export an encoder unless that is done, gate its parity on the CPU, and fill in the report."""

from pathlib import Path
from typing import Any

from edgeproof import machine
from edgeproof.backends.options import RunOptions
from edgeproof.check import graph_check
from edgeproof.compare.cases import OutputOptions
from edgeproof.compare.limits import ENCODER
from edgeproof.errors import StepError
from edgeproof.running.loop import open_graph
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.folders import Origin
from edgeproof.storage.keys import content_key
from flows.presets.encoder import export
from flows.presets.encoder.models import Encoder
from flows.references import recording
from flows.references.fixtures import open_cases
from flows.sources.earlier import put_older_aside
from flows.toolchains.onnx import onnx_export


def start_report(step: Step) -> None:
    """The keys that are there however early the step stops."""
    step.fields.update({name: machine.package_version(name) for name in ("torch", "onnx")})
    step.fields["onnxruntime"] = machine.onnxruntime_build()[1]
    step.closing_fields = _status


def _status(step: Step) -> dict[str, Any]:
    if step.verdict == "pass":
        return {"status": "passed"}
    return {"status": "failed", "error": step.message, "traceback": step.traceback or ""}


def export_and_check(
    step: Step, given: str, encoder: Encoder, output: Path, fixtures: Path, optimize: bool
) -> None:
    origin = Origin.of_model(given, step.root).id
    step.subject = {"model": encoder.name, "source": origin, "precision": "fp32"}
    weights = [step.input(path).sha256 for path in encoder.weights]
    step.fields.update(
        scope=f"{encoder.name}; fixed shape, fp32; the encoder alone, on the CPU",
        encoder_sha256=weights[0] if len(weights) == 1 else content_key(shards=weights),
        source_sha256={path.name: step.input(path).sha256 for path in encoder.sources},
    )
    for flag, path, suffix in (("--output", output, ".onnx"), ("--fixtures", fixtures, ".npz")):
        if path.suffix.lower() != suffix:
            raise StepError(f"{path} is not a name for {flag}. Give an {suffix} file.")
    key = content_key(
        model=[weights, step.fields["source_sha256"], encoder.variant],
        exporter=recording.libraries(),
        settings=[optimize, str(output), str(fixtures)],
    )

    put_older_aside(step, given, set(weights))
    step.fields |= step.cached(
        key, lambda: export.build(encoder, output, fixtures, optimize, step.log())
    )
    _check_parity(step, output, fixtures)


def _check_parity(step: Step, output: Path, fixtures: Path) -> None:
    graph = open_graph(step, output)
    reference = open_cases(step, fixtures, graph, OutputOptions())
    base = step.report.parent if step.report else step.root
    graph_file, *weight_files = (step.input(path).describe(base) for path in graph.files)
    step.fields.update(
        input_dtype=graph.inputs["pixels"].dtype,
        opset=graph.opset["ai.onnx"],
        fixtures=step.input(fixtures).describe(base),
        artifact={"onnx": graph_file, "external_data": weight_files},
        node_op_types=sorted(graph.operators),
    )
    # The exporter keeps its own opset, with only a warning, where it cannot convert.
    step.checks.append(Check("opset", graph.opset["ai.onnx"], "==", onnx_export.OPSET))
    options = RunOptions(machine.default_threads(4))
    checked = graph_check.check_graph(
        step, graph, reference, ENCODER, options, outputs=OutputOptions(logits=[])
    )
    parity = step.fields["cpu_parity"] = {}
    for case in checked.cases:
        measures = case["outputs"]["latent"]
        error = measures.get("relative_l2")
        parity[case["id"]] = {"max_abs": measures.get("max_abs_difference"), "relative_l2": error}
        step.checks.append(Check(f"relative_l2_{case['id']}", error, "<=", ENCODER.max_relative_l2))
