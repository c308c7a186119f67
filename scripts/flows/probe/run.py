"""Judge a graph on the CPU, then on the target with profiling. No stored result is used."""

import platform
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgeproof.backends.onnx import profiles
from edgeproof.backends.onnx.npu_driver import npu_driver
from edgeproof.backends.onnx.provider_log import log_checks
from edgeproof.backends.onnx.providers import ProviderMissing, locate_provider
from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import CPU, CPU_PROVIDER, NPU, short_name
from edgeproof.backends.registry import backend_of
from edgeproof.check import placement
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
from edgeproof.steps.gates import Check, Control
from edgeproof.steps.report import CaseCount
from edgeproof.steps.step import Step
from edgeproof.storage.store import CaseKey
from flows.probe.workloads import Probed

CPU_ONLY = "CPU only; no NPU placement was measured"
_TIMED_RUNS = 20
_TIMED_SECONDS = 10.0  # a slow graph gets fewer runs, down to three
_PROFILED_EVENTS = 50_000  # about 1 KB each; later cases run with profiling off
_AFTER_FALLBACK = "The provider left the work to the CPU: see `left_to_cpu` in the report."
_ON_VITISAI = " docs/npu.md says what VitisAI takes, and which options an NPU needs."


@dataclass(frozen=True)
class _Session:
    facts: dict[str, Any]
    result: CheckResult
    latency_ms: dict[str, float]


def choose_target(options: RunOptions, cpu_if_missing: bool) -> RunOptions:
    """Refuse a missing provider before any work, or, if that is allowed, take the CPU."""
    try:
        locate_provider(require("onnxruntime", "onnx"), options)
    except ProviderMissing:
        if not cpu_if_missing:
            raise
        if options.provider_options:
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
    cpu_only, cpu, on_cpu = target.on_cpu, None, []
    # The CPU goes first: a wrong graph then fails before a compiler can hang on it.
    config = {**probed.cpu_session, **(target.session_config if cpu_only else {})}
    if cpu_only or not graph.is_compiled:
        options = RunOptions(target.threads, profile=True, session_config=config)
        # A device shows its own overflow.
        cpu = judged = _run(step, graph, probed, options, schedule, fp16_on_cpu or not cpu_only)
        probed.begin(cpu.facts)
        step.fields["latency_ms"]["cpu"] = cpu.latency_ms
        on_cpu = [replace(c, name=f"cpu_{c.name}") for c in probed.value_checks(cpu.result)]
    tried = not cpu_only and all(check.passed for check in [*step.checks, *on_cpu])
    if tried:
        step.checks += on_cpu
        example = step.fields.get("example")
        judged = _run(step, graph, probed, target, schedule, True)
        if cpu:  # a bundle is replayed against the CPU's outputs, where there are any
            step.fields["example"] = example
            step.notes[:] = [note for note in step.notes if note != LEFT_OPEN]
            step.fields.pop("fp16", None)
        else:
            probed.begin(judged.facts)
        _judge_placement(step, probed, judged, cpu)
    before = len(step.checks)
    _record(step, probed, judged)
    placement.name_device(step, target if tried or cpu_only else RunOptions(), judged.facts)
    if cpu_only:
        step.notes.append(f"Validated on the {CPU_ONLY}.")
    elif not tried:
        step.checks[before:] = on_cpu
        step.next_on_failure = f"It fails on the CPU already, so {target.provider} was not tried."


