"""Refuse held-out cases that the search would see, under any name, batch or padding."""

from collections.abc import Iterator

from edgeproof.compare import samples
from edgeproof.compare.reference import Reference
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.running.feeds import feed_for
from edgeproof.storage.keys import content_key


def refuse_overlap(graph: Graph, search: Reference, held_out: Reference) -> None:
    seen = dict(_samples(graph, search))
    for key, where in _samples(graph, held_out):
        if key in seen:
            raise StepError(
                f"the search and held-out cases overlap: {where} of {held_out.path} is "
                f"{seen[key]} of {search.path}. Record them from different inputs."
            )


def _samples(graph: Graph, reference: Reference) -> Iterator[tuple[str, str]]:
    for case in reference.cases:
        feed = feed_for(graph, reference, case)
        yield content_key(feed=feed), f"case {case!r}"
        # A row of single numbers, such as two ids, may well occur in both sets.
        if all(values.ndim < 2 for values in feed.values()):
            continue
        for row, sample in enumerate(samples.rows_of(feed)):
            if any(values.astype(bool).any() for values in sample.values()):  # else a filler row
                yield samples.key_of(sample), f"row {row} of case {case!r}"
