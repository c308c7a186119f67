"""An ONNX graph as a flow of tensors: who makes each, who reads it, and which carry the data."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import onnx
import onnx.inliner
import onnx.version_converter
import onnx_ir as ir

from edgeproof.backends.registry import read_graph
from edgeproof.errors import StepError, first_line
from flows.toolchains.onnx.builder import editable
from flows.toolchains.onnx.ranking.external_weights import WeightFile, load_with_external_weights

_GIVES_NO_TENSOR = {
    "Optional", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert",
    "SequenceMap", "SplitToSequence", "ZipMap",
}  # fmt: skip


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _reads(node: ir.Node) -> list[str]:
    """The node's inputs, then what its subgraphs take from outside."""
    nodes = ir.traversal.RecursiveGraphIterator(ir.GraphView([], [], nodes=[node]))
    return [v.name for inner in nodes for v in inner.inputs if v and v.graph is node.graph]


class Network:
    """Nodes are known by their index in `nodes`, which is in running order.

    An activation depends on the values of the inputs. The rest (weights, their decoding, and
    arithmetic on shapes) counts as part of whichever node uses it.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model, graph = model, model.graph
        self.inputs, self.outputs = list(graph.inputs), [value.name for value in graph.outputs]
        self.nodes: list[ir.Node] = list(graph)
        self.reads = [_reads(node) for node in self.nodes]
        self.writes = [[value.name for value in node.outputs] for node in self.nodes]
        self.maker = {t: i for i, names in enumerate(self.writes) for t in names if t}
        self.readers: dict[str, list[int]] = defaultdict(list)
        weights = {name: value.const_value for name, value in graph.initializers.items()}
        self.stored = {name: _content(tensor) for name, tensor in weights.items()}
        self.sizes = {name: tensor.size for name, tensor in weights.items()}
        self.activations = {value.name: None for value in self.inputs}  # an ordered set
        self.opaque: set[str] = set()  # activations that are no tensors
        for index in range(len(self.nodes)):
            self._follow(index)

    def _follow(self, index: int) -> None:
        operator, read, made = self.nodes[index].op_type, self.reads[index], self.writes[index]
        for name in dict.fromkeys(read):
            self.readers[name].append(index)
        if operator == "Identity" and read[0] in self.stored:
            self.stored[made[0]] = self.stored[read[0]]
            self.sizes[made[0]] = self.sizes[read[0]]
        elif operator == "DynamicQuantizeLinear" and self.data_inputs(index):
            self.activations[made[0]] = None  # the others are its scale and zero point
        elif operator not in ("Shape", "Size") and self.data_inputs(index):
            self.activations.update(dict.fromkeys(filter(None, made)))
        if operator in _GIVES_NO_TENSOR:
            self.opaque.update(made)

    def data_inputs(self, node: int) -> list[str]:
        return [name for name in self.reads[node] if name in self.activations]

    def carries_data(self, node: int) -> bool:
        return any(name in self.activations for name in self.writes[node])

    def operation(self, node: int) -> str:
        """What the node does, whatever it is called and whatever it reads."""
        own = self.nodes[node]
        attributes = sorted(ir.to_proto(a).SerializeToString() for a in own.attributes.values())
        return digest(own.op_type, attributes, [value is not None for value in own.inputs])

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


def _content(tensor: ir.TensorProtocol) -> str:
    if isinstance(tensor, ir.ExternalTensor):  # equal bytes have one place in the weight file
        return digest(tensor.dtype, tensor.shape, tensor.offset)
    values = tensor.string_data() if tensor.dtype == ir.DataType.STRING else tensor.tobytes()
    return digest(tensor.dtype, tensor.shape, values)


def load_networks(graph: Path, baseline: Path, work: Path) -> tuple[Network, Network]:
    """Both graphs at one opset, so that the nodes of one can stand in the other."""
    weights = WeightFile(work)
    opset = max(read_graph(path).opset.get("ai.onnx", 1) for path in (graph, baseline))
    return _load(graph, weights, opset), _load(baseline, weights, opset)


def _load(path: Path, weights: WeightFile, opset: int) -> Network:
    try:
        proto = load_with_external_weights(path, weights)
        proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
        if read_graph(path).opset.get("ai.onnx", 1) != opset:
            proto = onnx.version_converter.convert_version(proto, opset)
        model = editable(proto)
        for value in (value for node in model.graph for value in node.outputs):
            value.type = value.shape = None  # a repair may change them
        return Network(model)
    except (StepError, OSError):
        raise
    except Exception as error:  # protobuf's, onnx's and the converter's share no base class
        raise StepError(
            f"{path} is not a sound ONNX graph at opset {opset} ({first_line(error)}). Export it "
            "again, at the opset of the other graph."
        ) from error
