"""Exact forms of the operators that a tool approximates, or whose sums a runtime rounds badly."""

import math
from typing import Any

import numpy as np

from edgeproof.backends.onnx.editing import CODES, Node, OnnxFile
from edgeproof.graphs.quantized import Reading

APPROXIMATIONS = ("FastGelu", "Gelu", "QuickGelu")
LONG_SUMS = (
    "GlobalAveragePool", "GroupNormalization", "InstanceNormalization", "ReduceL2", "ReduceMean",
    "ReduceSum",
)  # fmt: skip
_OF_A_SIGMOID_GELU = 1.702
_AXES_ARE_AN_INPUT_FROM = 18  # the opset


def make_exact(model: OnnxFile, reading: Reading) -> list[str]:
    """Returns the nodes that were replaced."""
    replaced = []

    def exact_form(node: Node) -> list[Node]:
        form = _Form(model, node)
        if reading.exact_functions and _approximates_gelu(node):
            form.gelu()
        elif reading.exact_sums and node.operator in LONG_SUMS:
            form.in_float64()
        if form.nodes:
            form.nodes[-1].outputs, form.nodes[-1].name = node.outputs, node.name
            replaced.append(f"{node.operator} {node.name or node.outputs[0]}")
        return form.nodes

    model.body.rewrite(exact_form)
    return replaced


def _approximates_gelu(node: Node) -> bool:
    if node.operator == "QuickGelu":  # with an alpha of 1, it is an exact SiLU
        return math.isclose(
            node.real("alpha", _OF_A_SIGMOID_GELU), _OF_A_SIGMOID_GELU, rel_tol=1e-3
        )
    return node.operator == "FastGelu" or (node.operator, node.word("approximate")) == (
        "Gelu",
        "tanh",
    )


class _Form:
    def __init__(self, model: OnnxFile, node: Node) -> None:
        self._model, self._node = model, node
        self.nodes: list[Node] = []

    def _add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{self._node.outputs[0]}/exact{len(self.nodes)}"
        self.nodes.append(Node(operator, list(inputs), [output], attributes))
        return output

    def _number(self, value: Any, dtype: Any = np.float32) -> str:
        name = f"{self._node.outputs[0]}/number{len(self._model.tensors)}"
        return self._model.number(name, value, dtype)

    def gelu(self) -> None:
        x, bias = self._node.inputs[0], self._node.input(1)
        x = self._add("Add", x, bias) if bias else x
        erf = self._add("Erf", self._add("Mul", x, self._number(0.5**0.5)))
        half = self._add("Mul", x, self._number(0.5))
        self._add("Mul", half, self._add("Add", erf, self._number(1)))

    def in_float64(self) -> None:
        node = self._node
        x = self._add("Cast", node.inputs[0], to=CODES["float64"])
        if node.operator.startswith("Reduce"):
            result = self._add(node.operator, x, *node.inputs[1:], **node.attributes)
        elif node.operator == "GlobalAveragePool":
            result = self._pooled(x)
        else:
            result = self._normalized(x)
        self._add("Cast", result, to=CODES["float32"])

    def _mean_of_last_axis(self, x: str) -> str:
        if self._model.opsets[""] < _AXES_ARE_AN_INPUT_FROM:
            return self._add("ReduceMean", x, axes=(2,))
        return self._add("ReduceMean", x, self._number([2], np.int64))

    def _in_three_axes(self, x: str, groups: int = 0) -> str:
        return self._add("Reshape", x, self._number([0, groups, -1], np.int64))

    def _pooled(self, x: str) -> str:
        shape = self._add("Shape", self._add("GlobalAveragePool", self._node.inputs[0]))
        return self._add("Reshape", self._mean_of_last_axis(self._in_three_axes(x)), shape)

    def _normalized(self, x: str) -> str:
        node = self._node
        grouped = self._in_three_axes(x, node.number("num_groups"))
        centred = self._add("Sub", grouped, self._mean_of_last_axis(grouped))
        variance = self._mean_of_last_axis(self._add("Mul", centred, centred))
        epsilon = self._number(node.real("epsilon", 1e-5), np.float64)
        normed = self._add("Div", centred, self._add("Sqrt", self._add("Add", variance, epsilon)))
        shape = self._add("Shape", x)
        if node.operator == "GroupNormalization" and self._model.opsets[""] >= 21:
            normed = self._in_three_axes(self._add("Reshape", normed, shape))  # gains by channel
        gain, shift = (self._as_a_column(name) for name in node.inputs[1:3])
        return self._add("Reshape", self._add("Add", self._add("Mul", normed, gain), shift), shape)

    def _as_a_column(self, name: str) -> str:
        column = self._add("Reshape", name, self._number([-1, 1], np.int64))
        return self._add("Cast", column, to=CODES["float64"])
