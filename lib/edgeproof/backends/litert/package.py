"""Find the text model inside a .litertlm package, from the package's flatbuffer header."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import StepError, require

_HEADER_END_AT, _HEADER_AT = 24, 32
_TFLITE_SECTION = 3
_TEXT_MODEL = "tf_lite_prefill_decode"


def text_model_span(data: np.ndarray, path: Path) -> range:
    """Where the .tflite with the prefill and decode signatures lies."""
    try:
        if bytes(data[:8]) != b"LITERTLM":
            raise ValueError
        (end,) = struct.unpack_from("<Q", data.data, _HEADER_END_AT)
        models = dict(_models(bytes(data[_HEADER_AT : min(end, 1 << 20)])))
        if any(span.stop > len(data) for span in models.values()):
            raise ValueError
    except (ValueError, LookupError, TypeError, OverflowError, struct.error):
        raise StepError(
            f"{path} is cut short or is not a LiteRT-LM package. Export or copy it again."
        ) from None
    if not (span := models.get(_TEXT_MODEL) or models.get("")):
        found = ", ".join(models) or "no graph"
        raise StepError(
            f"{path} holds no {_TEXT_MODEL} graph (found: {found}). Give one that does."
        )
    return span


def _models(header: bytes) -> Iterator[tuple[str, range]]:
    table = require("flatbuffers.table", "litert").Table

    def field(parent: Any, number: int) -> int:
        if not (offset := parent.Offset(4 + 2 * number)):
            raise LookupError
        return int(parent.Pos + offset)

    def child(at: int) -> Any:
        return table(header, at + struct.unpack_from("<I", header, at)[0])

    def children(parent: Any, number: int) -> Iterator[Any]:
        if offset := parent.Offset(4 + 2 * number):
            start = parent.Vector(offset)
            yield from (child(start + 4 * n) for n in range(parent.VectorLen(offset)))

    for section in children(child(field(child(0), 1)), 0):
        if section.Offset(10) and header[field(section, 3)] == _TFLITE_SECTION:
            kind = b""
            for item in children(section, 0):
                if item.String(field(item, 0)) == b"model_type":
                    value = child(field(item, 2))
                    kind = value.String(field(value, 0))
            ends = (struct.unpack_from("<Q", header, field(section, n))[0] for n in (1, 2))
            yield kind.decode().lower(), range(*ends)
