"""The 8-bit recipes, from the smallest file up.

The weight-only ones rebuild a weight with Cast and Mul, which the runtime folds as it loads.
DequantizeLinear would be fused into MatMulNBits, whose default rounds the activations too.
"""

import math
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edgeproof.errors import StepError, first_line, require
from edgeproof.storage.arrays import Arrays
from flows.models import onnx_export
from flows.quantize import layers
from flows.quantize.feedback import round_with_feedback
from flows.quantize.layers import Layer

BLOCK = 48  # a multiple of 2 and 3, the numbers of corrections that share a byte
_TOP = 127
_LEAST_SCALE = np.float32(1e-30)  # stands in where all values are zero
_FLOAT = onnx.TensorProto.FLOAT

Moments = Callable[[], Arrays]  # gives `feedback.input_moments`, for a recipe that wants them


class Unsuited(StepError):
    """A recipe cannot be applied to this graph. Another may."""


class _Decoder:
    """Collects the stored tensors of one weight, and the nodes that rebuild it."""

    def __init__(self, weight: str) -> None:
        self._weight = weight
        self.tensors: list[onnx.TensorProto] = []
        self.nodes: list[onnx.NodeProto] = []

    def store(self, part: str, values: np.ndarray) -> str:
        self.tensors.append(numpy_helper.from_array(values, f"{self._weight}/{part}"))
        return self.tensors[-1].name

    def apply(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._weight}/{len(self.nodes)}/{operator}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def floats(self, part: str, values: np.ndarray) -> str:
        name = self.store(part, values)
        return name if values.dtype == np.float32 else self.apply("Cast", name, to=_FLOAT)


def _scales(values: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    peak = np.abs(values).max(axes, keepdims=True)
    return np.maximum(peak / np.float32(_TOP), _LEAST_SCALE)


def _per_channel(decoder: _Decoder, weight: np.ndarray, layer: Layer, moments: Moments) -> None:
    scales = _scales(weight, tuple(a for a in range(weight.ndim) if a != layer.channel_axis))
    steps = decoder.floats("int8", np.rint(weight / scales).astype(np.int8))
    decoder.apply("Mul", steps, decoder.floats("scale", scales))


def _blocks(
    decoder: _Decoder, weight: np.ndarray, layer: Layer, moments: Moments, levels: int = 1
) -> None:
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
        rounded = round_with_feedback(weight, fine, _TOP * levels, seen)
    else:
        rounded = np.rint(weight / fine)
    zero, places = levels // 2, levels ** np.arange(per_byte)
    whole, digits = np.divmod(in_blocks(rounded.astype(np.int16)) + zero, levels)
    steps = decoder.floats("int8", whole.astype(np.int8))
    if levels > 1:
        # Each byte is a number in base `levels`, and a table turns it into its digits' values.
        table = (np.arange(levels**per_byte)[:, None] // places % levels - zero) / levels
        packed = decoder.store("correction", (digits @ places.astype(np.int16)).astype(np.uint8))
        index = decoder.apply("Cast", packed, to=onnx.TensorProto.INT32)
        parts = decoder.apply("Gather", decoder.store("table", table.astype(np.float32)), index)
        steps = decoder.apply("Add", steps, parts)
    rebuilt = decoder.apply("Mul", steps, decoder.floats("scale", scales))
    if padding:
        flat = decoder.apply("Reshape", rebuilt, decoder.store("flat", np.array([-1], np.int64)))
        bounds = {"start": 0, "end": weight.size}
        ends = [decoder.store(name, np.array([at], np.int64)) for name, at in bounds.items()]
        rebuilt = decoder.apply("Slice", flat, *ends)
    shape = decoder.store("shape", np.array(weight.shape, np.int64))
    rebuilt = decoder.apply("Reshape", rebuilt, shape)
    if axis := layer.channel_axis:
        decoder.apply("Transpose", rebuilt, perm=[axis, *range(1, axis), 0])


def _halved_if_close(scales: np.ndarray) -> np.ndarray:
    """fp16 scales, never rounded down, unless the tensor's range makes some much too coarse."""
    with np.errstate(over="ignore"):
        half = scales.astype(np.float16)
    half = np.where(half < scales, np.nextafter(half, np.float16(np.inf)), half)
    used = scales > _LEAST_SCALE
    return half if (half[used] < 2 * scales[used]).all() else scales


def _weights_only(
    encode: Callable[[_Decoder, np.ndarray, Layer, Moments], None],
    source: Path,
    target: Path,
    in_float: Collection[Layer],
    moments: Moments,
) -> None:
    model = layers.load(source)
    graph = model.graph
    chosen = {layer.weight: layer for layer in layers.find_layers(model) if layer not in in_float}
    nodes, tensors = [], []
    for tensor in graph.initializer:
        weight = numpy_helper.to_array(tensor) if tensor.name in chosen else None
        if weight is None or not np.isfinite(weight).all():
            tensors.append(tensor)
            continue
        decoder = _Decoder(tensor.name)
        encode(decoder, weight, chosen[tensor.name], moments)
        decoder.nodes[-1].output[0] = tensor.name
        nodes += decoder.nodes
        tensors += decoder.tensors
    for field, items in (("node", [*nodes, *graph.node]), ("initializer", tensors)):
        graph.ClearField(field)
        getattr(graph, field).extend(items)
    onnx_export.save(model, target)


def _dynamic(source: Path, target: Path, in_float: Collection[Layer], moments: Moments) -> None:
    """onnxruntime's own. Weights keep to 7 bits, or sums saturate on x86 without VNNI."""
    quantization, model = require("onnxruntime.quantization", "onnx-tools"), layers.load(source)
    with onnx_export.staged(target) as partial_file:
        try:
            quantization.quantize_dynamic(
                model,
                partial_file,
                op_types_to_quantize=["MatMul", "Gather", "Conv", "LSTM"],
                per_channel=True,
                reduce_range=True,
                nodes_to_exclude=[node for layer in in_float for node in layer.nodes],
                use_external_data_format=onnx_export.needs_weight_file(model),
                extra_options={"DefaultTensorType": _FLOAT},
            )
        except OSError:
            raise
        except Exception as error:  # it raises anything from AssertionError up
            raise Unsuited(f"onnxruntime's quantizer stopped: {first_line(error)}") from error


RECIPES: dict[str, Callable[[Path, Path, Collection[Layer], Moments], None]] = {
    "dynamic": _dynamic,
    "per-channel": partial(_weights_only, _per_channel),
    "blocks": partial(_weights_only, _blocks),
    "blocks-6": partial(_weights_only, partial(_blocks, levels=6)),
    "blocks-16": partial(_weights_only, partial(_blocks, levels=16)),
}
