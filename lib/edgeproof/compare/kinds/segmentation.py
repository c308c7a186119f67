"""Maps of class scores, whose best class at each pixel matters."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgeproof.compare.comparison import Measures
from edgeproof.compare.kinds.kind import Kind, combined
from edgeproof.compare.limits import Limits
from edgeproof.compare.measures import Extremes, summed_metric
from edgeproof.compare.metrics import classes_last
from edgeproof.compare.output import Output
from edgeproof.compare.scorer import Scorer
from edgeproof.compare.values import Values
from edgeproof.steps.gates import Check
from edgeproof.storage.arrays import Arrays

_SMALLEST_CLASS = 1e-3  # its share of the pixels: a few stray ones come and go with any rounding


class Segmentation(Kind):
    table_words = ("overlap {class_iou:.1%} in the worst class",)
    drawn_as = "classes"

    def tally(self, values: Values) -> np.ndarray:
        """Each class's `overlaps`. A pixel whose two best classes are tied keeps its class."""
        sides = [classes_last(x, values.meaning.axis) for x in (values.expected, values.got)]
        if sides[0].shape[-1] == 1:
            sides = [np.concatenate([np.zeros_like(x), x], -1) for x in sides]
        right, found = map(top_classes, sides)
        gaps = sides[0].max(-1) - np.take_along_axis(sides[0], found[..., None], -1)[..., 0]
        is_tied = gaps <= values.limits.tie_margin
        return overlaps(right, np.where(is_tied, right, found), sides[0].shape[-1])

    def judge_all_cases(self, tally: np.ndarray, limits: Limits, measures: Measures) -> list[Check]:
        shared, union = tally
        shares = np.where(union >= _SMALLEST_CLASS * union.sum(), shared / np.maximum(union, 1), 1)
        worst, worst_class = float(shares.min()), int(shares.argmin())
        measures.update(class_iou=worst, worst_class=worst_class)
        if not limits.task_gate("min_class_iou"):
            return []
        return [Check("class_iou", worst, ">=", limits.min_class_iou, f"class {worst_class}")]

    def answers(self, output: Output, case: str, outputs: Arrays) -> list[Any]:
        return list(classes_last(np.atleast_1d(outputs[output.name]), output.meaning.axis))

    def scorer_with_labels(self, output: Output, kind_of_label: str) -> Scorer | None:
        return _MaskScorer(output, MEAN_IOU, labelled=True) if kind_of_label == "mask" else None

    def scorers_against_pytorch(self, output: Output) -> list[Scorer]:
        return [_MaskScorer(output, MEAN_IOU)]

    def loss_in_words(self, cases: Sequence[Measures], whole: Measures) -> str:
        if "class_iou" not in whole:
            return ""
        return f"class {whole['worst_class']} keeps an overlap of {whole['class_iou']:.0%}"

    def worst_figures(self, measured: Sequence[Measures]) -> dict[str, Any]:
        return combined(measured, class_iou=min)

    def drawing(self, output: Output, outputs: Arrays, row: int) -> np.ndarray:
        return np.squeeze(top_classes(classes_last(outputs[output.name], output.meaning.axis)[row]))


class _MaskScorer(Scorer):
    def add(self, label: Any, theirs: Any, ours: Any) -> None:
        their_classes = top_classes(theirs)
        self._kept.add_labels(their_classes, top_classes(ours))
        self._note(their_classes if label is None else label, theirs, ours)
        if label is not None:
            answers = _classes_at_size(theirs, label.shape)
            self._learned.add_labels(label[label >= 0], answers[label >= 0])


def top_classes(scores: np.ndarray) -> np.ndarray:
    """Along the last axis. A lone score is a yes or no."""
    return (scores[..., 0] > 0).astype(int) if scores.shape[-1] == 1 else scores.argmax(-1)


def overlaps(right: np.ndarray, found: np.ndarray, classes: int) -> np.ndarray:
    """For each class, how many pixels have it on both sides, and on either."""
    shared, *each = (
        np.bincount(pixels.ravel(), minlength=classes)
        for pixels in (right[right == found], right, found)
    )
    return np.stack([shared, sum(each) - shared])


def _resized(scores: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Bilinear, as transformers brings a map of scores to its picture's size."""
    for axis, wanted in enumerate(size):
        if (held := scores.shape[axis]) != wanted:
            places = ((np.arange(wanted) + 0.5) * held / wanted - 0.5).clip(0, held - 1)
            shares = (1 - np.abs(places[:, None] - np.arange(held))).clip(0).astype(np.float32)
            scores = np.moveaxis(np.tensordot(shares, scores, (1, axis)), 0, axis)
    return scores


def _classes_at_size(scores: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return top_classes(_resized(scores, size))


def _class_overlaps(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    found, known = _classes_at_size(scores, truth.shape), truth >= 0
    return overlaps(truth[known], found[known], max(scores.shape[-1], 2))


def _mean_iou(sums: np.ndarray) -> np.ndarray:
    shared, union = sums[:, 0], sums[:, 1]
    return np.asarray((shared / np.where(union, union, 1)).sum(1) / (union > 0).sum(1))


def _all_pixels_and_none(notes: np.ndarray) -> Extremes:
    """A picture that holds every class, each at its usual size where it occurs."""
    union = notes[:, 1].sum(0) / np.maximum(np.count_nonzero(notes[:, 1], 0), 1)
    return np.stack([union, union]), np.stack([0 * union, union])


MEAN_IOU = summed_metric("mean IoU", _class_overlaps, _mean_iou, _all_pixels_and_none)
