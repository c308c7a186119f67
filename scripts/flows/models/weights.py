"""Safetensors weights through NumPy alone: memory-mapped, sharded, bfloat16 included."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from edgeproof.storage.safetensors import FLOAT_TYPES, StoredTensor, read_header
from edgeproof.storage.strict_json import field


class Weights:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tensors: dict[str, StoredTensor] = {}
        for file in _shards(folder):
            self._tensors.update(read_header(file))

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
        """A float32 copy of some rows."""
        stored = self._tensors[name]
        if stored.dtype not in FLOAT_TYPES:
            raise StepError(f"{stored.file}: {name} is {stored.dtype}. Give unquantized weights.")
        return stored.read(rows).astype(np.float32, copy=False)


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
