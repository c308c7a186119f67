"""A detector's outputs as a set of detections, so that the order of its queries decides nothing."""

from collections.abc import Mapping, Sequence

import numpy as np

from edgeproof.compare import metrics
from edgeproof.storage.arrays import Arrays

THRESHOLD = 0.5  # the score from which transformers' post-processing keeps a detection
_SAME_PLACE = 0.75  # the overlap of two boxes, as in COCO's strict measure
_MOST_DETECTIONS = 100  # of each class in a picture, as COCO's evaluation counts them
_NEGLIGIBLE = 0.05  # a score that counts only among a picture's best hundred


class Queries:
    """Of one picture. With an `axis`, the classes share a softmax whose last is "no object"."""

    def __init__(self, logits: np.ndarray, boxes: np.ndarray, axis: int | None) -> None:
        logits, self._one_class_each = logits.astype(np.float64), axis is not None
        if self._one_class_each:
            self.scores = metrics.softmax(logits)[:, :-1]
        else:
            self.scores = (1 + np.tanh(logits / 2)) / 2
        centres, sides = boxes[:, :2], boxes[:, 2:]
        self.corners = np.hstack([centres - sides / 2, centres + sides / 2])

    def detections(self, least: float = 0.0) -> np.ndarray:
        """The best first, each as its class, its score and four corners from 0 to 1."""
        kept = self.scores >= least
        if self._one_class_each:
            kept &= np.arange(kept.shape[1]) == self.scores.argmax(1)[:, None]
        queries, classes = np.nonzero(kept)
        found = np.column_stack([classes, self.scores[queries, classes], self.corners[queries]])
        found = found[np.argsort(-found[:, 1], kind="stable")]
        found = found[: max(_MOST_DETECTIONS, np.count_nonzero(found[:, 1] >= _NEGLIGIBLE))]
        counted = np.ones(len(found), bool)
        for kind in np.unique(found[:, 0]):
            counted[np.flatnonzero(found[:, 0] == kind)[_MOST_DETECTIONS:]] = False
        return found[counted]

    def sure(self) -> np.ndarray:
        """A picture with no detection is judged by its best query, or nothing would be."""
        return self.detections(min(THRESHOLD, self.scores.max()))

    def lacks(self, detections: np.ndarray, tolerance: float) -> int:
        """How many of them have no query of their own here, at their place and with their score."""
        taken, lacking = np.zeros(len(self.scores), bool), 0
        for kind in np.unique(detections[:, 0]).astype(int):
            taken[:] = False
            for _, score, *box in detections[detections[:, 0] == kind]:
                gaps = np.abs(self.scores[:, kind] - score)
                fitting = ~taken & (gaps <= tolerance) & self._lies_at(np.array(box))
                if fitting.any():
                    taken[np.where(fitting, gaps, np.inf).argmin()] = True
                else:
                    lacking += 1
        return lacking

    def _lies_at(self, box: np.ndarray) -> np.ndarray:
        low = np.maximum(self.corners[:, :2], box[:2])
        high = np.minimum(self.corners[:, 2:], box[2:])
        shared = (high - low).clip(0).prod(1)
        areas = (self.corners[:, 2:] - self.corners[:, :2]).prod(1) + (box[2:] - box[:2]).prod()
        return np.asarray(shared >= _SAME_PLACE * (areas - shared))


def query_outputs(shapes: Mapping[str, Sequence[int]], boxes: str | None) -> list[str]:
    """The outputs that have a row for each query: `boxes`, and those of its first two axes."""
    if not boxes or len(shapes[boxes]) != 3:
        return []
    names = [name for name, shape in shapes.items() if shape[:2] == shapes[boxes][:2]]
    return names if len(names) > 1 else []


def in_order_of(expected: Arrays, got: Arrays) -> Arrays:
    """`got`, with each query where its like stands in `expected`. All outputs move together."""
    if any(name not in got or got[name].shape != x.shape for name, x in expected.items()):
        return got
    ordered = {name: got[name].copy() for name in expected}
    for picture in range(len(next(iter(expected.values())))):
        sizes = {name: x[picture].std() or 1 for name, x in expected.items()}
        right, found = (
            np.column_stack([side[name][picture] / size for name, size in sizes.items()])
            for side in (expected, got)
        )
        order = _nearest_order(right.astype(np.float64), found.astype(np.float64))
        for values in ordered.values():
            values[picture] = values[picture][order]
    return got | ordered


def _nearest_order(right: np.ndarray, found: np.ndarray) -> np.ndarray:
    same = np.arange(len(right))
    if not (np.isfinite(right).all() and np.isfinite(found).all()):
        return same
    distances = np.square(right).sum(1)[:, None] + np.square(found).sum(1) - 2 * right @ found.T
    order, free = same.copy(), np.ones(len(right), bool)
    for row in np.argsort(distances.min(1)):
        order[row] = np.where(free, distances[row], np.inf).argmin()
        free[order[row]] = False
    # Among queries that are much alike, some other order is a little nearer by chance.
    before, after = (np.square(right - found[rows]).sum() for rows in (same, order))
    return order if 4 * after < before else same
