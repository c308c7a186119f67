"""What a graph costs to ship and to run: its size, its peak memory and its latency."""

import time
from pathlib import Path
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.compare.reference import Cases
from edgeproof.graphs import Graph
from edgeproof.running.feeds import feed_for
from edgeproof.running.identity import runtime_identity
from edgeproof.running.runner import Runner
from edgeproof.steps import unreal

GOALS = {"speed": "latency_ms", "memory": "peak_memory_bytes", "size": "bytes"}
NOT_MEASURED = dict.fromkeys(GOALS.values())
_SECONDS, _FEWEST_RUNS, _CASES_SEEN = 0.7, 5, 64


def typical_case(reference: Cases) -> str:
    """Of those with the smallest batch, the one of the middle size."""
    sizes = {}
    for case in reference.cases[:: -(-len(reference.cases) // _CASES_SEEN)]:
        inputs = reference.inputs(case).values()
        batch = max((len(values) for values in inputs if values.ndim), default=1)
        sizes[case] = batch, sum(values.size for values in inputs)
    smallest = [
        case
        for case in sorted(sizes, key=sizes.__getitem__)
        if sizes[case][0] == min(sizes.values())[0]
    ]
    return smallest[(len(smallest) - 1) // 2]


def measure_cost(graph: Graph, reference: Cases, options: RunOptions, log: Path) -> dict[str, Any]:
    """In a process of its own. The latency is the lower quartile of runs of a typical case."""
    size = {"bytes": sum(file.stat().st_size for file in graph.files)}
    if unreal.marks(runtime_identity(graph.format, options)):
        return NOT_MEASURED | size
    feed = feed_for(graph, reference, typical_case(reference))
    with Runner(graph, options, log) as runner:
        runner.run(feed)
        seconds: list[float] = []
        started = time.monotonic()
        while len(seconds) < _FEWEST_RUNS or time.monotonic() - started < _SECONDS:
            seconds.append(runner.run(feed).seconds)
        memory = runner.finish()["memory_end"]
    return {
        **size,
        "peak_memory_bytes": memory.get("peak_rss") or memory["rss"],
        "latency_ms": 1000 * sorted(seconds)[len(seconds) // 4],
    }
