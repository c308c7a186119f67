"""Where a replay cuts an ONNX graph: at the tensors around each quantized operator that both the
runtime's optimized graph and our reading have."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property

from edgeproof.backends.onnx.editing import Node, OnnxFile
from edgeproof.backends.onnx.lowering import Lowered

_NARROW_INTEGERS = ("int2", "uint2", "int4", "uint4", "int8", "uint8", "int16", "uint16")


class Cuts:
    def __init__(
        self,
        optimized: OnnxFile,
        ours: Lowered,
        inputs: Collection[str],
        quantizer_of_node: Mapping[str, str],
    ) -> None:
        self._optimized, self._ours, self._inputs = optimized, ours, inputs
        self._quantizer_of_node = quantizer_of_node
        self.names = self._our_names(optimized.body.nodes)
        self.results, self.sources = self._cuts()

    def _cuts(self) -> tuple[dict[str, list[Node]], set[str]]:
        """The first tensors behind each quantized operator that our reading has too, with the
        runtime's nodes that lead to them; and the last such tensors before it."""
        nodes = self._optimized.body.nodes
        makers = {name: node for node in nodes for name in node.outputs}
        readers = defaultdict(list)
        for node in nodes:
            for name in node.reads:
                readers[name].append(node)

        results: dict[str, list[Node]] = defaultdict(list)
        sources: set[str] = set()
        for node in filter(self._is_quantized, self._varying(nodes)):
            for name in self._nearest(node.outputs, lambda x: _outputs(readers[x])):
                results[name].append(node)
            sources |= self._nearest(node.reads, lambda x: makers[x].reads if x in makers else ())
        return results, sources

    def _varying(self, nodes: list[Node]) -> Iterator[Node]:
        varying = set(self._inputs)
        for node in nodes:
            if not varying.isdisjoint(node.reads):
                varying.update(node.outputs)
                yield node

    def _our_names(self, nodes: list[Node]) -> dict[str, str]:
        """Of the runtime's tensors. It renames integers that it makes unsigned, but no node."""
        ours, names = self._ours, dict[str, str]()
        made = {name for node in ours.model.body.nodes for name in node.outputs}
        dynamic = [node for name, node in ours.quantizers.items() if not ours.grids[name]]
        made -= {name for node in dynamic for name in node.outputs}
        made -= {name for name, grid in ours.grids.items() if not (grid and grid.is_one_range)}
        for node in self._varying(nodes):
            names |= {name: name for name in node.outputs if name in made}
            renamed = self._quantizer_of_node.get(node.name)
            gives_integers = node.operator.startswith(("QuantizeLinear", "QLinear", "QGemm"))
            if gives_integers and renamed in made and node.outputs[0] not in made:
                names[node.outputs[0]] = renamed
        return names

    def _is_quantized(self, node: Node) -> bool:
        """Whether it gives integers that stand for floats, or reads such a weight."""
        if node.operator in ("DequantizeLinear", "Shape"):
            return False
        if any(self.names.get(name) in self._ours.grids for name in node.outputs):
            return True
        model, makers = self._optimized, self._dequantized_weights
        stored = (model.describe(name) for name in node.reads if name in model.tensors)
        holds_one = any(dtype in _NARROW_INTEGERS and shape[1:] for dtype, shape in stored)
        return holds_one or not makers.isdisjoint(node.reads)

    @cached_property
    def _dequantized_weights(self) -> set[str]:
        nodes = self._optimized.body.nodes
        varying = {name for node in self._varying(nodes) for name in node.outputs}
        made = (node.outputs[0] for node in nodes if node.operator == "DequantizeLinear")
        return set(made) - varying

    def _nearest(self, start: Iterable[str], onward: Callable[[str], Iterable[str]]) -> set[str]:
        found, seen, waiting = set(), set(), list(filter(None, start))
        while waiting:
            if (name := waiting.pop()) in self.names:
                found.add(name)
            elif name not in seen:
                seen.add(name)
                waiting += onward(name)
        return found


def _outputs(nodes: list[Node]) -> list[str]:
    return [name for node in nodes for name in node.outputs]


def name_each_node(model: OnnxFile) -> bool:
    """Where quantizers need that to be found again. Returns whether any had no name of its own."""
    nodes = model.body.nodes
    if not any(node.operator == "QuantizeLinear" for node in nodes):
        return False
    counts = Counter(node.name for node in nodes)
    unnamed = [node for node in nodes if not node.name or counts[node.name] > 1]
    for node in unnamed:
        node.name = f"of {next(filter(None, node.outputs))}"
    return bool(unnamed)


def quantizers_by_node(model: OnnxFile) -> dict[str, str]:
    """The integers that a node of that name gives, once the runtime has fused it."""
    makers = {name: node for node in model.body.nodes for name in node.outputs}
    found = {}
    for quantizer in (node for node in model.body.nodes if node.operator == "QuantizeLinear"):
        found[quantizer.name], before = quantizer.outputs[0], makers.get(quantizer.inputs[0])
        while before:
            found[before.name] = quantizer.outputs[0]
            before = makers.get(before.inputs[0]) if before.operator in ("Clip", "Relu") else None
    return found
