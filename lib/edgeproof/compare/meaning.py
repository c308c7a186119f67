"""What an output stands for: as stored with the reference, as a flag says, or as `infer` finds."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from edgeproof.errors import StepError
from edgeproof.graphs import Tensor
from edgeproof.storage.arrays import Arrays

LABEL_KINDS = ("logits", "probabilities")
# What the rounding of an `intermediate` output costs is judged in an output that is made from it.
KINDS = (
    *LABEL_KINDS, "embedding", "scores", "ids", "values", "intermediate", "detections",
    "segmentation", "depth",
)  # fmt: skip
_EXP_UNDERFLOWS = -104.0  # in float32; that is what an additive mask is for
_STANDS_APART = 100


@dataclass(frozen=True)
class Meaning:
    kind: str = "values"
    axis: int | None = -1  # of the classes; None if each value is a yes or no of its own
    valid: str | None = None  # the input that is 1 where a position counts; `~name` for 0
    id_columns: tuple[int, ...] = ()  # of the last axis
    blank: int | None = None  # of CTC, whose labels spell a transcript
    boxes: str | None = None  # of detections: the output with each query's centre, width and height
    # Other readings that nothing rules out. Their gates must hold too.
    rivals: tuple["Meaning", ...] = field(default=(), compare=False)

    @property
    def may_be_values(self) -> bool:
        """Whether it is only guessed to hold logits."""
        return Meaning("values") in self.rivals

    @classmethod
    def parse(cls, stated: Any, source: object) -> dict[str, Any]:
        """The fields that `logits,axis=1,valid=attention_mask`, or a dict like it, states."""
        try:
            if isinstance(stated, str):
                pairs = (part.rpartition("=") for part in stated.split(","))
                stated = {key.strip().lower() or "kind": text.strip() for key, _, text in pairs}
            found = {key: _READERS[key](value) for key, value in stated.items()}
        except (KeyError, ValueError, TypeError, AttributeError):
            raise StepError(
                f"{source}: {stated!r} is no meaning. Give a kind ({', '.join(KINDS)}), and if "
                "need be axis=<number or none>, valid=<input> or id_columns=<numbers>."
            ) from None
        return found

    def counted(self, shape: tuple[int, ...], inputs: Arrays) -> np.ndarray:
        """Which values of an output are no padding."""
        if self.valid is None:
            return np.ones(shape, bool)
        name = self.valid.removeprefix("~")
        if name not in inputs or inputs[name].shape != shape[: inputs[name].ndim]:
            found = ", ".join(f"{key} {list(values.shape)}" for key, values in inputs.items())
            raise StepError(
                f"valid={self.valid} names no input with the first axes of the output "
                f"{list(shape)} (found: {found}). Fix the output's meaning."
            )
        real = inputs[name].astype(bool) ^ (name != self.valid)
        return np.broadcast_to(real.reshape(real.shape + (1,) * (len(shape) - real.ndim)), shape)

    def __str__(self) -> str:
        changed = [f for f in fields(self)[1:-1] if getattr(self, f.name) != f.default]
        settings = (f"{f.name}={_shown(getattr(self, f.name))}" for f in changed)
        return ",".join([self.kind, *settings])


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return "+".join(map(str, value))
    return "none" if value is None else str(value)


def _is_none(value: Any) -> bool:
    return str(value).lower() == "none"


_READERS: dict[str, Any] = {
    "kind": lambda kind: KINDS[KINDS.index(kind.lower())],
    "axis": lambda axis: None if _is_none(axis) else int(axis),
    "valid": lambda name: None if _is_none(name) else str(name),
    "blank": int,
    "boxes": str,
    "id_columns": lambda columns: tuple(map(int, re.findall(r"-?\d+", str(columns)))),
}


def masks(values: np.ndarray) -> np.ndarray:
    """Where a reference rules values out: infinities, and groups of like values that are so low
    that their `exp` is 0, and a hundred times the size of all others."""
    found = np.isinf(values)
    if not np.any(values < _EXP_UNDERFLOWS):
        return np.asarray(found)
    rest = values[np.isfinite(values)]
    for _ in range(4):  # masks may have been added to each other
        if not (level := 0.99 * float(rest.min(initial=0))) < _EXP_UNDERFLOWS:
            break
        rest = rest[rest > level]
        if rest.size and _STANDS_APART * float(np.abs(rest).max()) <= -level:
            found = found | (values <= level)
    return np.asarray(found)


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
    labels: bool | None = None,
    may_guess_labels: bool = False,
) -> Meaning:
    """An output's meaning, from its last operators, its values beside their inputs, and the words
    of its names. What is `stated` stands; `labels` says only whether it gives labels."""
    words = _words(*names)
    seen = _Seen(words)
    with np.errstate(all="ignore"):
        for values, inputs in cases:
            if values.size:
                seen.add(values, inputs)
    meaning = Meaning(stated.get("kind") or _kind(words, tensor, seen, labels, may_guess_labels))
    if meaning.kind in LABEL_KINDS:
        axes = [stated["axis"]] if "axis" in stated else _class_axes(meaning.kind, tensor, seen)
        rivals = [replace(meaning, axis=axis) for axis in axes[1:]]
        if meaning.kind == "logits" and not (labels or "kind" in stated or "logit" in words):
            rivals.append(Meaning("values"))
        meaning = replace(meaning, axis=axes[0], rivals=tuple(rivals))
    elif meaning.kind == "segmentation":
        meaning = replace(meaning, axis=_class_axes("logits", tensor, seen)[0] or 1)
    elif meaning.kind == "values" and "kind" not in stated and len(seen.whole) > 1:
        # A column of zeros is an id only if it was put beside the others; else it is just unused.
        ids = seen.whole & (~seen.zero | (tensor.made_by == "Concat"))
        meaning = replace(
            meaning, id_columns=() if seen.whole.all() else tuple(np.flatnonzero(ids).tolist())
        )
    if len(seen.padding_masks or ()) == 1:
        meaning = replace(meaning, valid=min(seen.padding_masks or ()))
    return replace(meaning, **stated)


def _kind(words: set[str], tensor: Tensor, seen: _Seen, labels: bool | None, guess: bool) -> str:
    if not seen.floats:
        return "ids"
    within_0_and_1 = seen.lowest >= 0 and seen.highest <= 1
    squashed = within_0_and_1 and (seen.sum_to_one or tensor.made_by in ("Sigmoid", "Softmax"))
    if labels or (labels is None and "logit" in words):
        return "probabilities" if squashed else "logits"
    if seen.whole.all() and not seen.zero.all():
        return "values" if tensor.made_by in ("Ceil", "Clip", "Floor", "Round") else "ids"
    if labels is None and squashed:
        return "probabilities"
    normalized = seen.unit_rows or tensor.made_by in ("LayerNormalization", "LpNormalization")
    if normalized or words & {"embed", "embedding", "hidden", "pooler"}:
        return "embedding"
    if labels is None:
        named = bool(
            words & {"clas", "classe", "label", "prob", "probabilitie", "probability", "score"}
        )
        if named and within_0_and_1:
            return "probabilities"
        # Logits lie on both sides of 0, within the range of `exp`. A measured quantity need not.
        centred = _EXP_UNDERFLOWS < seen.lowest < 0 < seen.highest < -_EXP_UNDERFLOWS
        one_a_sample = len(seen.shape) == 2 and seen.shape[1] > 1
        if tensor.made_by == "LogSoftmax" or named or (centred and guess and one_a_sample):
            return "logits"
    return "values"


def _class_axes(kind: str, tensor: Tensor, seen: _Seen) -> list[int | None]:
    """Each axis on which the classes may lie. None stands for a yes or no in each value."""
    if kind == "probabilities":
        return [min(seen.sum_to_one or (), default=None)]
    if seen.per_sample or not seen.shape:
        return [None]
    axes = [-1]
    if tensor.channel_axis is not None and tensor.channel_axis < len(seen.shape) - 1:
        axes = [tensor.channel_axis]
    elif tensor.channel_axis is None and len(seen.shape) > 3:
        axes = sorted(seen.picture_axes or (1, -1), key=lambda axis: seen.shape[axis])
    return [None if seen.shape[axis] == 1 else axis for axis in axes]
