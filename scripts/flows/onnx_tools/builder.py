"""Put a new graph together from the nodes of others, and load it."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from edgeproof.graphs import Graph, Tensor, read_graph
from edgeproof.running.runner import Runner
from edgeproof.runtimes.options import RunOptions
from flows.onnx_tools.network import Network, reads, subgraphs

_PREFIX = "edgeproof:"


class Draft:
    """Starts with the inputs and weights of `network`, and no nodes."""

    def __init__(self, network: Network) -> None:
        self.nodes: list[NodeProto] = []
        self.inputs = list(network.inputs)
        self._network = network
        self._weights = dict(network.initializers)
        self._opsets = {o.domain: o.version for o in network.model.opset_import}
        self._ir_version = max(network.model.ir_version, 4)  # weights need not be inputs
        self._numbers = itertools.count()

    def fresh_name(self) -> str:
        return f"{_PREFIX}{next(self._numbers)}"

    def add(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or self.fresh_name()
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def cast(self, tensor: str, dtype: np.dtype) -> str:
        return self.add("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(dtype))

    def constant(self, value: Any) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def copy(self, node: NodeProto, rename: Callable[[str], str] = str) -> NodeProto:
        copied = NodeProto()
        copied.CopyFrom(node)
        _rename(copied, rename)
        self.nodes.append(copied)
        return copied

    def borrow(self, other: Network, nodes: Iterable[int], given: dict[str, str]) -> str:
        """Copy nodes of another graph, reading `given` tensors. Returns their names' prefix."""
        prefix = f"{self.fresh_name()}:"
        self._opsets = {o.domain: o.version for o in other.model.opset_import} | self._opsets
        self._ir_version = max(self._ir_version, other.model.ir_version)

        def rename(name: str) -> str:
            if name not in other.initializers:
                return given.get(name, prefix + name)
            self._weights[f"{_PREFIX}weight:{name}"] = other.initializers[name]
            return f"{_PREFIX}weight:{name}"

        for index in nodes:
            copied = self.copy(other.nodes[index], rename)
            # One output of a node may be given while another is still to be made.
            copied.output[:] = [name and prefix + name for name in other.nodes[index].output]
        return prefix

    def load(self, path: Path, outputs: Sequence[str], options: RunOptions, log: Path) -> Runner:
        return Runner(self.save(path, outputs), options, log)

    def save(self, path: Path, outputs: Sequence[str]) -> Graph:
        """Write what `outputs` need to `path`, which lies beside the weight file."""
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                needed.update(reads(node))
                nodes.append(node)
        declared = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(nodes[::-1], path.stem, self.inputs, declared)
        graph.sparse_initializer.extend(self._network.model.graph.sparse_initializer)
        for name, tensor in self._weights.items():
            if name in needed:
                graph.initializer.append(tensor)
                graph.initializer[-1].name = name
        opsets = [helper.make_opsetid(*entry) for entry in self._opsets.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=self._ir_version)
        path.write_bytes(model.SerializeToString())
        # The runtime works out the outputs' types itself.
        untyped = dict.fromkeys(outputs, Tensor("unknown", None))
        return replace(read_graph(path), outputs=untyped)


def _rename(node: NodeProto, rename: Callable[[str], str]) -> None:
    node.name = ""
    node.input[:] = [name and rename(name) for name in node.input]
    node.output[:] = [name and rename(name) for name in node.output]
    for graph in subgraphs(node):
        for value in [*graph.input, *graph.output, *graph.initializer, *graph.value_info]:
            value.name = rename(value.name)
        for inner in graph.node:
            _rename(inner, rename)
