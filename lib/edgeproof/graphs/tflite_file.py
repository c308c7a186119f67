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

    weights: dict[int, tuple[str, int]] = {}  # by buffer, as tensors can share one
    for index in range(subgraph.TensorsLength()):
        stored = subgraph.Tensors(index)
        buffer = model.Buffers(stored.Buffer())
        if buffer.Offset() + buffer.Size() > size:
            raise ValueError
        if buffer.DataLength():
            buffer.Data(buffer.DataLength() - 1)  # raises if the file ends before it
        if buffer.DataLength() or buffer.Size():
            count = math.prod(stored.Shape(i) for i in range(stored.ShapeLength()))
            weights[stored.Buffer()] = types[stored.Type()], count
    totals: Counter[str] = Counter()
    for dtype, count in weights.values():
        totals[dtype] += count

    builtins = _names(schema.BuiltinOperator)
    used = Counter(subgraph.Operators(i).OpcodeIndex() for i in range(subgraph.OperatorsLength()))
    operators: Counter[str] = Counter()
    for index, count in used.items():
        code = model.OperatorCodes(index)
        operators[builtins.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "?")] += count
    key = signature.SignatureKey().decode() if signature else None
    return Graph(
        path, "tflite", side("Inputs"), side("Outputs"), dict(totals), dict(operators),
        signature=key,
    )  # fmt: skip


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
