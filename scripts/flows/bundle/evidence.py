"""Read a validation report, ours or an external one, and judge it again.

Bundling and verifying both come here, so neither takes a report's word for a pass.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from edgeproof.backends.litert import delegation
from edgeproof.backends.onnx import profiles
from edgeproof.backends.processors import CPU, NPU, short_name
from edgeproof.backends.registry import SUFFIXES, read_decoder, read_graph
from edgeproof.errors import GateFailure, StepError, first_line
from edgeproof.graphs import Graph
from edgeproof.steps import unreal
from edgeproof.steps.gates import Check
from edgeproof.steps.report import JUDGING_STEPS, Report
from edgeproof.storage import strict_json
from flows.bundle.app import name_suffix
from flows.bundle.private import WITHHELD
from flows.head import gates

MIN_NPU_EVENTS = 4
# Users' reports give no times. The recorded head has 0.125; one with 12 shards would have 0.06.
MIN_NODE_SHARE = 0.05
_GOOD_STATUS = ("pass", "passed", "ok", "success")
_DECODE = "check_decode"
_REMEDY = "Validate the graph with probe_placement.py."


@dataclass
class Evidence:
    document: dict[str, Any]
    target: str  # the provider's short name
    cases: int = 0
    head_rows: list[gates.Row] | None = None  # None for any other graph
    graph_sha256: str = ""
    files: list[tuple[str, str]] = field(default_factory=list)  # the others: (path, SHA-256)
    checks: list[Check] = field(default_factory=list)

    @property
    def block(self) -> dict[str, Any]:
        """Empty for an external report."""
        return self.document.get("edgeproof", {})

    @property
    def is_decoder(self) -> bool:
        return self.block.get("step") == _DECODE

    def read_graph(self, path: Path) -> Graph:
        """With all the files that were validated beside it."""
        if not self.is_decoder:
            return read_graph(path)
        decoder = read_decoder(path)
        return replace(decoder.graph, external_files=decoder.files[1:])

    @property
    def placement(self) -> dict[str, Any]:
        return self.block.get("placement") or {}

    @property
    def unreal(self) -> dict[str, str]:
        return unreal.marks(env) if isinstance(env := self.block.get("env"), dict) else {}

    def text(self, key: str) -> str | None:
        """An optional text of the report, or of its subject."""
        holders = [
            part for part in (self.document, self.block.get("subject")) if isinstance(part, dict)
        ]
        return next((part[key] for part in holders if isinstance(part.get(key), str)), None)

    @property
    def source(self) -> dict[str, Any] | None:
        stated = self.document.get("source")
        return stated if self.block and isinstance(stated, dict) else None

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
        untrue = claims and self.target not in (NPU, "litert_npu")
        return Check("component_claims_unproven_npu", untrue, "==", False, component)

    @property
    def name_suffix(self) -> str:
        return name_suffix(self.target, "".join(self.unreal))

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
        if self.is_decoder and not unproven:  # a package is whole only with its tokenizer
            held = {self.graph_sha256, *external.values()}
            gone = (path for path, sha256 in self.files if sha256 not in held)
            unproven = [path for path in gone if not path.endswith((".npz", WITHHELD))]
            detail = f"{', '.join(unproven)} was validated with it, and is gone" if unproven else ""
        return Check("weight_files_not_validated", len(unproven), "==", 0, detail)

    def activations_check(self, hashes: list[str]) -> Check:
        same = set(hashes) <= {known for _, known in self.files}
        remedy = "" if same else "give the file that the probe ran"
        return Check("activations_are_the_validated_ones", same, "==", True, remedy)


def slug(text: str) -> str:
    return re.sub("[^a-z0-9]+", "_", text.lower()).strip("_")


def whole_check(document: Any, source: object, hashes: list[str]) -> Check:
    """The report on two graphs together must pass, and be about these two."""
    report = Report(document, source)
    verdict, reason = report.judged_again()
    parts = strict_json.field(document, "parts", dict, source)
    if report.step != "check_whole" or list(parts.values()) != hashes:
        verdict, reason = "error", "it is about other graphs"
    return Check("graphs_pass_together", verdict, "==", "pass", "" if verdict == "pass" else reason)


def weight_files(graph: Graph) -> dict[str, Path]:
    """The graph's external files, by the names under which it looks for them."""
    return {path.relative_to(graph.path.parent).as_posix(): path for path in graph.external_files}


def read_evidence(document: Any, source: object) -> Evidence:
    if not isinstance(document, dict) or not {"edgeproof", "npu_rows"} & set(document):
        raise StepError(f"{source} is no validation report: it has no npu_rows. {_REMEDY}")
    evidence = _ours(document, source) if "edgeproof" in document else _external(document, source)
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


def _external(document: dict[str, Any], source: object) -> Evidence:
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


def graph_hashes(report: Report) -> set[str]:
    """Of the graphs that a report is about. A decoder's prefill may be a second file."""
    named = [f.sha256 for f in report.files if PurePosixPath(f.path.lower()).suffix in SUFFIXES]
    return set(named[:1] if report.step == _DECODE else named)


def _ours(document: dict[str, Any], source: object) -> Evidence:
    report = Report(document, source)
    if report.step not in JUDGING_STEPS or "head_scored" in document:  # its cases are no tensors
        raise StepError(f"{source} is not a report that validates one graph. {_REMEDY}")
    verdict, reason = report.judged_again()
    if verdict != "pass" or not report.count:
        raise GateFailure(f"{source}: {verdict}: {first_line(reason)}. Only a pass is bundled.")
    files = [(file.path, file.sha256) for file in report.files]
    graphs = graph_hashes(report)
    if len(graphs) != 1:
        raise StepError(f"{source} is about {len(graphs)} graphs, not one. {_REMEDY}")
    placement = _optional(report.block, "placement", dict, source) or {"target": CPU}
    target = short_name(strict_json.field(placement, "target", str, source))
    evidence = Evidence(document, CPU if target == "xnnpack" else target, report.count.done)
    evidence.graph_sha256, evidence.files = min(graphs), files
    if "cases" in document:
        listed = strict_json.field(document, "cases", list, source)
        evidence.checks.append(Check("cases", len(listed), "==", evidence.cases))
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
    if (target := placement["target"]).startswith("litert_"):
        logged = {"replacing": placement["delegation"], "partitioned": placement["partitioned"]}
        return delegation.accelerator_checks(logged, target)
    found = profiles.measure_placement(placement, target)
    checks = profiles.placement_checks(placement, target)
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


def _judge_head(evidence: Evidence, source: object) -> None:
    document, rows, indices = evidence.document, [], set()
    for place, entry in enumerate(strict_json.field(document, "npu_rows", list, source)):
        where = f"{source}, npu_rows[{place}]"
        row = {key: strict_json.field(entry, key, bool, where) for key in ("finite", "top1_match")}
        # Only our probe measures the gap, and so only its rows can be near-ties.
        gap = _optional(entry, "top1_gap", float, where) if evidence.block else None
        rows.append({**row, "snr_db": _optional(entry, "snr_db", float, where), "top1_gap": gap})
        index = _optional(entry, "index", int, where)
        indices.add(place if index is None else index)
    composite = _optional(document, "composite_with_norm", bool, source)
    expected = evidence.cases if evidence.block else len(rows)
    evidence.head_rows, evidence.cases = rows, len(rows)
    evidence.checks += [
        Check("composite_with_norm", composite, "==", True, "the norm and all shards in one graph"),
        Check("rows", len(rows), ">=", gates.MIN_ROWS),
        Check("distinct_rows", len(indices), "==", expected),
        *gates.value_checks(rows),
    ]
