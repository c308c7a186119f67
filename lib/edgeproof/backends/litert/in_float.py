"""A LiteRT graph in which no activation is rounded to integers, and whose weights are floats."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.litert.editing import TfliteEditor, numbered
from edgeproof.backends.litert.exposing import varying_operators
from edgeproof.backends.litert.writing import Bulk
from edgeproof.graphs.copies import Operation
from edgeproof.graphs.graph import Graph
from edgeproof.graphs.quantized import (
    NotUnderstood,
    Places,
    Quantized,
    Quantizer,
    Reading,
    Rounded,
    Values,
    unpacked,
)
from edgeproof.graphs.settings import SWITCHES, Setting
from edgeproof.storage.arrays import from_bfloat16

_BITS = {
    "INT2": 2, "INT4": 4, "UINT4": 4, "INT8": 8, "UINT8": 8, "INT16": 16, "INT32": 32, "INT64": 64,
}  # fmt: skip
_FLOATS = ("FLOAT16", "BFLOAT16")
# These take the integers of those inputs as their output's, whatever scale that states.
_MOVES = dict.fromkeys((
    "AVERAGE_POOL_2D", "EXPAND_DIMS", "GATHER", "GATHER_ND", "MAX_POOL_2D", "PAD", "REDUCE_MAX",
    "REDUCE_MIN", "RESHAPE", "RESIZE_NEAREST_NEIGHBOR", "REVERSE_V2", "SLICE", "SPLIT_V",
    "SQUEEZE", "STRIDED_SLICE", "TILE", "TRANSPOSE",
), (0,)) | {"SPLIT": (1,), "MAXIMUM": (0, 1), "MINIMUM": (0, 1)}  # fmt: skip
# The places of the input, the weight and the bias, which is added to the integer sums.
_PRODUCTS = dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), (0, 1, 2)) | {
    "TRANSPOSE_CONV": (2, 1, 3)
}


class TfliteInFloat(TfliteEditor):
    def __init__(
        self, graph: Graph, reading: Reading | None = None, fp32_weights: Collection[str] = ()
    ) -> None:
        super().__init__(graph)
        self.metadata = {
            entry.name.decode(errors="replace"): bytes(data).decode(errors="replace")
            for entry in self.model.metadata or ()
            if (data := self.data_of(entry)) is not None
        }
        self._types = {code: name for name, code in vars(self.schema.TensorType).items()}
        self._fp32_weights = {name.encode() for name in fp32_weights}
        self.weights: list[Quantized] = []
        self.settings: list[Setting] = []  # its files keep their activations, so none is open
        self._buffers: dict[str, int] = {}
        self._known: dict[object, int] = {}  # signatures share their weights
        self.quantizers = list(self._static_quantizers())
        self.replaced = self._make_gelu_exact() if reading and reading.exact_functions else []
        for subgraph in self.model.subgraphs:
            for operator in subgraph.operators:
                self._scale_bias_as_the_kernel_does(subgraph, operator)
            subgraph.operators = [
                new for old in subgraph.operators for new in self._with_rescaling(subgraph, old)
            ]
            self._lower(subgraph)

    def _static_quantizers(self) -> Iterator[Quantizer]:
        for index in (n for op in varying_operators(self.subgraph) for n in op.outputs):
            tensor = self.subgraph.tensors[index]
            if ends := self.ends_of(tensor):
                yield Quantizer(numbered(index), tensor.name.decode(errors="replace"), *ends)

    def ends_of(self, tensor: Any) -> tuple[float, float, float] | None:
        """Of a tensor with one range: its step, its lowest value and its highest."""
        if not (grid := scale_and_zero(tensor)) or self._types[tensor.type] not in _BITS:
            return None
        (step, zero), dtype = grid, self._types[tensor.type]
        count = 1 << _BITS[dtype]
        lowest = 0 if dtype.startswith("U") else -count // 2
        return step, (lowest - zero) * step, (lowest + count - 1 - zero) * step

    def _make_gelu_exact(self) -> list[str]:
        replaced = []
        for subgraph in self.model.subgraphs:
            for operator in subgraph.operators:
                if self.name_of(operator) == "GELU" and getattr(
                    operator.builtinOptions, "approximate", False
                ):
                    operator.builtinOptions.approximate = False
                    replaced.append(f"GELU {subgraph.tensors[operator.outputs[0]].name.decode()}")
        return replaced

    def _scale_bias_as_the_kernel_does(self, subgraph: Any, operator: Any) -> None:
        """It ignores the scale that the bias states."""
        places = _PRODUCTS.get(self.name_of(operator), ())
        if not places or max(places) >= len(operator.inputs) or operator.inputs[places[2]] < 0:
            return
        x, weight, bias = (subgraph.tensors[operator.inputs[place]] for place in places)
        if (grid := scale_and_zero(x)) and is_scaled(weight) and is_scaled(bias):
            scale = np.float32(grid[0]) * np.asarray(weight.quantization.scale, np.float32)
            rounding = self.schema.QuantizationParametersT(scale=scale)
            operator.inputs = list(operator.inputs)  # another layer may read the same bias
            own = {"buffer": bias.buffer, "name": bias.name, "quantization": rounding}
            operator.inputs[places[2]] = self.add_tensor(subgraph, bias, **own)

    def _with_rescaling(self, subgraph: Any, operator: Any) -> Iterator[Any]:
        """Integers that get a new scale are new values."""
        for place in _MOVES.get(self.name_of(operator), ()):
            source = subgraph.tensors[index := operator.inputs[place]]
            before, after = map(scale_and_zero, (source, subgraph.tensors[operator.outputs[0]]))
            if before and after and not np.allclose(before, after, rtol=1e-5, atol=0):
                gain = self.add_number(subgraph, after[0] / before[0])
                shift = self.add_number(subgraph, (before[1] - after[1]) * after[0])
                scaled, shifted = (self.add_tensor(subgraph, source) for _ in range(2))
                yield self.new_operator("MUL", [index, gain], [scaled])
                yield self.new_operator("ADD", [scaled, shift], [shifted])
                operator.inputs = list(operator.inputs)
                operator.inputs[place] = shifted
        yield operator

    def _lower(self, subgraph: Any) -> None:
        users: dict[int, list[str]] = defaultdict(list)
        widened = set()
        for operator in subgraph.operators:
            for index in operator.inputs:
                users[index] += [subgraph.tensors[n].name.decode() for n in operator.outputs[:1]]
        for index, tensor in enumerate(subgraph.tensors):
            if not self._is_rounded(tensor):
                continue
            if self.data_of(tensor) is not None:
                if index not in users and index not in subgraph.outputs:
                    continue  # such as the scales of a weight's blocks
                tensor.buffer = self._weight(subgraph, tensor, users[index])
            tensor.type, tensor.quantization = self.schema.TensorType.FLOAT32, None
            widened.add(index)
        lowered = (self._in_float(subgraph, operator, widened) for operator in subgraph.operators)
        subgraph.operators = list(filter(None, lowered))

    def _is_rounded(self, tensor: Any) -> bool:
        if (dtype := self._types[tensor.type]) == "FLOAT32":
            return tensor.name in self._fp32_weights and self.data_of(tensor) is not None
        return dtype in _FLOATS or is_scaled(tensor)

    def _in_float(self, subgraph: Any, operator: Any, widened: set[int]) -> Any:
        """None if it only widened a weight: XNNPACK takes only stored ones."""
        converts = self.name_of(operator) in ("QUANTIZE", "DEQUANTIZE", "CAST")
        if converts and widened.intersection([*operator.inputs, *operator.outputs]):
            source, target = (subgraph.tensors[x[0]] for x in (operator.inputs, operator.outputs))
            if source.buffer in self._buffers.values() and target.type == source.type:
                target.buffer = source.buffer
                return None
            operator.opcodeIndex = self.new_operator("CAST", [], []).opcodeIndex
            operator.builtinOptionsType, operator.builtinOptions = 0, None
        if hasattr(operator.builtinOptions, "quantizedBiasType"):
            operator.builtinOptions.quantizedBiasType = 0
        return operator

    def _weight(self, subgraph: Any, tensor: Any, users: list[str]) -> int:
        """Returns the buffer that will hold it in float."""
        dtype, data = self._types[tensor.type], self.data_of(tensor)
        shape = tuple(map(int, tensor.shape if tensor.shape is not None else ()))
        if is_float := "FLOAT" in dtype:
            key, bits = (tensor.buffer, shape, b""), int(dtype[-2:])
            read = partial(_read_floats, data, dtype.lower(), shape)
        else:
            scale, zero, axis = self._grid_of_a_weight(subgraph, tensor)
            key, bits = (tensor.buffer, shape, scale.tobytes() + zero.tobytes()), _BITS[dtype]
            read = partial(_read, data, dtype, shape, scale, zero, axis)
        if hash(key) not in self._known:
            name = tensor.name.decode()
            name += f" {len(self.weights)}" if name in self._buffers else ""
            self.weights.append(Quantized(name, shape, bits, read, users, is_float))
            self._known[hash(key)] = self._buffers[name] = self.add_buffer()
        return self._known[hash(key)]

    def _grid_of_a_weight(self, subgraph: Any, tensor: Any) -> tuple[Any, Any, int | None]:
        """Its scales, its zero points, and their axis unless they are by block."""
        rounding = tensor.quantization
        blockwise = rounding.detailsType == self.schema.QuantizationDetails.BlockwiseQuantization
        if self._types[tensor.type] not in _BITS or (rounding.detailsType and not blockwise):
            raise NotUnderstood(
                f"the way in which {tensor.name.decode()} is quantized is not known"
            )
        scale, zero = rounding.scale, 0 if rounding.zeroPoint is None else rounding.zeroPoint
        if blockwise:
            ends = rounding.details.scales, rounding.details.zeroPoints
            scale, zero = (self._values(subgraph.tensors[n]) if n >= 0 else 0 for n in ends)
        axis = None if blockwise else rounding.quantizedDimension
        return np.asarray(scale, np.float32), np.asarray(zero, np.float32), axis

    def _values(self, tensor: Any) -> np.ndarray:
        return np.asarray(self.data_of(tensor)).view(self._types[tensor.type].lower())

    def operations(self) -> list[Operation]:
        weights = {buffer: name for name, buffer in self._buffers.items()}
        tensors = self.subgraph.tensors

        def names(indices: Any) -> list[str]:
            return [weights.get(tensors[n].buffer, numbered(n)) for n in indices if n >= 0]

        return [
            Operation(self.name_of(operator), names(operator.inputs), names(operator.outputs))
            for operator in self.subgraph.operators
            if self.name_of(operator) != "SHAPE"
        ]

    def add_switches(self) -> None:
        subgraph, schema = self.subgraph, self.schema
        like = schema.TensorT(shape=[len(self.quantizers)], type=schema.TensorType.BOOL)
        switches = self.add_tensor(subgraph, like, name=SWITCHES.encode())
        subgraph.inputs = [*subgraph.inputs, switches]
        if self.signature:
            self.signature.inputs.append(schema.TensorMapT(name=SWITCHES, tensorIndex=switches))
        numbers = {quantizer.tensor: n for n, quantizer in enumerate(self.quantizers)}
        operators = []
        for operator in subgraph.operators:
            operator.outputs = list(operator.outputs)
            operators.append(operator)
            for place, index in enumerate(operator.outputs):
                if (number := numbers.get(numbered(index))) is not None:
                    plain = operator.outputs[place] = self.add_tensor(
                        subgraph, subgraph.tensors[index]
                    )
                    operators += self._switched_rounding(plain, index, switches, number)
        subgraph.operators = operators

    def _switched_rounding(self, source: int, target: int, switches: int, number: int) -> list[Any]:
        subgraph, quantizer, x, made = self.subgraph, self.quantizers[number], source, []
        chain = [
            ("MAXIMUM", [quantizer.low]),
            ("MINIMUM", [quantizer.high]),
            ("MUL", [1 / quantizer.step]),
            ("ROUND", []),
            ("MUL", [quantizer.step]),
        ]
        for name, numbers in chain:
            inputs = [x, *(self.add_number(subgraph, value) for value in numbers)]
            x = self.add_tensor(subgraph, subgraph.tensors[source])
            made.append(self.new_operator(name, inputs, [x]))
        is_on = self.add_tensor(subgraph, subgraph.tensors[switches], shape=[])
        place = self.add_number(subgraph, number, "int32")
        made.append(self.new_operator("GATHER", [switches, place], [is_on]))
        return [*made, self.new_operator("SELECT_V2", [is_on, x, source], [target])]

    def write(self, folder: Path, values: Values) -> tuple[Path, Places]:
        def blocks(weight: Quantized, _: Any) -> list[np.ndarray]:
            return [np.ascontiguousarray(values(weight), np.float32).reshape(-1)]

        filled = {
            self._buffers[w.name]: Bulk(4 * math.prod(w.shape), partial(blocks, w))
            for w in self.weights
        }
        path, offsets = self.save(folder, filled)
        written = {name: at for name, at in self._buffers.items() if at in offsets}
        return path, {name: (path.name, offsets[at], "float32") for name, at in written.items()}


def is_scaled(tensor: Any) -> bool:
    grid = tensor.quantization
    return bool(grid and (grid.detailsType or (grid.scale is not None and len(grid.scale))))


def scale_and_zero(tensor: Any) -> tuple[float, int] | None:
    """If the whole tensor has one of each."""
    grid = tensor.quantization
    if not grid or grid.scale is None or grid.zeroPoint is None or len(grid.scale) != 1:
        return None
    return float(grid.scale[0]), int(grid.zeroPoint[0])


def _read_floats(data: Any, dtype: str, shape: tuple[int, ...]) -> Rounded:
    raw = np.asarray(data)
    values = from_bfloat16(raw.view(np.uint16)) if dtype == "bfloat16" else raw.view(dtype)
    return Rounded.of_floats(values[: math.prod(shape)].reshape(shape), dtype)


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
    return Rounded.of(levels, scale, zero).exact_if_lone(bits).with_overflow(levels)
