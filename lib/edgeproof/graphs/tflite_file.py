"""Describe a LiteRT file through its flatbuffer, in Python, where a bad file cannot segfault."""

import math
import struct
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import StepError, require
from edgeproof.graphs.info import Graph, Tensor

DEFAULT_SIGNATURE = "serving_default"
_WITH_WEIGHTS = {
    "FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV",
    "DEQUANTIZE", "GATHER", "EMBEDDING_LOOKUP",
}  # fmt: skip


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


def read_tflite(path: Path, signature: str | None = None) -> Graph:
    schema = require("ai_edge_litert.schema_py_generated", "litert")
    data = np.memmap(path, np.uint8, mode="r").data
    try:
        if bytes(data[4:8]) != b"TFL3":
            raise ValueError
        return _describe(schema, schema.Model.GetRootAs(data), len(data), path, signature)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, struct.error):
        raise StepError(
            f"{path} is cut short or is not a LiteRT graph. Export or copy it again."
        ) from None


def _describe(schema: Any, model: Any, size: int, path: Path, wanted: str | None) -> Graph:
    types = {code: name.lower() for code, name in _names(schema.TensorType).items()}
    signature = _signature(model, path, wanted)
    subgraph = model.Subgraphs(signature.SubgraphIndex() if signature else 0)

    def tensor(index: int) -> Tensor:
        stored = subgraph.Tensors(index)
        sizes = [stored.Shape(i) for i in range(stored.ShapeLength())]
        declared = [stored.ShapeSignature(i) for i in range(stored.ShapeSignatureLength())]
        scales = stored.Quantization()
        quantized = scales and scales.ScaleLength() == 1
        return Tensor(
            types[stored.Type()],
            tuple("?" if n < 0 else n for n in declared or sizes),
            (scales.Scale(0), scales.ZeroPoint(0)) if quantized else None,
        )

    def side(name: str) -> dict[str, Tensor]:
        owner = signature or subgraph
        items = [getattr(owner, name)(i) for i in range(getattr(owner, f"{name}Length")())]
        if signature:
            return {item.Name().decode(): tensor(item.TensorIndex()) for item in items}
        return {subgraph.Tensors(index).Name().decode(): tensor(index) for index in items}

    for index in range(model.BuffersLength()):
        buffer = model.Buffers(index)
        if buffer.Offset() + buffer.Size() > size:
            raise ValueError
        if buffer.DataLength():
            buffer.Data(buffer.DataLength() - 1)  # raises if the file ends before it
    weights, operators = _count(schema, model, subgraph, types)
    key = signature.SignatureKey().decode() if signature else None
    return Graph(
        path, "tflite", side("Inputs"), side("Outputs"), dict(weights), dict(operators),
        signature=key,
    )  # fmt: skip


def _count(
    schema: Any, model: Any, subgraph: Any, types: dict[int, str]
) -> tuple[Counter[str], Counter[str]]:
    """The weights by type, and the operators. Masks and shapes are constants, but no weights."""
    builtins = _names(schema.BuiltinOperator)
    codes = [model.OperatorCodes(index) for index in range(model.OperatorCodesLength())]
    names = [builtins.get(max(c.BuiltinCode(), c.DeprecatedBuiltinCode()), "?") for c in codes]
    weights: Counter[str] = Counter()
    operators: Counter[str] = Counter()
    counted = set()  # buffers, as tensors can share one
    for operator in map(subgraph.Operators, range(subgraph.OperatorsLength())):
        operators[name := names[operator.OpcodeIndex()]] += 1
        inputs = map(operator.Inputs, range(operator.InputsLength()))
        for stored in (subgraph.Tensors(i) for i in inputs if i >= 0 and name in _WITH_WEIGHTS):
            buffer = model.Buffers(stored.Buffer())
            if (buffer.DataLength() or buffer.Size()) and stored.Buffer() not in counted:
                counted.add(stored.Buffer())
                sizes = map(stored.Shape, range(stored.ShapeLength()))
                weights[types[stored.Type()]] += math.prod(sizes)
    return weights, operators


def _signature(model: Any, path: Path, wanted: str | None) -> Any:
    definitions = [model.SignatureDefs(i) for i in range(model.SignatureDefsLength())]
    found = {definition.SignatureKey().decode(): definition for definition in definitions}
    if wanted is None and len(found) < 2:
        return next(iter(found.values()), None)
    if (wanted or DEFAULT_SIGNATURE) not in found:
        raise StepError(
            f"{path} has no signature {wanted or DEFAULT_SIGNATURE!r} (found: "
            f"{', '.join(found) or 'none'}). Choose one with --signature."
        )
    return found[wanted or DEFAULT_SIGNATURE]
