"""Find the weights of an ONNX graph that are worth storing in 8 bits."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import onnx

from edgeproof.errors import StepError, first_line

_FEWEST_VALUES = 16
_WEIGHT_INPUTS = {
    "MatMul": (0, 1),
    "Gemm": (0, 1),
    "Einsum": (0, 1),
    "Conv": (1,),
    "ConvTranspose": (1,),
    "Gather": (0,),
    "LSTM": (1, 2),
    "GRU": (1, 2),
    "RNN": (1, 2),
}
_PASSED_THROUGH = ("Identity", "Transpose", "Reshape", "Slice", "Cast")

_Readers = dict[str, list[tuple[onnx.NodeProto, int]]]


@dataclass(frozen=True)
class Layer:
    """One weight, and the nodes that use it. A tied weight is one layer."""

    weight: str
    nodes: tuple[str, ...]
    channel_axis: int
    input: str | None  # the tensor that it multiplies, if it is one plain matrix product


def load(path: Path) -> onnx.ModelProto:
    """The graph with a name of its own for each node, and every large constant as a weight."""
    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:  # protobuf's and onnx's errors share no base class
        raise StepError(
            f"onnx cannot read {path} ({first_line(error)}). Export it again."
        ) from None
    graph, taken = model.graph, set()
    for place, node in reversed(list(enumerate(graph.node))):
        tensor = node.attribute[0].t if node.op_type == "Constant" else None
        if tensor and _is_matrix(tensor):
            tensor.name = node.output[0]
            graph.initializer.append(tensor)
            del graph.node[place]
            continue
        while not node.name or node.name in taken:
            node.name = f"{node.name or node.op_type}_{place}"
        taken.add(node.name)
    # Old exporters list each weight as an input too, which a computed weight cannot be.
    weights = {tensor.name for tensor in graph.initializer if _is_matrix(tensor)}
    for value in [value for value in graph.input if value.name in weights]:
        graph.input.remove(value)
    model.ir_version = max(model.ir_version, 4)
    return model


def find_layers(model: onnx.ModelProto) -> list[Layer]:
    readers: _Readers = defaultdict(list)
    for node in model.graph.node:
        for place, name in enumerate(node.input):
            readers[name].append((node, place))
    found = [_follow(tensor, readers) for tensor in model.graph.initializer if _is_matrix(tensor)]
    return [layer for layer in found if layer]


def _is_matrix(tensor: onnx.TensorProto) -> bool:
    sized = len(tensor.dims) >= 2 and math.prod(tensor.dims) >= _FEWEST_VALUES
    return sized and tensor.data_type == onnx.TensorProto.FLOAT


def _follow(tensor: onnx.TensorProto, readers: _Readers) -> Layer | None:
    """Masks and other constants never reach a weight's place, and so stay as they are."""
    nodes: dict[str, None] = {}
    axes, inputs, pending = [], [], [(tensor.name, False)]
    while pending:
        name, transposed = pending.pop()
        for node, place in readers[name]:
            if node.name in nodes:
                continue
            if place in _WEIGHT_INPUTS.get(node.op_type, ()):
                last = _channels_come_last(node, place) != transposed
                axes.append(len(tensor.dims) - 1 if last else 0)
                product = node.op_type in ("MatMul", "Gemm") and not _is_set(node, "transA")
                inputs.append(node.input[0] if product and place == 1 else None)
                nodes[node.name] = None
            elif node.op_type in _PASSED_THROUGH and place == 0:
                pending.append((node.output[0], transposed != (node.op_type == "Transpose")))
                if node.op_type not in ("Identity", "Transpose"):
                    inputs.append(None)
                nodes[node.name] = None
    plain = len(inputs) == 1 and len(tensor.dims) == 2
    return Layer(tensor.name, tuple(nodes), axes[0], inputs[0] if plain else None) if axes else None


def _channels_come_last(node: onnx.NodeProto, place: int) -> bool:
    return node.op_type in ("MatMul", "Gemm") and place == 1 and not _is_set(node, "transB")


def _is_set(node: onnx.NodeProto, flag: str) -> bool:
    return any(attribute.name == flag and attribute.i for attribute in node.attribute)
