"""Find the weights of an ONNX graph that are worth storing in 8 bits."""

from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from edgeproof.errors import StepError, first_line
from flows.toolchains.onnx.builder import editable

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


@dataclass(frozen=True)
class Layer:
    """One weight, and the nodes that use it. A tied weight is one layer."""

    weight: str
    nodes: tuple[str, ...]
    channel_axis: int
    input: str | None  # the tensor that it multiplies, if it is one plain matrix product


def load(path: Path) -> ir.Model:
    try:
        return editable(onnx.load(path, format="protobuf"), _FEWEST_VALUES)
    except Exception as error:  # protobuf's and onnx's errors share no base class
        cause = first_line(error)
        raise StepError(f"onnx cannot read {path} ({cause}). Export it again.") from None


def find_layers(model: ir.Model) -> list[Layer]:
    found = map(_follow, filter(_is_matrix, model.graph.initializers.values()))
    return [layer for layer in found if layer]


def _is_matrix(weight: ir.Value) -> bool:
    tensor = weight.const_value
    sized = len(tensor.shape) >= 2 and tensor.size >= _FEWEST_VALUES
    return sized and tensor.dtype == ir.DataType.FLOAT and not weight.is_graph_output()


def _follow(weight: ir.Value) -> Layer | None:
    """Masks and other constants never reach a weight's place, and so stay as they are."""
    nodes: dict[str, None] = {}
    axes, inputs, pending, rank = [], [], [(weight, False)], len(weight.const_value.shape)
    while pending:
        value, transposed = pending.pop()
        for node, place in value.uses():
            if node.name in nodes or node.graph is not weight.graph:
                continue
            if place in _WEIGHT_INPUTS.get(node.op_type, ()):
                product = node.op_type in ("MatMul", "Gemm") and place == 1
                last = (product and not node.attributes.get_int("transB")) != transposed
                axes.append(rank - 1 if last else 0)
                plain = product and not node.attributes.get_int("transA")
                inputs.append(node.inputs[0].name if plain else None)
                nodes[node.name] = None
            elif node.op_type in _PASSED_THROUGH and place == 0:
                pending.append((node.outputs[0], transposed != (node.op_type == "Transpose")))
                if node.op_type not in ("Identity", "Transpose"):
                    inputs.append(None)
                nodes[node.name] = None
    only_input = inputs[0] if len(inputs) == 1 and rank == 2 else None
    return Layer(weight.name, tuple(nodes), axes[0], only_input) if axes else None
