"""Read a validation report, ours or that of a user's own probe, and judge it again.

Bundling and verifying both come here, so neither takes a report's word for a pass.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, get_args

from edgeproof.compare.gates import Check, Comparison
from edgeproof.errors import GateFailure, StepError
from edgeproof.graphs import Graph
from edgeproof.runtimes import onnx_profile
from edgeproof.runtimes.onnx_profile import CPU, NPU, short_name
from edgeproof.steps.step import SCHEMA
from edgeproof.storage import strict_json
from flows.models.head import gates

MIN_NPU_EVENTS = 4
# Users' reports give no times. The recorded head has 0.125; one with 12 shards would have 0.06.
MIN_NODE_SHARE = 0.05
_VALIDATING_STEPS = ("probe_placement", "check_graph", "check_variant", "export_encoder")
_GOOD_STATUS = ("pass", "passed", "ok", "success")
_REMEDY = "Validate the graph with probe_placement.py."


@dataclass
class Evidence:
    document: dict[str, Any]
    target: str  # the provider's short name
    rows: int = 0
    head_rows: list[gates.Row] | None = None  # None for any other graph
    graph_sha256: str = ""
    files: list[tuple[str, str]] = field(default_factory=list)  # the others: (path, SHA-256)
    checks: list[Check] = field(default_factory=list)

    @property
    def ours(self) -> bool:
        return "edgeproof" in self.document

    def text(self, key: str) -> str | None:
        """An optional text of the report, or of its subject."""
        subject = self.document["edgeproof"].get("subject") if self.ours else None
        holders = [part for part in (self.document, subject) if isinstance(part, dict)]
        return next((part[key] for part in holders if isinstance(part.get(key), str)), None)

    def target_check(self, accepted: list[str]) -> Check:
        wanted = self.target if self.target in accepted else accepted[0]
        remedy = f"probe on {wanted}, or name the report's target with --provider"
        detail = "" if self.target == wanted else remedy
        return Check("validated_on", self.target, "==", wanted, detail)

    def component_check(self, component: str) -> Check:
        """A name is all that many readers see, so it may not claim more than was measured."""
        words = re.split("[^a-z0-9]+", component.lower())
        named = any(re.search("^npu|npu$|vitis|xdna", word) for word in words)
        claims = named and not component.endswith(self.name_suffix)
        untrue = claims and self.target != NPU
        return Check("component_claims_unproven_npu", untrue, "==", False, component)

    @property
    def name_suffix(self) -> str:
        return "_amd_npu" if self.target == NPU else f"_{slug(self.target)}_only"

    def graph_check(self, sha256: str) -> Check:
        same = sha256 == self.graph_sha256
        hashes = f"it is {sha256[:12]}, but {self.graph_sha256[:12]} was validated"
        return Check("graph_is_the_validated_one", same, "==", True, "" if same else hashes)

    def weights_check(self, external: Mapping[str, str]) -> Check:
        """`external` maps the names of the graph's weight files to their hashes."""
        unproven = [
            name
            for name, sha256 in external.items()
            if not any(h == sha256 and f"/{path}".endswith(f"/{name}") for path, h in self.files)
        ]
        detail = f"the report has no such hash for {', '.join(unproven)}" if unproven else ""
        return Check("weight_files_not_validated", len(unproven), "==", 0, detail)

    def precision_claim(self) -> dict[str, str]:
        """The precision at which the graph passed, and who said that it has that one."""
        # Only the probe infers one, and it has not always recorded whether it did.
        probed = self.document["edgeproof"]["step"] == "probe_placement"
        source = self.text("precision_source") or ("not recorded" if probed else "claimed")
        return {"precision": self.text("precision") or "not recorded", "precision_source": source}

    def activations_check(self, hashes: list[str]) -> Check:
        same = set(hashes) <= {known for _, known in self.files}
        remedy = "" if same else "give the file that the probe ran"
        return Check("activations_are_the_validated_ones", same, "==", True, remedy)

    def where(self) -> str:
        """What the evidence supports, in words."""
        if self.target == NPU:
            return "the AMD NPU (VitisAI)"
        if self.target == CPU:
            return "the CPU only; no NPU placement was measured"
        return f"the {self.target} provider only; no AMD NPU placement was measured"


