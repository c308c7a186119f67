"""The 8-bit recipes, from the smallest file up.

The weight-only ones rebuild a weight with Cast and Mul, which the runtime folds as it loads.
DequantizeLinear would be fused into MatMulNBits, whose default rounds the activations too.
"""

import math
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from edgeproof.errors import StepError, first_line, require
from edgeproof.storage.arrays import Arrays
from flows.toolchains.onnx import files
from flows.toolchains.onnx.builder import GraphBuilder
from flows.toolchains.onnx.recipes import layers
from flows.toolchains.onnx.recipes.layers import Layer
from flows.toolchains.rounding.feedback import round_with_feedback
from flows.toolchains.staging import staged

BLOCK = 48  # a multiple of 2 and 3, the numbers of corrections that share a byte
_TOP = 127
_LEAST_SCALE = np.float32(1e-30)  # stands in where all values are zero

Moments = Callable[[], Arrays]  # gives `moments.input_moments`, for a recipe that wants them
Recipe = Callable[[Path, Path, Collection[Layer], Moments], None]


class Unsuited(StepError):
    """A recipe cannot be applied to this graph. Another may."""


def _floats(builder: GraphBuilder, values: np.ndarray, name: str) -> ir.Value:
    stored = builder.constant(values, name=name)
    return stored if values.dtype == np.float32 else builder.cast(stored, np.float32)


def _scales(values: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    peak = np.abs(values).max(axes, keepdims=True)
    return np.maximum(peak / np.float32(_TOP), _LEAST_SCALE)


def _per_channel(builder: GraphBuilder, weight: np.ndarray, layer: Layer, _: Moments) -> ir.Value:
    scales = _scales(weight, tuple(a for a in range(weight.ndim) if a != layer.channel_axis))
    steps = _floats(builder, np.rint(weight / scales).astype(np.int8), f"{layer.weight}/int8")
    return builder.add("Mul", steps, _floats(builder, scales, f"{layer.weight}/scale"))


def _blocks(
    builder: GraphBuilder, weight: np.ndarray, layer: Layer, moments: Moments, levels: int = 1
) -> ir.Value:
    """A scale for each run of a channel's values. A correction cuts each step into `levels`."""
    weight = weight.swapaxes(0, layer.channel_axis)
    per_byte = int(math.log(256.5, levels)) if levels > 1 else 1
    padding = -weight.size % BLOCK

    def in_blocks(values: np.ndarray) -> np.ndarray:
        return np.pad(values.ravel(), (0, padding)).reshape(-1, BLOCK // per_byte, per_byte)

    scales = _halved_if_close(_scales(in_blocks(weight), (1, 2)))
    fine = np.repeat(scales.astype(np.float32) / levels, BLOCK)[: weight.size].reshape(weight.shape)
    seen = moments().get(layer.input) if levels > 1 and layer.input else None
    if seen is not None and weight.shape[1] == len(seen):
        rounded = round_with_feedback(weight, fine, (-_TOP * levels, _TOP * levels), seen)
    else:
        rounded = np.rint(weight / fine)
    zero, places = levels // 2, levels ** np.arange(per_byte)
    whole, digits = np.divmod(in_blocks(rounded.astype(np.int16)) + zero, levels)
    add, constant = builder.add, builder.constant
    steps = _floats(builder, whole.astype(np.int8), f"{layer.weight}/int8")
    if levels > 1:
        # Each byte is a number in base `levels`, and a table turns it into its digits' values.
        table = (np.arange(levels**per_byte)[:, None] // places % levels - zero) / levels
        packed = constant(digits @ places.astype(np.int16), np.uint8, f"{layer.weight}/correction")
        parts = add("Gather", constant(table, np.float32), builder.cast(packed, np.int32))
        steps = add("Add", steps, parts)
    rebuilt = add("Mul", steps, _floats(builder, scales, f"{layer.weight}/scale"))
    if padding:
        flat, start, end = (constant([size], np.int64) for size in (-1, 0, weight.size))
        rebuilt = add("Slice", add("Reshape", rebuilt, flat), start, end)
    rebuilt = add("Reshape", rebuilt, constant(weight.shape, np.int64))
    axis = layer.channel_axis
    return add("Transpose", rebuilt, perm=[axis, *range(1, axis), 0]) if axis else rebuilt


def _halved_if_close(scales: np.ndarray) -> np.ndarray:
    """fp16 scales, never rounded down, unless the tensor's range makes some much too coarse."""
    with np.errstate(over="ignore"):
        half = scales.astype(np.float16)
    half = np.where(half < scales, np.nextafter(half, np.float16(np.inf)), half)
    used = scales > _LEAST_SCALE
    return half if (half[used] < 2 * scales[used]).all() else scales


def _weights_only(
    encode: Callable[[GraphBuilder, np.ndarray, Layer, Moments], ir.Value],
    source: Path,
    target: Path,
    in_float: Collection[Layer],
    moments: Moments,
) -> None:
    builder = GraphBuilder(layers.load(source))
    for layer in layers.find_layers(builder.model):
        stored = builder.values[layer.weight]
        if layer not in in_float and np.isfinite(weight := stored.const_value.numpy()).all():
            rebuilt = encode(builder, weight, layer, moments)
            rebuilt.producer().name = f"{layer.weight}/rebuilt"
            stored.replace_all_uses_with(rebuilt)
    builder.save(target)


def _dynamic(source: Path, target: Path, in_float: Collection[Layer], moments: Moments) -> None:
    """onnxruntime's own. Weights keep to 7 bits, or sums saturate on x86 without VNNI."""
    quantization = require("onnxruntime.quantization", "onnx-tools")
    model = ir.to_proto(layers.load(source))
    with staged(target) as partial_file:
        try:
            quantization.quantize_dynamic(
                model,
                partial_file,
                op_types_to_quantize=["MatMul", "Gather", "Conv", "LSTM"],
                per_channel=True,
                reduce_range=True,
                nodes_to_exclude=[node for layer in in_float for node in layer.nodes],
                use_external_data_format=files.needs_weight_file(model),
                extra_options={"DefaultTensorType": ir.DataType.FLOAT},
            )
        except OSError:
            raise
        except Exception as error:  # it raises anything from AssertionError up
            raise Unsuited(f"onnxruntime's quantizer stopped: {first_line(error)}") from error


RECIPES: dict[str, Recipe] = {
    "dynamic": _dynamic,
    "per-channel": partial(_weights_only, _per_channel),
    "blocks": partial(_weights_only, _blocks),
    "blocks-6": partial(_weights_only, partial(_blocks, levels=6)),
    "blocks-16": partial(_weights_only, partial(_blocks, levels=16)),
}
