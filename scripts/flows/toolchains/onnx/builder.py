"""Edit an ONNX graph with `onnx_ir`: add nodes and weights, borrow another graph's, and save."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from flows.toolchains.onnx import files


def editable(proto: onnx.ModelProto, smallest_weight: int = 0) -> ir.Model:
    """In running order, and with its constants of that many values as weights."""
    while proto.graph.sparse_initializer:  # onnx_ir would drop them
        sparse = proto.graph.sparse_initializer.pop()
        values, places = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        dense = np.zeros(sparse.dims, values.dtype)
        dense.flat[places if places.ndim == 1 else np.ravel_multi_index(places.T, dense.shape)] = (
            values
        )
        proto.graph.initializer.append(onnx.numpy_helper.from_array(dense, sparse.values.name))
    model = ir.from_proto(proto)
    model.ir_version = max(model.ir_version, 4)  # from which weights need not be inputs
    passes.RemoveInitializersFromInputsPass()(model)
    passes.LiftConstantsToInitializersPass(True, smallest_weight)(model)
    model.graph.sort()
    uses = Counter(node.name for node in model.graph)
    for node in model.graph:
        if not node.name or uses[node.name] > 1:
            node.name = next(filter(None, (value.name for value in node.outputs)), node.op_type)
    return model


class GraphBuilder:
    """`values` holds by name the tensors that the model came with, and the added constants."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.graph = model, model.graph
        self.values = ir.convenience.create_value_mapping(self.graph, include_subgraphs=False)

    def add(
        self, operator: str, *inputs: ir.Value, name: str = "", domain: str = "", **attributes: Any
    ) -> ir.Value:
        """The node and its output both get `name`."""
        made = [ir.Value(name=name or None)]
        self.graph.append(
            ir.node(operator, inputs, attributes, domain=domain, outputs=made, name=name or None)
        )
        return made[0]

    def constant(self, values: Any, dtype: Any = None, name: str = "") -> ir.Value:
        numbered = map("edgeproof:constant:{}".format, count(len(self.graph.initializers)))
        name = name or next(free for free in numbered if free not in self.values)
        made = self.values[name] = ir.Value(
            name=name, const_value=ir.Tensor(np.asarray(values, dtype))
        )
        self.graph.register_initializer(made)
        return made

    def cast(self, value: ir.Value, dtype: Any, name: str = "") -> ir.Value:
        return self.add("Cast", value, name=name, to=ir.DataType.from_numpy(np.dtype(dtype)))

    def borrow(self, other: ir.Model, output: str, given: Mapping[str, ir.Value]) -> ir.Value:
        """Copy the nodes with which `other` makes `output` of the tensors that are `given`."""
        piece = ir.convenience.extract(other.graph, list(given), [output])
        self.graph.opset_imports.update(other.opset_imports | self.graph.opset_imports)
        self.model.ir_version = max(self.model.ir_version, other.ir_version)
        made, nodes = piece.outputs.pop(), list(piece)
        for value in piece.inputs:
            value.replace_all_uses_with(given[value.name])
        for name, weight in piece.initializers.items():
            if (ours := f"edgeproof:borrowed:{name}") not in self.graph.initializers:
                self.graph.register_initializer(ir.Value(name=ours, const_value=weight.const_value))
            weight.replace_all_uses_with(self.graph.initializers[ours])
        piece.remove(nodes)
        self.graph.extend(nodes)
        return made

    def save(self, path: Path, outputs: Sequence[ir.Value] = ()) -> None:
        """With `outputs`, only what those need."""
        self.graph.outputs[:] = outputs or list(self.graph.outputs)
        self.tidy()
        files.save(ir.to_proto(self.model), path)

    def tidy(self) -> None:
        self.graph.sort()
        passes.RemoveUnusedNodesPass()(self.model)
        passes.NameFixPass()(self.model)
