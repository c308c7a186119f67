"""The precision whose gates a graph is held to, when the user names none."""

from onnx import TensorProto

from edgeproof.graphs import Graph
from flows.locate.network import Network

_QUANTIZED = {
    "DequantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "MatMulInteger",
    "MatMulNBits", "QuantizeLinear",
}  # fmt: skip
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def inferred_precision(graph: Graph, network: Network) -> str:
    """The lowest that it stores or computes in: its ordinary rounding must not be blamed."""
    if graph.precision == "int8" or _QUANTIZED & graph.operators.keys():
        return "int8"
    casts = (node for node in network.nodes if node.op_type == "Cast")
    halved = any(a.name == "to" and a.i in _HALVES for node in casts for a in node.attribute)
    return "fp16" if halved else graph.precision
