"""Charts as SVG images. Inside an <img>, nothing in a label can act on the page."""

import base64
import io
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from flows.page.run import printable

_BLUE, _RED = "#3b6ea5", "#c22f2f"
_MOST_BARS = 12
_MOST_POINTS = 2000  # more are drawn as pixels, so that the page stays small
_LABEL_LENGTH = 28
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "edgeproof",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    image: str  # a data: address


def series(
    values: Sequence[float | None], x_label: str, y_label: str, limit: float | None, floor: bool
) -> str:
    """One point for each place. `floor` says that values must stay above the limit."""
    points = [(place, value) for place, value in enumerate(values) if value is not None]
    beyond = [
        (place, value)
        for place, value in points
        if limit is not None and (value < limit if floor else value > limit)
    ]

    def draw(axes: Axes) -> None:
        for group, style, colour in ((points, ".", _BLUE), (beyond, "x", _RED)):
            if group:
                many = len(group) > _MOST_POINTS
                axes.plot(*zip(*group, strict=True), style, color=colour, ms=5, rasterized=many)
        if limit is not None:
            axes.axhline(limit, color=_RED, linestyle="--", linewidth=1, label=f"limit {limit:g}")
            axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), frameon=False, borderpad=0)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        axes.set(xlabel=x_label, ylabel=y_label)

    return _image(draw, 2.3)


def against_noise(points: Sequence[tuple[float, float, bool]], limit: float | None) -> str:
    """(noise, error, did it fail), both in dB from the signal. `limit` is that on the excess."""
    lines = [(0.0, "grey", "error = noise")]
    lines += [(20 * math.log10(limit), _RED, f"{limit:g} times")] if limit and limit > 0 else []

    def draw(axes: Axes) -> None:
        for failed, style, colour in ((False, ".", _BLUE), (True, "x", _RED)):
            if group := [point[:2] for point in points if point[2] == failed]:
                many = len(group) > _MOST_POINTS
                axes.plot(*zip(*group, strict=True), style, color=colour, ms=5, rasterized=many)
        noises = [point[0] for point in points]
        ends = min(noises) - 3, max(noises) + 3
        for rise, colour, label in lines:
            axes.plot(ends, [end + rise for end in ends], "--", color=colour, lw=1, label=label)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), frameon=False, ncols=2)
        axes.set(xlabel="rounding noise (dB from the signal)", ylabel="error (dB)")

    return _image(draw, 2.3)


def labelled(points: Sequence[tuple[str, float, float, bool]], x_label: str, y_label: str) -> str:
    """(label, x, y, is it bad)."""

    def draw(axes: Axes) -> None:
        for label, x, y, bad in points:
            axes.plot(x, y, "x" if bad else "o", color=_RED if bad else _BLUE)
            axes.annotate(printable(label), (x, y), xytext=(5, 3), textcoords="offset points")
        axes.margins(0.25)
        axes.set(xlabel=x_label, ylabel=y_label)

    return _image(draw, 2.3)


def bars(entries: Sequence[tuple[str, float, bool]], x_label: str) -> str:
    """(label, value, is it bad) from the top down."""
    labels, values, bad = zip(*entries[:_MOST_BARS], strict=True)
    short = [text if len(text) <= _LABEL_LENGTH else f"…{text[-_LABEL_LENGTH:]}" for text in labels]

    def draw(axes: Axes) -> None:
        drawn = axes.barh(range(len(values)), values, color=[_RED if b else _BLUE for b in bad])
        axes.bar_label(drawn, fmt="%.4g", padding=2)
        axes.set_yticks(range(len(values)), [printable(text) for text in short])
        axes.invert_yaxis()
        axes.margins(x=0.25)
        axes.set_xlabel(x_label)

    return _image(draw, 0.8 + 0.2 * len(values))


def side_by_side(draw: Callable[[Any], None]) -> str:
    """`draw` gets two axes."""
    return _image(draw, 2.3, columns=2)


def _image(draw: Callable[[Axes], None], height: float, columns: int = 1) -> str:
    # The browser draws the text, so a glyph that Matplotlib's font lacks is no loss.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        figure = Figure((4.6, height), layout="constrained")
        draw(figure.subplots(1, columns))
        stream = io.BytesIO()
        figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()