def slug(text: str) -> str:
    return re.sub("[^a-z0-9]+", "_", text.lower()).strip("_")


def weight_files(graph: Graph) -> dict[str, Path]:
    """The graph's external files, by the names under which it looks for them."""
    return {path.relative_to(graph.path.parent).as_posix(): path for path in graph.external_files}


def read_evidence(document: Any, source: object) -> Evidence:
    if not isinstance(document, dict) or not {"edgeproof", "npu_rows"} & set(document):
        raise StepError(f"{source} is no validation report: it has no npu_rows. {_REMEDY}")
    evidence = _ours(document, source) if "edgeproof" in document else _users(document, source)
    evidence.checks.append(_own_word(document, source))
    if "npu_rows" in document:
        _judge_head(evidence, source)
    return evidence


def _own_word(document: dict[str, Any], source: object) -> Check:
    """A report that says anywhere that it failed is believed."""
    said = [str(document[key]) for key in ("status", "verdict") if key in document]
    failed = [word for word in said if word.strip().lower() not in _GOOD_STATUS]
    failed += [str(document["error"])[:200]] if document.get("error") else []
    failed += ["passed is false"] if _optional(document, "passed", bool, source) is False else []
    cases = _optional(document, "cases", list, source) or []
    failed += (
        ["a case"] if any(isinstance(c, dict) and c.get("passed") is False for c in cases) else []
    )
    return Check("report_says_failed", bool(failed), "==", False, ", ".join(failed))


def _optional(document: dict[str, Any], key: str, kind: type, source: object) -> Any:
    return None if document.get(key) is None else strict_json.field(document, key, kind, source)


def _users(document: dict[str, Any], source: object) -> Evidence:
    npu, cpu = (_count(document, key, source) for key in ("npu_node_events", "cpu_node_events"))
    share = npu / max(npu + cpu, 1)
    listed = _optional(document, "session_providers", list, source)
    has_npu = listed is None or NPU in [short_name(str(name)) for name in listed]
    left = f"{cpu} ran on the CPU; a listed provider and good numbers prove no placement"
    graph, activations = (
        strict_json.field(document, key, str, source).strip().lower()
        for key in ("quantized_sha256", "calibration_sha256")
    )
    checks = [
        Check("npu_node_events", npu, ">=", MIN_NPU_EVENTS, left),
        Check("npu_node_share", share, ">=", MIN_NODE_SHARE, left),
        Check("session_has_vitisai", has_npu, "==", True),
    ]
    return Evidence(document, NPU, graph_sha256=graph, files=[("", activations)], checks=checks)


