"""Load an ONNX graph with its weights left on disk, so that edited copies of it cost nothing."""

import hashlib
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from edgeproof.backends.onnx.protobuf import ProtobufReader
from edgeproof.errors import StepError
from edgeproof.storage.files import weight_file

_INLINE_BYTES = 1024  # shapes and axes must stay where the runtime's shape inference reads them
_BLOCK_BYTES = 4 << 20
_ALIGNMENT = 4096


class WeightFile:
    """One file with the weights of both graphs. What they share is stored once."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "weights.bin"
        self.path.write_bytes(b"")
        self._offsets: dict[str, int] = {}

    def adopt(self, tensor: onnx.TensorProto, source: Path, span: range) -> None:
        """Point `tensor` at a copy of those bytes of `source`. Equal bytes get one place."""
        with source.open("rb") as stream, self.path.open("ab") as target:

            def blocks() -> Iterator[bytes]:
                stream.seek(span.start)
                for start in span[::_BLOCK_BYTES]:
                    yield stream.read(min(_BLOCK_BYTES, span.stop - start))

            content = hashlib.sha256()
            for block in blocks():
                content.update(block)
            checksum = content.hexdigest()
            if checksum not in self._offsets:
                target.write(bytes(-target.tell() % _ALIGNMENT))
                self._offsets[checksum] = target.tell()
                target.writelines(blocks())
        place = {"location": self.path.name, "offset": self._offsets[checksum], "length": len(span)}
        del tensor.external_data[:]
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        tensor.data_location = onnx.TensorProto.EXTERNAL


def load_with_external_weights(path: Path, weights: WeightFile) -> onnx.ModelProto:
    """`path` must have passed `read_graph`, which vouches for its outline and external files."""
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        reader = ProtobufReader(data)
        whole = range(len(data))
        (graph,) = reader.message(whole)[7]
        initializers = reader.message(graph)[5]
        model = onnx.ModelProto.FromString(_without(data, whole, [graph]))
        model.graph.ParseFromString(_without(data, graph, initializers))
        stored = []
        for span in initializers:
            raw = [values for values in reader.message(span)[9] if len(values) > _INLINE_BYTES]
            model.graph.initializer.add().ParseFromString(_without(data, span, raw))
            stored.append(raw)

    for tensor in onnx.external_data_helper._get_all_tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _adopt_external(tensor, path, weights)
    for tensor, raw in zip(model.graph.initializer, stored, strict=True):
        if raw:
            weights.adopt(tensor, path, raw[-1])
    return model


def _without(data: Any, message: range, fields: list[range]) -> bytes:
    """A message's bytes, less some of its length-delimited fields, whose tags take one byte."""
    kept, at = [], message.start
    for field in fields:
        length_starts = field.start - 1
        while data[length_starts - 1] & 0x80:
            length_starts -= 1
        kept.append(data[at : length_starts - 1])
        at = field.stop
    return b"".join([*kept, data[at : message.stop]])


def _adopt_external(tensor: onnx.TensorProto, graph: Path, weights: WeightFile) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    source = weight_file(graph, entries.get("location", ""))
    size = source.stat().st_size
    offset, length = entries.get("offset", "0"), entries.get("length", "0")
    if not (offset.isdecimal() and length.isdecimal() and int(offset) + int(length) <= size):
        raise StepError(f"{source} does not hold all of {tensor.name!r}. Export or copy it again.")
    span = range(int(offset), int(offset) + int(length) if "length" in entries else size)
    if len(span) > _INLINE_BYTES:
        weights.adopt(tensor, source, span)
        return
    with source.open("rb") as stream:
        stream.seek(span.start)
        tensor.raw_data = stream.read(len(span))
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
