"""The worst case of a detector, a segmenter or a depth model, as PyTorch and the graph see it."""

import base64
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.patches import Rectangle

from flows.page import plots
from flows.page.plots import Plot
from flows.page.run import Run, listing, mapping, printable

_MOST_BOXES, _COLOURS = 20, 20
_SHOWN = {
    "detections": "Each box has its class and its score.",
    "segmentation": "Each colour is a class.",
    "depth": "Both have the colours of PyTorch's range.",
}


def worst_case(run: Run) -> Iterator[Plot]:
    if not (shown := mapping(run.document.get("worst_picture"))):
        return

    def draw(both: Any) -> None:
        picture = _unpacked(shown["picture"])
        for axes, (side, title) in zip(
            both, (("pytorch", "PyTorch"), ("graph", "The graph")), strict=True
        ):
            placed = {"extent": (0, 1, 1, 0), "aspect": len(picture) / picture.shape[1]}
            axes.imshow(picture, cmap="gray", **placed)
            axes.set_title(title)
            axes.set_axis_off()
            if shown["kind"] == "detections":
                _draw_boxes(axes, shown[side], listing(shown.get("label_names")))
            elif shown["kind"] == "segmentation":
                colours = {"cmap": "tab20", "vmin": 0, "vmax": _COLOURS - 1, "alpha": 0.65}
                classes = _unpacked(shown[side]).astype(int) * 7 % _COLOURS  # neighbours differ
                axes.imshow(classes, interpolation="nearest", **colours, **placed)
            else:
                axes.imshow(_unpacked(shown[side]), cmap="magma", vmin=0, vmax=255, **placed)
            axes.set(xlim=(0, 1), ylim=(1, 0))

    try:
        caption = f"{shown['sample']}, as the model sees it. {_SHOWN[shown['kind']]}"
        yield Plot("The worst picture", caption, plots.side_by_side(draw))
    except (LookupError, TypeError, ValueError, ArithmeticError):  # a report that was edited
        return


def _unpacked(stored: dict[str, Any]) -> np.ndarray:
    values = np.frombuffer(base64.b64decode(stored["bytes"]), np.uint8).reshape(stored["shape"])
    return values[..., 0] if values.ndim == 3 and values.shape[2] < 3 else values


def _draw_boxes(axes: Any, boxes: Any, names: list[Any]) -> None:
    for kind, score, left, top, right, bottom in listing(boxes)[:_MOST_BOXES]:
        colour, name = f"C{int(kind) % 10}", names[int(kind)] if kind < len(names) else int(kind)
        size = right - left, bottom - top
        axes.add_patch(Rectangle((left, top), *size, fill=False, color=colour, linewidth=1.5))
        ground = {"color": colour, "pad": 0.5}
        label = f"{printable(str(name))[:20]} {score:.2f}"
        place = max(left, 0), max(top, 0)
        axes.text(*place, label, color="white", size=6, va="top", bbox=ground, clip_on=True)
