"""A scorer takes one output's answers, sample by sample, and gives the drop of its metric."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgeproof.compare import budget, measures
from edgeproof.compare.class_counts import ClassCounts
from edgeproof.compare.limits import Limits
from edgeproof.compare.measures import Metric, Notes
from edgeproof.compare.output import Output


class Scorer:
    """Where a sample has no label, PyTorch's own answer stands in for it."""

    def __init__(self, output: Output, metric: Metric, labelled: bool = False) -> None:
        self.output, self.metric, self.labelled = output, metric, labelled
        self._theirs: list[Any] = []
        self._ours: list[Any] = []
        self._kept = ClassCounts()  # of PyTorch's answers, by the graph
        self._learned = ClassCounts()  # of the labels, by PyTorch

    def add(self, label: Any, theirs: Any, ours: Any) -> None:
        """`label` is None, unless the scorer is `labelled`."""
        self._note(theirs if label is None else label, theirs, ours)

    def add_as_one_sample(self, theirs: Sequence[Any], ours: Sequence[Any]) -> None:
        """Rows that are no batch, such as the frames of one sound, are not independent."""
        first = len(self._theirs)
        for their_row, our_row in zip(theirs, ours, strict=True):
            self.add(None, their_row, our_row)
        if isinstance(self.metric, measures.SummedMetric):
            for notes in (self._theirs, self._ours):
                notes[first:] = [np.sum(notes[first:], 0)]

    def _note(self, truth: Any, theirs: Any, ours: Any) -> None:
        self._theirs.append(self.metric.note(truth, theirs))
        self._ours.append(self.metric.note(truth, ours))

    def notes(self) -> tuple[Notes, Notes]:
        """Of PyTorch and of the graph."""
        return self._theirs, self._ours

    def lost_classes(self) -> list[dict[str, Any]]:
        return self._kept.lost(self.output.class_names)

    def scores(self, limits: Limits) -> budget.Scores | None:
        theirs, ours = self.notes()
        if not len(theirs):
            return None
        if self.output.reference.is_a_stream and isinstance(self.metric, measures.SummedMetric):
            theirs, ours = (_in_stretches(notes, limits) for notes in (theirs, ours))
        scores = budget.paired(self.metric, theirs, ours, limits, self.labelled)
        scores.update(output=self.output.name, lost_classes=self.lost_classes())
        if self.labelled:
            scores["at_chance"] |= self._learned.is_at_chance(len(self.output.class_names))
        return scores


def _in_stretches(notes: Notes, limits: Limits) -> Notes:
    """The steps of a stream depend on each other, so each stretch of them is one sample. Its length
    is the root of the stream's, unless that leaves too few for the budget."""
    fewest = budget.fewest_samples(limits) if limits.max_drop else 1
    length = max(min(math.isqrt(len(notes)), len(notes) // fewest), 1)
    return [np.sum(notes[start : start + length], 0) for start in range(0, len(notes), length)]
