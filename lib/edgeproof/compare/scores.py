"""A task's usual score for PyTorch and for a graph, and the drop with its paired interval.

Where the reference has no labels, PyTorch's own answers stand in for them.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from edgeproof.compare import measures, tasks
from edgeproof.compare.detections import Queries
from edgeproof.compare.gates import Check
from edgeproof.compare.judge import Judge
from edgeproof.compare.meaning import LABEL_KINDS, Meaning
from edgeproof.compare.measures import Metric
from edgeproof.errors import StepError
from edgeproof.storage.arrays import Arrays

KEYS = ("metric", "score", "reference_score", "drop", "drop_interval")
Scores = dict[str, Any]
# By what the labels are: the metric, and the kinds of output that it can score.
_WITH_LABELS: dict[str, tuple[Metric, Sequence[str]]] = {
    "class": (measures.ACCURACY, LABEL_KINDS),
    "classes": (measures.MICRO_F1, LABEL_KINDS),
    "number": (measures.CORRELATION, ("values", "scores")),
    "tags": (measures.ACCURACY, LABEL_KINDS),
    "entities": (measures.ENTITY_F1, LABEL_KINDS),
    "transcript": (measures.WORD_ERRORS, LABEL_KINDS),
    "mask": (measures.MEAN_IOU, ("segmentation",)),
    "boxes": (measures.MEAN_AP, ("detections",)),
}
_WITHOUT_LABELS = {
    **dict.fromkeys((*LABEL_KINDS, "ids"), measures.AGREEMENT),
    **dict.fromkeys(("values", "scores"), measures.RELATIVE_ERROR),
    "embedding": measures.COSINE,
    "segmentation": measures.MEAN_IOU,
    "detections": measures.MEAN_AP,
    "depth": measures.DEPTH_ERROR,
}


def refuse_too_few(samples: int, max_drop: float | None) -> None:
    if max_drop and samples < (needed := math.ceil(100 / max_drop - 1e-9)):
        raise StepError(
            f"a drop of {max_drop:g} points cannot be measured on {samples} held-out samples: "
            f"it needs {needed}. Give more inputs ({math.ceil(1.5 * needed)}, where a third go to "
            "the search), or a larger MAX_DROP."
        )


def paired(metric: Metric, theirs: Sequence[Any], ours: Sequence[Any]) -> Scores:
    """Of the metric's notes on each sample, for PyTorch and for the graph. In points of 100."""
    count, sign = len(theirs), -1 if metric.is_error else 1

    def scores(places: Iterable[int]) -> list[float]:
        places = list(places)
        return [100 * metric.score([side[n] for n in places]) for side in (theirs, ours)]

    reference_score, score = scores(range(count))
    drop, groups, reach = sign * (reference_score - score), min(count, metric.groups), 100.0
    if groups > 1:  # a jackknife: each group of samples is left out in turn
        parts = (scores(n for n in range(count) if n % groups != out) for out in range(groups))
        error = math.sqrt((groups - 1) * np.var([first - second for first, second in parts]))
        student = 1.96 + 2.4 / (groups - 1) + 3 / (groups - 1) ** 2
        # Even with no changed answer in so many samples, this share of them may change.
        unseen = 100 * (1 - 0.05 ** (1 / count)) if metric.counts_answers else 0
        reach = math.hypot(student * error, unseen)
    figures = metric.name, score, reference_score, round(drop, 9) + 0, [drop - reach, drop + reach]
    return {**dict(zip(KEYS, figures, strict=True)), "samples": count}


def told(scores: Mapping[str, Any]) -> str:
    low, high = scores["drop_interval"]
    against = f", PyTorch {scores['reference_score']:.2f}" if scores.get("labelled") else ""
    return (
        f"{scores['metric']} {scores['score']:.2f}{against}: a drop of {scores['drop']:.2f} points "
        f"(95% interval {low:.2f} to {high:.2f}, on {scores['samples']} samples)"
    )


def budget_check(scores: Scores, max_drop: float) -> Check:
    return Check("drop", scores["drop"], "<=", max_drop, told(scores))


