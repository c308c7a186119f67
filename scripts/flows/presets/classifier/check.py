"""Check one variant in a classifier's folder. It needs only numpy and onnxruntime."""

import platform
from contextlib import suppress
from functools import cache
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.check import graph_check
from edgeproof.check.next_command import locate_command
from edgeproof.compare.cases import OutputOptions
from edgeproof.compare.limits import CLASSIFIER
from edgeproof.compare.noise import Rounding
from edgeproof.compare.reference import Reference
from edgeproof.console import chatter_to
from edgeproof.errors import GateFailure, StepError, require
from edgeproof.graphs import Graph
from edgeproof.recording.recorder import Recorder
from edgeproof.running.loop import open_graph
from edgeproof.running.references import open_reference
from edgeproof.running.workers import Schedule
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.store import refuse_repeated_ids
from edgeproof.storage.strict_json import field
from flows.presets.classifier.folder import GRAPH_NAMES, Folder
from flows.sources import checkpoints

THREADS = 4
_RECORD_AGAIN = "Restore it, or record the reference again with `make onnx-check`."
_LIMITATIONS = (
    "A pass shows agreement with PyTorch on these samples, on this CPU, with the runtime's default "
    "options. It shows neither task accuracy, nor speed, nor results on other hardware."
)


def check_variant(
    step: Step,
    folder: Folder,
    variant: str,
    options: RunOptions,
    schedule: Schedule,
    fp16_on_cpu: bool,
) -> None:
    limits, path = CLASSIFIER[variant], folder.graph(variant)
    step.subject = {"model": folder.root.resolve().name, "precision": variant}
    step.closing_fields = lambda step: {"passed": step.verdict == "pass"}
    step.fields.update(
        variant=variant,
        model=path.relative_to(folder.root).as_posix(),
        acceptance_probability_tolerance=limits.max_probability_difference,
        limitations=_LIMITATIONS,
        provider=options.provider,
        threads=options.threads,
    )
    found = ", ".join(name for name in GRAPH_NAMES if folder.graph(name).is_file()) or "none"
    remedy = f"Variants found: {found}. Check --root, or build it with `make onnx-check`."
    step.fields["model_sha256"] = step.input(path, remedy).sha256
    shapes = _read_index(step, folder)

    graph = open_graph(step, path)
    logits = _logits_name(graph)
    outputs = OutputOptions(logits=[logits], rename={logits: "logits"})
    reference = open_reference(step, folder.reference, graph, outputs)
    if reference.stated_meaning(logits).get("kind") == "values":  # a regression has no labels
        outputs = OutputOptions(rename=outputs.rename)
    rerun_in_float64(step, reference, logits)
    _require_same_cases(folder, shapes, reference)
    baseline = None if variant == "fp32" else folder.graph("fp32")
    step.next_on_failure = locate_command(graph, folder.reference, variant, outputs, baseline)
    checked = graph_check.check_graph(
        step, graph, reference, limits, options, schedule, outputs, fp16_on_cpu
    )

    done = {case["id"]: case for case in checked.cases}
    cases = [_case_fields(done[name], shapes[name], logits) for name in shapes if name in done]
    step.fields.update(_totals(cases), cases=cases)
    step.fields.update(
        onnxruntime=next(iter(step.env["packages"].values())),
        platform={
            "os": platform.system(),
            "version": platform.release(),
            "machine": platform.machine(),
        },
        load_seconds=checked.sessions[-1]["load_seconds"] if checked.sessions else None,
    )
    step.notes.append(f"{step.fields['samples']} samples were compared; others may differ more.")


