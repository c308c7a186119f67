"""Infer an output's meaning, where neither the reference nor a flag states it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from edgeproof.compare.meaning import EXP_UNDERFLOWS, LABEL_KINDS, Meaning, masks
from edgeproof.graphs import Tensor
from edgeproof.storage.arrays import Arrays

_OF_AN_EMBEDDING = {"embed", "embedding", "hidden", "pooler"}
_OF_LABELS = {"clas", "classe", "label", "prob", "probabilitie", "probability", "score"}


def names_boxes(name: str) -> bool:
    return bool(_words(name) & {"box", "boxe", "bbox", "bboxe"})


def names_logits(name: str) -> bool:
    return "logit" in _words(name)


def _words(*names: str) -> set[str]:
    """Whole words, in the singular."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", " ".join(names))
    return {word.lower().removesuffix("s") for word in words}


class _Seen:
    """What holds for an output in every case of the reference."""

    def __init__(self, words: set[str]) -> None:
        self._words = words
        self.floats = self.unit_rows = self.per_sample = True
        self.picture_axes = {1, -1}  # where its channels may lie, by the sides of an input picture
        self.lowest, self.highest = np.inf, -np.inf
        self.sum_to_one: set[int] | None = None  # the axes along which it does
        self.padding_masks: set[str] | None = None
        self.whole = self.zero = np.ones(1, bool)  # for each column, or for all
        self.shape: tuple[int, ...] = ()

    @property
    def lies_within_0_and_1(self) -> bool:
        return self.lowest >= 0 and self.highest <= 1

    def add(self, values: np.ndarray, inputs: Arrays) -> None:
        found = self._padding_masks(values, inputs)
        self.padding_masks = found if self.padding_masks is None else self.padding_masks & found
        self.floats &= values.dtype.kind == "f"
        if not self.floats:
            return
        self.shape = values.shape
        plain = np.atleast_1d(np.where(masks(values) | np.isnan(values), 0, values))
        rows = plain.reshape(-1, plain.shape[-1])
        self.lowest, self.highest = min(self.lowest, rows.min()), max(self.highest, rows.max())
        self.picture_axes &= _channel_axes(values.shape, inputs)
        self.per_sample &= values.ndim == 1 and any(
            x.ndim > 1 and len(x) == len(values) for x in inputs.values()
        )
        self.unit_rows &= rows.shape[1] > 1 and _near_one(np.linalg.norm(rows, axis=1))
        axes = {-1, 1} if values.ndim > 2 else {-1}
        self.sum_to_one = {
            axis
            for axis in (axes if self.sum_to_one is None else axes & self.sum_to_one)
            if self.lowest >= 0 and plain.shape[axis] > 1 and _near_one(plain.sum(axis, np.float64))
        }
        # Near the end of its mantissa, a float is whole by its own coarseness.
        exact = np.abs(rows) < 2.0 ** (np.finfo(values.dtype).nmant - 2)
        self.whole = _both(self.whole, ((rows == np.rint(rows)) & exact).all(0))
        self.zero = _both(self.zero, np.count_nonzero(rows, 0) == 0)

    def _padding_masks(self, values: np.ndarray, inputs: Arrays) -> set[str]:
        """The masks of sequences that this output has a position for."""
        # With a decoder, the encoder's mask fits the decoder's outputs only by chance.
        decoded = "decoder" in _words(*inputs) and "encoder" not in self._words
        found = set()
        for name, mask in inputs.items():
            words = _words(name)
            fits = mask.ndim == 2 and mask.shape == values.shape[:2] and np.isin(mask, (0, 1)).all()
            if not fits or "mask" not in words or decoded != ("decoder" in words):
                continue
            real = mask.astype(bool)
            if "attention" in words or _padded_at_end(real):
                found.add(name)
            elif words & {"pad", "padding"} and _padded_at_end(~real):
                found.add(f"~{name}")
        return found


def _channel_axes(shape: tuple[int, ...], inputs: Arrays) -> set[int]:
    """Those that leave the other axes in the proportions of an input's sides."""
    pictures = [x.shape for x in inputs.values() if x.ndim == len(shape) > 3]
    sides = [side for own in pictures for side in (own[2:], own[1:-1]) if min(side) > 4]
    return {
        axis
        for axis, own in ((1, shape[2:]), (-1, shape[1:-1]))
        if any(np.ptp(np.divide(own, side)) < 1 / max(side) for side in sides)
    }


def _padded_at_end(real: np.ndarray) -> bool:
    return bool(real[:, 0].all() and (real[:, :-1] >= real[:, 1:]).all())


def _near_one(values: np.ndarray) -> bool:
    return bool(np.abs(values - 1).max() < 2e-3)


