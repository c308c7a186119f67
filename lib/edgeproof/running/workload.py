"""The runs that give a reference's cases, and those that are wrong on purpose."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from edgeproof.compare.cases import Cases
from edgeproof.graphs import Graph
from edgeproof.graphs.copies import Nudged
from edgeproof.graphs.graph import NO_TENSOR
from edgeproof.graphs.nudge import Nudge
from edgeproof.running import example
from edgeproof.running.feeds import feed_for, wrong_feeds
from edgeproof.running.workers import Run
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.keys import content_key
from edgeproof.storage.store import CaseKey

_CASES_TRIED_AS_CONTROL = 4


class Workload:
    """One run for each case. A flow whose graph takes its cases otherwise overrides the methods."""

    corrupts_outputs = True  # as a control; a flow may bring wrong outputs of its own instead
    is_provable = True  # its reference is that of a whole model, whose weights it may hold
    inputs_reach_every_sum = False  # if so, nudged inputs alone make all rounding fall anew
    _own_copies: Callable[[int], Nudged] | None = None

    def __init__(self, graph: Graph, reference: Cases, cases: Sequence[str] | None = None) -> None:
        self.graph, self.reference = graph, reference
        self.cases = list(reference.cases if cases is None else cases)

    def on(self, graph: Graph) -> "Workload":
        """The same work for another form of the graph."""
        other = copy.copy(self)
        other.graph = graph
        return other

    def with_copies(self, make: Callable[[int], Nudged]) -> "Workload":
        """The same work, whose noise is measured on the copies that `make` gives by number."""
        other = copy.copy(self)
        other._own_copies = make
        return other

    def nudge(self, precision: str, copy: int) -> Nudged:
        if self._own_copies:
            return self._own_copies(copy)
        # Most of fp32's noise is that of its sums, so a large graph can do without a copy.
        spared = self.inputs_reach_every_sum and self.graph.is_large and precision == "fp32"
        return Nudge(self.graph, precision, copy, inputs_only=spared and copy > 0)

    def feed(self, case: str) -> Arrays:
        return feed_for(self.graph, self.reference, case)

    def size(self, case: str) -> int:
        """A measure of what the case costs to run."""
        return sum(values.size for values in self.reference.inputs(case).values())

    @cached_property
    def keys(self) -> dict[str, CaseKey]:
        return {case: CaseKey(case, self._key(self.feed(case))) for case in self.cases}

    def _key(self, feed: Arrays) -> str:
        # Format 1 stored such a graph's cases without its sequences, or with the state of others.
        graph = self.graph
        if graph.stateful or any(tensor.dtype == NO_TENSOR for tensor in graph.outputs.values()):
            return content_key(feed=feed, whole=True)
        tail = self.reference.tail
        return content_key(feed=feed, tail=tail.key) if tail else content_key(feed=feed)

    def _run(self, key: CaseKey, feed: Callable[[], Arrays]) -> Run:
        if tail := self.reference.tail:
            return Run([key], feed, lambda outputs: [outputs | tail.run(feed(), outputs)])
        return Run([key], feed)

    def runs(self, cases: Sequence[str]) -> list[Run]:
        return [self._run(self.keys[case], partial(self.feed, case)) for case in cases]

    def examples(self) -> Iterator[tuple[Arrays, dict[str, Any]]]:
        """Feeds that hold none of the user's data, each with what the report says of it."""
        return example.attempts(map(self.feed, self.cases))

    def wrong_runs(self) -> Iterator[tuple[str, str, Run]]:
        """Each with its name, and the case that it must be told apart from. One must be."""
        for case in self.cases[:: max(len(self.cases) // _CASES_TRIED_AS_CONTROL, 1)]:
            for name, feed in wrong_feeds(self.feed(case)):
                key = CaseKey(f"{case} {name}", self._key(feed), control=True)
                yield f"wrong inputs ({name}, case {case})", case, self._run(key, feed.copy)
