"""An ONNX graph as a flow of tensors: who makes each, who reads it, and which carry the data."""

import hashlib
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError
from onnx import NodeProto, TensorProto, helper, numpy_helper

from edgeproof.errors import StepError, first_line
from edgeproof.graphs import read_graph
from flows.onnx_tools.external_weights import WeightFile, load_with_external_weights

_MALFORMED = (
    DecodeError, onnx.checker.ValidationError, AttributeError, LookupError, RuntimeError,
    TypeError, ValueError,
)  # fmt: skip
_GIVES_NO_TENSOR = {
    "Optional", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert",
    "SequenceMap", "SplitToSequence", "ZipMap",
}  # fmt: skip


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def subgraphs(node: NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, then what its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {value.name for value in [*graph.input, *graph.initializer]}
        own.update(name for inner in graph.node for name in inner.output)
        names += [name for inner in graph.node for name in reads(inner) if name not in own]
    return names


class Network:
    """Nodes are known by their index in `nodes`, which is in running order.

    An activation depends on the values of the inputs. The rest (weights, their decoding, and
    arithmetic on shapes) counts as part of whichever node uses it.
    """

    def __init__(self, path: Path, model: onnx.ModelProto) -> None:
        self.path, self.model = path, model
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self.inputs = [value for value in model.graph.input if value.name not in self.initializers]
        self.outputs = [value.name for value in model.graph.output]
        self.nodes = _in_running_order(list(model.graph.node))
        self.reads = [reads(node) for node in self.nodes]
        self.maker = {t: i for i, node in enumerate(self.nodes) for t in node.output if t}
        self.readers: dict[str, list[int]] = defaultdict(list)
        self.stored = {name: _content(tensor) for name, tensor in self.initializers.items()}
        self.sizes = {name: math.prod(tensor.dims) for name, tensor in self.initializers.items()}
        self.activations = {value.name: None for value in self.inputs}  # an ordered set
        self.opaque = set()  # activations that are no tensors
        for index, node in enumerate(self.nodes):
            for name in dict.fromkeys(self.reads[index]):
                self.readers[name].append(index)
            if node.op_type == "Constant" and (tensor := _constant(node)):
                self.stored[node.output[0]] = _content(tensor)
                self.sizes[node.output[0]] = math.prod(tensor.dims)
            elif node.op_type == "Identity" and node.input[0] in self.stored:
                self.stored[node.output[0]] = self.stored[node.input[0]]
                self.sizes[node.output[0]] = self.sizes[node.input[0]]
            elif node.op_type == "DynamicQuantizeLinear" and self.data_inputs(index):
                self.activations[node.output[0]] = None  # the others are its scale and zero point
            elif node.op_type not in ("Shape", "Size") and self.data_inputs(index):
                self.activations.update(dict.fromkeys(filter(None, node.output)))
            if node.op_type in _GIVES_NO_TENSOR:
                self.opaque.update(node.output)

    def data_inputs(self, node: int) -> list[str]:
        return [name for name in self.reads[node] if name in self.activations]

    def carries_data(self, node: int) -> bool:
        return any(name in self.activations for name in self.nodes[node].output)

    def operation(self, node: int) -> str:
        """What the node does, whatever it is called and whatever it reads."""
        proto = self.nodes[node]
        attributes = sorted(attribute.SerializeToString() for attribute in proto.attribute)
        return digest(proto.op_type, attributes, [bool(name) for name in proto.input])

    def behind(
        self, tensors: Iterable[str], stop: Callable[[str], bool]
    ) -> tuple[list[int], list[str]]:
        """The nodes that make `tensors`, in running order, and the tensors where they stop."""
        nodes: set[int] = set()
        ends: dict[str, None] = {}
        pending = [self.maker[name] for name in tensors if name in self.maker]
        while pending:
            if (node := pending.pop()) not in nodes:
                nodes.add(node)
                for name in self.reads[node]:
                    if stop(name):
                        ends[name] = None
                    elif name in self.maker:
                        pending.append(self.maker[name])
        return sorted(nodes), list(ends)


def _constant(node: NodeProto) -> TensorProto | None:
    value = helper.get_attribute_value(node.attribute[0]) if node.attribute else None
    return value if isinstance(value, TensorProto) else None


def _content(tensor: TensorProto) -> str:
    checksums = [entry.value for entry in tensor.external_data if entry.key == "checksum"]
    values = checksums or numpy_helper.to_array(tensor)
    if not isinstance(values, list):
        values = [hashlib.sha256(values.tobytes()).hexdigest(), *tensor.string_data]
    return digest(tensor.data_type, list(tensor.dims), values)


def _in_running_order(nodes: list[NodeProto]) -> list[NodeProto]:
    """The file's order where that runs. Converters to fp16 append their casts at the end."""
    maker = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs = [{maker[name] for name in reads(node) if name in maker} for node in nodes]
    waiting = defaultdict(list)
    for index, needed in enumerate(needs):
        for earlier in needed:
            waiting[earlier].append(index)
    ready, ordered = [index for index, needed in enumerate(needs) if not needed], []
    while ready:
        ordered.append(nodes[done := heapq.heappop(ready)])
        for index in waiting[done]:
            needs[index].discard(done)
            if not needs[index]:
                heapq.heappush(ready, index)
    return ordered


def load_networks(graph: Path, baseline: Path, work: Path) -> tuple[Network, Network]:
    """Both graphs at one opset, so that the nodes of one can stand in the other."""
    weights = WeightFile(work)
    opset = max(read_graph(path).opset.get("ai.onnx", 1) for path in (graph, baseline))
    return _load(graph, weights, opset), _load(baseline, weights, opset)


def _load(path: Path, weights: WeightFile, opset: int) -> Network:
    try:
        model = load_with_external_weights(path, weights)
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        _name_nodes(model.graph.node)
        return Network(path, _at_opset(model, opset, path))
    except _MALFORMED as error:
        raise StepError(
            f"{path} is not a sound ONNX graph ({first_line(error)}). Export or copy it again."
        ) from error


def _name_nodes(nodes: Collection[NodeProto]) -> None:
    """A node with no name of its own goes by that of its first output."""
    uses = Counter(node.name for node in nodes)
    for node in nodes:
        if not node.name or uses[node.name] > 1:
            node.name = next(filter(None, node.output), node.op_type)


def _opset(model: onnx.ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=1)


def _at_opset(model: onnx.ModelProto, opset: int, path: Path) -> onnx.ModelProto:
    if _opset(model) == opset:
        return model
    try:
        converted = onnx.version_converter.convert_version(model, opset)
    except Exception as error:  # the converter's C++ errors arrive under several types
        raise StepError(
            f"{path} cannot be raised from opset {_opset(model)} to {opset} "
            f"({first_line(error)}). Export the graph and the baseline at one opset."
        ) from error
    _name_nodes(converted.graph.node)
    return converted
