"""A copy of an ONNX graph that gives every tensor of its main graph as an output."""

from pathlib import Path

from edgeproof.backends.onnx.editing import OnnxFile
from edgeproof.graphs import Graph
from edgeproof.graphs.copies import Exposed, Operation

_GIVE_NO_TENSOR = ("Sequence", "Optional", "ZipMap", "Loop", "If")


def expose(graph: Graph, folder: Path) -> Exposed:
    model, path = OnnxFile(graph.path), folder / "exposed.onnx"
    model.body.prune()
    operations, tensors, varying = [], [], set(graph.inputs)
    for node in model.body.nodes:
        if varying.isdisjoint(node.reads):
            continue  # it makes a weight
        outputs = list(filter(None, node.outputs))
        varying.update(outputs)
        operations.append(Operation(node.name or outputs[0], list(node.reads), outputs))
        if not any(word in node.operator for word in _GIVE_NO_TENSOR):
            tensors += outputs
    model.body.outputs = dict.fromkeys(tensors, b"") | model.body.outputs
    with path.with_suffix(".data").open("wb") as weights:
        model.save(path, weights)
    return Exposed.of(graph, path, tensors, operations)