def _both(held: np.ndarray, found: Any) -> np.ndarray:
    """Columns are alike only where the widths are."""
    if len(held) in (1, len(found)):
        return held & found
    return np.array([held.all() and found.all()])


def infer(
    names: Iterable[str],
    tensor: Tensor,
    cases: Iterable[tuple[np.ndarray, Arrays]],
    stated: Mapping[str, Any],
    gives_labels: bool | None = None,
    may_guess_labels: bool = False,
) -> Meaning:
    """From its last operators, its values beside their inputs, and the words of its names.

    What is `stated` stands. `gives_labels` is the user's word on that alone, or None.
    """
    words = _words(*names)
    seen = _Seen(words)
    with np.errstate(all="ignore"):
        for values, inputs in cases:
            if values.size:
                seen.add(values, inputs)

    meaning = Meaning(
        stated.get("kind") or _kind(words, tensor, seen, gives_labels, may_guess_labels)
    )
    if meaning.kind in LABEL_KINDS:
        axes = [stated["axis"]] if "axis" in stated else _class_axes(meaning.kind, tensor, seen)
        rivals = [replace(meaning, axis=axis) for axis in axes[1:]]
        is_a_guess = not (gives_labels or "kind" in stated or "logit" in words)
        if meaning.kind == "logits" and is_a_guess:
            rivals.append(Meaning("values"))
        meaning = replace(meaning, axis=axes[0], rivals=tuple(rivals))
    elif meaning.kind == "segmentation":
        meaning = replace(meaning, axis=_class_axes("logits", tensor, seen)[0] or 1)
    elif meaning.kind == "values" and "kind" not in stated:
        meaning = replace(meaning, id_columns=_id_columns(tensor, seen))
    if seen.padding_masks and len(seen.padding_masks) == 1:
        meaning = replace(meaning, valid=min(seen.padding_masks))
    return replace(meaning, **stated)


def _kind(
    words: set[str], tensor: Tensor, seen: _Seen, gives_labels: bool | None, may_guess: bool
) -> str:
    if not seen.floats:
        return "ids"
    may_give_labels = gives_labels is None
    is_squashed = seen.lies_within_0_and_1 and (
        seen.sum_to_one or tensor.made_by in ("Sigmoid", "Softmax")
    )
    if gives_labels or (may_give_labels and "logit" in words):
        return "probabilities" if is_squashed else "logits"
    if seen.whole.all() and not seen.zero.all():
        return "values" if tensor.made_by in ("Ceil", "Clip", "Floor", "Round") else "ids"
    if may_give_labels and is_squashed:
        return "probabilities"
    is_normalized = seen.unit_rows or tensor.made_by in ("LayerNormalization", "LpNormalization")
    if is_normalized or words & _OF_AN_EMBEDDING:
        return "embedding"
    if may_give_labels:
        return _labels_or_values(words, tensor, seen, may_guess)
    return "values"


def _labels_or_values(words: set[str], tensor: Tensor, seen: _Seen, may_guess: bool) -> str:
    if words & _OF_LABELS:
        return "probabilities" if seen.lies_within_0_and_1 else "logits"
    if tensor.made_by == "LogSoftmax":
        return "logits"
    # Logits lie on both sides of 0, within the range of `exp`. A measured quantity need not.
    is_centred = EXP_UNDERFLOWS < seen.lowest < 0 < seen.highest < -EXP_UNDERFLOWS
    is_one_vector_a_sample = len(seen.shape) == 2 and seen.shape[1] > 1
    if may_guess and is_centred and is_one_vector_a_sample:
        return "logits"
    return "values"


def _id_columns(tensor: Tensor, seen: _Seen) -> tuple[int, ...]:
    if len(seen.whole) < 2 or seen.whole.all():
        return ()
    # A column of zeros is an id only if it was put beside the others; else it is just unused.
    are_ids = seen.whole & (~seen.zero | (tensor.made_by == "Concat"))
    return tuple(np.flatnonzero(are_ids).tolist())


def _class_axes(kind: str, tensor: Tensor, seen: _Seen) -> list[int | None]:
    """Each axis on which the classes may lie. None stands for a yes or no in each value."""
    if kind == "probabilities":
        return [min(seen.sum_to_one or (), default=None)]
    if seen.per_sample or not seen.shape:
        return [None]  # a score for each sample has no classes
    axes = [-1]
    if tensor.channel_axis is not None and tensor.channel_axis < len(seen.shape) - 1:
        axes = [tensor.channel_axis]
    elif tensor.channel_axis is None and len(seen.shape) > 3:
        axes = sorted(seen.picture_axes or (1, -1), key=lambda axis: seen.shape[axis])
    return [None if seen.shape[axis] == 1 else axis for axis in axes]
