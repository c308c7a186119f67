"""Safetensors weights through NumPy alone: memory-mapped, sharded, bfloat16 included."""

import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from edgeproof.storage.safetensors import FLOAT_TYPES, StoredTensor, read_header
from edgeproof.storage.strict_json import field

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_BLOCK_VALUES = 1 << 20
_HEAD, _TABLE = "lm_head.weight", "embed_tokens.weight"


class Weights:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tensors: dict[str, StoredTensor] = {}
        for file in shards(folder):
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


class DecoderWeights:
    """A language model's weights by their names in its decoder, whatever model wraps that."""

    def __init__(self, folder: Path) -> None:
        self._weights = weights = Weights(folder)
        table = weights.find(f"language_model.{_TABLE}", _TABLE) or _TABLE
        self._prefix, self.has_head = table.removesuffix(_TABLE), bool(weights.find(_HEAD))
        self._head = weights.find(_HEAD) or table

    def _stored_as(self, name: str) -> str:
        return self._head if name == _HEAD else self._prefix + name

    def refuse_unless(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        folder = self._weights.folder
        if missing := [n for n in map(self._stored_as, shapes) if n not in self._weights.names]:
            raise StepError(
                f"{folder} lacks {len(missing)} weights of the model in its config.json, such as "
                f"{missing[0]}. Give a whole checkpoint."
            )
        for name, shape in {
            **shapes,
            **({_HEAD: shapes[_TABLE]} if _TABLE in shapes else {}),
        }.items():
            if self.shape(name) != shape:
                raise StepError(
                    f"{folder}: {self._stored_as(name)} has the shape {list(self.shape(name))}, "
                    f"where config.json calls for {list(shape)}. Give the checkpoint's own config."
                )

    def shape(self, name: str) -> tuple[int, ...]:
        return self._weights.shape(self._stored_as(name))

    def read(self, name: str, rows: Any = slice(None)) -> np.ndarray:
        return self._weights.read(self._stored_as(name), rows)

    def blocks(self, name: str, rows: range | None = None) -> Iterator[np.ndarray]:
        """A few rows at a time."""
        count, *others = self.shape(name)
        rows, size = rows or range(count), max(_BLOCK_VALUES // max(math.prod(others), 1), 1)
        for start in rows[::size]:
            yield self.read(name, slice(start, min(start + size, rows.stop)))


def shards(folder: Path) -> list[Path]:
    """The files that transformers would load, so that a stray one cannot stand in for them."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    files = sorted(set(folder.glob("*.safetensors")) - {folder / ADAPTER_WEIGHTS})
    if single in files:
        return [single]
    if index.is_file():
        listed = field(strict_json.read(index), "weight_map", dict, index).values()
        return [file for file in files if file.name in listed]
    return files
