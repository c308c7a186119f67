"""Run the one check on the CPU and then on the target, with timings and no stored result."""

import platform
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgeproof.backends.onnx.npu_driver import npu_driver
from edgeproof.backends.onnx.provider_log import log_checks
from edgeproof.backends.onnx.providers import ProviderMissing, locate_provider
from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import CPU_PROVIDER, NPU, short_name
from edgeproof.backends.protocol import SessionFacts
from edgeproof.backends.registry import backend_of
from edgeproof.check.fp16_check import LEFT_OPEN
from edgeproof.check.graph_check import run_and_judge
from edgeproof.check.result import CheckResult
from edgeproof.console import say
from edgeproof.errors import StepError, require
from edgeproof.graphs import Graph
from edgeproof.running.identity import runtime_identity
from edgeproof.running.loop import CheckLoop
from edgeproof.running.workers import Run, Schedule
from edgeproof.running.workload import Workload
from edgeproof.steps.step import Step
from edgeproof.storage.store import CaseKey
from flows.probe.workloads import Probed

CPU_ONLY = "CPU only; no NPU placement was measured"
_TIMED_RUNS, _FEWEST_TIMED_RUNS = 20, 3
_TIMED_SECONDS = 10.0  # a slow graph gets fewer runs
_PROFILED_EVENTS = 50_000  # about 1 KB each; later cases run with profiling off


@dataclass(frozen=True)
class _Session:
    """The check on one processor, and how long a case took there."""

    loop: CheckLoop
    result: CheckResult
    latency_ms: dict[str, float]

    @property
    def facts(self) -> SessionFacts:
        return self.loop.sessions[0].facts


def choose_target(options: RunOptions, cpu_if_missing: bool) -> RunOptions:
    """Refuse a missing provider before any work, or, if that is allowed, take the CPU."""
    try:
        locate_provider(require("onnxruntime", "onnx"), options)
    except ProviderMissing:
        if not cpu_if_missing or options.provider_options:
            raise
        say("this host has no NPU provider, so the graph is validated on the CPU only")
        return RunOptions(options.threads, session_config=options.session_config)
    return options


def probe(
    step: Step,
    graph: Graph,
    probed: Probed,
    target: RunOptions,
    schedule: Schedule,
    fp16_on_cpu: bool = False,
) -> None:
    runtime = runtime_identity(backend_of(graph))
    step.env.update(packages={runtime["runtime"]: runtime["version"]}, threads=target.threads)
    step.fields.update(
        hardware=CPU_ONLY,
        os=platform.platform(),
        onnxruntime_version=runtime["version"],
        npu_devices=0,
        npu_node_events=0,
        latency_ms={},
    )
    if target.on_cpu:
        _probe_cpu(step, graph, probed, target, schedule, fp16_on_cpu)
    else:
        _probe_accelerator(step, graph, probed, target, schedule)


def _probe_cpu(
    step: Step,
    graph: Graph,
    probed: Probed,
    target: RunOptions,
    schedule: Schedule,
    fp16_on_cpu: bool,
) -> None:
    config = {**probed.cpu_session, **target.session_config}
    options = RunOptions(target.threads, profile=True, session_config=config)
    cpu = _run(step, graph, probed, options, schedule, fp16_on_cpu)
    probed.loaded(cpu.facts)
    step.fields["latency_ms"]["cpu"] = cpu.latency_ms
    _finish(step, probed, cpu, cpu)
    step.notes.append(f"Validated on the {CPU_ONLY}.")


def _probe_accelerator(
    step: Step, graph: Graph, probed: Probed, target: RunOptions, schedule: Schedule
) -> None:
    """The CPU goes first, so that a wrong graph fails before a compiler can hang on it. Neither
    run needs the copy that rounds to fp16, as a device shows its own overflow."""
    cpu = None
    if not graph.is_compiled:
        options = RunOptions(target.threads, profile=True, session_config=probed.cpu_session)
        cpu = _run(step, graph, probed, options, schedule, fp16_on_cpu=True)
        if not _holds_on_cpu(step, probed, cpu):
            step.next_on_failure = (
                f"It fails on the CPU already, so {target.provider} was not tried."
            )
            return

    example_on_cpu = step.fields.get("example")
    device = _run(step, graph, probed, target, schedule, fp16_on_cpu=True)
    if cpu:
        step.fields["example"] = example_on_cpu  # a bundle is replayed against these outputs
        step.notes[:] = [note for note in step.notes if note != LEFT_OPEN]
        step.fields.pop("fp16", None)
    else:
        probed.loaded(device.facts)
    _finish(step, probed, device, cpu)
    _describe_device(step, device, cpu)


