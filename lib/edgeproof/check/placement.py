"""Gate on where a store's cases ran, from the evidence of each session that gave a case."""

from collections.abc import Sequence
from typing import Any

from edgeproof.backends.litert import delegation
from edgeproof.backends.litert.delegation import delegated_share, delegation_checks
from edgeproof.backends.onnx.profiles import NPU, placement_checks, short_name
from edgeproof.backends.options import CPU_PROVIDER, RunOptions
from edgeproof.graphs import Graph
from edgeproof.steps.gates import Control, worst_of
from edgeproof.steps.step import Step

Sessions = Sequence[dict[str, Any]]


def judge(step: Step, graph: Graph, options: RunOptions, sessions: Sessions) -> None:
    if graph.format == "onnx":
        _judge_onnx(step, sessions)
    elif options.on_cpu:
        judge_litert(step, sessions, required=False)
    else:
        _judge_accelerator(step, options.target(graph.format), sessions)
    name_device(step, options, sessions[-1])


def name_device(step: Step, options: RunOptions, facts: dict[str, Any]) -> None:
    """Add to the step's placement the device, and the options that the user gave."""
    assert step.placement is not None
    device = "CPU" if options.on_cpu else facts.get("device")
    given = {
        "provider_options": options.provider_options,
        "session_options": options.session_config,
    }
    step.placement |= {"device": device, **{key: value for key, value in given.items() if value}}
    if not options.on_cpu:
        where = f"on this device: {device}" if device else "on a device that it does not name"
        told = f"The target was {step.placement['target']}, {where}."
        step.notes += [] if told in step.notes else [told]
    summary = step.placement.get("provider_log", {})
    if short_name(options.provider) == NPU and "profile" in facts and "operators" not in summary:
        step.notes.append("VitisAI logged no summary, so its own CPU nodes count as the NPU's.")


def judge_litert(step: Step, sessions: Sessions, required: bool = True) -> None:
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


def _judge_accelerator(step: Step, target: str, sessions: Sessions) -> None:
    evidence = [session["placement"] for session in sessions]
    worst = min(evidence, key=lambda logged: delegation.accelerated_share(logged, target))
    step.placement = {
        "target": target,
        "node_share": delegation.accelerated_share(worst, target),
        "delegation": worst["replacing"],
        "partitioned": worst["partitioned"],
        "left_to_cpu": worst["unsupported_operators"],
    }
    step.checks[:0] = delegation.accelerator_checks(worst, target)  # it explains any other failure
    control = delegation.accelerator_checks(sessions[-1]["placement_control"], target)
    step.controls.append(Control.judged("accelerator switched off", control))


def _judge_onnx(step: Step, sessions: Sessions) -> None:
    target = sessions[-1]["provider"]
    step.placement = {"target": target, **sessions[-1].get("profile", {})}
    if target != CPU_PROVIDER:
        step.checks += worst_of(
            check for session in sessions for check in placement_checks(session["profile"], target)
        )