def _ours(document: dict[str, Any], source: object) -> Evidence:
    def get(part: Any, key: str, kind: type) -> Any:
        return strict_json.field(part, key, kind, source)

    block = get(document, "edgeproof", dict)
    if get(block, "schema", int) != SCHEMA or get(block, "step", str) not in _VALIDATING_STEPS:
        raise StepError(f"{source} is not a report that validates one graph. {_REMEDY}")
    if (verdict := get(block, "verdict", str)) != "pass":
        message = str(block.get("message"))[:400].rstrip(".")
        raise GateFailure(f"{source} has the verdict {verdict}: {message}. Only a pass is bundled.")

    entries = get(block, "inputs", list) + get(block, "outputs", list)
    files = [(get(entry, "path", str), get(entry, "sha256", str)) for entry in entries]
    graphs = {h for path, h in files if PurePosixPath(path.lower()).suffix in (".onnx", ".tflite")}
    if len(graphs) != 1:
        raise StepError(f"{source} is about {len(graphs)} graphs, not one. {_REMEDY}")
    placement = _optional(block, "placement", dict, source) or {"target": CPU}
    target = short_name(get(placement, "target", str))
    evidence = Evidence(document, CPU if target == "xnnpack" else target, graph_sha256=min(graphs))
    evidence.files = files

    expected, evidence.rows = (get(block.get("rows"), key, int) for key in ("expected", "done"))
    recorded = [_recorded_check(entry, source) for entry in get(block, "checks", list)]
    failing = [str(check) for check in recorded if not check.passed]
    rejected = [get(control, "rejected", bool) for control in get(block, "controls", list)]
    evidence.checks = [
        Check("recorded_gates", len(recorded), ">", 0),
        Check("recorded_gates_failing", len(failing), "==", 0, "".join(failing[:1])),
        Check("controls", len(rejected), ">", 0),
        Check("controls_not_rejected", rejected.count(False), "==", 0),
        Check("rows_done", evidence.rows, "==", max(expected, 1)),
    ]
    if "cases" in document:
        evidence.checks.append(Check("cases", len(get(document, "cases", list)), "==", expected))
    if evidence.target != CPU:
        try:
            evidence.checks += _placement_checks(document, placement, source)
        except (LookupError, TypeError, AttributeError, ArithmeticError):
            raise StepError(f"{source}: its placement is damaged. {_REMEDY}") from None
    return evidence


def _placement_checks(
    document: dict[str, Any], placement: dict[str, Any], source: object
) -> list[Check]:
    """From the counts of each provider, not from the shares that the report derived."""
    target = placement["target"]
    found = onnx_profile.measure_placement(placement, target)
    checks = onnx_profile.placement_checks(placement, target)
    if "npu_rows" in document:
        checks.append(gates.shards_check(found["heavy_nodes_on_cpu"]))
        if short_name(target) == NPU:
            events = min(found["node_events"], _count(document, "npu_node_events", source))
            checks.append(Check("npu_node_events", events, ">=", MIN_NPU_EVENTS))
    return checks


def _count(document: dict[str, Any], key: str, source: object) -> int:
    if not 0 <= (count := strict_json.field(document, key, int, source)) < 1 << 53:
        raise StepError(f"{source}: {key!r} is no count. {_REMEDY}")
    return count


def _recorded_check(entry: Any, source: object) -> Check:
    name, comparison = (strict_json.field(entry, k, str, source) for k in ("name", "comparison"))
    observed, limit = entry.get("observed"), entry.get("limit")
    if entry.get("reason") == "observed inf":  # an exact match, which JSON has no number for
        observed = float("inf")
    numbers = all(
        type(v) is float or (type(v) is int and abs(v) < 1e300) for v in (observed, limit)
    )
    if comparison not in get_args(Comparison) or not (numbers or comparison == "=="):
        return Check(name, None, "==", "a measurement beside its limit")
    return Check(name, observed, comparison, limit)  # type: ignore[arg-type]


def _judge_head(evidence: Evidence, source: object) -> None:
    document, rows, indices = evidence.document, [], set()
    for place, entry in enumerate(strict_json.field(document, "npu_rows", list, source)):
        where = f"{source}, npu_rows[{place}]"
        row = {key: strict_json.field(entry, key, bool, where) for key in ("finite", "top1_match")}
        # Only our probe measures the gap, and so only its rows can be near-ties.
        gap = _optional(entry, "top1_gap", float, where) if evidence.ours else None
        rows.append({**row, "snr_db": _optional(entry, "snr_db", float, where), "top1_gap": gap})
        index = _optional(entry, "index", int, where)
        indices.add(place if index is None else index)
    composite = _optional(document, "composite_with_norm", bool, source)
    expected = evidence.rows if evidence.ours else len(rows)
    evidence.head_rows, evidence.rows = rows, len(rows)
    evidence.checks += [
        Check("composite_with_norm", composite, "==", True, "the norm and all shards in one graph"),
        Check("rows", len(rows), ">=", gates.MIN_ROWS),
        Check("distinct_rows", len(indices), "==", expected),
        *gates.value_checks(rows),
    ]
