"""Validation reports, users' own and ours, through to the gates that bundling applies."""

from edgeproof.backends.onnx.profiles import summarize_profile
from edgeproof.steps.gates import Check
from edgeproof.storage import strict_json
from flows.bundle.evidence import read_evidence
from support.heads import CPU, node_event, profile_events

_ROW = {"snr_db": 55.5, "top1_match": True, "top1_gap": 0.0, "finite": True}
_USERS = {
    "composite_with_norm": True,
    "quantized_sha256": "a" * 64,
    "calibration_sha256": "b" * 64,
    "session_providers": ["vitisai", CPU],
    "npu_node_events": 4,
    "cpu_node_events": 28,
    "npu_rows": [{**_ROW, "index": index} for index in range(4)],
}
_RUN = [node_event("vitisai", "vitisai_1_0", 900), node_event(CPU, "MatMul", 5, [(1, 4)], (1, 4))]
_BLOCK = {
    "schema": 1,
    "step": "probe_placement",
    "verdict": "pass",
    "subject": {"model": "tiny"},
    "inputs": [{"path": "head.onnx", "sha256": "a" * 64}],
    "outputs": [],
    "rows": {"expected": 4, "done": 4},
    "checks": [Check("worst_row_snr_db", 55.5, ">", 40.0).describe()],
    "controls": [{"rejected": True}],
    "placement": {"target": "vitisai", **summarize_profile(profile_events(*[_RUN] * 4), "", 999)},
}
_DOCUMENTS = [_USERS, {**_USERS, "edgeproof": _BLOCK}, {"edgeproof": _BLOCK}]
SEEDS = [strict_json.encode(document, indent=None) for document in _DOCUMENTS]


def one_input(data: bytes) -> None:
    evidence = read_evidence(strict_json.parse(data, "report"), "report")
    checks = [*evidence.checks, evidence.graph_check("a" * 64), evidence.weights_check({"w": ""})]
    assert all(str(check) and check.describe() for check in checks)
    evidence.text("model")
