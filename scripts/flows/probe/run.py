"""Judge a graph on the CPU, then on the target with profiling. No stored row is ever used."""

import platform
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgeproof.console import progress, say
from edgeproof.errors import StepError, require
from edgeproof.feeds import wrong_feeds
from edgeproof.gates import Check, Control
from edgeproof.graphs import Graph
from edgeproof.reference import Arrays
from edgeproof.runner import CPU_PROVIDER, Runner, RunOptions, RunRefused, runtime_identity
from edgeproof.runtimes import onnx_profile
from edgeproof.runtimes.onnx_profile import CPU, NPU, short_name
from edgeproof.runtimes.onnx_providers import ProviderMissing, locate_provider
from edgeproof.step import Rows, Step
from flows.head.gates import Row
from flows.probe.driver import npu_driver
from flows.probe.replay import describe_outputs
from flows.probe.workloads import Workload

CPU_ONLY = "CPU only; no NPU placement was measured"
_TIMED_RUNS = 20
_TIMED_SECONDS = 10.0  # a slow graph gets fewer runs, down to three
_PROFILED_EVENTS = 50_000  # about 1 KB each; later rows run with profiling off
_ROWS_TRIED_AS_CONTROL = 4
_AFTER_FALLBACK = (
    "The provider left the work to the CPU. VitisAI takes A16W8 QDQ MatMuls of up to 32768 "
    "columns with per-tensor scales, and no fp32 or A8W8 ones; docs/npu.md has more to try."
)


@dataclass(frozen=True)
class _Session:
    facts: dict[str, Any]
    rows: list[Row]
    first_outputs: Arrays
    latency_ms: dict[str, float]
    control: Control | None


def choose_target(options: RunOptions, cpu_if_missing: bool) -> RunOptions:
    """Refuse a missing provider before any work, or, if that is allowed, take the CPU."""
    try:
        locate_provider(require("onnxruntime", "onnx"), options)
    except ProviderMissing:
        if not cpu_if_missing:
            raise
        say("this host has no NPU provider, so the graph is validated on the CPU only")
        return RunOptions(options.threads)
    return options


def probe(step: Step, graph: Graph, work: Workload, target: RunOptions, limit_s: float) -> None:
    runtime = runtime_identity("onnx")
    step.env.update(packages={runtime["runtime"]: runtime["version"]}, threads=target.threads)
    step.fields.update(
        hardware=CPU_ONLY,
        os=platform.platform(),
        onnxruntime_version=runtime["version"],
        npu_devices=0,
        npu_node_events=0,
    )
    cpu_only = short_name(target.provider) == CPU
    # The CPU goes first: a wrong graph then fails before a compiler can hang on it.
    options = RunOptions(target.threads, profile=True, session_config=work.cpu_session)
    cpu = judged = _run(step, graph, work, options, limit_s)
    work.begin(cpu.facts)
    on_cpu = work.value_checks(cpu.rows)
    step.fields["latency_ms"] = {"cpu": cpu.latency_ms}
    step.fields["example"] = {
        "case": work.ids[0],
        "session_config": work.cpu_session,
        "min_snr_db": work.min_snr_db,
        "outputs": describe_outputs(cpu.first_outputs),
    }
    step.checks += [c if cpu_only else replace(c, name=f"cpu_{c.name}") for c in on_cpu]
    if cpu_only:
        step.notes.append(f"Validated on the {CPU_ONLY}.")
    elif all(check.passed for check in step.checks):
        judged = _run(step, graph, work, target, limit_s)
        step.checks += work.value_checks(judged.rows)
        _judge_placement(step, work, judged, cpu)
    else:
        step.next_on_failure = f"It fails on the CPU already, so {target.provider} was not tried."
    _record(step, work, judged)