def _run(
    step: Step,
    graph: Graph,
    probed: Probed,
    options: RunOptions,
    schedule: Schedule,
    fp16_on_cpu: bool,
) -> _Session:
    name, work = short_name(options.provider), probed.work
    log = f"probe_{step.input(graph.path).sha256[:8]}_{_plain(name)}{{}}.runtime.log"
    profiled = min(_PROFILED_EVENTS // max(sum(graph.operators.values()), 1) + 1, len(work.cases))
    schedule = replace(schedule, profiled_runs=profiled)
    say(f"loading {graph.path} on {name}")
    with CheckLoop(
        step, graph, options, schedule, lambda n: log.format(n if n > 1 else ""), keep=False
    ) as loop:
        loop.run(work.runs(work.cases), f"cases on {name}")
        first = work.cases[0]
        again = [_run_again(loop, work, first, 0)]
        while len(again) < 3 or (len(again) < _TIMED_RUNS and sum(again) < _TIMED_SECONDS):
            again.append(_run_again(loop, work, first, len(again)))
        result = run_and_judge(step, loop, probed.judge, work, fp16_on_cpu)
    p50, p95 = 1000 * np.percentile(again, [50, 95])
    warm_up = 1000 * result.examined.entries[first]["seconds"]
    latency = {"warm_up": warm_up, "p50": p50, "p95": p95, "runs": len(again)}
    return _Session(loop.sessions[0].facts, result, latency)


def _plain(name: str) -> str:
    return "".join(character for character in name if character.isalnum())


def _run_again(loop: CheckLoop, work: Workload, case: str, number: int) -> float:
    """Returns the seconds."""
    key = CaseKey(f"timed {number}", "", control=True)
    loop.run([run := Run([key], lambda: work.feed(case), lambda outputs: [{}])], label="")
    return (loop.store.entry(run.keys[0]) or {})["seconds"]


def _judge_placement(step: Step, probed: Probed, target: _Session, cpu: _Session | None) -> None:
    provider, profile = target.facts["provider"], target.facts["profile"]
    found = profiles.measure_placement(profile, provider)
    checks: list[Check] = profiles.placement_checks(profile, provider)
    checks += probed.placement_checks(found)
    # First, as a fallback explains whatever else went wrong.
    step.checks[:0] = checks
    if not all(check.passed for check in checks):
        step.next_on_failure = _AFTER_FALLBACK + _ON_VITISAI * (short_name(provider) == NPU)
    # A compiled graph cannot run on the CPU, so its own nodes are credited to it.
    moved = {**profile, "providers": {f"{CPU} for {n}": p for n, p in profile["providers"].items()}}
    unplaced = profiles.placement_checks(cpu.facts["profile"] if cpu else moved, provider)
    step.controls.append(Control.judged("provider switched off", unplaced))

    devices = target.facts.get("devices", [])
    step.fields["latency_ms"]["target"] = target.latency_ms
    if short_name(provider) == NPU:
        agreed = all(check.passed for check in log_checks(profile.get("provider_log", {})))
        step.fields.update(
            hardware="AMD NPU" if found["node_events"] and agreed else CPU_ONLY,
            npu_devices=len(devices) or None,  # AMD's own wheel does not list them
            npu_node_events=found["node_events"],
            driver_version=npu_driver(),
        )
        if "operators" not in profile.get("provider_log", {}):
            step.notes.append("VitisAI logged no summary, so its own CPU nodes count as the NPU's.")
    else:
        device = devices[0]["type"] if devices else target.facts["device"]
        device = f" on a {device} device" if device else ""
        step.fields["hardware"] = f"{provider}{device}; no AMD NPU placement was measured"
    beside = f", and {cpu.latency_ms['p50']:.3g} ms on the CPU" if cpu else ""
    step.notes.append(
        f"{provider} ran {found['node_share']:.0%} of the nodes. A case takes "
        f"{target.latency_ms['p50']:.3g} ms{beside} (p50)."
    )


def _record(step: Step, probed: Probed, session: _Session) -> None:
    facts, profile = session.facts, session.facts["profile"]
    if not profile["providers"]:
        raise StepError("the profile holds no node. Give a graph that computes something.")
    probed.record(session.result)
    step.count = CaseCount(len(probed.work.cases), len(session.result.examined.cases))
    step.placement = {
        "target": facts["provider"],
        **profiles.measure_placement(profile, facts["provider"]),
        **profile,
    }
    step.fields.update(
        provider=facts["provider"],
        provider_version=facts["provider_version"],
        session_providers=facts["session_providers"],
        cpu_node_events=profile["providers"].get(CPU_PROVIDER, {}).get("events", 0),
        load_s=facts["load_seconds"],
        profile_file=f"logs/{facts['profile_file']}",
    )
