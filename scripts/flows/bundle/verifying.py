"""Verify a bundle: its files against the manifest, then its claims against the evidence."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from edgeproof.compare.gates import Check
from edgeproof.errors import GateFailure
from edgeproof.graphs import Graph
from edgeproof.graphs.kv_cache import read_decoder
from edgeproof.runtimes.onnx_profile import NPU, short_name
from edgeproof.runtimes.options import RunOptions
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.temporary import temporary_folder
from flows.bundle import claims, signatures
from flows.bundle import folder as bundle
from flows.bundle.evidence import Evidence, read_evidence, weight_files, whole_check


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
        step.checks += _is_of_model(step, model, manifest.metadata.get("source"))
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
    derived = claims.metadata(evidence, graph)
    if "claims" not in stated:  # then only an NPU bundle may have prose of its maker's own
        derived = {"validation": derived["validation"]} if evidence.target != NPU else {}
    derived |= {"source": evidence.source} if evidence.source and report == bundle.REPORT else {}
    derived |= {key: value for key, value in claims.interface(graph).items() if key in stated}
    step.checks.append(_claims_check(stated, derived))
    return evidence, graph


def _verify_second(
    step: Step, folder: Path, manifest: bundle.Manifest
) -> tuple[Evidence, Graph | None]:
    stated = strict_json.field(manifest.metadata, "second", dict, bundle.MANIFEST)
    found = _verify_graph(step, folder, manifest, stated, bundle.SECOND_REPORT)
    whole = strict_json.read(path := folder / bundle.WHOLE_REPORT, "Make the bundle again.")
    hashes = [manifest.files[graph["graph_file"]] for graph in (manifest.metadata, stated)]
    step.checks.append(whole_check(whole, path, hashes))
    step.checks.append(_claims_check(manifest.metadata, {"whole": claims.of_the_whole(whole)}))
    return found


def _holds_graph(step: Step, path: Path, evidence: Evidence, held: set[str]) -> Check:
    graph = evidence.read_graph(path if path.is_dir() else step.input(path).path)
    others = [str(file) for file in graph.files if step.input(file).sha256 not in held]
    detail = f"the bundle does not hold {', '.join(others)}" if others else ""
    return Check("graph_is_the_bundled_one", not others, "==", True, detail)


def _is_of_model(step: Step, model: str, source: Any) -> list[Check]:
    """A hub's model is not fetched for this: its folder has one revision."""
    if not (Path(model).expanduser().is_dir() and isinstance(source, dict)):
        return []
    from flows.models import sources  # numpy, which the rest does without

    now = sources.resolve(model, step.root).identity(step)["weights_sha256"]
    same = source.get("weights_sha256") in (now, None)
    detail = "" if same else f"{model} has other weights than the bundle was made from"
    return [Check("model_is_the_bundled_one", same, "==", True, detail)]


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
    from flows.bundle.replay import replay  # numpy, which the rest does without

    example = evidence.document.get("example") if evidence.block else None
    log = step.log("verify_bundle.runtime.log")
    if log.resolve().is_relative_to(report.parent.resolve()):
        log = step.hold(temporary_folder()) / log.name
    layout = read_decoder(graph.path).layout.describe() if evidence.is_decoder else {}
    options = replace(options.fitted_to(graph.format), decoder=layout)
    step.next_on_failure = "The files are as validated, but this host does not give their results."
    # They are never taken from the bundle, as an option can name a library to load.
    for key, given in (("provider", options.provider_options), ("session", options.session_config)):
        stated = evidence.placement.get(f"{key}_options")
        if stated and stated != given and options.target(graph.format) == evidence.target:
            step.notes.append(f"It was validated with other {key} options: {stated}.")
    replay(step, graph, inputs, example, report, log, options)
    compared = "" if example else " The report has no sample of outputs, so none were compared."
    where = "CPU" if options.on_cpu else options.provider
    where = f"emulated {options.emulate}" if options.emulate else where
    step.notes.append(f"The example ran on this host's {where}.{compared}")
