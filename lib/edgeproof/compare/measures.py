"""Each task's usual metric. It keeps a small note of each sample, and scores any set of notes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgeproof.compare import metrics, tasks
from edgeproof.compare.detections import Queries
from edgeproof.errors import require

EXTRA = "scores"
MOST_QUANTITIES = 32  # a longer vector is taken to hold one quantity, such as a spectrum
_NEIGHBOURS_AT_ONCE = 1024
_NEARLY_AS_NEAR = 1.01  # of two distances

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


def _summed(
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


def _share_right(name: str, note: Callable[[Any, Any], Any]) -> SummedMetric:
    return _summed(name, note, _share, _all_and_none)


def _share_wrong(name: str, note: Callable[[Any, Any], Any]) -> SummedMetric:
    return _summed(name, note, _share, lambda notes: _all_and_none(notes)[::-1], is_error=True)


def _right_labels(truth: np.ndarray, answer: np.ndarray) -> tuple[int, int]:
    known = truth >= 0
    return int((known & (truth == answer)).sum()), int(known.sum())


def _same_answers(truth: np.ndarray, answer: np.ndarray) -> tuple[int, int]:
    return int(np.sum(truth == answer)), np.size(truth)


def micro_f1_without(background: Any) -> SummedMetric:
    """Over all labels but one, which is so common that it would hold any agreement up."""

    def shared_labels(truth: np.ndarray, answer: np.ndarray) -> tuple[int, int]:
        wanted, given = truth != background, answer != background
        return 2 * int((wanted & (truth == answer)).sum()), int(wanted.sum() + given.sum())

    return _share_right("micro F1", shared_labels)


def _shared_entities(truth: list[str | None], answer: list[str | None]) -> tuple[int, int]:
    """Only the first token of each word has a tag."""
    words = [place for place, tag in enumerate(truth) if tag]
    found, right = ([[side[place] for place in words]] for side in (answer, truth))
    scoring = require("seqscore.scoring", EXTRA)
    counts = scoring.score_label_sequences(found, right, "BIO", repair="conlleval")[0]
    return 2 * counts.true_pos, counts.total_pos + counts.total_ref


def _word_errors(truth: str, answer: str) -> tuple[int, int]:
    jiwer = require("jiwer", EXTRA)
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    right, found = (" ".join(plain(text).split()) for text in (truth, answer))
    counts = jiwer.process_words(right, found)
    return counts.substitutions + counts.deletions + counts.insertions, len(right.split())


def _cosines(truth: np.ndarray, answer: np.ndarray) -> tuple[float, int]:
    right, found = (x.reshape(-1, x.shape[-1] if x.ndim else 1) for x in (truth, answer))
    real = right.any(1)
    return float(tasks.cosines(right[real], found[real]).sum()), int(real.sum())


def kept_neighbours(right: np.ndarray, found: np.ndarray) -> np.ndarray:
    """For each embedding, whether the nearest other one by `found` is, by `right`, the nearest or
    within 1% of it. Many samples are searched in groups, so that the time grows with their number.
    """
    kept = np.zeros(len(right), bool)
    groups = -(-len(right) // _NEIGHBOURS_AT_ONCE)
    for first in range(groups):
        group = slice(first, None, groups)
        true_distances, own_distances = _distances(right[group]), _distances(found[group])
        chosen = true_distances[np.arange(len(true_distances)), own_distances.argmin(1)]
        kept[group] = chosen <= _NEARLY_AS_NEAR * true_distances.min(1) + 1e-6
    return kept


def _distances(embeddings: np.ndarray) -> np.ndarray:
    """Between their directions. No embedding is its own neighbour."""
    directions = metrics.unit_rows(embeddings.astype(np.float64))
    distances = np.sqrt((2 - 2 * directions @ directions.T).clip(0))
    np.fill_diagonal(distances, np.inf)
    return np.asarray(distances)


def _squares(truth: np.ndarray, answer: np.ndarray) -> np.ndarray:
    """For each column: the sums of the squared errors, of the squares and of the values, and the
    number of values."""
    real = np.isfinite(truth)
    right, found = (np.where(real, x, 0).astype(np.float64) for x in (truth, answer))
    return np.stack([np.square(right - found), np.square(right), right, real]).sum(1)


def relative_error(sample_shapes: set[tuple[int, ...]], mean_sample: Any = 0.0) -> SummedMetric:
    """Of an output whose samples have these shapes. Where each is a short vector, or a list of
    such, its values may be in different units. The worst column then gives the score.

    Where positions are pooled, the differences within `mean_sample` are taken out first: a constant
    answer has those too.
    """
    widths = {shape[-1] if shape else 1 for shape in sample_shapes}
    is_a_table = len(widths) == 1 and all(len(shape) <= 2 for shape in sample_shapes)
    columns = min(widths) if is_a_table and 0 < min(widths) <= MOST_QUANTITIES else 1
    offsets = mean_sample - np.mean(mean_sample) if columns == 1 else 0.0

    def note(truth: np.ndarray, answer: np.ndarray) -> np.ndarray:
        return _squares(*(np.reshape(x - offsets, (-1, columns)) for x in (truth, answer)))

    return _summed("relative error", note, _relative_error, _exact_and_far_off, is_error=True)


def _relative_error(sums: np.ndarray) -> np.ndarray:
    """Against how much the values vary, as a large mean would hide a constant answer."""
    error, squares, total, count = np.moveaxis(sums, 1, 0)
    variation = squares - total**2 / np.where(count, count, 1)
    is_constant = variation <= 1e-12 * squares
    size = np.where(is_constant, squares, variation)
    size = np.where(size > 0, size, squares.max(-1, keepdims=True))  # a column of zeros
    return np.asarray(np.sqrt(error / np.where(size > 0, size, 1)).max(-1))


def _exact_and_far_off(notes: np.ndarray) -> Extremes:
    """An error has no worst case, so twice the largest that was seen stands for one."""
    exact, far_off = notes.mean(0), notes.mean(0)
    exact[0], far_off[0] = 0, 4 * notes[:, 0].max(0)
    return exact, far_off


def _products(truth: Any, answer: Any) -> tuple[float, ...]:
    x, y = float(truth), float(np.ravel(answer)[0])
    return 1, x, y, x * x, y * y, x * y


def _correlation(sums: np.ndarray) -> np.ndarray:
    _, x, y, xx, yy, xy = (sums / sums[:, :1]).T
    return np.asarray((xy - x * y) / np.sqrt((xx - x * x) * (yy - y * y)))


def _related_and_unrelated(notes: np.ndarray) -> Extremes:
    related, unrelated = notes.mean(0), notes.mean(0)
    unrelated[5] = unrelated[1] * unrelated[2]
    return related, unrelated


def _resized(scores: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Bilinear, as transformers brings a map of scores to its picture's size."""
    for axis, wanted in enumerate(size):
        if (held := scores.shape[axis]) != wanted:
            places = ((np.arange(wanted) + 0.5) * held / wanted - 0.5).clip(0, held - 1)
            shares = (1 - np.abs(places[:, None] - np.arange(held))).clip(0).astype(np.float32)
            scores = np.moveaxis(np.tensordot(shares, scores, (1, axis)), 0, axis)
    return scores


