"""Gate on which provider ran an ONNX graph, from the profile of each load."""

from collections.abc import Sequence

from edgeproof.backends.onnx.profiles import measure_placement, placement_checks
from edgeproof.backends.processors import CPU, CPU_PROVIDER, NPU, short_name
from edgeproof.backends.protocol import OnCpu, SessionFacts
from edgeproof.steps.gates import Control, worst_of
from edgeproof.steps.step import Step

_AFTER_FALLBACK = "The provider left the work to the CPU: see `left_to_cpu` in the report."
_ON_VITISAI = "docs/npu.md says what VitisAI takes, and which options an NPU needs."
_CONTROL = "provider switched off"


def judge_provider(step: Step, sessions: Sequence[SessionFacts], on_cpu: OnCpu) -> None:
    provider, profile = sessions[-1]["provider"], sessions[-1].get("profile")
    step.placement = {"target": provider}
    if profile:
        step.placement |= measure_placement(profile, provider) | profile
    if provider == CPU_PROVIDER:
        return

    checks = worst_of(
        check for session in sessions for check in placement_checks(session["profile"], provider)
    )
    step.checks[:0] = checks  # a fallback explains whatever else went wrong
    is_vitisai = short_name(provider) == NPU
    if not all(check.passed for check in checks):
        step.next_on_failure = f"{_AFTER_FALLBACK} {_ON_VITISAI}" if is_vitisai else _AFTER_FALLBACK
    if is_vitisai and "operators" not in sessions[-1]["profile"].get("provider_log", {}):
        step.notes.append("VitisAI logged no summary, so its own CPU nodes count as the NPU's.")

    unplaced = on_cpu() or _credited_to_the_cpu(sessions[-1])
    step.controls[:] = [control for control in step.controls if control.name != _CONTROL]
    step.controls.append(Control.judged(_CONTROL, placement_checks(unplaced["profile"], provider)))


def _credited_to_the_cpu(session: SessionFacts) -> SessionFacts:
    """For a graph that the CPU cannot run, such as a compiled one."""
    profile = session["profile"]
    providers = {f"{CPU} for {name}": work for name, work in profile["providers"].items()}
    return {"profile": {**profile, "providers": providers}}
