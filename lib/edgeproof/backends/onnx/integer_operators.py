"""Write ONNX's integer operators as what they stand for: dequantize, compute in float, quantize."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgeproof.backends.onnx.editing import Node
from edgeproof.backends.onnx.weights import Constants
from edgeproof.graphs.quantized import NotUnderstood

_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")
_UNKNOWN = (
    "QLinear",
    "QOrdered",
    "QMoE",
    "MatMulNBitsMlp",
    "MatMulNBitsQkv",
    "MulInteger",
)


class Expander:
    def __init__(
        self,
        constants: Constants,
        makers: Mapping[str, Node],
        readers: Mapping[str, Sequence[Node]],
        grids: Mapping[str, Any],
        store: Callable[[str, np.ndarray], str],
    ) -> None:
        """`grids` holds the activations that were quantized, and are floats now."""
        self._constants, self._makers, self._readers = constants, makers, readers
        self._grids, self._store = grids, store

    def expand(self, node: Node) -> Iterator[Node]:
        self._node, self._made = node, list[Node]()
        operator = node.operator
        is_known = operator == "QLinearConv" or operator.removeprefix("QLinear") in _UNARY
        if (node.number("channels_last") and is_known) or operator == "NhwcMaxPool":
            return self._with_channels_first(node)
        if method := getattr(self, f"_{operator}", None):
            method(*node.inputs)
        elif operator.removeprefix("QLinear") in ("Add", "Mul", "MatMul") and "Q" in operator:
            a, b = self._real(*node.inputs[:3]), self._real(*node.inputs[3:6], axis=-1)
            self._quantized(self._float(operator.removeprefix("QLinear"), a, b), *node.inputs[6:])
        elif operator.removeprefix("QLinear") in _UNARY and "Q" in operator:
            result = self._float(operator.removeprefix("QLinear"), self._real(*node.inputs[:3]))
            self._quantized(result, *node.inputs[3:])
        elif operator.startswith(_UNKNOWN):
            raise NotUnderstood(f"the quantized operator {operator} is not known")
        else:
            return iter([node])
        self._made[-1].outputs = node.outputs
        return iter(self._made)

    def _with_channels_first(self, node: Node) -> Iterator[Node]:
        """The plain operator between two transposes. A global pool does not state its rank."""
        rank = len(node.numbers("kernel_shape")) + 2
        if node.operator == "QLinearConv":
            rank = self._constants.value(node.inputs[3]).ndim
        elif rank == 2:
            rank = 4
        x, y = (f"{node.outputs[0]}/channels_first/{side}" for side in "xy")
        plain = replace(
            node, inputs=[x, *node.inputs[1:]], outputs=[y], attributes=_without_layout(node)
        )
        if node.operator == "NhwcMaxPool":
            plain = replace(plain, operator="MaxPool", domain="")
        yield Node("Transpose", node.inputs[:1], [x], {"perm": (0, rank - 1, *range(1, rank - 1))})
        yield from self.expand(plain)
        yield Node("Transpose", [y], node.outputs, {"perm": (0, *range(2, rank), 1)})

    def _add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{self._node.outputs[0] or self._node.name}/{len(self._made)}"
        self._made.append(Node(operator, list(inputs), [output], attributes))
        return output

    def _float(self, operator: str, *inputs: str, domain: str = "") -> str:
        """The node's own work, under its own name."""
        output = self._add(operator, *inputs, **_without_layout(self._node))
        self._made[-1].name, self._made[-1].domain = self._node.name, domain
        return output

    def _real(self, *given: str, axis: int = 0) -> str:
        return self._add("DequantizeLinear", *filter(None, given), axis=axis)

    def _quantized(self, x: str, scale: str = "", zero: str = "") -> None:
        if scale:
            self._add("QuantizeLinear", x, scale, *filter(None, [zero]))

    def _stored(self, values: np.ndarray) -> str:
        return self._store(f"{self._node.outputs[0]}/stored{len(self._made)}", np.asarray(values))

    def _biased(self, x: str, bias: str) -> str:
        return self._add("Add", x, bias) if bias else x

    def _bias(self, bias: str, x_scale: str, weight_scale: str, alpha: float = 1) -> list[str]:
        """It is added to the integer sums, and so is scaled as they are."""
        if not bias:
            return []
        scale = self._constants.value(x_scale) * self._constants.value(weight_scale)
        return [self._real(bias, self._stored(scale * np.float32(alpha)))]

    def _QLinearConv(self, *given: str) -> None:
        x, weight = self._real(*given[:3]), self._real(*given[3:6])
        bias = self._bias(self._node.input(8), given[1], given[4])
        self._quantized(self._float("Conv", x, weight, *bias), *given[6:8])

    def _QGemm(self, *given: str) -> None:
        axis = 1 - self._node.number("transB")
        x, weight = self._real(*given[:3]), self._real(*given[3:6], axis=axis)
        bias = self._bias(self._node.input(6), given[1], given[4], self._node.real("alpha", 1))
        self._quantized(self._float("Gemm", x, weight, *bias), *given[7:])

    def _QLinearSoftmax(self, *given: str) -> None:
        """The node's own `opset` decides. Below 13, all axes from `axis` on are joined into one."""
        x, node = self._real(*given[:3]), self._node
        joins_axes = node.number("opset", 13) < 13
        axis = node.number("axis", 1 if joins_axes else -1)
        if joins_axes:
            result = self._add("Softmax", self._add("Flatten", x, axis=axis), axis=-1)
            self._made[-1].name = node.name
            result = self._add("Reshape", result, self._add("Shape", x))
        else:
            result = self._add("Softmax", x, axis=axis)
            self._made[-1].name = node.name
        self._quantized(result, *given[3:])

    def _QLinearConcat(self, *given: str) -> None:
        parts = [self._real(*given[n : n + 3]) for n in range(2, len(given), 3)]
        self._quantized(self._float("Concat", *parts), *given[:2])

    def _DynamicQuantizeMatMul(self, x: str, *more: str) -> None:
        quantized = [f"{self._node.outputs[0]}/{part}" for part in ("levels", "scale", "zero")]
        self._made.append(Node("DynamicQuantizeLinear", [x], quantized))
        x, weight = self._real(*quantized), self._real(*more[:3], axis=-1)
        self._biased(self._float("MatMul", x, weight), self._node.input(4))

    def _QEmbedLayerNormalization(self, ids: str, segments: str, *more: str) -> None:
        """Its three tables, gain and shift come first, then the mask, their scales and their zero
        points."""
        at = self._node.input
        stored = [
            self._real(at(2 + n), at(8 + n), at(13 + n)) if at(2 + n) else "" for n in range(5)
        ]
        inputs = [ids, segments, *stored, *filter(None, [at(7)])]
        self._float("EmbedLayerNormalization", *inputs, domain="com.microsoft")

    def _MatMulIntegerToFloat(self, x: str, weight: str, *more: str) -> None:
        at = self._node.input
        x, weight = self._real(x, at(2), at(4)), self._real(weight, at(3), at(5), axis=-1)
        self._biased(self._float("MatMul", x, weight), at(6))

    def _QAttention(self, x: str, weight: str, *more: str) -> None:
        at = self._node.input
        x, weight = self._real(x, at(3), at(6)), self._real(weight, at(4), at(7), axis=-1)
        self._float("Attention", x, weight, at(2), at(5), at(8), domain="com.microsoft")

    def _DynamicQuantizeLSTM(self, *given: str) -> None:
        def matrix(levels: str, *ends: str) -> str:
            """It is stored as [direction, input, output]."""
            values = [self._constants.value(name) for name in (levels, *ends)]
            parts = [x.reshape(len(values[0]), -1, 1) for x in values[1:]]
            stem = f"{levels}/{len(self._made)}"
            names = [f"{stem}/{n}" for n in range(3)]
            return self._real(*map(self._store, names, [values[0].swapaxes(1, 2), *parts]))

        weights = matrix(given[1], *given[8:10]), matrix(given[2], *given[10:12])
        self._float("LSTM", given[0], *weights, *given[3:8])

    def _MatMulInteger(self, *given: str) -> None:
        self._integer_product("MatMul", -1)

    def _ConvInteger(self, *given: str) -> None:
        self._integer_product("Conv", 0)

    def _integer_product(self, operator: str, axis: int) -> None:
        """The graph applies the scales after it, so the result is divided by them here."""
        node, scale = self._node, np.ones((), np.float32)
        operands = list(node.inputs[:2])
        for name, zero in zip(operands, (node.input(2), node.input(3)), strict=True):
            if grid := self._grids.get(name):
                scale = scale * grid.scale
            if name in self._grids and not self._is_zero_point_of(name, zero):
                cause = f"{node.name or node.operator} has another zero point than its quantizer"
                raise NotUnderstood(cause, "give both the same")
        if stored := [n for n, name in enumerate(operands) if self._constants[name]]:
            own = self._scale_after(node.outputs[0]) / scale
            place, scale = stored[0], scale * own
            ends = self._stored(own.ravel()), node.input(2 + place)
            operands[place] = self._real(operands[place], *ends, axis=axis if place else 0)
        product = self._float(operator, *operands)
        self._add("Div", product, self._stored(np.where(scale == 0, np.float32(1), scale)))

    def _is_zero_point_of(self, quantized: str, zero: str) -> bool:
        if grid := self._grids[quantized]:
            return bool(
                np.all(grid.zero == (self._constants.value(zero) if self._constants[zero] else 0))
            )
        maker = self._makers[quantized]
        return (
            maker.outputs[2:] == [zero] if maker.operator == "DynamicQuantizeLinear" else bool(zero)
        )

    def _scale_after(self, name: str) -> np.ndarray:
        """The stored factor by which the product is multiplied, once it is a float."""
        for _ in range(3):
            (reader, *others) = self._readers.get(name) or [self._node, self._node]
            if others or reader.operator not in ("Cast", "Mul"):
                break
            for factor in (x for x in reader.inputs if x != name):
                maker = self._makers.get(factor)
                parts = maker.inputs if maker and maker.operator == "Mul" else [factor]
                if stored := [self._constants.value(x) for x in parts if self._constants[x]]:
                    return np.asarray(stored[0] * (stored[1] if stored[1:] else 1), np.float32)
            name = reader.outputs[0]
        raise NotUnderstood(f"no scale follows {self._node.name or self._node.operator}")


def _without_layout(node: Node) -> dict[str, Any]:
    return {name: value for name, value in node.attributes.items() if name != "channels_last"}
