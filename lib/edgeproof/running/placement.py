"""Gate on where a store's cases ran, from the evidence of each session that gave a case."""

from collections.abc import Sequence
from typing import Any

from edgeproof.compare.gates import Check, Control, worst_of
from edgeproof.runtimes.litert_log import delegated_share, delegation_checks
from edgeproof.runtimes.onnx_profile import placement_checks
from edgeproof.runtimes.options import CPU_PROVIDER
from edgeproof.steps.step import Step


def judge_litert(step: Step, sessions: Sequence[dict[str, Any]], required: bool = True) -> None:
    """With `required`, XNNPACK must have run every node; otherwise the report only says so."""
    evidence = [session["placement"] for session in sessions]
    shares = [delegated_share(placement) for placement in evidence]
    share = None if None in shares else min(share or 0.0 for share in shares)
    step.placement = {
        "target": "XNNPACK",
        "node_share": share,
        "delegation": "unknown" if share is None else evidence[-1]["replacing"],
    }
    if share is None:
        step.notes.append("The delegated node counts are unknown: this LiteRT does not log them.")
    checks = worst_of(check for placement in evidence for check in delegation_checks(placement))
    if required:
        step.checks += checks
        control = delegation_checks(sessions[-1]["placement_control"])
        step.controls.append(Control.judged("xnnpack_switched_off", control))
    elif not all(check.passed for check in checks):
        step.notes.append("XNNPACK did not run every node; LiteRT's own kernels ran the rest.")


def judge_onnx(step: Step, sessions: Sequence[dict[str, Any]]) -> None:
    target = sessions[-1]["provider"]
    step.placement = {"target": target, **sessions[-1].get("profile", {})}
    if target != CPU_PROVIDER:
        checks: list[Check] = []
        for session in sessions:
            checks += placement_checks(session["profile"], target)
        step.checks += worst_of(checks)
