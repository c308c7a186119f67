"""The quantized weights of an ONNX graph: whatever standard operators rebuild from stored integers,
and what ONNX Runtime's own operators hold packed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgeproof.backends.onnx.editing import Node, OnnxFile, bits_of
from edgeproof.backends.onnx.reading import TYPES
from edgeproof.graphs.nudge import BNB_FP4
from edgeproof.graphs.quantized import Rounded, ends_of, unpacked

_LEVELS = ("int2", "uint2", "int4", "uint4", "int8", "uint8", "int16", "uint16", "int32")
_RESHAPES = ("Cast", "Identity", "Reshape", "Slice", "Transpose")
_BNB_NF4 = (
    -1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
)  # fmt: skip


def along(node: Node, given: np.ndarray, like: np.ndarray, axis: int | None = None) -> np.ndarray:
    """A quantizer's scale or zero point, in a shape that broadcasts over what it rounds."""
    if given.size == 1:
        return given.reshape(())
    axis = (node.number("axis", 1) if axis is None else axis) % like.ndim
    if block := node.number("block_size"):
        return given.take(np.arange(like.shape[axis]) // block, axis)
    return given if given.ndim > 1 else given.reshape(-1, *[1] * (like.ndim - 1 - axis))


def _dequantize(node: Node, x: np.ndarray, scale: np.ndarray, zero: Any = None) -> np.ndarray:
    levels = x.astype(np.float32) - (0 if zero is None else along(node, zero, x).astype(np.float32))
    return levels * along(node, scale, x).astype(np.float32)


def _slice(node: Node, x: np.ndarray, starts: Any, ends: Any, *more: Any) -> np.ndarray:
    axes, steps = [*more, None, None][:2]
    cuts = [slice(None)] * x.ndim
    for n, axis in enumerate(range(len(starts)) if axes is None else axes):
        cuts[axis] = slice(starts[n], ends[n], 1 if steps is None else steps[n])
    return x[tuple(cuts)]


def _cast(node: Node, x: np.ndarray) -> np.ndarray:
    """No finer step may be lost to a narrow float."""
    dtype = TYPES[node.number("to")]
    return x.astype(np.float32 if "float" in dtype else dtype)


_OPERATORS: dict[str, Callable[..., np.ndarray]] = {
    "Add": lambda node, a, b: a + b,
    "Cast": _cast,
    "DequantizeLinear": _dequantize,
    "Gather": lambda node, x, places: x.take(places, node.number("axis")),
    "Identity": lambda node, x: x,
    "Mul": lambda node, a, b: a * b,
    "Reshape": lambda node, x, to: x.reshape([n or x.shape[a] for a, n in enumerate(to)]),
    "Slice": _slice,
    "Sub": lambda node, a, b: a - b,
    "Transpose": lambda node, x: x.transpose(node.numbers("perm") or None),
}


@dataclass(frozen=True)
class Known:
    """A tensor that follows from stored ones; with `ids`, for each looked-up row of a table."""

    dtype: str
    node: Node | None = None
    levels: str = ""  # the integer tensor that it comes from
    scaled: bool = False  # those integers have met their scale
    ids: str = ""


class Constants:
    def __init__(self, model: OnnxFile) -> None:
        self._model, self._made = model, dict[str, Known]()

    def __getitem__(self, name: str) -> Known | None:
        if name in self._model.tensors:
            dtype = self._model.describe(name)[0]
            return Known(dtype, levels=name if dtype in _LEVELS else "")
        return self._made.get(name)

    def absorbs(self, node: Node, readers: Mapping[str, Sequence[Node]]) -> bool:
        """Whether the node is a step from stored tensors to a weight. If so, it is noted."""
        inputs = [self[name] for name in node.inputs if name]
        if node.operator not in (*_OPERATORS, "QuantizeLinear") or not inputs or not inputs[0]:
            return False
        known = list(filter(None, inputs))
        ids = _looked_up_ids(node, known) if len(known) < len(inputs) else _shared_ids(node, known)
        if ids is None:
            return False
        if any(one.scaled for one in known):  # it is a weight already, unless this only reshapes it
            is_sole_reader = len(readers.get(node.inputs[0], ())) == 1
            if ids or not (node.operator in _RESHAPES and is_sole_reader):
                return False
        self._made[node.outputs[0]] = self._result(node, known, ids)
        return True

    def _result(self, node: Node, given: list[Known], ids: str) -> Known:
        made = replace(given[0], node=node, ids=ids)
        if node.operator == "QuantizeLinear":
            dtype = given[2].dtype if given[2:] else TYPES[node.number("output_dtype") or 2]
            return Known(dtype, node, node.outputs[0])
        if node.operator == "DequantizeLinear":
            return replace(made, dtype=given[1].dtype, scaled=bool(made.levels))
        if node.operator == "Cast":
            return replace(made, dtype=TYPES[node.number("to")])
        if node.operator == "Mul" and "float" in made.dtype:
            levels = made.levels or given[1].levels
            return replace(made, levels=levels, scaled=bool(levels))
        return made

    def value(self, name: str, given: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        """With other values for the tensors that are `given`."""
        if given and name in given:
            return given[name]
        if name in self._model.tensors:
            return self._model.read(name)
        node, known = self._made[name].node, self._made[name]
        assert node
        if node.operator == "Gather" and node.inputs[1] == known.ids:
            return self.value(node.inputs[0], given)
        inputs: Any = [self.value(x, given) if x else None for x in node.inputs]
        if node.operator == "QuantizeLinear":
            return _quantize(node, known.dtype, *inputs)
        if known.ids and node.operator == "DequantizeLinear":  # the rows' own axes are not here
            node = replace(node, attributes={"axis": -1})
        return np.asarray(_OPERATORS[node.operator](node, *inputs))

    def is_weight(self, name: str) -> bool:
        return bool((known := self[name]) and known.scaled)

    def bits(self, name: str) -> int:
        return bits_of(self[self._made[name].levels].dtype)  # type: ignore[union-attr]

    def rounded(self, name: str) -> Rounded:
        """Whatever rebuilds it shows its steps by what it makes of the next integers."""
        source = self._made[name].levels
        levels = self.value(source)
        wide = levels.astype(np.int64 if levels.itemsize > 1 else np.int16)
        values, ends = self.value(name).astype(np.float32, copy=False), ends_of(levels)
        far = 1 << max(int(np.abs(wide).max()).bit_length() - 8, 0)  # or rounding would hide a step
        steps = np.abs(self.value(name, {source: wide + far}) - values) / far
        outward = np.sign(self.value(name, {source: wide + far * ends.astype(wide.dtype)}) - values)
        found = Rounded(values, steps, outward.astype(np.int8)).exact_if_lone(self.bits(name))
        return found.with_overflow(levels) if levels.size == values.size else found

    def nodes(self, name: str) -> list[str]:
        node = self._made[name].node if name in self._made else None
        return [] if node is None else [*self.nodes(node.inputs[0]), node.name]


def _looked_up_ids(node: Node, known: list[Known]) -> str | None:
    """The one computed input that a step to a weight may have: the ids of a table's rows."""
    looks_up_rows = node.operator == "Gather" and not node.number("axis") and not known[0].ids
    return node.inputs[1] if looks_up_rows else None


def _shared_ids(node: Node, known: list[Known]) -> str | None:
    """The ids by which its inputs were looked up, or "" for none. None if its result would no
    longer be rows of one table."""
    ids = {one.ids for one in known if one.ids}
    if not ids:
        return ""
    if len(ids) > 1 or node.operator in ("Reshape", "Slice", "Transpose", "QuantizeLinear"):
        return None
    if known[0].ids and node.operator == "Gather" and node.number("axis") != -1:
        return None
    return ids.pop()


def level_range(dtype: str) -> tuple[int, int]:
    count = 1 << bits_of(dtype)
    return (0, count - 1) if dtype.startswith("u") else (-count // 2, count // 2 - 1)


def _quantize(node: Node, dtype: str, x: np.ndarray, scale: np.ndarray, zero: Any = None) -> Any:
    levels = np.rint(x / along(node, scale, x)) + (0 if zero is None else along(node, zero, x))
    return np.clip(levels, *level_range(dtype)).astype(np.int32)


def packed_matrix(node: Node, value: Callable[[str], np.ndarray]) -> Rounded:
    """Of MatMulNBits or MatMulBnb4, as [output, input]."""
    rows, columns, block = (node.number(name) for name in ("N", "K", "block_size"))
    raw, scales = value(node.inputs[1]), value(node.inputs[2]).astype(np.float32)
    if node.operator == "MatMulBnb4":
        table = np.array(_BNB_NF4 if node.number("quant_type") else BNB_FP4, np.float32)
        codes = unpacked(raw.reshape(-1, 1), 4)[:, ::-1].ravel()[: rows * columns]
        gaps = np.diff(ordered := np.sort(table), prepend=-1, append=1)
        steps = np.array(
            [max(gaps[np.flatnonzero(ordered == x)[[0, -1]] + np.arange(2)]) for x in table]
        )
        peaks = np.repeat(scales.ravel(), block)[: len(codes)]
        found = Rounded(table[codes] * peaks, steps[codes] * peaks, np.zeros(len(codes), np.int8))
        return found.change(lambda x: x.reshape(rows, columns))
    bits, blocks = node.number("bits", 4), -(-columns // block)
    zero = np.full((rows, blocks), 1 << bits - 1)
    if node.input(3):
        zero = value(node.inputs[3]).reshape(rows, -1)
        zero = (unpacked(zero, bits) if zero.dtype == np.uint8 else zero)[:, :blocks]
    levels, scales = unpacked(raw.reshape(rows, -1), bits), scales.reshape(rows, blocks)
    if node.input(4):  # each input says which block it belongs to
        group = value(node.inputs[4])[:columns]
        return Rounded.of(levels[:, :columns], scales[:, group], zero[:, group])
    found = Rounded.of(levels.reshape(rows, blocks, block), scales[..., None], zero[..., None])
    return found.change(lambda x: x.reshape(rows, -1)[:, :columns])


def packed_table(node: Node, value: Callable[[str], np.ndarray], dtype: str) -> Rounded:
    """Of GatherBlockQuantized, whose data are of that type."""
    levels, scales, zero = value(node.inputs[0]), value(node.inputs[2]), np.zeros(())
    bits, axis = node.number("bits", 4), node.number("quantize_axis", 1)
    if dtype == "uint8":
        levels, zero = unpacked(levels, bits), np.array(1 << bits - 1)
    if node.input(3):
        zero = value(node.inputs[3])
        if dtype == "uint8":
            zero = unpacked(zero.reshape(math.prod(scales.shape[:-1]), -1), bits)
            zero = zero[:, : scales.shape[-1]].reshape(scales.shape)
    blocks = replace(node, attributes={"block_size": node.number("block_size", 128)})
    scales, zero = (along(blocks, x, levels, axis) for x in (scales.astype(np.float32), zero))
    return Rounded.of(levels, scales, zero)