def measure(
    judge: Judge, cases: Iterable[str], outputs_of: Callable[[str], Arrays], labelled: bool = True
) -> Scores | None:
    """Of the output that has labels; or else, under a budget, of the one that drops most."""
    outputs = _scored_outputs(judge, labelled)
    notes: dict[str, tuple[list[Any], list[Any]]] = {output.name: ([], []) for output in outputs}
    for case in cases if outputs else ():
        sides = judge.expected(case), judge.as_compared(case, outputs_of(case))
        truths = judge.reference.labels(case)
        for output in (output for output in outputs if sides[0][output.name].size):
            right, found = (output.answers(judge, case, side) for side in sides)
            for row, pair in enumerate(zip(right, found, strict=True)):
                truth = output.truth(truths[row]) if output.labelled else output.stand_in(pair[0])
                for kept, answer in zip(notes[output.name], pair, strict=True):
                    kept.append(output.metric.note(truth, answer))
    with np.errstate(all="ignore"):
        found_scores = [
            {**paired(o.metric, *notes[o.name]), "output": o.name, "labelled": o.labelled}
            for o in outputs
        ]
    return max(found_scores, key=lambda s: np.nan_to_num(s["drop"], nan=np.inf), default=None)


def _scored_outputs(judge: Judge, labelled: bool) -> list["_Output"]:
    about = judge.reference.about_labels
    names = about.get("names") or []
    if labelled and about.get("kind") in _WITH_LABELS:
        metric, kinds = _WITH_LABELS[about["kind"]]
        for name, meaning in judge.meanings.items():
            if meaning.kind in kinds:
                return [_Output(name, meaning, metric, True, names)]
    if judge.limits.max_drop is None:
        return []

    def metric_of(meaning: Meaning) -> Metric:
        return _WITHOUT_LABELS[meaning.kind] if meaning.blank is None else measures.WORD_ERRORS

    scorable = {name: m for name, m in judge.meanings.items() if m.kind in _WITHOUT_LABELS}
    # Our exporter records each graph of a pair so, and the check of the whole holds the budget.
    stated = {judge.reference.stated_meaning(name).get("kind") for name in judge.meanings}
    if not scorable and not (stated == {"intermediate"} and "source" in judge.reference.about):
        raise StepError("no output has a score, so no drop can be measured. Leave MAX_DROP= out.")
    return [_Output(name, m, metric_of(m), False, names) for name, m in scorable.items()]


@dataclass(frozen=True)
class _Output:
    name: str
    meaning: Meaning
    metric: Metric
    labelled: bool
    label_names: Sequence[str]

    def answers(self, judge: Judge, case: str, outputs: Arrays) -> list[Any]:
        """One for each sample. Rows that only fill a batch up have none."""
        meaning, values = self.meaning, np.atleast_1d(outputs[self.name])
        counted = judge.counted(case, self.name).reshape(values.shape)
        rows = range(len(values))[: len(judge.reference.samples(case)) or None]
        if meaning.kind == "detections":
            boxes = outputs[meaning.boxes or ""]
            return [Queries(values[row], boxes[row], meaning.axis) for row in rows]
        if meaning.kind == "segmentation":
            return list(tasks.classes_last(values, meaning.axis)[rows])
        if meaning.kind not in LABEL_KINDS:
            return [np.where(counted[row], values[row], 0) for row in rows]
        scores = tasks.classes_last(np.where(counted, values, -np.inf), meaning.axis)
        chosen = scores.argmax(-1)
        if scores.shape[-1] == 1:
            chosen = scores[..., 0] > (0 if meaning.kind == "logits" else 0.5)
        chosen = np.atleast_1d(np.where(np.isneginf(scores).all(-1), -1, chosen))
        return [self._in_words(chosen[row]) for row in rows[: len(chosen)]]

    def _in_words(self, ids: np.ndarray) -> Any:
        names = self.label_names
        if self.meaning.blank is not None:
            spelled = [n for n, _ in groupby(ids.tolist()) if n not in (self.meaning.blank, -1)]
            return "".join(names[n] if n < len(names) else f"{n} " for n in spelled)
        if self.metric is measures.ENTITY_F1:
            return [names[n] if n >= 0 else None for n in ids.tolist()]
        return ids

    def truth(self, label: np.ndarray) -> Any:
        if label.dtype.kind == "U":
            return str(label)
        return self._in_words(label) if self.metric is measures.ENTITY_F1 else label

    def stand_in(self, answer: Any) -> Any:
        """PyTorch's answer, in the form of a label."""
        if self.meaning.kind == "detections":
            return answer.sure() * [1, 0, 1, 1, 1, 1]  # none is a crowd
        return tasks.top_classes(answer) if self.meaning.kind == "segmentation" else answer
