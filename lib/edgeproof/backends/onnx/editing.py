"""An ONNX graph as nodes that can be edited, and whose weights stay in their files.

It needs no `onnx`, which a check host may lack, and which would hold every weight in memory twice.
The field numbers are those of onnx.proto.
"""

import graphlib
import math
import mmap
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from edgeproof.backends.onnx.protobuf import Message, ProtobufReader
from edgeproof.backends.onnx.reading import TYPES
from edgeproof.backends.onnx.values import tensor_values
from edgeproof.graphs.quantized import NotUnderstood, unpacked
from edgeproof.storage.arrays import from_bfloat16
from edgeproof.storage.files import weight_file

CODES = {name: code for code, name in TYPES.items()}
_INLINE_BYTES = 1024  # shape inference must find small tensors in the graph's own file
_SMALL_VALUES = 1 << 14
_ALIGNMENT = 64
_OF_NUMPY = r"bool|str|u?int(8|16|32|64)|float(16|32|64)"  # ml_dtypes adds others, once imported


def _varint(value: int) -> bytes:
    value &= (1 << 64) - 1
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def encoded(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    raw = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(raw)) + raw


def typed(name: str, dtype: str) -> bytes:
    """An input or an output of any shape."""
    return encoded(1, name) + encoded(2, encoded(1, encoded(1, CODES[dtype])))


def further_outputs(names: Iterable[str]) -> bytes:
    """Added to the end of a model's file, this makes those tensors outputs too."""
    return encoded(7, b"".join(encoded(12, encoded(1, name)) for name in names))


def metadata_entry(key: str, value: str) -> bytes:
    """Added to the end of a model's file, this becomes a part of it."""
    return encoded(14, encoded(1, key) + encoded(2, value))


@dataclass
class Node:
    operator: str
    inputs: list[str]
    outputs: list[str]
    # Each is an integer, a tuple of them, a Body, or an attribute's own bytes.
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    domain: str = ""

    def input(self, place: int) -> str:
        return self.inputs[place] if place < len(self.inputs) else ""

    def numbers(self, name: str) -> list[int]:
        found = self.attributes.get(name, b"")
        if isinstance(found, int | tuple):
            return list(np.atleast_1d(found).tolist())
        reader = ProtobufReader(found)
        parts = reader.message(range(len(found)))
        return [n - (1 << 64) * (n >> 63) for n in reader.integers(parts[3] + parts[8])]

    def number(self, name: str, default: int = 0) -> int:
        return [*self.numbers(name), default][0]

    def real(self, name: str, default: float) -> float:
        found = self.attributes.get(name, b"")
        spans = (
            at for number, _, at in ProtobufReader(found).fields(range(len(found))) if number == 2
        )
        return next((struct.unpack_from("<f", found, at.stop - 4)[0] for at in spans), default)

    def word(self, name: str) -> str:
        reader = ProtobufReader(found := self.attributes.get(name, b""))
        return reader.text(reader.message(range(len(found)))[4])

    @property
    def bodies(self) -> list["Body"]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def reads(self) -> Iterator[str]:
        yield from filter(None, self.inputs)
        for body in self.bodies:
            yield from body.outputs
            yield from (name for node in body.nodes for name in node.reads)


