"""Refuse held-out cases that the search would see, under any name, batch or padding."""

from collections.abc import Iterator

import numpy as np

from edgeproof.compare.reference import Reference
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.running.feeds import feed_for
from edgeproof.storage.arrays import Arrays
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
        for row, sample in enumerate(_rows(feed)):
            if any(values.astype(bool).any() for values in sample.values()):  # else a filler row
                yield content_key(sample=_unpadded(sample)), f"row {row} of case {case!r}"


def _rows(feed: Arrays) -> list[Arrays]:
    """The batch is the first axis of the largest input. What lacks that axis is no sample."""
    largest = max(feed.values(), key=np.size, default=np.zeros(0))
    if largest.ndim < 2:
        return []
    batched = {name: v for name, v in feed.items() if v.shape[:1] == largest.shape[:1]}
    return [{name: v[row, ...] for name, v in batched.items()} for row in range(len(largest))]


def _unpadded(sample: Arrays) -> Arrays:
    for name, mask in sample.items():
        if "mask" in name.lower() and mask.ndim == 1 and np.isin(mask, (0, 1)).all():
            # A mask marks the tokens, unless it is named for the padding.
            kept = mask == (0 if "pad" in name.lower() else 1)
            if kept.any():
                return {k: v[kept] if v.shape[:1] == mask.shape else v for k, v in sample.items()}
    return {
        name: np.trim_zeros(values, "b")
        if values.ndim == 1 and values.dtype.kind == "i"
        else values
        for name, values in sample.items()
    }
