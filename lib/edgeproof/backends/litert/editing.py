"""A LiteRT graph as objects that can be edited, and whose buffers stay in their files."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.litert import writing
from edgeproof.backends.litert.writing import Bulk
from edgeproof.graphs import Graph

_SMALL_BYTES = 1024


class TfliteEditor:
    """The model as objects, with its buffers still in their files."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.schema = graph, writing.schema()
        data = np.memmap(graph.path, np.uint8, mode="r")
        own = data[graph.section.start : graph.section.stop] if graph.section else data
        self.model = model = writing.unpack(own)[0]
        placed = {}
        for buffer in model.externalBuffers or ():
            name = model.externalBufferGroups[buffer.group].name.decode()
            whole = np.memmap(graph.path.parent / name, np.uint8, mode="r")
            placed[buffer.id] = self.add_buffer(whole[buffer.offset :][: buffer.length])
        for tensor in (t for subgraph in model.subgraphs for t in subgraph.tensors):
            if tensor.externalBuffer:
                tensor.buffer, tensor.externalBuffer = placed[tensor.externalBuffer], 0
        model.externalBuffers = model.externalBufferGroups = None

    def add_buffer(self, data: np.ndarray | None = None) -> int:
        self.model.buffers.append(self.schema.BufferT(data=data))
        return len(self.model.buffers) - 1

    def data_of(self, tensor: Any) -> np.ndarray | None:
        data = self.model.buffers[tensor.buffer].data
        return data if data is not None and len(data) else None

    def code_of(self, operator: Any) -> int:
        code = self.model.operatorCodes[operator.opcodeIndex]
        return int(max(code.builtinCode, code.deprecatedBuiltinCode))

    def save(self, folder: Path, filled: dict[int, Bulk]) -> tuple[Path, dict[int, int]]:
        """Also returns the offset of each large buffer."""
        model, bulk = self.model, dict(filled)
        used = {tensor.buffer for subgraph in model.subgraphs for tensor in subgraph.tensors}
        used |= {entry.buffer for entry in model.metadata or ()}
        buffers = list(model.buffers)
        for index, buffer in enumerate(buffers):
            if index not in used:
                model.buffers[index] = self.schema.BufferT()
            elif buffer.data is not None and len(buffer.data) > _SMALL_BYTES:
                bulk[index] = Bulk(len(buffer.data), partial(lambda data, _: [data], buffer.data))
        path = folder / f"{self.graph.path.stem}.tflite"
        with path.open("wb") as stream:
            offsets = writing.write(model, bulk, stream)
        model.buffers = buffers
        return path, offsets
