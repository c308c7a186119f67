"""Bundle a graph whose report passes, under a manifest that says only what the report shows."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edgeproof.compare.gates import Check
from edgeproof.compare.reference import OutputOptions
from edgeproof.errors import StepError
from edgeproof.graphs import LITERT_SUFFIXES, Graph
from edgeproof.graphs.kv_cache import read_decoder
from edgeproof.running import example
from edgeproof.running.feeds import feed_for
from edgeproof.runtimes.options import target_of
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.array_formats import files_of
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.files import HashedFile
from edgeproof.storage.strict_json import encode
from flows.bundle import claims, private, signatures
from flows.bundle import folder as bundle
from flows.bundle.evidence import Evidence, read_evidence, slug, weight_files
from flows.models.fixtures import open_cases
from flows.models.head.activations import Activations, HeadWork

EXTERNAL_COMPONENT = "spark_x2_5_1_7b_output_head_amd_npu"


@dataclass(frozen=True)
class Request:
    graph: Path
    report: Path
    activations: Path | None  # a language model's report holds its own example
    folder: Path
    targets: list[str]  # on which the graph may have been validated, unless a provider is named
    revision: str | None = None
    component: str | None = None
    sign_key: Path | None = None
    provider: str | None = None


def make_bundle(step: Step, request: Request) -> bundle.Manifest | None:
    """None if a gate failed, and then nothing was written."""
    report = step.input(request.report)
    signer = signatures.open_signer(request.sign_key) if request.sign_key else None
    given = files_of(request.activations) if request.activations else []
    activations = [step.input(file) for file in given]
    evidence = read_evidence(strict_json.read(request.report), request.report)
    has_example = private.is_public(evidence.document.get("example"))
    if not (activations or evidence.is_decoder or (has_example and evidence.head_rows is None)):
        raise StepError(f"{request.report} was made with a reference. Give it, as --activations.")
    model = evidence.text("model") or request.graph.name
    step.subject = {"model": model, "precision": evidence.text("precision") or "a16w8"}
    kind = "tflite" if request.graph.suffix.lower() in LITERT_SUFFIXES else "onnx"
    targets = [target_of(request.provider, kind)] if request.provider else request.targets
    step.checks += [*evidence.checks, evidence.target_check(targets)]
    step.next_on_failure = f"{request.folder} was left as it is. Check the graph again."
    if not _passing(step):
        return None

    path = read_decoder(request.graph).graph.path if request.graph.is_dir() else request.graph
    graph_file = step.input(path)
    step.checks.append(evidence.graph_check(graph_file.sha256))
    step.checks.append(evidence.activations_check([file.sha256 for file in activations]))
    if not _passing(step):
        return None
    graph = evidence.read_graph(path)
    external = {name: step.input(file) for name, file in weight_files(graph).items()}
    feed = _example(step, evidence, graph, request.activations)
    component = request.component or _component(evidence, model)
    step.checks += [
        evidence.weights_check({name: file.sha256 for name, file in external.items()}),
        evidence.component_check(component),
    ]
    if not _passing(step):
        return None

    # A package's config names its graph, and a provider may find its files by the graph's name.
    keeps_name = evidence.is_decoder or graph.is_compiled
    graph_name = path.name if keeps_name else f"graph{path.suffix.lower()}"
    if taken := {graph_name, bundle.REPORT} & set(external):
        raise StepError(f"a bundle has its own {min(taken)}. Rename the graph's weight file.")
    copies: dict[str, HashedFile | bytes] = {graph_name: graph_file, **external}
    revision = _revision(evidence, request)
    unknown = {"model": model, "revision": evidence.text("checkpoint_revision")}
    source = evidence.source or {**unknown, "weights_sha256": None}
    if evidence.head_rows is None:
        names = {file.sha256: name for name, file in {graph_name: graph_file, **external}.items()}
        document = private.shipped(evidence.document, names)
        evidence, copies[bundle.REPORT] = replace(evidence, document=document), encode(document)
    else:  # a head's report has only figures, and its format names it as it is
        copies[bundle.REPORT] = report
    metadata = {
        "graph_file": graph_name,
        "example_inputs_file": bundle.INPUTS,
        "checkpoint_revision": revision,
        "source": source,
        **claims.metadata(evidence, graph),
    }
    manifest = bundle.write_bundle(request.folder, copies, component, metadata, feed)
    step.output(request.folder / bundle.MANIFEST)
    if signer:
        step.output(signatures.sign(signer, request.folder))
    elif (old := signatures.signature_of(request.folder)).exists():
        step.notes.append(f"{old.name} is of an earlier run, and holds only if nothing changed.")
    step.fields.update(component=component, target=evidence.target, files=manifest.files)
    step.notes.append(f"{component} is qualified for {claims.qualified_for(evidence.target)}.")
    return manifest


def _passing(step: Step) -> bool:
    return all(check.passed for check in step.checks)


def _example(step: Step, evidence: Evidence, graph: Graph, path: Path | None) -> Arrays:
    stored = evidence.document.get("example")
    if evidence.is_decoder:
        feed = strict_json.field(stored, "feed", dict, "the report")
        feed = {name: np.array(values, np.int32) for name, values in feed.items()}
        if not private.is_public(stored):
            feed["token_ids"] = np.ones_like(feed["token_ids"])
        return feed
    if evidence.head_rows is None and private.is_public(stored):
        return example.made_up(strict_json.field(stored, "inputs", dict, "the report"))
    assert path
    if evidence.head_rows is not None:
        activations = Activations.read(path)
        step.checks.append(Check("rows_in_activations", len(activations.x), ">=", evidence.cases))
        return HeadWork(graph, activations).feed("0")
    names = evidence.document.get("stored_names")
    rename = (
        {name: str(stored) for name, stored in names.items()} if isinstance(names, dict) else {}
    )
    cases = open_cases(step, path, graph, OutputOptions(exclude=graph.outputs, rename=rename))
    return next(example.attempts(feed_for(graph, cases, case) for case in cases.cases))[0]


def _component(evidence: Evidence, model: str) -> str:
    if not evidence.block:
        return EXTERNAL_COMPONENT
    kind = "graph" if evidence.head_rows is None else "output_head"
    kind = "decoder" if evidence.is_decoder else kind
    name = slug(model.rpartition("/")[2].removesuffix(".onnx").removesuffix(".tflite"))
    return f"{name}_{kind}{evidence.name_suffix}".lstrip("_")


def _revision(evidence: Evidence, request: Request) -> str:
    recorded = evidence.text("checkpoint_revision") or (evidence.source or {}).get("revision")
    given = (request.revision or "").strip()
    if not (recorded or given) and evidence.head_rows is None:
        return "not recorded"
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
