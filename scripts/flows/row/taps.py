"""A copy of a .tflite in which the residual stream's tensors are outputs too."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.litert import writing
from edgeproof.backends.litert.writing import Bulk
from edgeproof.graphs.graph import Graph
from edgeproof.storage.files import temporary_sibling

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


@contextmanager
def tap_residual_stream(
    graph: Graph, start: str, scratch: Path
) -> Iterator[tuple[Path, list[str]]]:
    """The copy, and its new outputs' names in order from the input `start`.

    It lies beside the graph, and names that file for its weights, so it takes next to no disk.
    """
    schema = writing.schema()
    original = graph.path.resolve()
    if not os.access(original.parent, os.W_OK) or graph.external_files:
        original = graph.copy_to(scratch).path
    data = np.memmap(original, np.uint8, mode="r")
    model, spans = writing.unpack(data)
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

    large = {n: span for n, span in enumerate(spans) if len(span) > _SMALL_BYTES}
    # LiteRT maps only aligned ones, which an export of ours has.
    aligned = {n: span for n, span in large.items() if not span.start % writing.ALIGNMENT}
    _make_external(schema, model, aligned, original.name)

    def copied(span: range) -> Bulk:
        return Bulk(len(span), lambda _: [data[span.start : span.stop]])

    with temporary_sibling(original) as path:
        with path.open("wb") as copy:
            bulk = {n: copied(span) for n, span in large.items() if n not in aligned}
            writing.write(model, bulk, copy)
        yield path, [named[tensor] for tensor in stream]


def _make_external(schema: Any, model: Any, spans: dict[int, range], file: str) -> None:
    if not spans:
        return
    groups = model.externalBufferGroups or [schema.ExternalBufferGroupT(name="")]
    model.externalBufferGroups = [*groups, schema.ExternalBufferGroupT(name=file)]
    model.externalBuffers = model.externalBuffers or []
    first = max((buffer.id for buffer in model.externalBuffers), default=1 << 31) + 1
    for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors):
        if tensor.buffer in spans:
            tensor.externalBuffer, tensor.buffer = first + tensor.buffer, 0
    for index, span in spans.items():
        model.buffers[index] = schema.BufferT()
        model.externalBuffers.append(
            schema.ExternalBufferT(first + index, len(groups), span.start, len(span), "unpacked")
        )
