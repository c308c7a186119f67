"""What the operators next to a graph's inputs and outputs say of them, in either format."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from edgeproof.graphs.graph import Tensor

_RESHAPES = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}
# These move values or change their type, and leave their meaning as it is.
_CARRIERS = _RESHAPES | {
    "Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Resize", "Transpose", "ZipMap",
}  # fmt: skip
_ELEMENTWISE = {"Add", "BatchNormalization", "Div", "Mul", "Sub"}
_CHANNELS_FIRST = {"Conv", "ConvInteger", "ConvTranspose", "QLinearConv"}
_FURTHEST = 32  # operators from the end; a damaged file may hold a cycle


@dataclass(frozen=True)
class Node:
    operator: str  # as ONNX names it
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    step: float = 0.0  # to which it rounds its first input; NaN if that follows the range
    permutation: Sequence[int] = ()
    keys: tuple[int | str, ...] = ()


class Dataflow:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self._maker = {tensor: n for n, node in enumerate(nodes) for tensor in node.outputs}
        self._readers: dict[Hashable, list[Node]] = defaultdict(list)
        for node in nodes:
            if node.inputs and node.outputs:
                self._readers[node.inputs[0]].append(node)

    @property
    def quantizes_activations(self) -> bool:
        return any(math.isnan(n.step) or n.operator == "QuantizeLinear" for n in self._nodes)

    def input(self, name: Hashable, tensor: Tensor) -> Tensor:
        """With its step, if the graph quantizes it before any arithmetic."""
        for _ in range(_FURTHEST):
            readers = self._readers[name]
            if steps := [node.step for node in readers if node.step]:
                return replace(tensor, step=steps[0])
            if not (carriers := [node for node in readers if node.operator in _CARRIERS]):
                break
            name = carriers[0].outputs[0]
        return tensor

    def output(self, name: Hashable, tensor: Tensor) -> Tensor:
        path = list(self._upstream(name))
        end = next((n for n, node in enumerate(path) if node.operator not in _CARRIERS), len(path))
        if end < len(path):
            maker = self._maker[path[end].outputs[0]]
            tensor = replace(tensor, made_by=path[end].operator, node=maker)
        own_step = tensor.quantization[0] if tensor.quantization else 0.0
        return replace(
            tensor,
            step=next((node.step for node in path[:end] if node.step > 0), own_step),
            channel_axis=_channel_axis(path),
            keys=path[0].keys if path else (),
        )

    def _upstream(self, name: Hashable) -> Iterator[Node]:
        """From the output back, up to the first operator that mixes values."""
        for _ in range(_FURTHEST):
            if name not in self._maker:
                return
            yield (node := self._nodes[self._maker[name]])
            computed = [tensor for tensor in node.inputs if tensor in self._maker]
            if not computed or node.operator not in _CARRIERS | _ELEMENTWISE:
                return
            name = node.inputs[0] if node.operator in _CARRIERS else computed[0]


def _channel_axis(path: Sequence[Node]) -> int | None:
    """Where the channels of a last convolution lie in the output."""
    if not path or path[-1].operator not in {*_CHANNELS_FIRST, "ConvChannelsLast"}:
        return None
    axis = 1 if path[-1].operator in _CHANNELS_FIRST else 3
    for node in reversed(path):
        if node.operator in _RESHAPES:
            return None
        if node.operator == "Transpose":
            if axis not in node.permutation:
                return None
            axis = list(node.permutation).index(axis)
    return axis
