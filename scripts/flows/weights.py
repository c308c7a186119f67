"""Safetensors weights through NumPy alone: memory-mapped, sharded, bfloat16 included."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof import strict_json
from edgeproof.errors import StepError
from edgeproof.strict_json import field

_MAX_HEADER_BYTES = 100 << 20
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class _Stored:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int


class Weights:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tensors: dict[str, _Stored] = {}
        for file in _shards(folder):
            self._tensors.update(_read_header(file))

    @property
    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def find(self, *suffixes: str) -> str | None:
        """The shortest name that ends in one of `suffixes`, which are tried in order."""
        for suffix in suffixes:
            if found := [name for name in self._tensors if f".{name}".endswith(f".{suffix}")]:
                return min(found, key=len)
        return None

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[name].shape

    def file(self, name: str) -> Path:
        return self._tensors[name].file

    def read(self, name: str, rows: Any = slice(None)) -> np.ndarray:
        """A float32 copy of some rows. The file is unmapped again, so that memory stays flat."""
        stored = self._tensors[name]
        if stored.dtype not in _DTYPES:
            raise StepError(f"{stored.file}: {name} is {stored.dtype}. Give unquantized weights.")
        mapped = np.memmap(stored.file, _DTYPES[stored.dtype], "r", stored.offset, stored.shape)
        if stored.dtype != "BF16":
            return np.array(mapped[rows], np.float32)
        bits = np.array(mapped[rows], np.uint32)
        bits <<= 16
        return bits.view(np.float32)


def _shards(folder: Path) -> list[Path]:
    """The files that transformers would load, so that a stray one cannot stand in for them."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    files = sorted(folder.glob("*.safetensors"))
    if single in files:
        return [single]
    if index.is_file():
        listed = field(strict_json.read(index), "weight_map", dict, index).values()
        return [file for file in files if file.name in listed]
    return files


def _read_header(file: Path) -> dict[str, _Stored]:
    size = file.stat().st_size
    broken = StepError(f"{file} is cut short or is not a safetensors file. Download it again.")
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if not 0 < length <= min(size - 8, _MAX_HEADER_BYTES):
            raise broken
        header = strict_json.parse(stream.read(length), file)
    tensors = {}
    try:
        for name, entry in header.items():
            if name == "__metadata__":
                continue
            (start, end), dtype, shape = entry["data_offsets"], entry["dtype"], entry["shape"]
            width = np.dtype(_DTYPES[dtype]).itemsize if dtype in _DTYPES else None
            if not 0 <= start <= end <= size - 8 - length:
                raise broken
            if width and end - start != width * math.prod(map(int, shape)):
                raise broken
            tensors[name] = _Stored(file, dtype, tuple(shape), 8 + length + start)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise broken from None
    return tensors