def rerun_in_float64(step: Step, reference: Reference, logits: str) -> None:
    """Where PyTorch and the model are at hand, they can say how far their own rounding goes."""

    @cache
    def recorder() -> Any:
        from flows.presets.classifier.export import Classifier

        model = Classifier(checkpoints.resolve(step.subject["model_source"]), step.log())
        return Recorder(model.module, meanings=model.meanings)

    def rounding(case: str) -> dict[str, Rounding]:
        with suppress(StepError, KeyError), chatter_to(step.log()):
            torch, inputs = require("torch", "torch"), reference.inputs(case)
            given = {name: torch.tensor(values) for name, values in inputs.items()}
            return {logits: recorder().rounding(given, *recorder().run(given))["logits"]}
        return {}

    if "model_source" in step.subject:
        reference.float64_runner = rounding


def _read_index(step: Step, folder: Folder) -> dict[str, list[Any]]:
    """Confirm the recorded hashes. Returns each listed case's shape."""
    step.input(folder.index, _RECORD_AGAIN)
    index = strict_json.read(folder.index)
    hashed = {"reference_npz_sha256": folder.reference, "fixtures_sha256": folder.fixtures}
    for key, path in hashed.items():
        recorded = field(index, key, str, folder.index).strip().lower()
        step.fields[key] = actual = step.input(path, _RECORD_AGAIN).sha256
        step.checks.append(Check(key, actual == recorded, "==", True, path.name))
        if actual != recorded:
            raise GateFailure(
                f"{path} no longer matches its hash in {folder.index.name}. {_RECORD_AGAIN}"
            )
    with suppress(StepError):  # only our own folders name their model
        step.subject["model"] = field(index, "model", str, folder.index)
        step.subject["model_source"] = (
            f"{index['model']}@{field(index, 'revision', str, folder.index)}"
        )
    listed = []
    for place, case in enumerate(field(index, "cases", list, folder.index), 1):
        where = f"{folder.index}, case {place}"
        shape = field(case, "shape", list, where)
        numbered = type(case.get("id")) is int
        listed.append((str(case["id"]) if numbered else field(case, "id", str, where), shape))
    if not listed:
        raise StepError(f"{folder.index} lists no cases. {_RECORD_AGAIN}")
    refuse_repeated_ids((name for name, _ in listed), folder.index)
    return dict(listed)


def _logits_name(graph: Graph) -> str:
    if "logits" in graph.outputs:
        return "logits"
    if len(graph.outputs) != 1:
        raise StepError(
            f"{graph.path} has no output named logits (found: {', '.join(graph.outputs)}). "
            "Name it so, or use `make check`."
        )
    return next(iter(graph.outputs))


def _require_same_cases(folder: Folder, listed: dict[str, Any], reference: Reference) -> None:
    for lacking, having, names in (
        (folder.reference, folder.index, listed.keys() - set(reference.cases)),
        (folder.index, folder.reference, set(reference.cases) - listed.keys()),
    ):
        if names:
            raise StepError(
                f"{lacking} lacks {len(names)} of the cases in {having.name}: "
                f"{', '.join(sorted(names)[:8])}. {_RECORD_AGAIN}"
            )


def _case_fields(case: dict[str, Any], shape: list[Any], logits: str) -> dict[str, Any]:
    """A measure is null where the logits had a wrong shape or type, or were not finite."""
    measures = case["outputs"][logits]
    samples, flips = measures.get("samples"), measures.get("argmax_disagreements")
    return {
        "id": case["id"],
        "shape": shape,
        "samples": samples,
        "argmax_agreements": samples and samples - flips,
        "max_absolute_logit_difference": measures.get("max_abs_difference"),
        "max_absolute_probability_difference": measures.get("probability_difference"),
        "single_run_seconds": case["seconds"],
    }


def _totals(cases: list[dict[str, Any]]) -> dict[str, Any]:
    measured = [case for case in cases if case["samples"]]
    samples = sum(case["samples"] for case in measured)
    worst = disagreements = None
    if measured and len(measured) == len(cases):  # else the others' figures would flatter
        worst = max(case["max_absolute_probability_difference"] for case in cases)
        disagreements = samples - sum(case["argmax_agreements"] for case in cases)
    return {
        "samples": samples,
        "max_absolute_probability_difference": worst,
        "argmax_disagreements": disagreements,
    }
