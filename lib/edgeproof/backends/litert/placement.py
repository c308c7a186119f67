"""Gate on which delegate ran a LiteRT graph, from the log of each load."""

from collections.abc import Sequence

from edgeproof.backends.litert.delegation import (
    accelerated_share,
    accelerator_checks,
    delegated_share,
    delegation_checks,
)
from edgeproof.backends.protocol import SessionFacts
from edgeproof.steps.gates import Control, worst_of
from edgeproof.steps.step import Step


def judge_xnnpack(step: Step, sessions: Sequence[SessionFacts], required: bool = True) -> None:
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


def judge_accelerator(step: Step, target: str, sessions: Sequence[SessionFacts]) -> None:
    evidence = [session["placement"] for session in sessions]
    worst = min(evidence, key=lambda logged: accelerated_share(logged, target))
    step.placement = {
        "target": target,
        "node_share": accelerated_share(worst, target),
        "delegation": worst["replacing"],
        "partitioned": worst["partitioned"],
        "left_to_cpu": worst["unsupported_operators"],
    }
    step.checks[:0] = accelerator_checks(worst, target)  # it explains any other failure
    control = accelerator_checks(sessions[-1]["placement_control"], target)
    step.controls.append(Control.judged("accelerator switched off", control))
