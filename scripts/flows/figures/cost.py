"""What a graph costs to ship and to run: its size, its peak memory and its latency."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import backend_of
from edgeproof.compare.cases import Cases
from edgeproof.graphs import Graph
from edgeproof.running.feeds import feed_for
from edgeproof.running.identity import runtime_identity
from edgeproof.running.runner import Runner
from edgeproof.steps import unreal
from edgeproof.steps.report import number

_SECONDS, _FEWEST_RUNS, _CASES_SEEN = 0.7, 5, 64


@dataclass(frozen=True)
class Cost:
    """None stands for what was not measured, as on an emulator."""

    latency_ms: float | None = None
    peak_memory_bytes: float | None = None
    bytes: float | None = None

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> "Cost":
        """From any part of a report that holds these keys."""
        values = {key.name: stored.get(key.name) for key in fields(cls)}
        return cls(**{key: value for key, value in values.items() if number(value) is not None})

    def beats(self, other: "Cost", goal: str) -> bool | None:
        """None if either lacks the figure of that goal."""
        key = {"speed": "latency_ms", "memory": "peak_memory_bytes", "size": "bytes"}[goal]
        own, others = getattr(self, key), getattr(other, key)
        return own < others if own and others else None

    def speed_up(self, baseline: "Cost") -> float | None:
        if not (self.latency_ms and baseline.latency_ms):
            return None
        return baseline.latency_ms / self.latency_ms


def typical_case(reference: Cases) -> str:
    """Of those with the smallest batch, the one of the middle size."""
    batches, sizes = {}, {}
    for case in reference.cases[:: -(-len(reference.cases) // _CASES_SEEN)]:
        inputs = reference.inputs(case).values()
        batches[case] = max((len(values) for values in inputs if values.ndim), default=1)
        sizes[case] = sum(values.size for values in inputs)
    smallest_batch = min(batches.values())
    cases = [
        case for case in sorted(sizes, key=sizes.__getitem__) if batches[case] == smallest_batch
    ]
    return cases[(len(cases) - 1) // 2]


def measure_cost(graph: Graph, reference: Cases, options: RunOptions, log: Path) -> Cost:
    """In a process of its own. The latency is the lower quartile of runs of a typical case."""
    size = sum(file.stat().st_size for file in graph.files)
    if unreal.marks(runtime_identity(backend_of(graph), options)):
        return Cost(bytes=size)
    feed = feed_for(graph, reference, typical_case(reference))
    with Runner(graph, options, log) as runner:
        runner.run(feed)
        seconds: list[float] = []
        started = time.monotonic()
        while len(seconds) < _FEWEST_RUNS or time.monotonic() - started < _SECONDS:
            seconds.append(runner.run(feed).seconds)
        memory = runner.finish()["memory_end"]
    latency_ms = 1000 * sorted(seconds)[len(seconds) // 4]
    return Cost(latency_ms, memory.get("peak_rss") or memory["rss"], size)
