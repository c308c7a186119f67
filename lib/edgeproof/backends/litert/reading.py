"""Describe a LiteRT file through its flatbuffer, in Python, where a bad file cannot segfault."""

import math
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgeproof.backends.litert.package import text_model_span
from edgeproof.errors import StepError, require
from edgeproof.graphs.ends import Dataflow, Node
from edgeproof.graphs.graph import DECODE_ADVICE, Constant, Graph, Tensor
from edgeproof.storage.files import existing_file, weight_file

DEFAULT_SIGNATURE = "serving_default"
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
_WITH_WEIGHTS = {
    *_CONVOLUTIONS, "FULLY_CONNECTED", "BATCH_MATMUL", "CONV_3D", "DEQUANTIZE", "GATHER",
    "EMBEDDING_LOOKUP",
}  # fmt: skip
_RANDOM = {
    "MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "RANDOM_UNIFORM_INT",
    "STABLEHLO_RNG_BIT_GENERATOR", "CUSTOM",
}  # fmt: skip
# Where a name is not simply ONNX's in capitals.
_AS_IN_ONNX = {
    **dict.fromkeys(_CONVOLUTIONS, "ConvChannelsLast"), "DEQUANTIZE": "DequantizeLinear",
    "EXPAND_DIMS": "Unsqueeze", "L2_NORMALIZATION": "LpNormalization", "LOGISTIC": "Sigmoid",
    "QUANTIZE": "QuantizeLinear", "RESIZE_BILINEAR": "Resize", "RESIZE_NEAREST_NEIGHBOR": "Resize",
    "TOPK_V2": "TopK",
}  # fmt: skip


class _Operator(NamedTuple):
    name: str
    inputs: list[int]
    outputs: list[int]


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


def _items(table: Any, vector: str) -> list[Any]:
    return [getattr(table, vector)(i) for i in range(getattr(table, f"{vector}Length")())]


@contextmanager
def _opened(path: Path) -> Iterator["_File"]:
    schema = require("ai_edge_litert.schema_py_generated", "litert")
    try:
        data = np.memmap(existing_file(path), np.uint8, mode="r")
        section = text_model_span(data, path) if path.suffix.lower() == ".litertlm" else None
        yield _File(schema, data, section, path)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, struct.error):
        raise StepError(
            f"{path} is cut short or is not a LiteRT graph. Export or copy it again."
        ) from None


def read_tflite(path: Path, signature: str | None = None) -> Graph:
    with _opened(path) as file:
        return file.describe(signature)


def read_signatures(path: Path) -> dict[str, tuple[dict[str, Tensor], ...]]:
    """The inputs and the outputs of each, without a walk through its operators."""
    with _opened(path) as file:
        return file.signatures()


def read_updates(path: Path, signature: str) -> set[tuple[str, str]]:
    """Each input that is read only to have a slice replaced, with the output that it becomes."""
    with _opened(path) as file:
        return file.updates(signature)


