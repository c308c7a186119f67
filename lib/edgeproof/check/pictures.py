"""A small picture of the worst case of a detector, a segmenter or a depth model, for the page."""

import base64
from typing import Any

import numpy as np

from edgeproof.compare.judge import Judge
from edgeproof.compare.kinds.registry import KINDS
from edgeproof.compare.output import Output
from edgeproof.running.examination import Examination
from edgeproof.storage.arrays import Arrays

_LONGEST_SIDE = 160


def worst_picture(judge: Judge, examined: Examination) -> dict[str, Any] | None:
    """The input, and what PyTorch and the graph make of it."""
    drawn = [output for output in judge.outputs.values() if KINDS[output.meaning.kind].drawn_as]
    case = _worst_case(examined, drawn[0].name) if drawn else None
    if case is None:
        return None
    output, reference = drawn[0], judge.reference
    expected, got = judge.expected(case), judge.as_compared(case, examined.outputs_of(case))
    pixels = next((x for x in reference.inputs(case).values() if x.ndim == 4), None)
    if pixels is None or expected[output.name].ndim < 3:
        return None

    errors = np.abs(expected[output.name] - got[output.name])
    row = int(errors.reshape(len(errors), -1).sum(1).argmax()) if len(errors) == len(pixels) else 0
    picture = pixels[row] if pixels.shape[-1] <= 4 else np.moveaxis(pixels[row], 0, -1)
    samples = reference.samples(case)
    theirs, ours = _drawings(output, (expected, got), row)
    return {
        "kind": output.meaning.kind,
        "sample": samples[min(row, len(samples) - 1)] if samples else f"case {case}",
        "label_names": output.class_names,
        "picture": _packed(_levels(picture[..., :3], picture)),
        "pytorch": theirs,
        "graph": ours,
    }


def _worst_case(examined: Examination, name: str) -> str | None:
    """Of those in which every output could be compared."""

    def agreement(case: str) -> tuple[int, float]:
        own = examined.cases[case].outputs[name]
        return -own.get("lost_detections", 0) - own.get("added_detections", 0), own["snr_db"]

    whole = [case for case, c in examined.cases.items() if c.totals.keys() == c.outputs.keys()]
    return min(whole, key=agreement, default=None)


def _drawings(output: Output, sides: tuple[Arrays, Arrays], row: int) -> list[Any]:
    kind = KINDS[output.meaning.kind]
    drawings = [kind.drawing(output, side, row) for side in sides]
    if kind.drawn_as == "classes":
        return [_packed(classes % 256) for classes in drawings]
    if kind.drawn_as == "levels":
        return [_packed(_levels(values, like=drawings[0])) for values in drawings]
    return drawings


def _levels(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return ((values - like.min()) * 255.0 / (np.ptp(like) or 1)).clip(0, 255)


def _packed(values: np.ndarray) -> dict[str, Any]:
    stride = -(-max(values.shape[:2]) // _LONGEST_SIDE)
    small = np.ascontiguousarray(np.atleast_2d(values)[::stride, ::stride], np.uint8)
    return {"shape": small.shape, "bytes": base64.b64encode(small.data).decode()}
