"""Verify a bundle: its files against the manifest, then its claims against the evidence."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import NPU, short_name
from edgeproof.backends.registry import SUFFIXES, backend_of, read_decoder
from edgeproof.errors import GateFailure, StepError
from edgeproof.graphs import Graph
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.temporary import temporary_folder
from flows.bundle import claims, signatures
from flows.bundle import folder as bundle
from flows.bundle.evidence import Evidence, read_evidence, weight_files, whole_check
from flows.bundle.metadata import interface, making, of_the_whole, validation

_WITHOUT_A_MODEL = "Verify it with no MODEL=, or bundle it again against that model."


def verify(
    step: Step,
    folder: Path,
    run: RunOptions | None,
    public_key: Path | None,
    own_graph: Path | None = None,
    model: str | None = None,
) -> None:
    """With `run`, the example is also replayed so. The bundle must hold `own_graph`, and be of
    `model` as that is now."""
    manifest = bundle.Manifest.read(folder)
    stated = manifest.metadata.get("source")
    step.subject["model"] = stated.get("model") if isinstance(stated, dict) else manifest.component
    step.subject["precision"] = manifest.metadata.get("precision")
    present = [name for name in manifest.files if (folder / name).is_file()]
    hashes = {name: step.input(folder / name).sha256 for name in present}
    step.checks += bundle.file_checks(folder, manifest, hashes)
    if public_key:
        step.checks.append(signatures.signature_check(folder, public_key))
    elif signatures.signature_of(folder).is_file():
        step.notes.append("Its signature was not checked: give PUBLIC_KEY=.")
    step.next_on_failure = "Copy the bundle again, or make it again. Do not load this one."
    if not all(check.passed for check in step.checks):
        return
    if bundle.REPORT not in hashes:
        raise GateFailure(f"{folder} has no {bundle.REPORT}, so nothing qualifies its graph.")

    report = folder / bundle.REPORT
    evidence, graph = _verify_graph(step, folder, manifest, manifest.metadata, bundle.REPORT)
    graphs = [(evidence, graph)]
    if "second" in manifest.metadata or bundle.WHOLE_REPORT in hashes:
        graphs.append(_verify_second(step, folder, manifest))
    if not all(check.passed for check in step.checks):
        return
    if own_graph:
        step.checks.append(_holds_graph(step, own_graph, evidence, set(hashes.values())))
    if model:
        step.checks.append(_is_of_model(step, model, manifest.metadata.get("source")))
    step.next_on_failure = "Make the bundle again."
    where = claims.qualified_for(evidence.target, evidence.unreal)
    step.notes.append(f"{manifest.component} is qualified for {where}.")
    if run and all(check.passed for check in step.checks):
        inputs = folder / manifest.metadata["example_inputs_file"]
        for (evidence, graph), stored in zip(graphs, (inputs, None), strict=False):
            assert graph
            _replay(step, graph, stored, evidence, report, run)


def _verify_graph(
    step: Step, folder: Path, manifest: bundle.Manifest, stated: dict[str, Any], report: str
) -> tuple[Evidence, Graph | None]:
    """`stated` is what the manifest says of that graph. It is read only if its evidence holds."""
    name = strict_json.field(stated, "graph_file", str, bundle.MANIFEST)
    if lacking := {name, report} - manifest.files.keys():
        raise GateFailure(f"{folder} has no {min(lacking)}, though its manifest speaks of it.")
    evidence = read_evidence(strict_json.read(folder / report), folder / report)
    claimed = short_name(str(stated.get("target", NPU)))  # users' bundles name none
    step.checks += [
        *evidence.checks,
        Check("validated_on", evidence.target, "==", claimed, "the manifest's target"),
        evidence.component_check(manifest.component),
        evidence.graph_check(manifest.files[name]),
    ]
    if not all(check.passed for check in step.checks):
        return evidence, None
    graph = evidence.read_graph(folder / name)
    external = {name: step.input(path).sha256 for name, path in weight_files(graph).items()}
    step.checks.append(evidence.weights_check(external))
    derived = validation(evidence, graph)
    if "claims" not in stated:  # then only an NPU bundle may have prose of its maker's own
        derived = {"validation": derived["validation"]} if evidence.target != NPU else {}
    derived |= {"source": evidence.source} if evidence.source and report == bundle.REPORT else {}
    if "runtime" in stated:
        derived |= making(evidence, graph)
    derived |= _interface_as_stated(graph, stated)
    step.checks.append(_claims_check(stated, derived))
    return evidence, graph


def _interface_as_stated(graph: Graph, stated: dict[str, Any]) -> dict[str, Any]:
    """A bundle of format 1 may list no tensors, or list them with no scales."""
    described = interface(graph)
    for tensor in (*described["inputs"], *described["outputs"]) if "runtime" not in stated else ():
        tensor.pop("scale", None)
        tensor.pop("zero_point", None)
    return {key: value for key, value in described.items() if key in stated}


def _verify_second(
    step: Step, folder: Path, manifest: bundle.Manifest
) -> tuple[Evidence, Graph | None]:
    stated = strict_json.field(manifest.metadata, "second", dict, bundle.MANIFEST)
    found = _verify_graph(step, folder, manifest, stated, bundle.SECOND_REPORT)
    whole = strict_json.read(path := folder / bundle.WHOLE_REPORT, "Make the bundle again.")
    hashes = [manifest.files[graph["graph_file"]] for graph in (manifest.metadata, stated)]
    step.checks.append(whole_check(whole, path, hashes))
    step.checks.append(_claims_check(manifest.metadata, {"whole": of_the_whole(whole)}))
    return found


def _holds_graph(step: Step, path: Path, evidence: Evidence, held: set[str]) -> Check:
    graph = evidence.read_graph(path if path.is_dir() else step.input(path).path)
    others = [str(file) for file in graph.files if step.input(file).sha256 not in held]
    detail = f"the bundle does not hold {', '.join(others)}" if others else ""
    return Check("graph_is_the_bundled_one", not others, "==", True, detail)


def _is_of_model(step: Step, model: str, source: Any) -> Check:

    from flows.models.opening import open_model  # numpy, which the rest does without

    now = open_model(step, model).source
    if not (isinstance(source, dict) and source.get("weights_sha256")):
        raise StepError(f"the bundle does not record its model's weights. {_WITHOUT_A_MODEL}")
    change = now.differs_from(step, source)
    if change and source["model"].lower().endswith(SUFFIXES):
        raise StepError(f"the bundle was made from a reference alone. {_WITHOUT_A_MODEL}")
    detail = f"beside the model that was bundled, {model} has {change}" if change else ""
    return Check("model_is_the_bundled_one", not change, "==", True, detail)


def _claims_check(stated: dict[str, Any], derived: dict[str, Any]) -> Check:
    untrue = [key for key, value in strict_json.plain(derived).items() if stated.get(key) != value]
    return Check("claims_beyond_the_evidence", len(untrue), "==", 0, ", ".join(untrue))


def _replay(
    step: Step,
    graph: Graph,
    inputs: Path | None,
    evidence: Evidence,
    report: Path,
    options: RunOptions,
) -> None:
    from edgeproof.running.identity import runtime_identity
    from flows.bundle.replay import replay  # numpy, which the rest does without

    example = evidence.document.get("example") if evidence.block else None
    if example and example.get("runs") is False:
        raise StepError(
            "the graph refuses made-up values, so there is no example. Leave --run out."
        )
    log = step.log("verify_bundle.runtime.log")
    if log.resolve().is_relative_to(report.parent.resolve()):
        log = step.hold(temporary_folder()) / log.name
    layout = read_decoder(graph.path).layout.describe() if evidence.is_decoder else {}
    options = replace(backend_of(graph).fit(options), decoder=layout)
    step.next_on_failure = "The files are as validated, but this host does not give their results."
    # They are never taken from the bundle, as an option can name a library to load.
    for key, given in (("provider", options.provider_options), ("session", options.session_config)):
        stated = evidence.placement.get(f"{key}_options")
        if (
            stated
            and stated != given
            and backend_of(graph).target(options.provider) == evidence.target
        ):
            step.notes.append(f"It was validated with other {key} options: {stated}.")
    replay(step, graph, inputs, example, report, log, options)
    identity = runtime_identity(backend_of(graph), options)
    step.env.update(cpu=identity["cpu"], packages={identity["runtime"]: identity["version"]})
    step.fields["provider"] = options.provider
    compared = (
        ""
        if example and example["outputs"]
        else " The report has no sample of outputs, so none were compared."
    )
    where = "CPU" if options.on_cpu else options.provider
    where = f"emulated {options.emulate}" if options.emulate else where
    step.notes.append(f"The example ran on this host's {where}.{compared}")
