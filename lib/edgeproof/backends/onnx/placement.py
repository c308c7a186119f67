"""Gate on which provider ran an ONNX graph, from the profile of each load."""

from collections.abc import Sequence

from edgeproof.backends.onnx.profiles import placement_checks
from edgeproof.backends.processors import CPU_PROVIDER, NPU, short_name
from edgeproof.backends.protocol import SessionFacts
from edgeproof.steps.gates import worst_of
from edgeproof.steps.step import Step


def judge_provider(step: Step, sessions: Sequence[SessionFacts]) -> None:
    provider, profile = sessions[-1]["provider"], sessions[-1].get("profile", {})
    step.placement = {"target": provider, **profile}
    if provider == CPU_PROVIDER:
        return
    step.checks += worst_of(
        check for session in sessions for check in placement_checks(session["profile"], provider)
    )
    if short_name(provider) == NPU and "operators" not in profile.get("provider_log", {}):
        step.notes.append("VitisAI logged no summary, so its own CPU nodes count as the NPU's.")
