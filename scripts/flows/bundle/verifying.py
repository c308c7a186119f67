"""Verify a bundle: its files against the manifest, then its claims against the evidence."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from edgeproof import bundle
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
from flows.bundle.evidence import Evidence, read_evidence, weight_files


def verify(step: Step, folder: Path, run: RunOptions | None, public_key: Path | None) -> None:
    """With `run`, the example is also replayed so."""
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

    report, graph_name = folder / bundle.REPORT, manifest.metadata["graph_file"]
    evidence = read_evidence(strict_json.read(report), report)
    claimed = short_name(str(manifest.metadata.get("target", NPU)))  # users' bundles name none
    step.checks += [
        *evidence.checks,
        Check("validated_on", evidence.target, "==", claimed, "the manifest's target"),
        evidence.component_check(manifest.component),
        evidence.graph_check(hashes[graph_name]),
    ]
    if not all(check.passed for check in step.checks):
        return
    graph = evidence.read_graph(folder / graph_name)
    external = {name: step.input(path).sha256 for name, path in weight_files(graph).items()}
    step.checks.append(evidence.weights_check(external))
    step.checks.append(_claims_check(manifest.metadata, evidence, graph))
    where = claims.qualified_for(evidence.target)
    step.notes.append(f"{manifest.component} is qualified for {where}.")
    if run and all(check.passed for check in step.checks):
        _replay(
            step, graph, folder / manifest.metadata["example_inputs_file"], evidence, report, run
        )


def _claims_check(stated: dict[str, Any], evidence: Evidence, graph: Graph) -> Check:
    derived = claims.metadata(evidence, graph)
    if "claims" not in stated:  # then only an NPU bundle may have prose of its maker's own
        kept = ["validation"] if evidence.target != NPU else []
        derived = {key: derived[key] for key in kept}
    untrue = [key for key, value in strict_json.plain(derived).items() if stated.get(key) != value]
    return Check("claims_beyond_the_evidence", len(untrue), "==", 0, ", ".join(untrue))


def _replay(
    step: Step, graph: Graph, inputs: Path, evidence: Evidence, report: Path, options: RunOptions
) -> None:
    from edgeproof.running.replay import replay  # numpy, which the rest does without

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
    step.notes.append(f"The example ran on this host's {where}.{compared}")
