"""A copy of a LiteRT graph that gives every float tensor of its signature as an output."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from edgeproof.backends.litert.editing import TfliteEditor, numbered
from edgeproof.graphs import Graph
from edgeproof.graphs.copies import Exposed, Operation


def varying_operators(subgraph: Any) -> Iterator[Any]:
    """Those that do more than make a weight."""
    varying = set(subgraph.inputs)
    for operator in subgraph.operators:
        if len(operator.outputs) and not varying.isdisjoint(operator.inputs):
            varying.update(operator.outputs)
            yield operator


def expose(graph: Graph, folder: Path) -> Exposed:
    editor = TfliteEditor(graph)
    tensors, operations, exposed = editor.subgraph.tensors, [], []
    for operator in varying_operators(editor.subgraph):
        ends = (list(map(numbered, side)) for side in (operator.inputs, operator.outputs))
        operations.append(Operation(tensors[operator.outputs[0]].name.decode(), *ends))
        exposed += [
            n for n in operator.outputs if tensors[n].type == editor.schema.TensorType.FLOAT32
        ]
    editor.set_ends("outputs", exposed)
    path, _ = editor.save(folder, {})
    return Exposed.of(graph, path, map(numbered, exposed), operations)
