"""A LiteRT graph in which no activation is rounded to integers, and whose weights are floats."""

import math
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.litert.editing import TfliteEditor
from edgeproof.backends.litert.writing import Bulk
from edgeproof.graphs.graph import Graph
from edgeproof.graphs.quantized import NotUnderstood, Places, Quantized, Rounded, Values, unpacked

_BITS = {
    "INT2": 2, "INT4": 4, "UINT4": 4, "INT8": 8, "UINT8": 8, "INT16": 16, "INT32": 32, "INT64": 64,
}  # fmt: skip
# These copy the integers of their first input, whatever scale their output states.
_MOVES = (
    "EXPAND_DIMS", "GATHER", "GATHER_ND", "MAX_POOL_2D", "PAD", "RESHAPE", "SLICE", "SQUEEZE",
    "STRIDED_SLICE", "TILE", "TRANSPOSE",
)  # fmt: skip


class TfliteInFloat(TfliteEditor):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.metadata = {
            entry.name.decode(errors="replace"): bytes(data).decode(errors="replace")
            for entry in self.model.metadata or ()
            if (data := self.data_of(entry)) is not None
        }
        self._types = {code: name for name, code in vars(self.schema.TensorType).items()}
        self.weights: list[Quantized] = []
        self._buffers: dict[str, int] = {}
        self._known: dict[object, int] = {}  # signatures share their weights
        cast = self.schema.BuiltinOperator.CAST
        self.model.operatorCodes.append(self.schema.OperatorCodeT(cast, builtinCode=cast))
        for subgraph in self.model.subgraphs:
            self._refuse_changed_scales(subgraph)
            self._lower(subgraph)

    def _refuse_changed_scales(self, subgraph: Any) -> None:
        """The restored graph would not show them."""
        moves = {getattr(self.schema.BuiltinOperator, name) for name in _MOVES}
        for operator in (op for op in subgraph.operators if self.code_of(op) in moves):
            source, target = (subgraph.tensors[x[0]] for x in (operator.inputs, operator.outputs))
            before, after = map(_scale_and_zero, (source, target))
            if before and after and not np.allclose(before, after, rtol=1e-5, atol=0):
                cause = f"{target.name.decode()} holds another tensor's integers under a new scale"
                raise NotUnderstood(cause, "give both one scale and zero point")

    def _lower(self, subgraph: Any) -> None:
        kinds, users = self.schema, defaultdict(list)
        for operator in subgraph.operators:
            for index in operator.inputs:
                users[index].append(subgraph.tensors[operator.outputs[0]].name.decode())
        widened = set()
        for index, tensor in enumerate(subgraph.tensors):
            rounding = tensor.quantization
            scaled = rounding and (
                rounding.detailsType
                or np.size(rounding.scale if rounding.scale is not None else ())
            )
            if not scaled or tensor.type == kinds.TensorType.FLOAT32:
                continue
            if self.data_of(tensor) is not None:
                tensor.buffer = self._weight(subgraph, tensor, users[index])
            tensor.type, tensor.quantization = kinds.TensorType.FLOAT32, None
            widened.add(index)
        kept = []
        for operator in subgraph.operators:
            converts = kinds.BuiltinOperator.QUANTIZE, kinds.BuiltinOperator.DEQUANTIZE
            if self.code_of(operator) in converts and widened & {
                *operator.inputs,
                *operator.outputs,
            }:
                source, target = (
                    subgraph.tensors[x[0]] for x in (operator.inputs, operator.outputs)
                )
                if source.buffer in self._buffers.values():  # XNNPACK takes only stored weights
                    target.buffer = source.buffer
                    continue
                operator = kinds.OperatorT(
                    len(self.model.operatorCodes) - 1, operator.inputs, operator.outputs
                )
            if hasattr(operator.builtinOptions, "quantizedBiasType"):
                operator.builtinOptions.quantizedBiasType = 0
            kept.append(operator)
        subgraph.operators = kept

    def _weight(self, subgraph: Any, tensor: Any, users: list[str]) -> int:
        """Returns the buffer that will hold it in float."""
        dtype, rounding, shape = (
            self._types[tensor.type],
            tensor.quantization,
            tuple(tensor.shape if tensor.shape is not None else ()),
        )
        blockwise = rounding.detailsType == self.schema.QuantizationDetails.BlockwiseQuantization
        if dtype not in _BITS or (rounding.detailsType and not blockwise):
            raise NotUnderstood(
                f"the way in which {tensor.name.decode()} is quantized is not known"
            )
        scale, zero = rounding.scale, 0 if rounding.zeroPoint is None else rounding.zeroPoint
        if blockwise:
            ends = rounding.details.scales, rounding.details.zeroPoints
            scale, zero = (self._values(subgraph.tensors[n]) if n >= 0 else 0 for n in ends)
        scale, zero = np.asarray(scale, np.float32), np.asarray(zero, np.float32)
        key = tensor.buffer, shape, scale.tobytes()[:4096]
        if key not in self._known:
            name = tensor.name.decode()
            name += f" {len(self.weights)}" if name in self._buffers else ""
            axis = None if blockwise else rounding.quantizedDimension
            read = partial(_read, self.data_of(tensor), dtype, shape, scale, zero, axis)
            self.weights.append(Quantized(name, tuple(map(int, shape)), _BITS[dtype], read, users))
            self._known[key] = self._buffers[name] = self.add_buffer()
        return self._known[key]

    def _values(self, tensor: Any) -> np.ndarray:
        return np.asarray(self.data_of(tensor)).view(self._types[tensor.type].lower())

    def write(self, folder: Path, values: Values) -> tuple[Path, Places]:
        def blocks(weight: Quantized, _: Any) -> list[np.ndarray]:
            return [np.ascontiguousarray(values(weight), np.float32).reshape(-1)]

        filled = {
            self._buffers[w.name]: Bulk(4 * math.prod(w.shape), partial(blocks, w))
            for w in self.weights
        }
        path, offsets = self.save(folder, filled)
        return path, {n: (path.name, offsets[at], "float32") for n, at in self._buffers.items()}


def _scale_and_zero(tensor: Any) -> tuple[float, int] | None:
    """If the whole tensor has one of each."""
    grid = tensor.quantization
    if not grid or grid.scale is None or grid.zeroPoint is None or len(grid.scale) != 1:
        return None
    return grid.scale[0], grid.zeroPoint[0]


def _read(
    data: Any, dtype: str, shape: tuple[int, ...], scale: Any, zero: Any, axis: int | None
) -> Rounded:
    """With no `axis`, there is a scale for each block of the last one."""
    raw, bits = np.asarray(data), _BITS[dtype]
    levels = unpacked(raw, bits, dtype[0] == "I") if bits < 8 else raw.view(dtype.lower())
    levels = levels[: math.prod(shape)].reshape(shape)
    if axis is None:
        blocks = levels.reshape(scale.size, -1)
        found = Rounded.of(blocks, scale.reshape(-1, 1), zero.reshape(-1, 1))
        return found.change(lambda x: x.reshape(shape))
    spread = [-1, *[1] * (len(shape) - 1 - min(axis, len(shape) - 1))]
    scale, zero = (x.reshape(spread if x.size > 1 else ()) for x in (scale, zero))
    return Rounded.of(levels, scale, zero).exact_if_lone(bits)
