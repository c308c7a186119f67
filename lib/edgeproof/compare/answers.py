"""Read each sample's answer out of an output: its label, its text, its boxes or its values."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from edgeproof.compare import tasks
from edgeproof.compare.detections import Queries
from edgeproof.compare.judge import Judge
from edgeproof.compare.meaning import LABEL_KINDS, Meaning
from edgeproof.storage.arrays import Arrays

NO_ANSWER = -1  # at a position that is padding
_SMALLEST_VOCABULARY = 1000


@dataclass(frozen=True)
class AnswerReader:
    judge: Judge
    name: str

    @property
    def meaning(self) -> Meaning:
        return self.judge.meanings[self.name]

    @property
    def may_repeat_inputs(self) -> bool:
        """Whether its answers can be the user's own ids or words, which no report may list."""
        reference = self.judge.reference
        if self.meaning.kind == "ids":
            return self.judge.tensors[self.name].made_by not in ("ArgMax", "ArgMin", "TopK")
        shape = reference.output(reference.cases[0], self.name).shape
        has_a_vocabulary = len(shape) == 3 and shape[-1] >= _SMALLEST_VOCABULARY
        return has_a_vocabulary or "mask_token" in reference.about_labels

    def read(self, case: str, outputs: Arrays) -> list[Any]:
        """One for each row of the output."""
        meaning, values = self.meaning, np.atleast_1d(outputs[self.name])
        if meaning.kind == "detections":
            pictures = zip(values, outputs[meaning.boxes or ""], strict=True)
            return [Queries(logits, boxes, meaning.axis) for logits, boxes in pictures]
        if meaning.kind == "segmentation":
            return list(tasks.classes_last(values, meaning.axis))
        counted = self.judge.counted(case, self.name).reshape(values.shape)
        if meaning.kind in LABEL_KINDS:
            return list(self._labels(case, values, counted))
        if meaning.kind == "ids":
            return [row[kept] for row, kept in zip(values, counted, strict=True)]
        return list(np.where(counted, values, 0))

    def _labels(self, case: str, values: np.ndarray, counted: np.ndarray) -> np.ndarray:
        meaning = self.meaning
        scores = tasks.classes_last(np.where(counted, values, -np.inf), meaning.axis)
        labels = scores.argmax(-1)
        if scores.shape[-1] == 1:
            labels = scores[..., 0] > (0 if meaning.kind == "logits" else 0.5)
        asked = np.asarray(tasks.classes_last(counted, meaning.axis).any(-1))
        return np.atleast_1d(np.where(asked & self._masked_words(case, asked), labels, NO_ANSWER))

    def _masked_words(self, case: str, asked: np.ndarray) -> np.ndarray:
        """A model that fills in masked words only repeats the others, whatever it has lost."""
        mask_token = self.judge.reference.about_labels.get("mask_token")
        for ids in self.judge.reference.inputs(case).values() if mask_token is not None else ():
            are_tokens = ids.shape == asked.shape and ids.max() > 1  # an attention mask is not
            if are_tokens and (is_masked := ids == mask_token).any():
                return np.asarray(is_masked | ~is_masked.any(-1, keepdims=True))
        return asked


def spelled(frames: np.ndarray, blank: int, names: Sequence[str]) -> str:
    """The text of CTC's labels. With no `names`, each label is a word."""
    labels = [n for n, _ in groupby(frames.tolist()) if n not in (blank, NO_ANSWER)]
    return "".join(names[n] if n < len(names) else f"{n} " for n in labels)
