"""A .safetensors file through NumPy alone, whose own library cannot give NumPy a bfloat16."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import from_bfloat16
from edgeproof.storage.files import atomic_file

_MAX_HEADER_BYTES = 100 << 20
FLOAT_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
TYPES = {
    **FLOAT_TYPES,
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    "BOOL": "?",
}

_FEWEST_TO_MAP = 1 << 14  # values; fewer are read sooner than mapped


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    bytes: int

    def read(self, rows: Any = ...) -> np.ndarray:
        """A copy of some rows. The file is unmapped again, so that memory stays flat."""
        count = math.prod(self.shape)
        if count < _FEWEST_TO_MAP:
            mapped = np.fromfile(self.file, TYPES[self.dtype], count, offset=self.offset)
        else:
            mapped = np.memmap(self.file, TYPES[self.dtype], "r", self.offset, count)
        values = mapped.reshape(self.shape)[rows]
        return from_bfloat16(values) if self.dtype == "BF16" else np.array(values)


def write(
    file: Path,
    shapes: Mapping[str, tuple[int, ...]],
    values: Callable[[str], np.ndarray],
    metadata: Mapping[str, str],
) -> None:
    """In float32, with one tensor in memory at a time."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name, shape in shapes.items():
        offsets = end, (end := end + 4 * math.prod(shape))
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with atomic_file(file) as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name in shapes:
            stream.write(np.ascontiguousarray(values(name), "<f4").reshape(-1).data)


def _broken(file: Path) -> StepError:
    return StepError(
        f"{file} is cut short or is not a safetensors file. Copy or download it again."
    )


def _parsed_header(file: Path) -> tuple[Any, int]:
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if not 0 < length <= min(file.stat().st_size - 8, _MAX_HEADER_BYTES):
            raise _broken(file)
        return strict_json.parse(stream.read(length), file), length


def read_metadata(file: Path) -> dict[str, str]:
    return dict(_parsed_header(file)[0].get("__metadata__", {}))


def read_header(file: Path) -> dict[str, StoredTensor]:
    size, broken, (header, length) = file.stat().st_size, _broken(file), _parsed_header(file)
    tensors = {}
    try:
        for name, entry in header.items():
            if name == "__metadata__":
                continue
            (start, end), dtype, shape = entry["data_offsets"], entry["dtype"], entry["shape"]
            width = np.dtype(TYPES[dtype]).itemsize if dtype in TYPES else None
            if not 0 <= start <= end <= size - 8 - length:
                raise broken
            if width and end - start != width * math.prod(map(int, shape)):
                raise broken
            tensors[name] = StoredTensor(file, dtype, tuple(shape), 8 + length + start, end - start)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise broken from None
    return tensors
