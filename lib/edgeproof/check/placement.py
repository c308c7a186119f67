"""Gate on where a store's cases ran, from the evidence of each session that gave a case."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.backends.protocol import OnCpu, SessionFacts
from edgeproof.backends.registry import backend_of
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.running.loop import CheckLoop
from edgeproof.running.workload import Workload
from edgeproof.steps.step import Step


def judge(
    step: Step,
    graph: Graph,
    options: RunOptions,
    sessions: Sequence[SessionFacts],
    on_cpu: OnCpu = lambda: None,
) -> None:
    backend_of(graph).judge_placement(step, options, sessions, on_cpu)
    _name_device(step, options, sessions[-1])


def profile_on_cpu(step: Step, loop: CheckLoop, work: Workload) -> SessionFacts | None:
    """The smallest case, with the accelerator switched off. None if the CPU cannot run it."""
    graph, case = loop.graph, min(work.cases, key=work.size)
    options = RunOptions(loop.options.threads, profile=True, decoder=loop.options.decoder)
    files = list(map(step.input, graph.files))
    with suppress(StepError), CheckLoop(step, graph, options, aside=files) as on_cpu:
        if on_cpu.missing([work.keys[case]]):
            on_cpu.run(work.runs([case]), "control")
        if entry := on_cpu.store.entry(work.keys[case]):
            return on_cpu.store.session(entry["session"])
    return None


def _name_device(step: Step, options: RunOptions, facts: dict[str, Any]) -> None:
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
