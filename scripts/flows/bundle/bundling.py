"""Bundle a graph whose report passes, under a manifest that says only what the report shows."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.array_formats import files_of
from edgeproof.backends.decoding import as_fed
from edgeproof.backends.registry import BACKENDS, backend_of, read_decoder
from edgeproof.compare.cases import OutputOptions
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.running import example
from edgeproof.running.feeds import feed_for
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.files import HashedFile, exclusive
from edgeproof.storage.recipes import RecipeRecord
from edgeproof.storage.strict_json import encode
from flows.bundle import card, claims, private, signatures
from flows.bundle import folder as bundle
from flows.bundle.evidence import Evidence, read_evidence, slug, weight_files, whole_check
from flows.bundle.metadata import interface, making, of_the_whole, validation
from flows.bundle.plain_example import plain_files
from flows.figures.cost import BesideFp32
from flows.figures.table import as_text
from flows.figures.variants import Variant
from flows.head.activations import Activations, HeadWork
from flows.references.fixtures import open_cases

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
    app: Path | None = None  # a folder of what an application needs beside the graph
    # Of a model of two graphs: the other graph, its report, and the report on both.
    second: tuple[Path, Path, Path] | None = None


@dataclass
class _Checked:
    """A graph whose report passes."""

    evidence: Evidence
    graph: Graph
    file: HashedFile
    external: dict[str, HashedFile]

    def files(self, graph_name: str, report_name: str) -> dict[str, HashedFile | bytes]:
        """With the report as it ships, which is the evidence from then on."""
        files = {graph_name: self.file, **self.external}
        if taken := {graph_name, report_name} & set(self.external):
            raise StepError(f"a bundle has its own {min(taken)}. Rename the graph's weight file.")
        hashes = {name: file.sha256 for name, file in files.items()}
        document = private.shipped(self.evidence.document, hashes)
        self.evidence = replace(self.evidence, document=document)
        return {**files, report_name: encode(document)}

    def beside_fp32(self, root: Path) -> dict[str, Any]:
        """For the manifest, if we made that graph and measured it."""
        hashes = [file.sha256 for file in (self.file, *self.external.values())]
        record = RecipeRecord.read(root, hashes)
        return {"beside_fp32": record.beside_fp32} if record and record.beside_fp32 else {}

    def plain_example(self, graph_name: str) -> dict[str, bytes]:
        """A decoder's example is a list of calls, which no single run repeats."""
        stored = self.evidence.document.get("example") or {}
        if self.evidence.is_decoder or not (stored.get("inputs") and stored.get("outputs")):
            return {}
        return plain_files(graph_name, self.graph, example.made_up(stored["inputs"]), stored)


def make_bundle(step: Step, request: Request) -> bundle.Manifest | None:
    """None if a gate failed, and then nothing was written."""
    step.next_on_failure = f"{request.folder} was left as it is. Check the graph again."
    if request.report.parent.is_dir() and request.report != step.report:
        with suppress(OSError, StepError):  # that folder may be read-only
            step.hold(exclusive(request.report))  # another run may be writing it anew
    step.input(request.report)
    signer = signatures.open_signer(request.sign_key) if request.sign_key else None
    if not (first := _checked(step, request)):
        return None
    evidence, graph, model = first.evidence, first.graph, step.subject["model"]
    feed = _example(step, evidence, graph, request.activations)
    component = request.component or _component(evidence, model)
    step.checks.append(evidence.component_check(component))
    unknown = {"model": model, "revision": evidence.text("checkpoint_revision")}
    metadata: dict[str, Any] = {
        # A package's config names its graph, and a provider may find its files by that name.
        "graph_file": _name(graph, "graph", evidence.is_decoder or graph.is_compiled),
        "example_inputs_file": bundle.INPUTS,
        "checkpoint_revision": _revision(evidence, request) if _passing(step) else "",
        "source": evidence.source or {**unknown, "weights_sha256": None},
    }
    copies = _with_second(step, request, first, metadata) if request.second else {}
    if not _passing(step):
        return None
    if evidence.head_rows is not None:
        copies = {metadata["graph_file"]: first.file, **first.external}
        copies[bundle.REPORT] = _report_of_a_head(step, evidence, request.report)
        metadata |= validation(evidence, graph) | making(evidence, graph)
    else:
        copies |= first.files(metadata["graph_file"], bundle.REPORT)
        metadata |= validation(first.evidence, graph) | interface(graph)
        metadata |= making(first.evidence, graph) | first.beside_fp32(step.root)
        copies |= first.plain_example(metadata["graph_file"])
        copies = card.with_app(step, request.app, copies, metadata, first.evidence)
    manifest = bundle.write_bundle(request.folder, copies, component, metadata, feed)
    step.output(request.folder / bundle.MANIFEST)
    if signer:
        step.output(signatures.sign(signer, request.folder))
    elif (old := signatures.signature_of(request.folder)).exists():
        step.notes.append(f"{old.name} is of an earlier run, and holds only if nothing changed.")
    step.fields.update(component=component, target=evidence.target, files=manifest.files)
    where = claims.qualified_for(evidence.target, evidence.unreal)
    step.notes.append(f"{component} is qualified for {where}.")
    if evidence.head_rows is None:
        variant = Variant.of_bundle(request.folder, metadata, first.evidence.document)
        step.told += as_text(variant.with_fp32(BesideFp32.read(metadata.get("beside_fp32"))))
    step.message_on_pass = f"{request.folder} is written"
    return manifest


