"""Count answers by class, to see a class that a graph lost, or labels that fit no answers."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

_FEWEST_OF_A_LOST_CLASS = 2  # one changed answer is only a changed answer
_MOST_LISTED = 100
_FEW_LABELS = 64  # are counted faster than they are sorted
_LEAST_LEARNED = 0.05  # of the way from chance to a perfect score


class ClassCounts:
    """How often each class is wanted, how often it is given, and how often both."""

    def __init__(self) -> None:
        self.wanted: Counter[Any] = Counter()
        self.given: Counter[Any] = Counter()
        self.both: Counter[Any] = Counter()
        self._choices = 0

    def add_labels(self, wanted: np.ndarray, given: np.ndarray) -> None:
        """One label at each position."""
        self._add(wanted, given, wanted[wanted == given], wanted.size)

    def add_marks(self, wanted: np.ndarray, given: np.ndarray) -> None:
        """A yes or no for each class."""
        wanted, given, both = map(np.flatnonzero, (wanted, given, wanted * given))
        self._add(wanted, given, both, choices=1)

    def add_detections(self, wanted: np.ndarray, given: np.ndarray) -> None:
        """The class of each detection in one picture."""
        both = Counter(wanted.tolist()) & Counter(given.tolist())
        self._add(wanted, given, np.array(list(both.elements())), choices=1)

    def _add(self, wanted: np.ndarray, given: np.ndarray, both: np.ndarray, choices: int) -> None:
        self._choices += choices
        for counter, labels in ((self.wanted, wanted), (self.given, given), (self.both, both)):
            if labels.size <= _FEW_LABELS:
                counter.update(labels.ravel().tolist())
                continue
            classes, counts = np.unique(labels, return_counts=True)
            counter.update(dict(zip(classes.tolist(), counts.tolist(), strict=True)))

    def lost(self, names: Sequence[str]) -> list[dict[str, Any]]:
        """The classes that keep less than half of their answers, the worst first."""
        lost = [
            label
            for label, count in self.wanted.items()
            if count >= _FEWEST_OF_A_LOST_CLASS and 2 * self.both[label] < count
        ]
        lost.sort(key=lambda label: (self.both[label] / self.wanted[label], -self.wanted[label]))
        return [
            {"class": _named(label, names), "kept": self.both[label], "of": self.wanted[label]}
            for label in lost[:_MOST_LISTED]
        ]

    def is_at_chance(self, classes: int) -> bool:
        """Whether answers that ignore the input, in the same proportions, would be as right."""
        if not (total := self.wanted.total()):
            return False
        lucky = sum(count * self.given[label] for label, count in self.wanted.items())
        chance = lucky / self._choices / total
        if len(self.wanted) == 1:  # the proportions then tell the right answer
            chance = 1 / max(classes, 2)
        standard_error = math.sqrt(chance * (1 - chance) / total)
        least = chance + _LEAST_LEARNED * (1 - chance) + 2 * standard_error
        return self.both.total() / total < min(least, 1)


def _named(label: Any, names: Sequence[str]) -> str:
    if isinstance(label, int) and 0 <= label < len(names):
        return f"{label} ({names[label]})"
    return str(label)
