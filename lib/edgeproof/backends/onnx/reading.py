"""Describe an ONNX file by walking its protobuf and stepping over the weights.

`onnx.load` would copy every weight into memory twice, and a check host need not have it.
The field numbers are those of onnx.proto.
"""

import math
import mmap
import re
import struct
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgeproof.backends.onnx.protobuf import MALFORMED, Message, ProtobufReader
from edgeproof.errors import StepError
from edgeproof.graphs.ends import Dataflow, Node
from edgeproof.graphs.graph import NO_TENSOR, Constant, Graph, Tensor
from edgeproof.storage.files import existing_file, weight_file

MAX_SUBGRAPH_DEPTH = 32
TYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
    8: "str", 9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64",
    16: "bfloat16", 17: "float8e4m3fn", 18: "float8e4m3fnuz", 19: "float8e5m2",
    20: "float8e5m2fnuz", 21: "uint4", 22: "int4", 23: "float4e2m1", 24: "float8e8m0",
    25: "uint2", 26: "int2",
}  # fmt: skip
_RANDOM = {
    "Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
}  # fmt: skip
_DYNAMIC = {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"}
_QUANTIZED = {
    *_DYNAMIC, "DequantizeLinear", "MatMulBnb4", "MatMulInteger", "MatMulNBits", "QuantizeLinear",
}  # fmt: skip
# The inputs that hold zero points or indices: exact integers, which stand beside the weights.
_EXACT_INPUTS = {
    "DequantizeLinear": (2,), "QuantizeLinear": (2,), "MatMulInteger": (2, 3),
    "MatMulNBits": (3, 4), "GatherBlockQuantized": (1, 3), "DynamicQuantizeLSTM": (9, 11),
    "DynamicQuantizeMatMul": (3,), "MatMulIntegerToFloat": (4, 5), "QLinearMatMul": (2, 5, 7),
    "QMoE": (11, 12, 13),
}  # fmt: skip
# The inputs that hold several values in each uint8, and the attribute that gives their bits.
_PACKED_INPUTS = {
    "MatMulNBits": {1: "bits"},
    "GatherBlockQuantized": {0: "bits"},
    "MatMulBnb4": {1: "bits"},
    "MatMulNBitsMlp": {3: "bits", 6: "bits"},
    "MatMulNBitsQkv": {3: "bits", 6: "bits", 9: "bits"},
    "QMoE": {2: "expert_weight_bits", 5: "expert_weight_bits", 8: "expert_weight_bits"},
}
# Outside ONNX's own domain, these are known to hold one value in each byte.
_UNPACKED = re.compile(
    "QLinear|QOrdered|QGemm|QAttention|QEmbed|DynamicQuantize|(De)?[Qq]uantizeLinear|MulInteger"
    "|MatMulInteger|NhwcMaxPool|GroupQueryAttention"
)
_FEWEST_PACKED = 64  # bytes; fewer are settings

_Operator = tuple[Node, dict[str, Message]]  # with its attributes by name


class _Scanner(ProtobufReader):
    """Gathers the stored tensors and the operators, wherever they are."""

    def __init__(self, data: Any, name: str) -> None:
        super().__init__(data)
        self._name = name
        self.stored: list[tuple[str, Constant]] = []
        self.operators: list[_Operator] = []
        self.domains: set[str] = set()
        self.locations: set[str] = set()
        self.foreign: list[Node] = []  # of another domain than ONNX's own

    def scan(self, graph: Message, nodes: list[range], depth: int = 0) -> None:
        if depth > MAX_SUBGRAPH_DEPTH:
            raise ValueError(f"its subgraphs are nested deeper than {MAX_SUBGRAPH_DEPTH}")
        self._scan_tensors(graph[5], graph[15])
        for node in self.messages(nodes):
            inputs, outputs = ([self.text([span]) for span in node[side]] for side in (1, 2))
            attributes = self.scan_attributes(node[5], depth, "".join(outputs[:1]))
            self.operators.append((Node(self.text(node[4]), inputs, outputs), attributes))
            self.domains.add(self.text(node[7]) or "ai.onnx")
            if self.text(node[7]) not in ("", "ai.onnx"):
                self.foreign.append(self.operators[-1][0])
            if self.text(node[4]) == "EPContext" and self.numbers(attributes, "embed_mode") == [0]:
                compiled = attributes.get("ep_cache_context", {4: []})[4]  # only a main one has it
                self.locations.update(filter(None, [file := self.text(compiled)]))
                if file.endswith(".xml"):  # OpenVINO's own format, whose weights lie beside it
                    self.locations.add(file.removesuffix("xml") + "bin")

    def scan_attributes(self, spans: list[range], depth: int, name: str = "") -> dict[str, Message]:
        attributes = {}
        for attribute in self.messages(spans):
            attributes[self.text(attribute[1])] = attribute
            self._scan_tensors(attribute[5] + attribute[10], attribute[22] + attribute[23], name)
            for subgraph in self.messages(attribute[6], attribute[11]):
                self.scan(subgraph, subgraph[1], depth + 1)
        return attributes

    def _scan_tensors(self, dense: list[range], sparse: list[range], name: str = "") -> None:
        parts = [span for tensor in self.messages(sparse) for span in tensor[1] + tensor[2]]
        for tensor in self.messages(dense, parts):
            shape = tuple(self.integers(tensor[1]))
            if len(shape) > 64:
                raise ValueError("a tensor has over 64 axes")
            raw = tensor[9] + tensor[4] + tensor[10]
            spans = [span for span in raw + tensor[5] if isinstance(span, range)]
            file, span = self._name, spans[0] if spans else range(0)
            if external := tensor[14] == [1]:
                place = {self.text(e[1]): self.text(e[2]) for e in self.messages(tensor[13])}
                self.locations.add(file := place["location"])
                start = int(place.get("offset") or 0)
                span = range(start, start + int(place.get("length") or 1 << 62))
            constant = Constant(file, span, _type_name(tensor[2]), shape, not (raw or external))
            own = name or self.text(tensor[8])
            self.stored.append((own, replace(constant, name=own)))

    def numbers(self, attributes: dict[str, Message], name: str) -> list[int]:
        found = attributes.get(name, defaultdict(list))
        return [n - (1 << 64) * (n >> 63) for n in self.integers(found[3] + found[8])]

    def dataflow(self) -> Dataflow:
        stored, nodes = dict(self.stored), []
        for node, attributes in self.operators:
            if node.operator in _DYNAMIC:
                node = replace(node, step=math.nan)
            elif node.operator in ("QuantizeLinear", "DequantizeLinear"):
                node = replace(node, step=self._scalar(stored.get(str(node.inputs[1]))))
            elif node.operator == "Transpose":
                node = replace(node, permutation=self.numbers(attributes, "perm"))
            elif node.operator == "ZipMap":
                texts = attributes.get("classlabels_strings", {9: []})[9]
                labels = self.numbers(attributes, "classlabels_int64s")
                node = replace(node, keys=(*labels, *(self.text([span]) for span in texts)))
            nodes += [node] if node.operator != "Constant" else []
        return Dataflow(nodes)

    def _scalar(self, scale: Constant | None) -> float:
        if scale and (scale.file, scale.dtype, len(scale.span)) == (self._name, "float32", 4):
            return abs(struct.unpack_from("<f", self.data, scale.span.start)[0])
        return 0.0

    def weights(self) -> tuple[dict[str, int], tuple[Constant, ...]]:
        """The count of values by type, and the constants, as their operators read them."""
        stored = dict(self.stored)
        exact: set[Any] = set()
        packed: dict[Any, str] = {}
        quantizers = {}
        for node, attributes in self.operators:
            slots = _EXACT_INPUTS.get(node.operator, ())
            exact.update(name for slot, name in enumerate(node.inputs) if slot in slots)
            for slot, key in _PACKED_INPUTS.get(node.operator, {}).items():
                if slot < len(node.inputs):
                    packed[node.inputs[slot]] = self._packed_type(node, attributes, slot, key)
            if node.operator == "QuantizeLinear" and (scale := stored.get(str(node.inputs[1]))):
                axis, block = (self.numbers(attributes, key) for key in ("axis", "block_size"))
                quantizers[node.inputs[0]] = scale, [*axis, 1][0], [*block, 0][0]
        counts: Counter[str] = Counter()
        constants = []
        for name, constant in self.stored:
            count = math.prod(constant.shape)
            if constant.dtype == "uint8" and packed.get(name, "uint8") != "uint8":
                count *= 4 if packed[name] == "uint2" else 2
                shape = constant.shape if len(constant.shape) > 1 else (1, *constant.shape)
                constant = replace(constant, dtype=packed[name], shape=shape)
            counts[constant.dtype] += count
            if name not in exact and count > 1:
                constants.append(replace(constant, quantizer=quantizers.get(name)))
        return dict(counts), tuple(constants)

    def _packed_type(self, node: Node, attributes: dict[str, Message], slot: int, key: str) -> str:
        if node.operator == "MatMulBnb4":  # NF4's codes are in the order of their values
            return "uint4" if self.numbers(attributes, "quant_type") == [1] else "float4bnb"
        own = self.numbers(attributes, f"fc{(slot + 1) // 3}_{key}")  # of one of QMoE's matrices
        bits = [*filter(None, own), *self.numbers(attributes, key), 4][0]
        kind = self.text(attributes.get("quant_type", {4: []})[4]) or "int"
        if bits not in (2, 4, 8) or kind != "int":
            raise _unknown_packing(self._name, f"{node.operator} ({bits} bits, {kind})")
        return f"uint{bits}"

    def refuse_unknown_packing(self, functions: set[str]) -> None:
        """Bytes that we took for 8-bit values could earn a coarser graph a pass as int8."""
        stored = dict(self.stored)
        for node in self.foreign:
            if node.operator in {*_PACKED_INPUTS, *functions} or _UNPACKED.match(node.operator):
                continue
            for held in filter(None, (stored.get(str(name)) for name in node.inputs)):
                if held.dtype in ("uint8", "int8") and math.prod(held.shape) >= _FEWEST_PACKED:
                    raise _unknown_packing(self._name, node.operator)

    def rounds_to(self) -> frozenset[str]:
        casts = (self.numbers(found, "to") for n, found in self.operators if n.operator == "Cast")
        halves = {_type_name(codes) for codes in casts} & {"float16", "bfloat16"}
        quantized = any(node.operator in _QUANTIZED for node, _ in self.operators)
        return frozenset(halves | ({"int8"} if quantized else set()))

    def tensors(self, values: list[range], defaults: set[str] | None) -> dict[str, Tensor]:
        """Inputs have `defaults`. An optional one is fed as the tensor that it holds, or not."""
        described = {}
        for value in self.messages(values):
            name = self.text(value[1])
            dtype, shape = NO_TENSOR, None
            kinds = list(self.messages(value[2]))
            held = [
                t for kind in kinds for o in self.messages(kind[9]) for t in self.messages(o[1])
            ]
            for kind in held if held and defaults is not None else kinds:
                for tensor in self.messages(kind[1]):
                    dtype = _type_name(tensor[1])
                    for axes in self.messages(tensor[2]):
                        shape = tuple(self._size(axis) for axis in self.messages(axes[1]))
            described[name] = Tensor(
                dtype, shape, optional=defaults is not None and (name in defaults or bool(held))
            )
        return described

    def _size(self, axis: Message) -> int | str:
        fixed = axis[1] and axis[1][-1] < 1 << 63  # some exporters write -1 for "any"
        return int(axis[1][-1]) if fixed else self.text(axis[2]) or "?"


def _unknown_packing(file: str, operator: str) -> StepError:
    return StepError(
        f"{file} holds the weights of {operator} in a packed form that edgeproof does not know, so "
        "their rounding cannot be judged. Quantize with MatMulNBits, or with DequantizeLinear."
    )


def _type_name(codes: list[int]) -> str:
    return TYPES.get(codes[-1], f"onnx type {codes[-1]}") if codes else "unknown"


def parse_onnx(data: Any, path: Path) -> Graph:
    reader = _Scanner(data, path.name)
    try:
        model = reader.message(range(len(data)))
        (graph,) = reader.messages(model[7])
        reader.scan(graph, graph[1])
        flow = reader.dataflow()
        for function in reader.messages(model[25]):
            reader.scan(defaultdict(list), function[7])
            reader.scan_attributes(function[11], 0)
        reader.refuse_unknown_packing({reader.text(f[1]) for f in reader.messages(model[25])})
        defaults = {reader.text(tensor[8]) for tensor in reader.messages(graph[5])}
        inputs, outputs = reader.tensors(graph[11], defaults), reader.tensors(graph[12], None)
        opset = {reader.text(o[1]) or "ai.onnx": int(o[2][-1]) for o in reader.messages(model[8])}
        (weights, constants), rounds_to = reader.weights(), reader.rounds_to()
    except MALFORMED as error:
        cause = f" ({error})" if type(error) is ValueError and "unpack" not in str(error) else ""
        raise StepError(
            f"{path} is cut short or is not an ONNX graph{cause}. Export or copy it again."
        ) from None
    remedy = f"{path.name} keeps its weights or its compiled form in it: copy it beside the graph."
    external = [
        existing_file(weight_file(path, location), remedy) for location in sorted(reader.locations)
    ]
    operators = Counter(node.operator for node, _ in reader.operators)
    return Graph(
        path,
        "onnx",
        {name: flow.input(name, tensor) for name, tensor in inputs.items()},
        {name: flow.output(name, tensor) for name, tensor in outputs.items()},
        weights,
        dict(operators),
        tuple(external),
        opset,
        domains=tuple(sorted(reader.domains)),
        rounds_to=rounds_to,
        quantizes_activations=flow.quantizes_activations,
        may_draw_random_numbers=not _RANDOM.isdisjoint(operators),
        is_compiled="EPContext" in operators,
        constants=constants,
    )


def read_onnx(path: Path) -> Graph:
    if not existing_file(path).stat().st_size:  # which cannot be mapped
        raise StepError(f"{path} is empty. Export or copy it again.")
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return parse_onnx(data, path)
