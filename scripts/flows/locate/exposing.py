"""A copy of a graph that gives every tensor of its main graph as an output."""

from dataclasses import dataclass, replace
from pathlib import Path

from edgeproof.backends.onnx.editing import Model
from edgeproof.graphs import Graph, Tensor

_ANY = Tensor("float32", ("?",))
_GIVE_NO_TENSOR = ("Sequence", "Optional", "ZipMap", "Loop", "If")


@dataclass(frozen=True)
class Node:
    name: str
    inputs: list[str]
    outputs: list[str]


def expose(graph: Graph, folder: Path) -> tuple[Graph, list[Node]]:
    """The nodes are in their order of running."""
    path, nodes, exposed = (_onnx if graph.format == "onnx" else _litert)(graph, folder)
    outputs = dict.fromkeys(exposed, _ANY)
    return replace(graph, path=path, outputs=outputs, external_files=(), section=None), nodes


def _onnx(graph: Graph, folder: Path) -> tuple[Path, list[Node], list[str]]:
    model, path = Model(graph.path), folder / "exposed.onnx"
    model.body.prune()
    nodes, exposed, varying = [], [], set(graph.inputs)
    for node in model.body.nodes:
        if not varying.isdisjoint(node.reads):  # the rest are weights
            outputs = list(filter(None, node.outputs))
            varying.update(outputs)
            nodes.append(Node(node.name or outputs[0], list(node.reads), outputs))
            exposed += [] if any(word in node.operator for word in _GIVE_NO_TENSOR) else outputs
    model.body.outputs = dict.fromkeys(exposed, b"") | model.body.outputs
    with path.with_suffix(".data").open("wb") as weights:
        model.save(path, weights)
    return path, nodes, exposed


def _litert(graph: Graph, folder: Path) -> tuple[Path, list[Node], list[str]]:
    from edgeproof.backends.litert.in_float import TfliteEditor

    editor = TfliteEditor(graph)
    signatures = editor.model.signatureDefs or ()
    signature = next((s for s in signatures if s.signatureKey.decode() == graph.signature), None)
    subgraph = editor.model.subgraphs[signature.subgraphIndex if signature else 0]
    nodes, exposed, varying = [], [], set(subgraph.inputs)
    for operator in subgraph.operators:
        if len(operator.outputs) and not varying.isdisjoint(operator.inputs):
            varying.update(operator.outputs)
            name = subgraph.tensors[operator.outputs[0]].name.decode()
            ends = ([f"t{n}" for n in side] for side in (operator.inputs, operator.outputs))
            nodes.append(Node(name, *ends))
            kinds = {n: subgraph.tensors[n].type for n in operator.outputs}
            exposed += [n for n in kinds if kinds[n] == editor.schema.TensorType.FLOAT32]
    subgraph.outputs = exposed
    for index in exposed:
        subgraph.tensors[index].name = f"t{index}"
    if signature:
        signature.outputs = [editor.schema.TensorMapT(name=f"t{n}", tensorIndex=n) for n in exposed]
    return editor.save(folder, {})[0], nodes, [f"t{n}" for n in exposed]