class _File:
    def __init__(self, schema: Any, data: np.ndarray, section: range | None, path: Path) -> None:
        self._data, self._section, self._path = data, section, path
        own = data[section.start : section.stop] if section else data
        if bytes(own[4:8]) != b"TFL3":
            raise ValueError
        self._model = schema.Model.GetRootAs(own.data)
        self._types = {code: name.lower() for code, name in _names(schema.TensorType).items()}
        builtins = _names(schema.BuiltinOperator)
        self._operator_names = [
            builtins.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "?")
            for code in _items(self._model, "OperatorCodes")
        ]

    @cached_property
    def _spans(self) -> list[range]:
        return [self._span(buffer) for buffer in _items(self._model, "Buffers")]

    def _span(self, buffer: Any) -> range:
        start, size = buffer.Offset() + (self._section or range(0)).start, buffer.Size()
        if buffer.DataLength():  # NumPy raises if the file ends before it
            start = buffer.DataAsNumpy().ctypes.data - self._data.ctypes.data
            size = buffer.DataLength()
        if start + size > len(self._data):
            raise ValueError
        return range(start, start + size)

    @cached_property
    def _external(self) -> dict[int, tuple[str, range]]:
        """By its id, the file and the place of each buffer that the runtime loads from outside."""
        groups = [(g.Name() or b"").decode() for g in _items(self._model, "ExternalBufferGroups")]
        found = {}
        for buffer in _items(self._model, "ExternalBuffers"):
            name, end = groups[buffer.Group()], buffer.Offset() + buffer.Length()
            file = existing_file(weight_file(self._path, name), f"Copy it with {self._path}.")
            if end > file.stat().st_size:
                raise StepError(f"{file} is cut short. Export or copy it again, with its graph.")
            found[buffer.Id()] = name, range(buffer.Offset(), end)
        return found

    def _stored_in(self, tensor: Any) -> tuple[str, range]:
        if external := tensor.ExternalBuffer():
            return self._external[external]
        return self._path.name, self._spans[tensor.Buffer()]

    def signatures(self) -> dict[str, tuple[dict[str, Tensor], ...]]:
        def side(signature: Any, name: str) -> dict[str, Tensor]:
            tensor = self._model.Subgraphs(signature.SubgraphIndex()).Tensors
            ends = _items(signature, name)
            return {end.Name().decode(): self._tensor(tensor(end.TensorIndex())) for end in ends}

        found = _items(self._model, "SignatureDefs")
        return {s.SignatureKey().decode(): (side(s, "Inputs"), side(s, "Outputs")) for s in found}

    def updates(self, key: str) -> set[tuple[str, str]]:
        signatures = _items(self._model, "SignatureDefs")
        signature = next(s for s in signatures if s.SignatureKey().decode() == key)
        subgraph = self._model.Subgraphs(signature.SubgraphIndex())
        operators = list(map(self._operator, _items(subgraph, "Operators")))
        inputs, outputs = (_ends(signature, subgraph, side) for side in ("Inputs", "Outputs"))
        reads = Counter(index for operator in operators for index in operator.inputs)
        reads.update(outputs.values())
        updated = {
            operator.inputs[0]: operator.outputs[0]
            for operator in operators
            if operator.name == "DYNAMIC_UPDATE_SLICE" and reads[operator.inputs[0]] == 1
        }
        return {
            (before, after)
            for before, index in inputs.items()
            for after in outputs
            if updated.get(index) == outputs[after]
        }

    def describe(self, wanted: str | None) -> Graph:
        signatures = {s.SignatureKey().decode(): s for s in _items(self._model, "SignatureDefs")}
        key = _signature(list(signatures), self._path, wanted)
        signature = signatures.get(key or "")
        subgraph = self._model.Subgraphs(signature.SubgraphIndex() if signature else 0)
        tensors = _items(subgraph, "Tensors")
        operators = list(map(self._operator, _items(subgraph, "Operators")))
        flow = Dataflow([self._node(tensors, *operator) for operator in operators])
        inputs, outputs = (_ends(signature, subgraph, side) for side in ("Inputs", "Outputs"))
        counts = Counter(operator.name for operator in operators)
        has_variables = any(tensor.IsVariable() for tensor in tensors)
        return Graph(
            self._path,
            "tflite",
            {name: flow.input(n, self._tensor(tensors[n])) for name, n in inputs.items()},
            {name: flow.output(n, self._tensor(tensors[n])) for name, n in outputs.items()},
            self._count_weights(tensors, operators),
            dict(counts),
            tuple(sorted({self._path.parent / name for name, _ in self._external.values()})),
            domains=("tflite",),
            signature=key,
            other_signatures=tuple(name for name in signatures if name != key),
            stateful=has_variables or "VAR_HANDLE" in self._operator_names,
            rounds_to=frozenset({"int8"} if "QUANTIZE" in counts else ()),
            quantizes_activations=flow.quantizes_activations,
            may_draw_random_numbers=not _RANDOM.isdisjoint(counts),
            widens_weights="DEQUANTIZE" in counts,
            section=self._section,
            constants=tuple({(c.file, c.span): c for c in self._constants()}.values()),
        )

    def _operator(self, stored: Any) -> _Operator:
        name = self._operator_names[stored.OpcodeIndex()]
        return _Operator(name, _items(stored, "Inputs"), _items(stored, "Outputs"))

    def _count_weights(self, tensors: list[Any], operators: list[_Operator]) -> dict[str, int]:
        """By type. Masks and shapes are constants, but no weights."""
        by_place: dict[tuple[str, range], Any] = {}  # tensors can share a buffer
        for operator in operators:
            if operator.name in _WITH_WEIGHTS:
                inputs = (tensors[n] for n in operator.inputs if n >= 0)
                by_place |= {self._stored_in(tensor): tensor for tensor in inputs}
        counts: Counter[str] = Counter()
        for (_, span), tensor in by_place.items():
            if span:
                counts[self._types[tensor.Type()]] += math.prod(_items(tensor, "Shape"))
        return dict(counts)

    def _tensor(self, stored: Any) -> Tensor:
        sizes = _items(stored, "ShapeSignature") or _items(stored, "Shape")
        scales = stored.Quantization()
        quantized = scales and scales.ScaleLength() == 1
        return Tensor(
            self._types[stored.Type()],
            tuple("?" if n < 0 else n for n in sizes),
            (scales.Scale(0), scales.ZeroPoint(0)) if quantized else None,
        )

    def _node(self, tensors: list[Any], name: str, inputs: list[int], outputs: list[int]) -> Node:
        step, permutation = 0.0, []
        if name in ("QUANTIZE", "DEQUANTIZE"):
            quantized = self._tensor(tensors[outputs[0] if name == "QUANTIZE" else inputs[0]])
            step = quantized.quantization[0] if quantized.quantization else 0.0
        elif name in ("FULLY_CONNECTED", *_CONVOLUTIONS):  # these quantize floats as they come
            types = [self._types[tensors[index].Type()] for index in inputs[:2]]
            step = math.nan if types in (["float32", "int8"], ["float32", "int4"]) else 0.0
        elif name == "TRANSPOSE":
            span = self._spans[tensors[inputs[1]].Buffer()][:256]
            permutation = np.frombuffer(self._data[span.start : span.stop], "<i4").tolist()
        return Node(
            _AS_IN_ONNX.get(name, name.title().replace("_", "")), inputs, outputs, step, permutation
        )

    def _constants(self) -> Iterator[Constant]:
        """Of every subgraph, as one may call another. An integer with no scale is exact."""
        for subgraph in _items(self._model, "Subgraphs"):
            for stored in _items(subgraph, "Tensors"):
                file, span = self._stored_in(stored)
                if span:
                    dtype, scales = self._types[stored.Type()], stored.Quantization()
                    scaled = scales and (scales.ScaleLength() or scales.DetailsType())
                    if scaled or "float" in dtype:
                        name = (stored.Name() or b"").decode(errors="replace")
                        yield Constant(file, span, dtype, tuple(_items(stored, "Shape")), name=name)


def _ends(signature: Any, subgraph: Any, side: str) -> dict[str, int]:
    """The number of each input's or output's tensor, by the name that a caller gives it."""
    if signature:
        return {end.Name().decode(): end.TensorIndex() for end in _items(signature, side)}
    return {subgraph.Tensors(n).Name().decode(): n for n in _items(subgraph, side)}


def _signature(found: list[str], path: Path, wanted: str | None) -> str | None:
    if wanted is None and len(found) < 2:
        return next(iter(found), None)
    if (wanted or DEFAULT_SIGNATURE) not in found:
        cached = "decode" in found and any(name.startswith("prefill") for name in found)
        raise StepError(
            f"{path} has no signature {wanted or DEFAULT_SIGNATURE!r} (found: "
            f"{', '.join(found) or 'none'}). Choose one with --signature."
            + (f" {DECODE_ADVICE}" if cached else "")
        )
    return wanted or DEFAULT_SIGNATURE
