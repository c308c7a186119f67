"""Recipes that make every tensor of a LiteRT graph an integer, with calibrated ranges.

ai-edge-quantizer writes the graph. The ranges are ours, as its own are a moving average of the
extremes, which stays near the first case's.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeproof.backends.litert.editing import TfliteEditor
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.storage.temporary import temporary_folder
from flows.toolchains.litert import litert_export
from flows.toolchains.litert.litert_export import Ranges
from flows.toolchains.litert.two_ranges import add_second_ranges
from flows.toolchains.protocol import Calibration
from flows.toolchains.rounding.ranges import Range, Seen

_HARD_SWISH_FLOOR = -3.0  # it gives zero for all below this
_CASES_FOR_SUBGRAPHS = 32


def _extremes(seen: Seen) -> Range:
    return seen.extremes


def _doubled_extremes(seen: Seen) -> Range:
    """Unseen inputs pass the extremes of the seen ones. Room for them costs one bit of 16."""
    return Range(2 * seen.extremes.low, 2 * seen.extremes.high)


@dataclass(frozen=True)
class StaticRecipe:
    scheme: str  # ai-edge-quantizer's recipe
    inner_range: Callable[[Seen], Range]
    output_range: Callable[[Seen], Range] = _extremes  # the largest logit is the one that counts
    with_second_ranges: bool = False

    def write(
        self,
        graph: Graph,
        target: Path,
        in_float: Sequence[str],
        seen: Mapping[int, Seen],
        calibration: Calibration,
    ) -> None:
        editor = TfliteEditor(graph)
        if self.with_second_ranges:
            if not (added := add_second_ranges(editor, seen)):
                raise StepError("no depthwise convolution of the graph gains by a second range")
            seen = {**seen, **added}
        with temporary_folder(target.parent) as folder:
            source, _ = editor.save(folder, {})
            ranges: Ranges = {}
            if len(editor.model.subgraphs) > 1:  # we see only the tensors of the first
                feeds = {graph.signature: list(calibration.feeds(_CASES_FOR_SUBGRAPHS))}
                ranges = litert_export.calibrate(self.scheme, source, feeds)
            ranges |= self._ranges(editor, seen)
            litert_export.quantize(self.scheme, source, target, in_float, ranges)

    def _ranges(self, editor: TfliteEditor, seen: Mapping[int, Seen]) -> Ranges:
        subgraph, ranges = editor.subgraph, Ranges()
        read_whole = set(subgraph.outputs)
        for operator in subgraph.operators:
            if editor.name_of(operator) != "HARD_SWISH":
                read_whole.update(operator.inputs)
        for number, held in seen.items():
            tensor = subgraph.tensors[number]
            held = held if number in read_whole else held.no_lower_than(_HARD_SWISH_FLOOR)
            low, high = (self.output_range if number in subgraph.outputs else self.inner_range)(
                held
            )
            shape = (1,) * len(tensor.shape)
            ranges[tensor.name.decode()] = {
                "min": np.full(shape, low, np.float32),
                "max": np.full(shape, high, np.float32),
            }
        return ranges


STATIC_RECIPES = {
    "int8": {
        "static": StaticRecipe("static_wi8_ai8", Seen.least_error_range),
        "static-two-ranges": StaticRecipe(
            "static_wi8_ai8", Seen.least_error_range, with_second_ranges=True
        ),
        "static-extremes": StaticRecipe("static_wi8_ai8", _extremes),
    },
    "a16w8": {"a16w8": StaticRecipe("static_wi8_ai16", _doubled_extremes, _doubled_extremes)},
}
