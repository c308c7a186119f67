"""Verify a bundle: its files against the manifest, then its claims against the evidence."""

from pathlib import Path

from edgeproof import bundle
from edgeproof.bundle_hash import EarlyHash
from edgeproof.compare.gates import Check
from edgeproof.errors import GateFailure
from edgeproof.graphs import Graph, read_graph
from edgeproof.runtimes.onnx_profile import NPU, short_name
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from flows.bundle.evidence import Evidence, read_evidence, weight_files


def verify(step: Step, folder: Path, run: bool, early: EarlyHash) -> None:
    def sha256(path: Path) -> str:
        return early.of(path) or step.input(path).sha256

    manifest = bundle.Manifest.read(folder)
    present = [name for name in manifest.files if (folder / name).is_file()]
    hashes = {name: sha256(folder / name) for name in present}
    step.checks += bundle.file_checks(folder, manifest, hashes)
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
    # Older manifests name the weights' type instead, and their reports no finding.
    if evidence.head_rows is None and evidence.document["edgeproof"].get("finding"):
        for key, shown in evidence.precision_claim().items():
            step.checks.append(Check(f"manifest_{key}", manifest.metadata.get(key), "==", shown))
    if evidence.target != NPU:
        stated = "NPU placement was measured" in str(manifest.metadata.get("validation"))
        step.checks.append(Check("manifest_disclaims_the_npu", stated, "==", True))
    if not all(check.passed for check in step.checks):
        return
    graph = read_graph(folder / graph_name)
    external = {name: sha256(path) for name, path in weight_files(graph).items()}
    step.checks.append(evidence.weights_check(external))
    step.notes.append(f"{manifest.component} is qualified for {evidence.where()}.")
    if run and step.checks[-1].passed:
        _replay(step, graph, folder / manifest.metadata["example_inputs_file"], evidence, report)


def _replay(step: Step, graph: Graph, inputs: Path, evidence: Evidence, report: Path) -> None:
    import tempfile

    from edgeproof.running.replay import replay  # numpy, which the rest does without

    example = evidence.document.get("example") if evidence.ours else None
    log = step.log("verify_bundle.runtime.log")
    if log.resolve().is_relative_to(report.parent.resolve()):
        log = Path(step.hold(tempfile.TemporaryDirectory())) / log.name
    step.checks += replay(graph, inputs, example, report, log)
    compared = "" if example else " The report has no sample of outputs, so none were compared."
    step.notes.append(f"The example ran on this host's CPU.{compared}")