def _run(step: Step, graph: Graph, work: Workload, options: RunOptions, limit_s: float) -> _Session:
    name = short_name(options.provider)
    log = step.log(f"probe_{step.input(graph.path).sha256[:8]}_{_plain(name)}.runtime.log")
    profiled = _PROFILED_EVENTS // max(sum(graph.operators.values()), 1) + 1
    rows, first_outputs = [], Arrays()
    say(f"loading {graph.path} on {name}")
    with Runner(graph, options, log, limit_s) as runner:
        with progress(f"rows on {name}", len(work.ids)) as advance:
            for place in range(len(work.ids)):
                result = runner.run(work.feed(place))
                first_outputs = first_outputs or result.outputs
                rows.append({**work.measure(place, result.outputs), "wall_s": result.seconds})
                if len(rows) == min(profiled, len(work.ids)):
                    runner.end_profile()
                advance(1)
        latency = {"warm_up": 1000 * rows[0]["wall_s"], **_latency_ms(runner, work.feed(0))}
        return _Session(runner.facts, rows, first_outputs, latency, _control(runner, work))


def _plain(name: str) -> str:
    return "".join(character for character in name if character.isalnum())


def _latency_ms(runner: Runner, feed: Arrays) -> dict[str, float]:
    seconds: list[float] = []
    while len(seconds) < 3 or (len(seconds) < _TIMED_RUNS and sum(seconds) < _TIMED_SECONDS):
        seconds.append(runner.run(feed).seconds)
    p50, p95 = 1000 * np.percentile(seconds, [50, 95])
    return {"p50": p50, "p95": p95, "runs": len(seconds)}


def _control(runner: Runner, work: Workload) -> Control | None:
    """None if the runtime refuses every wrong input."""
    control = None
    for place in range(min(len(work.ids), _ROWS_TRIED_AS_CONTROL)):
        for name, feed in wrong_feeds(work.feed(place)):
            try:
                row = work.measure(place, runner.run(feed).outputs)
            except RunRefused:
                continue
            control = Control.judged(f"wrong inputs ({name})", work.value_checks([row]))
            if control.rejected:
                return control
    return control


def _judge_placement(step: Step, work: Workload, target: _Session, cpu: _Session) -> None:
    provider, profile = target.facts["provider"], target.facts["profile"]
    found = onnx_profile.measure_placement(profile, provider)
    checks: list[Check] = onnx_profile.placement_checks(profile, provider)
    checks += work.placement_checks(found)
    # First, as a fallback explains whatever else went wrong.
    step.checks[:0] = checks
    if not all(check.passed for check in checks):
        step.next_on_failure = _AFTER_FALLBACK
    unplaced = onnx_profile.placement_checks(cpu.facts["profile"], provider)
    step.controls.append(Control.judged("provider switched off", unplaced))

    devices = target.facts.get("devices", [])
    step.fields["latency_ms"]["target"] = target.latency_ms
    if short_name(provider) == NPU:
        step.fields.update(
            hardware="AMD NPU" if found["node_events"] else CPU_ONLY,
            npu_devices=len(devices) or None,  # AMD's own wheel does not list them
            npu_node_events=found["node_events"],
            driver_version=npu_driver(),
        )
    else:
        device = f" on a {devices[0]['type']} device" if devices else ""
        step.fields["hardware"] = f"{provider}{device}; no AMD NPU placement was measured"
        step.notes.append(f"The target was {step.fields['hardware']}.")
    step.notes.append(
        f"{provider} ran {found['node_share']:.0%} of the nodes. A row takes "
        f"{target.latency_ms['p50']:.3g} ms, and {cpu.latency_ms['p50']:.3g} ms on the CPU (p50)."
    )


def _record(step: Step, work: Workload, session: _Session) -> None:
    facts, profile = session.facts, session.facts["profile"]
    if not profile["providers"]:
        raise StepError("the profile holds no node. Give a graph that computes something.")
    work.record(session.rows)
    step.rows = Rows(len(work.ids), len(session.rows))
    step.controls += [session.control] if session.control else []
    step.placement = {
        "target": facts["provider"],
        **onnx_profile.measure_placement(profile, facts["provider"]),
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
