"""An ONNX graph with the same weights, in which no activation is rounded to integers.

Such rounding follows the tokens that share a call, so with it no decode equals its prefill. The
protobuf is edited as bytes, because a check host need not have `onnx`.
"""

import struct
from collections.abc import Iterator

from edgeproof.graphs.protobuf import Message, ProtobufReader

_FLOAT, _FLOAT_ATTRIBUTE, _INT_ATTRIBUTE, _INTS = 1, 1, 2, 7  # codes of onnx.proto
# Which of their inputs are the weight's zero point, its scale, and a bias.
_INTEGER_PRODUCTS = {
    "MatMulInteger": (3, -1, -1),
    "DynamicQuantizeMatMul": (3, 2, 4),
    "MatMulIntegerToFloat": (5, 3, 6),
}
# ONNX Runtime would itself turn a DequantizeLinear and a MatMul into a MatMulNBits that rounds.
SESSION_CONFIG = {"session.qdq_matmulnbits_accuracy_level": "1"}


def with_float_activations(model: bytes) -> bytes:
    editor = _Editor(model)
    return editor.edited(range(len(model)), {7: editor.graph})


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    raw = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(raw)) + raw


def _integer(name: str, value: int) -> bytes:
    return _field(1, name) + _field(3, value) + _field(20, _INT_ATTRIBUTE)


def _node(operator: str, inputs: list[str], output: str, attribute: bytes = b"") -> bytes:
    body = b"".join(_field(1, name) for name in inputs) + _field(2, output) + _field(4, operator)
    return _field(1, body + (_field(5, attribute) if attribute else b""))


def _float(value: float) -> bytes:
    number = _varint(2 << 3 | 5) + struct.pack("<f", value)
    return _field(1, "value_float") + number + _field(20, _FLOAT_ATTRIBUTE)


def _in_float(inputs: list[str], output: str, zero: str, scale: str, bias: str) -> list[bytes]:
    nodes: list[bytes] = []

    def add(operator: str, *given: str, attribute: bytes = b"") -> str:
        nodes.append(_node(operator, list(given), name := f"{output}/{len(nodes)}", attribute))
        return name

    weight = add("Cast", inputs[1], attribute=_integer("to", _FLOAT))
    if zero:
        weight = add("Sub", weight, add("Cast", zero, attribute=_integer("to", _FLOAT)))
    product = add("MatMul", inputs[0], add("Mul", weight, scale) if scale else weight)
    return [
        *nodes,
        _node("Add", [product, bias], output) if bias else _node("Identity", [product], output),
    ]


class _Editor(ProtobufReader):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._stored: dict[str, int] = {}  # with their types
        self._in_float: set[str] = set()  # tensors that held integers

    def edited(self, span: range, edits: dict) -> bytes:
        """The message, with the content of some fields passed through a function."""
        return b"".join(
            _field(number, edits[number](value)) if number in edits else self._raw(whole)
            for number, value, whole in self.fields(span)
        )

    def _raw(self, span: range) -> bytes:
        return self.data[span.start : span.stop]

    def graph(self, span: range) -> bytes:
        for tensor in self.messages(self.message(span)[5]):
            self._stored[self.text(tensor[8])] = tensor[2][-1]
        parts: list[bytes] = []
        for number, value, whole in self.fields(span):
            if number == 1:
                parts += self._nodes(value)
            elif number != 13:  # the types of inner tensors, of which some change
                parts.append(self._raw(whole))
        return b"".join(parts)

    def _nodes(self, span: range) -> Iterator[bytes]:
        node = self.message(span)
        operator = self.text(node[4])
        inputs, outputs = ([self.text([name]) for name in node[side]] for side in (1, 2))
        if operator == "Constant":
            self._stored |= dict.fromkeys(outputs, _FLOAT)
        computed = bool(inputs) and inputs[0] not in self._stored
        if operator == "DynamicQuantizeLinear" or (operator == "QuantizeLinear" and computed):
            self._in_float.add(outputs[0])
            yield _node("Identity", inputs[:1], outputs[0])
            for name, value in zip(outputs[1:], (1, 0), strict=False):  # its scale and zero point
                yield _node("Constant", [], name, _float(value))
        elif operator == "DequantizeLinear" and inputs[0] in self._in_float:
            yield _node("Identity", inputs[:1], outputs[0])
        elif operator in _INTEGER_PRODUCTS:
            given = dict(enumerate(inputs))
            yield from _in_float(
                inputs, outputs[0], *(given.get(n, "") for n in _INTEGER_PRODUCTS[operator])
            )
        elif operator == "MatMulNBits" and self._number(node, "bits") == 8 and not any(inputs[4:]):
            yield from self._unpacked_once(node, inputs, outputs[0])
        else:
            yield _field(1, self.edited(span, {5: self._attribute}))

    def _number(self, node: Message, name: str) -> int:
        return next((int(a[3][-1]) for a in self.messages(node[5]) if self.text(a[1]) == name), 0)

    def _unpacked_once(self, node: Message, inputs: list[str], output: str) -> list[bytes]:
        """In float, the 8-bit kernel would unpack its weights at every step. Written out in
        standard operators, that is done once, as the graph loads."""
        rows, columns, block = (self._number(node, name) for name in ("N", "K", "block_size"))
        blocks, nodes = -(-columns // block), list[bytes]()

        def add(operator: str, *given: str, attribute: bytes = b"") -> str:
            nodes.append(_node(operator, list(given), name := f"{output}/{len(nodes)}", attribute))
            return name

        def sizes(*numbers: int) -> str:
            listed = b"".join(_field(8, number) for number in numbers)
            return add("Constant", attribute=_field(1, "value_ints") + listed + _field(20, _INTS))

        def floats(name: str, width: int) -> str:
            cast = add("Cast", name, attribute=_integer("to", _FLOAT))
            return add("Reshape", cast, sizes(rows, blocks, width))

        zero = floats(inputs[3], 1) if any(inputs[3:]) else add("Constant", attribute=_float(128))
        scaled = add("Mul", add("Sub", floats(inputs[1], block), zero), floats(inputs[2], 1))
        padded = add("Reshape", scaled, sizes(rows, blocks * block))
        weight = add("Transpose", add("Slice", padded, sizes(0, 0), sizes(rows, columns)))
        typed = add("Cast", weight, attribute=_integer("to", self._stored.get(inputs[2], _FLOAT)))
        return [*nodes, _node("MatMul", [inputs[0], typed], output)]

    def _attribute(self, span: range) -> bytes:
        if self.text(self.message(span)[1]) == "accuracy_level":
            return _integer("accuracy_level", 1)
        return self.edited(span, {6: self.graph, 11: self.graph})