def _holds_on_cpu(step: Step, probed: Probed, cpu: _Session) -> bool:
    """Its gates join the step's, with `cpu_` before their names. If any fails, the report is about
    this run."""
    probed.loaded(cpu.facts)
    step.fields["latency_ms"]["cpu"] = cpu.latency_ms
    checks = [replace(c, name=f"cpu_{c.name}") for c in probed.value_checks(cpu.result)]
    checks = [*step.checks, *checks]
    holds = all(check.passed for check in checks)
    if not holds:
        _finish(step, probed, cpu, cpu)
    step.checks = checks
    return holds


def _run(
    step: Step,
    graph: Graph,
    probed: Probed,
    options: RunOptions,
    schedule: Schedule,
    fp16_on_cpu: bool,
) -> _Session:
    name, work = short_name(options.provider), probed.work
    log_stem = f"probe_{step.input(graph.path).sha256[:8]}_{_plain(name)}"

    def log_name(session: int) -> str:
        return f"{log_stem}{session if session > 1 else ''}.runtime.log"

    nodes = max(sum(graph.operators.values()), 1)
    schedule = replace(schedule, profiled_runs=min(_PROFILED_EVENTS // nodes + 1, len(work.cases)))
    say(f"loading {graph.path} on {name}")
    with CheckLoop(step, graph, options, schedule, log_name, keep=False) as loop:
        loop.run(work.runs(work.cases), f"cases on {name}")
        seconds = _time_first_case(loop, work)
        result = run_and_judge(step, loop, probed.judge, work, fp16_on_cpu)
    p50, p95 = 1000 * np.percentile(seconds, [50, 95])
    warm_up = 1000 * result.examined.entries[work.cases[0]]["seconds"]
    return _Session(
        loop, result, {"warm_up": warm_up, "p50": p50, "p95": p95, "runs": len(seconds)}
    )


def _plain(name: str) -> str:
    return "".join(character for character in name if character.isalnum())


def _time_first_case(loop: CheckLoop, work: Workload) -> list[float]:
    seconds: list[float] = []
    for number in range(_TIMED_RUNS):
        if number >= _FEWEST_TIMED_RUNS and sum(seconds) >= _TIMED_SECONDS:
            break
        key = CaseKey(f"timed {number}", "", control=True)
        run = Run([key], feed=lambda: work.feed(work.cases[0]), split=lambda outputs: [{}])
        loop.run([run], label="")
        seconds.append((loop.store.entry(key) or {})["seconds"])
    return seconds


def _finish(step: Step, probed: Probed, session: _Session, cpu: _Session | None) -> None:
    facts, profile = session.facts, session.facts["profile"]
    if not profile["providers"]:
        raise StepError("the profile holds no node. Give a graph that computes something.")
    probed.finish(session.loop, session.result, on_cpu=lambda: cpu.facts if cpu else None)
    step.fields.update(
        provider=facts["provider"],
        provider_version=facts["provider_version"],
        session_providers=facts["session_providers"],
        cpu_node_events=profile["providers"].get(CPU_PROVIDER, {}).get("events", 0),
        load_s=facts["load_seconds"],
        profile_file=f"logs/{facts['profile_file']}",
    )


def _describe_device(step: Step, device: _Session, cpu: _Session | None) -> None:
    assert step.placement
    provider = device.facts["provider"]
    step.fields["latency_ms"]["target"] = device.latency_ms
    if short_name(provider) == NPU:
        step.fields |= _npu_fields(device.facts, step.placement["node_events"])
    else:
        step.fields["hardware"] = f"{_where(device.facts)}; no AMD NPU placement was measured"
    beside = f", and {cpu.latency_ms['p50']:.3g} ms on the CPU" if cpu else ""
    step.notes.append(
        f"{provider} ran {step.placement['node_share']:.0%} of the nodes. A case takes "
        f"{device.latency_ms['p50']:.3g} ms{beside} (p50)."
    )


def _npu_fields(facts: SessionFacts, node_events: int) -> dict[str, Any]:
    logged = facts["profile"].get("provider_log", {})
    ran_there = node_events and all(check.passed for check in log_checks(logged))
    return {
        "hardware": "AMD NPU" if ran_there else CPU_ONLY,
        "npu_devices": len(facts.get("devices", ())) or None,  # AMD's own wheel does not list them
        "npu_node_events": node_events,
        "driver_version": npu_driver(),
    }


def _where(facts: SessionFacts) -> str:
    """A plugin lists its devices, and a built-in provider names at most their kind."""
    kind = facts["devices"][0]["type"] if facts.get("devices") else facts["device"]
    return f"{facts['provider']} on a {kind} device" if kind else str(facts["provider"])
