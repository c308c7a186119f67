"""Gate on where a store's cases ran, from the evidence of each session that gave a case."""

from collections.abc import Sequence
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.backends.protocol import SessionFacts
from edgeproof.backends.registry import backend_of
from edgeproof.graphs import Graph
from edgeproof.steps.step import Step


def judge(step: Step, graph: Graph, options: RunOptions, sessions: Sequence[SessionFacts]) -> None:
    backend_of(graph).judge_placement(step, options, sessions)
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
        note = f"The target was {step.placement['target']}, {where}."
        if note not in step.notes:
            step.notes.append(note)
