"""Bundle a graph whose report passes, under a manifest that says only what the report shows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeproof import bundle
from edgeproof.compare.gates import Check
from edgeproof.compare.precision import CLASSIFIER, FLAGS, Limits
from edgeproof.compare.reference import OutputOptions
from edgeproof.errors import StepError
from edgeproof.flags import PRECISIONS
from edgeproof.graphs import Graph
from edgeproof.running.feeds import feed_for
from edgeproof.running.loop import open_graph
from edgeproof.runtimes.onnx_profile import NPU
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.array_formats import files_of
from edgeproof.storage.arrays import Arrays
from flows.bundle.evidence import Evidence, read_evidence, slug, weight_files
from flows.models.head import gates
from flows.models.head.activations import Activations, HeadWork
from flows.probe.workloads import open_cases

USERS_COMPONENT = "spark_x2_5_1_7b_output_head_amd_npu"


@dataclass(frozen=True)
class Request:
    graph: Path
    report: Path
    activations: Path
    folder: Path
    targets: list[str]  # the providers on which the graph may have been validated
    revision: str | None = None
    component: str | None = None


def make_bundle(step: Step, request: Request) -> bundle.Manifest | None:
    """None if a gate failed, and then nothing was written."""
    report, activations = (
        step.input(request.report),
        list(map(step.input, files_of(request.activations))),
    )
    evidence = read_evidence(strict_json.read(request.report), request.report)
    model = evidence.text("model") or request.graph.name
    step.subject = {"model": model, "precision": evidence.text("precision") or "a16w8"}
    step.checks += [*evidence.checks, evidence.target_check(request.targets)]
    step.next_on_failure = f"{request.folder} was left as it is. Probe again: `make npu-probe`."
    if not _passing(step):
        return None

    graph_file = step.input(request.graph)
    step.checks.append(evidence.graph_check(graph_file.sha256))
    step.checks.append(evidence.activations_check([file.sha256 for file in activations]))
    if not _passing(step):
        return None
    graph = open_graph(step, request.graph)
    external = {name: step.input(path) for name, path in weight_files(graph).items()}
    example = _example(step, evidence, graph, request.activations)
    component = request.component or _component(evidence, model)
    step.checks += [
        evidence.weights_check({name: file.sha256 for name, file in external.items()}),
        evidence.component_check(component),
    ]
    if not _passing(step):
        return None

    graph_name = f"graph.{graph.format}"
    if taken := {graph_name, bundle.REPORT} & set(external):
        raise StepError(f"a bundle has its own {min(taken)}. Rename the graph's weight file.")
    metadata = {
        "graph_file": graph_name,
        "example_inputs_file": bundle.INPUTS,
        "checkpoint_revision": _revision(evidence, request),
        "target": evidence.target,
        **_describe(evidence, graph),
    }
    copies = {graph_name: graph_file, bundle.REPORT: report, **external}
    manifest = bundle.write_bundle(request.folder, copies, component, metadata, example)
    step.output(request.folder / bundle.MANIFEST)
    step.fields.update(component=component, target=evidence.target, files=manifest.files)
    step.notes.append(f"{component} is qualified for {evidence.where()}.")
    return manifest


def _passing(step: Step) -> bool:
    return all(check.passed for check in step.checks)


def _example(step: Step, evidence: Evidence, graph: Graph, path: Path) -> Arrays:
    if evidence.head_rows is not None:
        activations = Activations.read(path)
        step.checks.append(Check("rows_in_activations", len(activations.x), ">=", evidence.rows))
        return HeadWork(graph, activations).feed("0")
    names = evidence.document.get("stored_names")
    rename = (
        {name: str(stored) for name, stored in names.items()} if isinstance(names, dict) else {}
    )
    cases = open_cases(step, path, graph, OutputOptions(exclude=graph.outputs, rename=rename))
    example = evidence.document.get("example")
    case = example.get("case") if isinstance(example, dict) else None
    return feed_for(graph, cases, case if case in cases.cases else cases.cases[0])


def _component(evidence: Evidence, model: str) -> str:
    if not evidence.ours:
        return USERS_COMPONENT
    kind = "graph" if evidence.head_rows is None else "output_head"
    name = slug(model.rpartition("/")[2].removesuffix(".onnx").removesuffix(".tflite"))
    return f"{name}_{kind}{evidence.name_suffix}".lstrip("_")


def _revision(evidence: Evidence, request: Request) -> str:
    recorded, given = evidence.text("checkpoint_revision"), (request.revision or "").strip()
    if not (recorded or given):
        raise StepError(f"{request.report} names no checkpoint. Give --checkpoint-revision.")
    # A folder has no revision but a digest, and only the user knows a better name for it.
    if not recorded or (given and recorded.startswith("sha256:")):
        return given
    if not recorded.lower().startswith(given.lower()):
        raise StepError(
            f"the graph is of revision {recorded}, not {given}. Leave --checkpoint-revision out."
        )
    return recorded


def _describe(evidence: Evidence, graph: Graph) -> dict[str, str]:
    inputs, outputs = _shapes(graph.inputs), _shapes(graph.outputs)
    validated = f"{bundle.REPORT}; qualified for {evidence.where()}"
    if evidence.head_rows is None:
        return {
            **evidence.precision_claim(),
            "weights": graph.precision,
            "layout": f"{inputs} -> {outputs}",
            "validation": f"{validated}; {evidence.rows} cases against their reference"
            + _gates_in_words(evidence),
        }
    rows, recipe = evidence.head_rows, evidence.text("recipe")
    quantization = evidence.text("quantization") or "not recorded"
    a16w8 = all(kind in graph.weights for kind in ("uint16", "int8"))
    if evidence.target == NPU:
        validated += f"; {evidence.document['npu_node_events']} NPU node events"
    held_out = evidence.ours and evidence.document.get("held_out") is True
    ties = len(gates.near_ties(rows))
    return {
        "precision": f"{'A16W8 QDQ' if a16w8 else graph.precision}, FP32 I/O",
        "layout": f"{inputs} pre-final-norm input -> {outputs} logits",
        "exporter": f"edgeproof export_head.py, {recipe} recipe" if recipe else "not recorded",
        "calibration": quantization,
        "validation": f"{validated}; {len(rows)} rows"
        f"{', held out' if held_out else ', not known to be held out'}; "
        f"{len(rows) - ties} top-1 matches, {ties} near-ties; "
        f"lowest SNR {gates.lowest_snr_db(rows)[0]:.2f} dB; component only",
    }


def _gates_in_words(evidence: Evidence) -> str:
    """Flags can loosen the gates, and a reader of the manifest should not have to find that out."""
    stated = evidence.document.get("gates")
    if not isinstance(stated, dict) or stated.get("precision") not in PRECISIONS:
        return ""
    if not isinstance(given := stated.get("given"), list):  # format 1 had fixed limits
        defaults = Limits.of(stated["precision"])
        if stated["precision"] == "fp32":
            defaults = CLASSIFIER["fp32"]
        given = [
            name for name in FLAGS if stated.get(name, vars(defaults)[name]) != vars(defaults)[name]
        ]
    words = f"; {stated['precision']} gates"
    if evidence.text("precision_source") == "inferred":
        words += " (inferred from the graph: nobody claimed that precision)"
    changed = [f"{name} {stated[name]}" for name in FLAGS if name in given and name in stated]
    return words + (f", but {', '.join(changed)}" if changed else "")


def _shapes(tensors: Any) -> str:
    return ", ".join(f"[{','.join(map(str, t.shape or ()))}]" for t in tensors.values())
