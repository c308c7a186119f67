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
from flows.toolchains.litert import litert_export, stand_ins
from flows.toolchains.litert.litert_export import Ranges
from flows.toolchains.litert.two_ranges import add_second_ranges
from flows.toolchains.protocol import Calibration
from flows.toolchains.rounding.ranges import Range, Seen

_HARD_SWISH_FLOOR = -3.0  # it gives zero for all below this
_CASES_FOR_SUBGRAPHS = 32
_CHANNEL_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0}  # of their weights
_BIAS_STEPS, _NARROWEST = 2**29, 1e-4


def _extremes(seen: Seen) -> Range:
    return seen.extremes


def _doubled_extremes(seen: Seen) -> Range:
    """Unseen inputs pass the extremes of the seen ones. Room for them costs one bit of 16."""
    return Range(2 * seen.extremes.low, 2 * seen.extremes.high)


@dataclass(frozen=True)
class StaticRecipe:
    bits: int  # of its activations
    inner_range: Callable[[Seen], Range]
    output_range: Callable[[Seen], Range] = _extremes  # the largest logit is the one that counts
    with_second_ranges: bool = False

    @property
    def scheme(self) -> str:
        """ai-edge-quantizer's recipe."""
        return f"static_wi8_ai{self.bits}"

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
            ranges: Ranges = {}
            if len(editor.model.subgraphs) > 1:  # we see only the tensors of the first
                feeds = {graph.signature: list(calibration.feeds(_CASES_FOR_SUBGRAPHS))}
                ranges = litert_export.calibrate(self.scheme, editor.save(folder, {})[0], feeds)
            ranges |= self._ranges(editor, seen)
            ranges |= _weight_ranges_that_leave_room_for_biases(editor, ranges, self.bits)
            replaced = stand_ins.put_in(editor, self.bits)
            source, _ = editor.save(folder, {})
            litert_export.quantize(self.scheme, source, target, in_float, ranges)
            stand_ins.take_out(target, replaced)

    def _ranges(self, editor: TfliteEditor, seen: Mapping[int, Seen]) -> Ranges:
        subgraph, ranges = editor.subgraph, Ranges()
        read_whole, fixed = set(subgraph.outputs), dict[int, Range]()
        for operator in subgraph.operators:
            if (name := editor.name_of(operator)) != "HARD_SWISH":
                read_whole.update(operator.inputs)
            if name in stand_ins.FIXED_RANGES and self.bits == 8:
                fixed[operator.outputs[0]] = stand_ins.FIXED_RANGES[name]
        for number, held in seen.items():
            tensor = subgraph.tensors[number]
            held = held if number in read_whole else held.no_lower_than(_HARD_SWISH_FLOOR)
            calibrated = self.output_range if number in subgraph.outputs else self.inner_range
            low, high = fixed.get(number) or calibrated(held)
            shape = (1,) * len(tensor.shape)
            ranges[tensor.name.decode()] = {
                "min": np.full(shape, low, np.float32),
                "max": np.full(shape, high, np.float32),
            }
        return ranges


def _weight_ranges_that_leave_room_for_biases(
    editor: TfliteEditor, ranges: Ranges, bits: int
) -> Ranges:
    """A bias is stored in steps of its weight's times its input's. In a channel whose weights have
    died, it would overflow 32 bits, and be lost."""
    tensors, widened = editor.subgraph.tensors, Ranges()
    for operator in editor.subgraph.operators:
        axis = _CHANNEL_AXES.get(editor.name_of(operator))
        if axis is None or len(operator.inputs) < 3 or operator.inputs[2] < 0:
            continue
        given, weight, bias = (tensors[number] for number in operator.inputs)
        weights, biases = editor.data_of(weight), editor.data_of(bias)
        if weights is None or biases is None or not (ends := ranges.get(given.name.decode())):
            continue
        others = tuple(other for other in range(len(weight.shape)) if other != axis)
        peaks = np.abs(weights.view(np.float32).reshape(weight.shape)).max(others, keepdims=True)
        input_step = max(float((ends["max"] - ends["min"]).max()), _NARROWEST) / 2**bits
        least = (
            np.abs(biases.view(np.float32)).reshape(peaks.shape) * 127 / input_step / _BIAS_STEPS
        )
        if (least > peaks).any():
            wide = np.maximum(peaks, least).astype(np.float32)
            widened[weight.name.decode()] = {"min": -wide, "max": wide}
    return widened


STATIC_RECIPES = {
    "int8": {
        "static": StaticRecipe(8, Seen.least_error_range),
        "static-two-ranges": StaticRecipe(8, Seen.least_error_range, with_second_ranges=True),
        "static-extremes": StaticRecipe(8, _extremes),
    },
    "a16w8": {"a16w8": StaticRecipe(16, _doubled_extremes, _doubled_extremes)},
}