def _name(graph: Graph, stem: str, is_kept: bool = False) -> str:
    return graph.path.name if is_kept else f"{stem}{graph.path.suffix.lower()}"


def _checked(step: Step, request: Request) -> _Checked | None:
    given = files_of(request.activations) if request.activations else []
    activations = [step.input(file) for file in given]
    evidence = read_evidence(strict_json.read(step.input(request.report).path), request.report)
    has_example = private.public_example(evidence.document.get("example"))
    if not (activations or evidence.is_decoder or (has_example and evidence.head_rows is None)):
        raise StepError(f"{request.report} was made with a reference. Give it, as --activations.")
    model = evidence.text("model") or request.graph.name
    step.subject = step.subject or {
        "model": model,
        "precision": evidence.text("precision") or "a16w8",
    }
    targets = request.targets
    if request.provider:
        targets = [backend_of(request.graph).target(request.provider)]
    step.checks += [*evidence.checks, evidence.target_check(targets)]
    if not _passing(step):
        return None
    path = read_decoder(request.graph).graph.path if request.graph.is_dir() else request.graph
    step.checks.append(evidence.graph_check(step.input(path).sha256))
    step.checks.append(evidence.activations_check([file.sha256 for file in activations]))
    if not _passing(step):
        return None
    graph = evidence.read_graph(path)
    external = {name: step.input(file) for name, file in weight_files(graph).items()}
    step.checks.append(evidence.weights_check({n: file.sha256 for n, file in external.items()}))
    return _Checked(evidence, graph, step.input(path), external)


def _with_second(
    step: Step, request: Request, first: _Checked, metadata: dict[str, Any]
) -> dict[str, HashedFile | bytes]:
    """The files of the other graph. Both are then named after their parts."""
    assert request.second
    graph, report, whole_path = request.second
    if not (
        second := _checked(step, replace(request, graph=graph, report=report, activations=None))
    ):
        return {}
    whole = strict_json.read(step.input(whole_path).path)
    step.checks.append(whole_check(whole, whole_path, [first.file.sha256, second.file.sha256]))
    if not _passing(step):
        return {}
    pairs = zip((first, second), whole["parts"], strict=True)
    hashes = {_name(checked.graph, slug(part)): checked.file.sha256 for checked, part in pairs}
    metadata["graph_file"], own = hashes
    copies = second.files(own, bundle.SECOND_REPORT)
    facts = validation(second.evidence, second.graph) | interface(second.graph)
    facts |= making(second.evidence, second.graph) | second.beside_fp32(step.root)
    copies |= second.plain_example(own)
    metadata.update(second={"graph_file": own, **facts}, whole=of_the_whole(whole))
    return {**copies, bundle.WHOLE_REPORT: encode(private.shipped(whole, hashes))}


def _passing(step: Step) -> bool:
    return all(check.passed for check in step.checks)


def _report_of_a_head(step: Step, evidence: Evidence, path: Path) -> HashedFile | bytes:
    """The whole one, as it has only figures; but not the logits of one of the user's rows."""
    stored = evidence.document.get("example")
    if not evidence.block or stored is None or private.public_example(stored) == stored:
        return step.input(path)
    return encode({key: value for key, value in evidence.document.items() if key != "example"})


def _example(step: Step, evidence: Evidence, graph: Graph, path: Path | None) -> Arrays:
    stored = evidence.document.get("example")
    public = private.public_example(stored) if evidence.block else None
    if evidence.is_decoder:
        feed = strict_json.field(stored, "feed", dict, "the report")
        feed = {name: as_fed(name, values) for name, values in feed.items()}
        if not public:
            feed["token_ids"] = np.ones_like(feed["token_ids"])
        return feed
    if public and public.get("runs") is False:
        step.notes.append(
            f"The graph refuses made-up values, so {bundle.INPUTS} has only its form."
        )
    if public and evidence.head_rows is None:
        return example.made_up(public["inputs"])
    assert path
    if evidence.head_rows is not None:
        activations = Activations.read(path)
        step.checks.append(Check("rows_in_activations", len(activations.x), ">=", evidence.cases))
        return next(HeadWork(graph, activations).examples())[0]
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
    name = model.rpartition("/")[2]
    for backend in BACKENDS.values():
        name = name.removesuffix(backend.suffixes[0])
    return f"{slug(name)}_{kind}{evidence.name_suffix}".lstrip("_")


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