@dataclass
class Body:
    nodes: list[Node]
    stored: list[str]
    inputs: dict[str, bytes]  # with each one's type, as it was written
    outputs: dict[str, bytes]
    rest: bytes = b""

    def walk(self) -> Iterator[Node]:
        """Its nodes, and those of their bodies."""
        for node in self.nodes:
            yield node
            for inner in node.bodies:
                yield from inner.walk()

    def rewrite(self, new_nodes: Callable[[Node], list[Node] | None]) -> None:
        """In its bodies too. A node for which there are none stays."""
        for node in self.nodes:
            for inner in node.bodies:
                inner.rewrite(new_nodes)
        self.nodes = [new for node in self.nodes for new in new_nodes(node) or [node]]

    def sort(self) -> None:
        maker = {name: n for n, node in enumerate(self.nodes) for name in node.outputs if name}
        needs = [{maker[x] for x in node.reads if x in maker} for node in self.nodes]
        if any(need > n for n, own in enumerate(needs) for need in own):
            order = graphlib.TopologicalSorter(dict(enumerate(needs))).static_order()
            self.nodes = [self.nodes[n] for n in order]

    def prune(self) -> None:
        """Remove what no output needs."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                for body in node.bodies:
                    body.prune()
                needed.update(node.reads)
                kept.append(node)
        gone = set(self.stored) - needed
        self.nodes, self.stored = kept[::-1], [name for name in self.stored if name in needed]
        self.inputs = {name: kind for name, kind in self.inputs.items() if name not in gone}


@dataclass(frozen=True)
class Placed:
    """A tensor that lies in the weight file already."""

    dtype: str
    shape: tuple[int, ...]
    offset: int
    bytes: int


class OnnxFile(ProtobufReader):
    def __init__(self, path: Path) -> None:
        with path.open("rb") as stream:
            super().__init__(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        self.path, self._rest = path, b""
        self.tensors: dict[str, Message | np.ndarray | Placed] = {}
        self.metadata: dict[str, str] = {}
        self.opsets: dict[str, int] = {}  # by domain
        self.widened: dict[str, str] = {}  # tensors that are read as float32, with their own types
        self._decoded: dict[str, np.ndarray] = {}
        for number, value, whole in self.fields(range(len(self.data))):
            if number == 7:
                self.body = self._body(value)
                continue
            self._rest += self._raw(whole)
            if number == 8:
                entry = self.message(value)
                self.opsets[self.text(entry[1]).replace("ai.onnx", "", 1)] = entry[2][-1]
            if number == 14:
                entry = self.message(value)
                self.metadata[self.text(entry[1])] = self.text(entry[2])

    def _raw(self, span: range) -> bytes:
        return bytes(self.data[span.start : span.stop])

    def _body(self, span: range) -> Body:
        body = Body([], [], {}, {})
        for number, value, whole in self.fields(span):
            if number == 1:
                self._add_node(body, self.message(value))
            elif number == 5:
                body.stored.append(name := self.text((tensor := self.message(value))[8]))
                self._store(name, tensor)
            elif number in (11, 12):
                side = body.inputs if number == 11 else body.outputs
                side[self.text(self.message(value)[1])] = self._raw(value)
            elif number != 13:  # the types of inner tensors, of which some will change
                body.rest += self._raw(whole)
        body.sort()
        return body

    def _store(self, name: str, tensor: Message) -> None:
        if name in self.tensors:  # as in the two branches of an If
            before = self.read(name)
            self.tensors[name] = tensor
            if not np.array_equal(before, self.read(name)):
                raise NotUnderstood(f"its subgraphs hold different tensors named {name}")
        self.tensors[name] = tensor

    def _add_node(self, body: Body, stored: Message) -> None:
        inputs, outputs = ([self.text([name]) for name in stored[side]] for side in (1, 2))
        node = Node(
            self.text(stored[4]), inputs, outputs, {}, *(self.text(stored[n]) for n in (3, 7))
        )
        for span in stored[5]:
            attribute = self.message(span)
            name = self.text(attribute[1])
            if node.operator == "Constant" and attribute[5]:
                body.stored.append(outputs[0])
                self._store(outputs[0], self.message(attribute[5][0]))
                return
            node.attributes[name] = self._body(attribute[6][0]) if attribute[6] else self._raw(span)
        body.nodes.append(node)

    def describe(self, name: str) -> tuple[str, tuple[int, ...]]:
        """A stored tensor's type and shape."""
        if isinstance(tensor := self.tensors[name], dict):
            dtype = "float32" if name in self.widened else TYPES.get(tensor[2][-1], "unknown")
            return dtype, tuple(self.integers(tensor[1]))
        return str(tensor.dtype), tensor.shape

    def _bytes(self, tensor: Message) -> np.ndarray | None:
        if tensor[14] == [1]:
            place = {self.text(e[1]): self.text(e[2]) for e in self.messages(tensor[13])}
            whole = np.memmap(weight_file(self.path, place["location"]), np.uint8, "r")
            size = math.prod(self.integers(tensor[1])) * bits_of(TYPES[tensor[2][-1]])
            return whole[int(place.get("offset") or 0) :][: -(-size // 8)]
        if not tensor[9]:
            return None
        return np.frombuffer(self.data, np.uint8, len(tensor[9][0]), tensor[9][0].start)

    def read(self, name: str) -> np.ndarray:
        """Values of under 8 bits come one to a byte."""
        if not isinstance(tensor := self.tensors[name], dict):
            return np.asarray(tensor)
        values = self._decode(name, tensor)
        return values.astype(np.float32) if name in self.widened else values

    def reader_of(self, name: str) -> Callable[[], np.ndarray]:
        """Of the tensor as the file stores it, even once another has taken its name."""
        tensor = self.tensors[name]
        return (
            partial(self._decode, name, tensor)
            if isinstance(tensor, dict)
            else partial(np.asarray, tensor)
        )

    def _decode(self, name: str, tensor: Message) -> np.ndarray:
        dtype, shape = TYPES.get(tensor[2][-1], "unknown"), tuple(self.integers(tensor[1]))
        raw = self._bytes(tensor)
        if dtype[-4:] in ("int4", "int2"):
            if raw is None:
                raw = np.fromiter(self.integers(tensor[5]), np.uint64).astype(np.uint8)
            values = unpacked(np.asarray(raw), bits_of(dtype), signed=dtype.startswith("int"))
            return values[: math.prod(shape)].reshape(shape)
        if dtype == "bfloat16":
            bits = np.fromiter(self.integers(tensor[5]), np.uint16) if raw is None else raw
            return from_bfloat16(bits.view(np.uint16)).reshape(shape)
        if not re.fullmatch(_OF_NUMPY, dtype):
            raise NotUnderstood(f"its weights of the type {dtype} are not known")
        if raw is not None:
            return raw.view(dtype).reshape(shape)
        if math.prod(shape) > _SMALL_VALUES:
            return tensor_values(self, tensor)
        if name not in self._decoded:  # scales and zero points are read again and again
            self._decoded[name] = tensor_values(self, tensor)
        return self._decoded[name]

    def add(self, body: Body, name: str, tensor: np.ndarray | Placed) -> str:
        self.tensors[name] = tensor
        body.stored += [] if name in body.stored else [name]
        return name

    def number(self, name: str, value: Any, dtype: Any = np.float32) -> str:
        """Store a constant where every body can read it."""
        return self.add(self.body, name, np.array(value, dtype))

    def place(self, values: np.ndarray, weights: BinaryIO) -> Placed:
        weights.write(bytes(-weights.tell() % _ALIGNMENT))
        placed = Placed(values.dtype.name, values.shape, weights.tell(), values.nbytes)
        weights.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        return placed

    def save(self, path: Path, weights: BinaryIO) -> None:
        """`weights` is the open file beside it that gets the large tensors."""
        self.body.prune()
        path.write_bytes(self._rest + encoded(7, self._encode_body(self.body, weights)))

    def _encode_body(self, body: Body, weights: BinaryIO) -> bytes:
        parts = [encoded(1, self._encode_node(node, weights)) for node in body.nodes]
        parts += [encoded(5, self._encode_tensor(name, weights)) for name in body.stored]
        for number, side in ((11, body.inputs), (12, body.outputs)):
            parts += [encoded(number, kind or encoded(1, name)) for name, kind in side.items()]
        return b"".join(parts) + body.rest

    def _encode_node(self, node: Node, weights: BinaryIO) -> bytes:
        parts = [encoded(1, name) for name in node.inputs] + [encoded(2, x) for x in node.outputs]
        for name, value in node.attributes.items():
            if isinstance(value, int):
                value = encoded(1, name) + encoded(3, value) + encoded(20, 2)
            elif isinstance(value, tuple):
                value = encoded(1, name) + _numbers(8, value) + encoded(20, 7)
            elif isinstance(value, Body):
                inner = self._encode_body(value, weights)
                value = encoded(1, name) + encoded(6, inner) + encoded(20, 5)
            parts.append(encoded(5, value))
        words = (3, node.name), (4, node.operator), (7, node.domain)
        return b"".join([*parts, *(encoded(number, text) for number, text in words)])

    def _encode_tensor(self, name: str, weights: BinaryIO) -> bytes:
        tensor, (dtype, shape) = self.tensors[name], self.describe(name)
        head = _numbers(1, shape) + encoded(2, CODES[dtype]) + encoded(8, name)
        if isinstance(tensor, dict) and name in self.widened:
            tensor = self.read(name)
        if isinstance(tensor, dict):
            if dtype == "str":
                return head + b"".join(encoded(6, self._raw(span)) for span in tensor[6])
            raw = self._bytes(tensor)
            if raw is None and bits_of(dtype) < 8:
                raw = np.fromiter(self.integers(tensor[5]), np.uint64).astype(np.uint8)
            tensor = tensor_values(self, tensor) if raw is None else np.asarray(raw)
        if isinstance(tensor, np.ndarray):
            if tensor.nbytes <= _INLINE_BYTES:
                return head + encoded(9, tensor.tobytes())
            tensor = self.place(tensor, weights)
        place = {
            "location": Path(weights.name).name,
            "offset": tensor.offset,
            "length": tensor.bytes,
        }
        entries = (encoded(13, encoded(1, key) + encoded(2, str(x))) for key, x in place.items())
        return head + b"".join(entries) + encoded(14, 1)


def _numbers(number: int, values: Sequence[int]) -> bytes:
    return b"".join(encoded(number, int(value)) for value in values)


def bits_of(dtype: str) -> int:
    """The first number in its name, as in float8e4m3fn."""
    found = re.search(r"\d+", dtype)
    return int(found[0]) if found else 8
