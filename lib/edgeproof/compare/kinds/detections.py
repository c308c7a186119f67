"""A detector's logits, which with its boxes make a set of detections."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgeproof.compare.comparison import Comparison, Measures
from edgeproof.compare.kinds.kind import Kind, combined, total
from edgeproof.compare.limits import Limits
from edgeproof.compare.measures import SCORES_EXTRA, Metric, Notes
from edgeproof.compare.output import Output
from edgeproof.compare.queries import THRESHOLD, Queries
from edgeproof.compare.scorer import Scorer
from edgeproof.errors import require
from edgeproof.steps.gates import Check
from edgeproof.storage.arrays import Arrays


class Detections(Kind):
    table_words = ("{lost_detections} of {detections} detections lost",)
    drawn_as = "boxes"

    def judge_with_other_outputs(
        self, output: Output, sides: tuple[Arrays, Arrays], limits: Limits, into: Comparison
    ) -> list[Check]:
        if output.meaning.boxes not in into.totals:
            return []  # the boxes have a wrong shape, or NaN
        tolerance, count, lost, added = limits.max_probability_difference, 0, 0, 0
        for right, found in zip(*(_pictures(output, side) for side in sides), strict=True):
            sure = right.sure()
            count += len(sure)
            lost += found.lacks(sure, tolerance)
            added += right.lacks(found.detections(THRESHOLD), tolerance)
        measures = into.outputs[output.name]
        measures.update(detections=count, lost_detections=lost, added_detections=added)
        if not limits.task_gate("max_probability_difference"):
            return []
        return [Check("changed_detections", lost + added, "<=", 0)]

    def answers(self, output: Output, case: str, outputs: Arrays) -> list[Any]:
        return _pictures(output, outputs)

    def scorer_with_labels(self, output: Output, kind_of_label: str) -> Scorer | None:
        return _BoxScorer(output, MEAN_AP, labelled=True) if kind_of_label == "boxes" else None

    def scorers_against_pytorch(self, output: Output) -> list[Scorer]:
        return [_BoxScorer(output, MEAN_AP)]

    def loss_in_words(self, cases: Sequence[Measures], whole: Measures) -> str:
        if not (count := total(cases, "detections")):
            return ""
        lost, added = total(cases, "lost_detections"), total(cases, "added_detections")
        return f"{lost} of {count} detections are lost, and {added} are new"

    def worst_figures(self, measured: Sequence[Measures]) -> dict[str, Any]:
        return combined(measured, detections=sum, lost_detections=sum, added_detections=sum)

    def drawing(self, output: Output, outputs: Arrays, row: int) -> np.ndarray:
        return _pictures(output, outputs)[row].sure()


def _pictures(output: Output, outputs: Arrays) -> list[Queries]:
    pairs = zip(outputs[output.name], outputs[output.meaning.boxes or ""], strict=True)
    return [Queries(logits, boxes, output.meaning.axis) for logits, boxes in pairs]


class _BoxScorer(Scorer):
    def add(self, label: Any, theirs: Any, ours: Any) -> None:
        classes = (side.detections(THRESHOLD)[:, 0].astype(int) for side in (theirs, ours))
        self._kept.add_detections(*classes)
        if label is None:
            label = theirs.sure()
            label[:, 1] = 0  # in a label, this column says whether the box holds a crowd
        self._note(label, theirs, ours)


def _boxes(truth: np.ndarray, answer: Queries) -> tuple[np.ndarray, np.ndarray]:
    return truth, answer.detections().astype(np.float32)


def _mean_average_precision(notes: Notes) -> float:
    """COCO's, over overlaps of 0.5 to 0.95. An overlap is the same in any units."""
    coco = require("faster_coco_eval", SCORES_EXTRA)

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


MEAN_AP = Metric("mAP", _boxes, _mean_average_precision)
