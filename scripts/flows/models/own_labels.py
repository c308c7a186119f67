"""The labels that a user's own function gives: which task they are of, and each sample's own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeproof.compare.kinds.labels import NO_ANSWER
from edgeproof.errors import StepError
from edgeproof.storage.arrays import Arrays
from flows.models.tasks import Task

_IGNORED_PIXEL = 255  # as in PyTorch's and transformers' segmentation losses
_CLASSES = Task("classification", "", labels="class")
_SEVERAL_CLASSES = Task("multi-label classification", "", labels="classes")
_TAGS = Task("token classification", "", labels="tags")
_MASKS = Task("segmentation", "", labels="mask")
_NUMBERS = Task("regression", "", labels="number")
_MEANINGS = {
    _CLASSES: "logits",
    _SEVERAL_CLASSES: "logits,axis=none",
    _TAGS: "logits",
    _MASKS: "segmentation,axis=1",
    _NUMBERS: "values",
}
_RANKS = {_CLASSES: 0, _NUMBERS: 0, _SEVERAL_CLASSES: 1, _TAGS: 1, _MASKS: 2}  # of one row's label


@dataclass(frozen=True)
class Labelled:
    task: Task
    output: str
    classes: int

    @classmethod
    def of(cls, labels: Mapping[str, Any], outputs: Arrays, source: str) -> "Labelled":
        """By their shapes. Of the first case's `outputs`, the first that fits counts."""
        first = np.asarray(next(iter(labels.values())))
        are_whole = all(_holds_whole_numbers(np.asarray(own)) for own in labels.values())
        for name, values in outputs.items():
            if (
                values.dtype.kind == "f"
                and values.ndim
                and (task := _task_of(first, are_whole, values))
            ):
                classes = values.shape[1 if task is _MASKS else -1] if values.ndim > 1 else 1
                return cls(task, name, max(classes, 2))
        shapes = ", ".join(f"{name} {list(values.shape)}" for name, values in outputs.items())
        raise StepError(
            f"{source}: the first case's labels, {first.dtype} {list(first.shape)}, fit none of "
            f"its outputs ({shapes}). Give each row a class number, a number, a 0 or 1 for each "
            "class, a class number for each token, or a mask of class numbers."
        )

    @property
    def meanings(self) -> dict[str, str]:
        return {self.output: _MEANINGS[self.task]}

    def of_each_row(self, given: Any, rows: int, where: str) -> list[np.ndarray]:
        labels = np.asarray(given)
        if rows == 1 and labels.ndim == _RANKS[self.task]:
            labels = labels[None]
        if labels.shape[:1] != (rows,):
            raise StepError(
                f"{where} has {rows} rows, but labels of {list(labels.shape)}. Give each row one."
            )
        if not _RANKS[self.task]:
            labels = labels.reshape(rows)
        if self.task is _NUMBERS:
            return list(map(np.asarray, labels.astype(float)))
        labels = labels.astype(np.int64)
        is_ignored = (labels < 0) | (
            (labels == _IGNORED_PIXEL) & (self.classes <= _IGNORED_PIXEL) & (self.task is _MASKS)
        )
        if (wrong := labels[~is_ignored & (labels >= self.classes)]).size:
            raise StepError(
                f"{where} has the label {wrong[0]}, but {self.output} has {self.classes} classes. "
                "Number them from 0."
            )
        return list(map(np.asarray, np.where(is_ignored, NO_ANSWER, labels)))


def _holds_whole_numbers(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "biu" or (labels.dtype.kind == "f" and not (labels % 1).any())


def _task_of(labels: np.ndarray, are_whole: bool, output: np.ndarray) -> Task | None:
    rows, each = len(output), output.shape[1:]
    if labels.dtype.kind not in "biuf":
        return None
    if labels.size == rows and len(each) <= 1:
        is_one_number = each in ((), (1,))
        if is_one_number and labels.dtype.kind == "f":
            return _NUMBERS
        return _CLASSES if are_whole and each else None
    if not are_whole:
        return None
    shape = labels.shape[1:] if labels.shape[:1] == (rows,) else labels.shape
    if len(each) == 1 and shape == each and np.isin(labels, (0, 1)).all():
        return _SEVERAL_CLASSES
    if len(each) == 2 and shape == each[:1]:
        return _TAGS
    return _MASKS if len(each) == 3 and len(shape) == 2 else None
