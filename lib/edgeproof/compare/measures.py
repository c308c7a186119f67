"""Each task's usual metric. It keeps a small note of each sample, and scores any set of notes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgeproof.compare import tasks
from edgeproof.compare.detections import Queries
from edgeproof.errors import require

EXTRA = "scores"


@dataclass(frozen=True)
class Metric:
    name: str
    note: Callable[[Any, Any], Any]  # of a sample's label, and an answer to it
    score: Callable[[Sequence[Any]], float]  # as a share of 1
    is_error: bool = False  # less is better
    counts_answers: bool = True  # and not how far values moved
    groups: int = 100  # into which the samples are cut for the interval


def _share(notes: Sequence[Any]) -> float:
    part, whole = np.sum(notes, 0)
    return float(part / (whole or 1))


def _right_labels(truth: np.ndarray, answer: np.ndarray) -> tuple[int, int]:
    known = truth >= 0
    return int((known & (truth == answer)).sum()), int(known.sum())


def _shared_labels(truth: np.ndarray, answer: np.ndarray) -> tuple[int, int]:
    return 2 * int((truth * answer).sum()), int(truth.sum() + answer.sum())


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


def _squares(truth: np.ndarray, answer: np.ndarray) -> tuple[float, ...]:
    real = np.isfinite(truth)
    right, found = (np.asarray(x, np.float64)[real] for x in (truth, answer))
    return np.square(right - found).sum(), np.square(right).sum(), right.sum(), right.size


def _relative_error(notes: Sequence[Any]) -> float:
    """Against how much the values vary, as a large mean would hide a constant answer."""
    error, squares, total, count = np.sum(notes, 0)
    return float(np.sqrt(error / (max(squares - total**2 / count, 0) or squares or 1)))


def _resized(scores: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Bilinear, as transformers brings a map of scores to its picture's size."""
    for axis, wanted in enumerate(size):
        if (held := scores.shape[axis]) != wanted:
            places = ((np.arange(wanted) + 0.5) * held / wanted - 0.5).clip(0, held - 1)
            shares = (1 - np.abs(places[:, None] - np.arange(held))).clip(0).astype(np.float32)
            scores = np.moveaxis(np.tensordot(shares, scores, (1, axis)), 0, axis)
    return scores


def _class_overlaps(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    found, known = tasks.top_classes(_resized(scores, truth.shape)), truth >= 0
    return tasks.overlaps(truth[known], found[known], max(scores.shape[-1], 2))


def _mean_iou(notes: Sequence[Any]) -> float:
    shared, union = np.sum(notes, 0)
    return float((shared[union > 0] / union[union > 0]).mean())


def _boxes(truth: np.ndarray, answer: Queries) -> tuple[np.ndarray, np.ndarray]:
    return truth, answer.detections().astype(np.float32)


def _mean_average_precision(notes: Sequence[Any]) -> float:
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


ACCURACY = Metric("accuracy", _right_labels, _share)
AGREEMENT = replace(ACCURACY, name="agreement")
MICRO_F1 = Metric("micro F1", _shared_labels, _share)
ENTITY_F1 = Metric("entity F1", _shared_entities, _share)
WORD_ERRORS = Metric("word error rate", _word_errors, _share, is_error=True)
MEAN_IOU = Metric("mean IoU", _class_overlaps, _mean_iou)
MEAN_AP = Metric("mAP", _boxes, _mean_average_precision, groups=10)
CORRELATION = Metric(
    "Pearson correlation",
    lambda truth, answer: (float(truth), float(np.ravel(answer)[0])),
    lambda notes: float(np.corrcoef(np.transpose(notes))[0, 1]),
    counts_answers=False,
)
COSINE = Metric("mean cosine", _cosines, _share, counts_answers=False)
RELATIVE_ERROR = Metric("relative error", _squares, _relative_error, True, False)
DEPTH_ERROR = Metric(
    "relative depth error", lambda *pair: (tasks.depth_error(*pair), 1), _share, True, False
)
