"""A copy of a LiteRT graph that gives every float tensor of its signature as an output."""

from pathlib import Path

from edgeproof.backends.litert.editing import TfliteEditor
from edgeproof.graphs import Graph
from edgeproof.graphs.copies import Exposed, Operation


def expose(graph: Graph, folder: Path) -> Exposed:
    editor = TfliteEditor(graph)
    signatures = editor.model.signatureDefs or ()
    signature = next((s for s in signatures if s.signatureKey.decode() == graph.signature), None)
    subgraph = editor.model.subgraphs[signature.subgraphIndex if signature else 0]
    operations, exposed, varying = [], [], set(subgraph.inputs)
    for operator in subgraph.operators:
        if len(operator.outputs) and not varying.isdisjoint(operator.inputs):
            varying.update(operator.outputs)
            name = subgraph.tensors[operator.outputs[0]].name.decode()
            ends = ([f"t{n}" for n in side] for side in (operator.inputs, operator.outputs))
            operations.append(Operation(name, *ends))
            kinds = {n: subgraph.tensors[n].type for n in operator.outputs}
            exposed += [n for n in kinds if kinds[n] == editor.schema.TensorType.FLOAT32]
    subgraph.outputs = exposed
    for index in exposed:
        subgraph.tensors[index].name = f"t{index}"
    if signature:
        signature.outputs = [editor.schema.TensorMapT(name=f"t{n}", tensorIndex=n) for n in exposed]
    path, _ = editor.save(folder, {})
    return Exposed.of(graph, path, [f"t{n}" for n in exposed], operations)
