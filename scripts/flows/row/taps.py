"""A copy of a .tflite in which the residual stream's tensors are outputs too."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import require
from edgeproof.graphs.info import Graph
from edgeproof.storage.files import atomic_file

_ALIGNMENT = 64
_SMALL_BYTES = 1024


def _residual_stream(schema: Any, model: Any, subgraph: Any, start: int) -> list[int]:
    """Each ADD that takes the one before it. Tensor names are no guide: layers share them."""
    codes = [max(code.builtinCode, code.deprecatedBuiltinCode) for code in model.operatorCodes]
    shape = list(subgraph.tensors[start].shape)

    def takers(tensor: int, code: int) -> list[int]:
        return [
            int(operator.outputs[0])
            for operator in subgraph.operators
            if codes[operator.opcodeIndex] == code
            and tensor in operator.inputs
            and list(subgraph.tensors[operator.outputs[0]].shape) == shape
        ]

    if not takers(start, schema.BuiltinOperator.ADD):  # the input is scaled first
        start = next(iter(takers(start, schema.BuiltinOperator.MUL)), start)
    stream = [start]
    while (sums := takers(stream[-1], schema.BuiltinOperator.ADD)) and sums[0] not in stream:
        stream.append(sums[0])
    return stream[1:]


def tap_residual_stream(graph: Graph, start: str, target: Path) -> list[str]:
    """Write the copy. Returns the new outputs' names, in order from the input `start`."""
    schema = require("ai_edge_litert.schema_py_generated", "litert")
    flatbuffers = require("flatbuffers", "litert")
    data = np.memmap(graph.path, np.uint8, mode="r")
    model = schema.ModelT.InitFromPackedBuf(data.data, 0)
    signature = next(s for s in model.signatureDefs if s.signatureKey.decode() == graph.signature)
    subgraph = model.subgraphs[signature.subgraphIndex]
    first = next(item.tensorIndex for item in signature.inputs if item.name.decode() == start)
    named = {item.tensorIndex: item.name.decode() for item in signature.outputs}
    stream = _residual_stream(schema, model, subgraph, first)
    for place, tensor in enumerate(stream):
        if tensor not in named:
            named[tensor] = f"residual_{place:04d}"
            subgraph.outputs = [*subgraph.outputs, tensor]
            signature.outputs.append(schema.TensorMapT(name=named[tensor], tensorIndex=tensor))

    # The weights stay where they are: the new flatbuffer is followed by the whole old file, and
    # points into it. So nothing large is in memory, and files over 2 GB need no other path.
    for buffer in model.buffers:
        if buffer.data is not None and len(buffer.data) > _SMALL_BYTES:
            buffer.offset = buffer.data.ctypes.data - data.ctypes.data
            buffer.size, buffer.data = len(buffer.data), None

    def packed() -> bytes:
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return builder.Output()

    shift = -(-len(packed()) // _ALIGNMENT) * _ALIGNMENT
    for buffer in model.buffers:
        buffer.offset += shift if buffer.size else 0
    with atomic_file(target) as copy, graph.path.open("rb") as original:
        copy.write(packed().ljust(shift, b"\0"))
        shutil.copyfileobj(original, copy)
    return [named[tensor] for tensor in stream]
