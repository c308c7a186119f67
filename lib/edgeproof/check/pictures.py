"""A small picture of the worst case of a detector, a segmenter or a depth model, for the page."""

import base64
from typing import Any

import numpy as np

from edgeproof.compare import tasks
from edgeproof.compare.detections import Queries
from edgeproof.compare.judge import Judge
from edgeproof.running.examine import Examination

_LONGEST_SIDE = 160
_KINDS = ("detections", "segmentation", "depth")


def worst_picture(judge: Judge, found: Examination) -> dict[str, Any] | None:
    """The input, and what PyTorch and the graph make of it."""
    name = next((name for name, m in judge.meanings.items() if m.kind in _KINDS), None)
    judged = [
        case for case, c in found.cases.items() if name and c.totals.keys() == c.outputs.keys()
    ]
    if not (name and judged):
        return None

    def agreement(case: str) -> tuple[int, float]:
        own = found.cases[case].outputs[name]
        return -own.get("lost_detections", 0) - own.get("added_detections", 0), own["snr_db"]

    case, meaning = min(judged, key=agreement), judge.meanings[name]
    sides = judge.expected(case), judge.as_compared(case, found.outputs_of(case))
    pixels = next((x for x in judge.reference.inputs(case).values() if x.ndim == 4), None)
    if pixels is None or sides[0][name].ndim < 3:
        return None
    errors = np.abs(sides[0][name] - sides[1][name])
    row = int(errors.reshape(len(errors), -1).sum(1).argmax()) if len(errors) == len(pixels) else 0
    shown: list[Any] = []
    if meaning.kind == "detections":
        boxes = meaning.boxes or ""
        shown = [Queries(x[name][row], x[boxes][row], meaning.axis).sure() for x in sides]
    elif meaning.kind == "segmentation":
        maps = (tasks.top_classes(tasks.classes_last(x[name], meaning.axis)[row]) for x in sides)
        shown = [_packed(np.squeeze(classes) % 256) for classes in maps]
    else:
        shown = [_packed(_levels(np.squeeze(x[name][row]), sides[0][name][row])) for x in sides]
    picture = pixels[row] if pixels.shape[-1] <= 4 else np.moveaxis(pixels[row], 0, -1)
    samples = judge.reference.samples(case)
    return {
        "kind": meaning.kind,
        "sample": samples[min(row, len(samples) - 1)] if samples else f"case {case}",
        "label_names": judge.reference.about_labels.get("names", []),
        "picture": _packed(_levels(picture[..., :3], picture)),
        "pytorch": shown[0],
        "graph": shown[1],
    }


def _levels(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return ((values - like.min()) * 255.0 / (np.ptp(like) or 1)).clip(0, 255)


def _packed(values: np.ndarray) -> dict[str, Any]:
    stride = -(-max(values.shape[:2]) // _LONGEST_SIDE)
    small = np.ascontiguousarray(np.atleast_2d(values)[::stride, ::stride], np.uint8)
    return {"shape": small.shape, "bytes": base64.b64encode(small.data).decode()}
