"""Rank the fully connected layers of a LiteRT graph by the error that rounding adds in each."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from edgeproof.errors import require
from edgeproof.graphs import Graph
from edgeproof.storage.arrays import Arrays


def _rounded(rows: np.ndarray, top: int) -> np.ndarray:
    steps = np.maximum(np.abs(rows).max(1, keepdims=True) / top, 1e-30)
    return np.rint(rows / steps) * steps


def ranked_layers(graph: Graph, feeds: Iterable[Arrays], precision: str) -> list[str]:
    """The worst first, each named by its output. The graph has run in a child process before."""
    schema = require("ai_edge_litert.schema_py_generated", "litert")
    interpreter = require("ai_edge_litert.interpreter", "litert").Interpreter(
        str(graph.path), experimental_preserve_all_tensors=True
    )
    model = schema.Model.GetRootAs(np.memmap(graph.path, np.uint8, "r").data)
    subgraph, top = model.Subgraphs(0), 127 if precision == "int8" else 7
    products = [
        operator
        for operator in map(subgraph.Operators, range(subgraph.OperatorsLength()))
        if model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode()
        == schema.BuiltinOperator.FULLY_CONNECTED
    ]
    errors: dict[str, float] = defaultdict(float)
    for feed in feeds if graph.signature and not graph.other_signatures else ():
        interpreter.get_signature_runner()(**feed)
        for operator in products:
            x, weight = (interpreter.get_tensor(operator.Inputs(n)) for n in (0, 1))
            right = (x := x.reshape(-1, weight.shape[1])) @ weight.T
            error = _rounded(x, 127) @ _rounded(weight, top).T - right
            shares = np.square(error).sum(1) / np.maximum(np.square(right).sum(1), 1e-30)
            errors[subgraph.Tensors(operator.Outputs(0)).Name().decode()] += float(shares.mean())
    return sorted(errors, key=lambda name: -errors[name])
