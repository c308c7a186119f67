"""Describe an ONNX file by walking its protobuf and stepping over the weights.

`onnx.load` would copy every weight into memory twice, and a check host need not have it.
The field numbers are those of onnx.proto.
"""

import math
import mmap
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError
from edgeproof.files import existing_file, inside
from edgeproof.graphs.info import Graph, Tensor

MAX_SUBGRAPH_DEPTH = 32
_TYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
    8: "str", 9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64",
    16: "bfloat16", 21: "uint4", 22: "int4",
}  # fmt: skip
_Message = dict[int, list[Any]]  # field number -> integers, or byte ranges of the file


class ProtobufReader:
    def __init__(self, data: Any) -> None:
        self.data = data
        self.weights: Counter[str] = Counter()
        self.operators: Counter[str] = Counter()
        self.locations: set[str] = set()

    def varint(self, at: int) -> tuple[int, int]:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.data[at]
            at += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value, at
        raise ValueError("a number is too long")

    def message(self, span: range) -> _Message:
        fields: _Message = defaultdict(list)
        at = span.start
        while at < span.stop:
            tag, at = self.varint(at)
            if tag & 7 == 0:
                value, at = self.varint(at)
                fields[tag >> 3].append(value)
            elif tag & 7 == 2:
                size, at = self.varint(at)
                fields[tag >> 3].append(range(at, at + size))
                at += size
            else:
                at += {1: 8, 5: 4}[tag & 7]
        if at != span.stop:
            raise ValueError("a field runs past the end")
        return fields

    def messages(self, *groups: list[range]) -> Iterator[_Message]:
        return (self.message(span) for group in groups for span in group)

    def text(self, spans: list[range]) -> str:
        return self.data[spans[-1].start : spans[-1].stop].decode() if spans else ""

    def integers(self, items: list[int | range]) -> Iterator[int]:
        for item in items:
            if isinstance(item, int):
                yield item
                continue
            at = item.start
            while at < item.stop:
                value, at = self.varint(at)
                yield value

    def scan(self, graph: _Message, nodes: list[range], depth: int = 0) -> None:
        """Count weights and operators, and note every external file, wherever it is named."""
        if depth > MAX_SUBGRAPH_DEPTH:
            raise ValueError(f"its subgraphs are nested deeper than {MAX_SUBGRAPH_DEPTH}")
        self.scan_tensors(graph[5], sparse=graph[15])
        for node in self.messages(nodes):
            self.operators[self.text(node[4])] += 1
            self.scan_attributes(node[5], depth)

    def scan_attributes(self, attributes: list[range], depth: int) -> None:
        for attribute in self.messages(attributes):
            self.scan_tensors(attribute[5] + attribute[10], sparse=attribute[22] + attribute[23])
            for subgraph in self.messages(attribute[6], attribute[11]):
                self.scan(subgraph, subgraph[1], depth + 1)

    def scan_tensors(self, dense: list[range], sparse: list[range]) -> None:
        parts = [span for tensor in self.messages(sparse) for span in tensor[1] + tensor[2]]
        for tensor in self.messages(dense, parts):
            sizes = list(self.integers(tensor[1]))
            if len(sizes) > 64:
                raise ValueError("a tensor has over 64 axes")
            self.weights[_type_name(tensor[2])] += math.prod(sizes)
            for entry in self.messages(tensor[13]):
                if self.text(entry[1]) == "location" and tensor[14] == [1]:
                    self.locations.add(self.text(entry[2]))

    def tensors(self, values: list[range], defaults: set[str]) -> dict[str, Tensor]:
        described = {}
        for value in self.messages(values):
            name = self.text(value[1])
            dtype, shape = "not a tensor", None
            for kind in self.messages(value[2]):
                for tensor in self.messages(kind[1]):
                    dtype = _type_name(tensor[1])
                    for axes in self.messages(tensor[2]):
                        shape = tuple(self.size(axis) for axis in self.messages(axes[1]))
            described[name] = Tensor(dtype, shape, optional=name in defaults)
        return described

    def size(self, axis: _Message) -> int | str:
        fixed = axis[1] and axis[1][-1] < 1 << 63  # some exporters write -1 for "any"
        return int(axis[1][-1]) if fixed else self.text(axis[2]) or "?"


def _type_name(codes: list[int]) -> str:
    return _TYPES.get(codes[-1], f"onnx type {codes[-1]}") if codes else "unknown"


def parse_onnx(data: Any, path: Path) -> Graph:
    reader = ProtobufReader(data)
    try:
        model = reader.message(range(len(data)))
        (graph,) = reader.messages(model[7])
        reader.scan(graph, graph[1])
        for function in reader.messages(model[25]):
            reader.scan(defaultdict(list), function[7])
            reader.scan_attributes(function[11], 0)
        defaults = {reader.text(tensor[8]) for tensor in reader.messages(graph[5])}
        inputs, outputs = reader.tensors(graph[11], defaults), reader.tensors(graph[12], set())
        opset = {reader.text(o[1]) or "ai.onnx": int(o[2][-1]) for o in reader.messages(model[8])}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f" ({error})" if type(error) is ValueError and "unpack" not in str(error) else ""
        raise StepError(
            f"{path} is cut short or is not an ONNX graph{cause}. Export or copy it again."
        ) from None
    remedy = f"{path.name} keeps weights in it: copy it beside the graph."
    external = [
        existing_file(inside(path.parent, location, path), remedy)
        for location in sorted(reader.locations)
    ]
    weights, operators = dict(reader.weights), dict(reader.operators)
    return Graph(path, "onnx", inputs, outputs, weights, operators, tuple(external), opset)


def read_onnx(path: Path) -> Graph:
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return parse_onnx(data, path)
