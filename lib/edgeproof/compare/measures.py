"""A task's metric. It keeps a small note of each sample, and scores any set of notes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

SCORES_EXTRA = "scores"

Notes = Sequence[Any]
Extremes = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Metric:
    name: str
    note: Callable[[Any, Any], Any]  # of a sample's label, and an answer to it
    score: Callable[[Notes], float]  # as a share of 1
    is_error: bool = False  # less is better
    useless_below: float = 0.05  # a model that scores no more than this has not learned the labels


@dataclass(frozen=True, kw_only=True)
class SummedMetric(Metric):
    """Its notes are numbers, and its score follows from their sums."""

    of_sums: Callable[[np.ndarray], np.ndarray]  # takes many sums at once, along the first axis
    # From the notes of real samples, those of an imagined right answer and of a very wrong one.
    extremes: Callable[[np.ndarray], Extremes]


def summed_metric(
    name: str,
    note: Callable[[Any, Any], Any],
    of_sums: Callable[[np.ndarray], np.ndarray],
    extremes: Callable[[np.ndarray], Extremes],
    **settings: Any,
) -> SummedMetric:
    def score(notes: Notes) -> float:
        return float(of_sums(np.array(notes, np.float64).sum(0, keepdims=True))[0])

    return SummedMetric(name, note, score, of_sums=of_sums, extremes=extremes, **settings)


def _share(sums: np.ndarray) -> np.ndarray:
    """Each note is a part, and the whole that it is a part of."""
    part, whole = sums.T
    return np.asarray(part / np.where(whole, whole, 1))


def _all_and_none(notes: np.ndarray) -> Extremes:
    wholes = notes[:, 1]
    usual = wholes[wholes > 0].mean() if wholes.any() else 1.0
    return np.array([usual, usual]), np.array([0, usual])


def share_right(name: str, note: Callable[[Any, Any], Any]) -> SummedMetric:
    return summed_metric(name, note, _share, _all_and_none)


def share_wrong(name: str, note: Callable[[Any, Any], Any]) -> SummedMetric:
    return summed_metric(
        name, note, _share, lambda notes: _all_and_none(notes)[::-1], is_error=True
    )


def _same_answers(truth: np.ndarray, answer: np.ndarray) -> tuple[int, int]:
    return int(np.count_nonzero(truth == answer)), np.size(truth)


AGREEMENT = share_right("agreement", _same_answers)
