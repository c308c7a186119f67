"""Write a LiteRT model whose large buffers are never all in memory."""

import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from edgeproof.errors import require

ALIGNMENT = 64
MAX_FLATBUFFER_BYTES = (2 << 30) - 1
_DATA_FIELD = 4  # of a Buffer table


@dataclass(frozen=True)
class Bulk:
    """`blocks` is given the packed model, in which it may still fill in scales."""

    bytes: int
    blocks: Callable[[Any], Iterable[np.ndarray]]


def schema() -> Any:
    return require("ai_edge_litert.schema_py_generated", "litert")


def unpack(data: np.ndarray) -> tuple[Any, list[range]]:
    """The model as objects that can be edited, and where in `data` each buffer lies."""
    model, spans = schema().ModelT.InitFromPackedBuf(data.data, 0), []
    for buffer in model.buffers:
        if buffer.data is None and buffer.size:
            buffer.data = data[buffer.offset : buffer.offset + buffer.size]
        buffer.offset = buffer.size = 0
        filled = buffer.data is not None and len(buffer.data)
        start = buffer.data.ctypes.data - data.ctypes.data if filled else 0
        spans.append(range(start, start + filled))
    return model, spans


def write(model: Any, bulk: Mapping[int, Bulk], stream: BinaryIO) -> dict[int, int]:
    """The buffers in `bulk` follow the flatbuffer. As in the converter's files, they are its own
    vectors if the whole fits under 2 GiB, and are otherwise named by their offsets, which
    are returned."""
    stub = np.zeros(1, np.uint8)
    for index in bulk:
        model.buffers[index] = schema().BufferT(data=stub)
    head = _packed(model)
    inline = len(head) + sum(b.bytes + 2 * ALIGNMENT for b in bulk.values()) < MAX_FLATBUFFER_BYTES
    if not inline:
        for index in bulk:
            model.buffers[index] = schema().BufferT(offset=1, size=bulk[index].bytes)
        head = _packed(model)
    packed, offsets = schema().Model.GetRootAs(head), {}
    stream.seek(len(head))
    for index, content in bulk.items():
        start = offsets[index] = stream.tell() + 4 + -(stream.tell() + 4) % ALIGNMENT
        table = packed.Buffers(index)._tab
        if inline:
            field = table.Pos + table.Offset(_DATA_FIELD)
            struct.pack_into("<I", head, field, start - 4 - field)
            stream.seek(start - 4)
            stream.write(struct.pack("<I", content.bytes))
        else:
            struct.pack_into("<Q", head, table.Pos + table.Offset(_DATA_FIELD + 2), start)
            stream.seek(start)
        written = sum(stream.write(np.ascontiguousarray(x).data) for x in content.blocks(packed))
        assert written == content.bytes
    stream.write(bytes(ALIGNMENT))  # XNNPACK's kernels may read a little past a buffer
    stream.seek(0)
    stream.write(head)
    return offsets


def _packed(model: Any) -> bytearray:
    builder = require("flatbuffers", "litert").Builder(1 << 20)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytearray(builder.Output())