def classes_at_size(scores: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return tasks.top_classes(_resized(scores, size))


def _class_overlaps(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    found, known = classes_at_size(scores, truth.shape), truth >= 0
    return tasks.overlaps(truth[known], found[known], max(scores.shape[-1], 2))


def _mean_iou(sums: np.ndarray) -> np.ndarray:
    shared, union = sums[:, 0], sums[:, 1]
    return np.asarray((shared / np.where(union, union, 1)).sum(1) / (union > 0).sum(1))


def _all_pixels_and_none(notes: np.ndarray) -> Extremes:
    """A picture that holds every class, each at its usual size where it occurs."""
    union = notes[:, 1].sum(0) / np.maximum(np.count_nonzero(notes[:, 1], 0), 1)
    return np.stack([union, union]), np.stack([0 * union, union])


def _boxes(truth: np.ndarray, answer: Queries) -> tuple[np.ndarray, np.ndarray]:
    return truth, answer.detections().astype(np.float32)


def _mean_average_precision(notes: Notes) -> float:
    """COCO's, over overlaps of 0.5 to 0.95. An overlap is the same in any units."""
    coco = require("faster_coco_eval", EXTRA)

    def entries(side: int, second: str) -> list[dict[str, Any]]:
        rows = [(n, row) for n, note in enumerate(notes, 1) for row in note[side].tolist()]
        return [
            {
                "id": number,
                "image_id": picture,
                "category_id": int(kind),
                "bbox": [1000 * x for x in (left, top, right - left, bottom - top)],
                "area": 1e6 * (right - left) * (bottom - top),
                second: value,
            }
            for number, (picture, (kind, value, left, top, right, bottom)) in enumerate(rows, 1)
        ]

    right, found = entries(0, "iscrowd"), entries(1, "score")
    if not (right and found):
        return 0.0
    shared = {
        "images": [{"id": number} for number in range(1, len(notes) + 1)],
        "categories": [{"id": kind} for kind in sorted({box["category_id"] for box in right})],
    }
    right = [{**box, "iscrowd": int(box["iscrowd"])} for box in right]
    sets = (coco.COCO({**shared, "annotations": boxes}) for boxes in (right, found))
    evaluation = coco.COCOeval_faster(*sets, "bbox", print_function=lambda *_: None)
    evaluation.run()
    return float(evaluation.stats[0])


ACCURACY = _share_right("accuracy", _right_labels)
AGREEMENT = _share_right("agreement", _same_answers)
NEIGHBOURS = replace(AGREEMENT, name="nearest-neighbour agreement")
MICRO_F1 = micro_f1_without(0)
ENTITY_F1 = _share_right("entity F1", _shared_entities)
COSINE = _share_right("mean cosine", _cosines)
WORD_ERRORS = _share_wrong("word error rate", _word_errors)
DEPTH_ERROR = _share_wrong("relative depth error", lambda *pair: (tasks.depth_error(*pair), 1))
MEAN_IOU = _summed("mean IoU", _class_overlaps, _mean_iou, _all_pixels_and_none)
MEAN_AP = Metric("mAP", _boxes, _mean_average_precision)
CORRELATION = _summed(
    "Pearson correlation", _products, _correlation, _related_and_unrelated, useless_below=0.2
)
