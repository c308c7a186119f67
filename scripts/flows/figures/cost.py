"""What a graph costs to ship and to run: its size, its peak memory and its latency."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import CPU, short_name
from edgeproof.backends.registry import backend_of
from edgeproof.compare.cases import Cases
from edgeproof.flags import GOALS
from edgeproof.graphs import Graph
from edgeproof.running.feeds import feed_for
from edgeproof.running.identity import runtime_identity
from edgeproof.running.runner import Runner
from edgeproof.steps import unreal
from edgeproof.steps.report import number

_SECONDS, _FEWEST_RUNS, _CASES_SEEN = 0.7, 5, 64
_GAINS_AT, _SLOWER_AT = 0.8, 0.9  # of the fp32 graph's figure, and of its speed
_UNITS = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("bytes", 1))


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

    def figure(self, goal: str) -> float | None:
        return {"speed": self.latency_ms, "memory": self.peak_memory_bytes, "size": self.bytes}[
            goal
        ]

    def beats(self, other: "Cost", goal: str) -> bool | None:
        """None if either lacks the figure of that goal."""
        own, others = self.figure(goal), other.figure(goal)
        return own < others if own and others else None

    def gains_on(self, fp32: "Cost") -> bool:
        """Whether it is smaller, faster or leaner by enough to matter."""
        pairs = zip(astuple(self), astuple(fp32), strict=True)
        return any(own and others and own <= _GAINS_AT * others for own, others in pairs)

    def is_slower_than(self, fp32: "Cost") -> bool:
        """By more than timings drift."""
        return (self.speed_up(fp32) or 1) < _SLOWER_AT

    def speed_up(self, baseline: "Cost") -> float | None:
        if not (self.latency_ms and baseline.latency_ms):
            return None
        return baseline.latency_ms / self.latency_ms


@dataclass(frozen=True)
class BesideFp32:
    """The cost of a graph that we made, and that of its float graph on the same processor."""

    own: Cost
    fp32: Cost
    processor: str
    goal: str  # for which it was made

    @classmethod
    def read(cls, stored: Any) -> "BesideFp32 | None":
        with suppress(LookupError, TypeError, AttributeError):
            own, fp32 = Cost.read(stored["own"]), Cost.read(stored["fp32"])
            if own.bytes and fp32.bytes and stored["goal"] in GOALS:
                return cls(own, fp32, str(stored["processor"]), stored["goal"])
        return None

    def size_in_words(self) -> str:
        share = (self.own.bytes or 0) / (self.fp32.bytes or 1)
        return f"{in_bytes(self.own.bytes)}, {share:.0%} of the fp32 graph"

    def speed_in_words(self) -> str:
        """Empty where no time was measured."""
        if not (speed_up := self.own.speed_up(self.fp32)):
            return ""
        words = f"{self.own.latency_ms:.3g} ms on {self.processor}, {speed_up:.2f} times as fast"
        return f"{words} as fp32{', which is slower' * self.own.is_slower_than(self.fp32)}"

    def in_words(self) -> Iterator[str]:
        yield f"Size: {self.size_in_words()}."
        if speed := self.speed_in_words():
            yield f"Speed: {speed}."
        if not self.own.gains_on(self.fp32):
            yield "It is neither smaller nor faster than fp32 by enough to matter."


def processor_of(block: Mapping[str, Any]) -> str:
    """On which the step of that report's block ran its graph."""
    target = short_name(str((block["placement"] or {}).get("target") or CPU))
    if target != CPU:
        return f"the {target} provider"
    return f"the {block['env']['cpu']['machine']} CPU that checked it"


def in_bytes(count: float | None) -> str:
    """With three digits, in the unit that suits them."""
    if count is None:
        return "-"
    rounded = float(f"{count:.3g}")
    unit, size = next((unit, size) for unit, size in _UNITS if rounded >= size or size == 1)
    return f"{rounded / size:g} {unit}"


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
