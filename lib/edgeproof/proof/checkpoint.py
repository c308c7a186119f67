"""The original weights: safetensors files, or a float graph. They are read as they are needed."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.registry import is_graph, read_graph
from edgeproof.graphs import Graph
from edgeproof.storage.safetensors import FLOAT_TYPES, StoredTensor, read_header

_OF_A_GRAPH = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_EPSILONS = (1e-5, 1e-3, 1e-4, 1e-6)  # that batch norms have, where the checkpoint does not say
_WEIGHT_NORMS = (
    ("weight_g", "weight_v"),
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
)


@dataclass(frozen=True)
class Original:
    name: str
    shape: tuple[int, ...]
    read: Callable[..., np.ndarray]  # all of it, or an index's part, in float32

    @property
    def sides(self) -> tuple[int, ...]:
        return tuple(size for size in self.shape if size != 1)

    @property
    def like(self) -> str:
        """What it has in common with the same matrix of the other layers."""
        return re.sub(r"\d+", "", self.name)


@dataclass(frozen=True)
class Gain:
    """A vector that a converter may have multiplied into a matrix."""

    name: str
    values: np.ndarray
    shift: np.ndarray | None = None  # that a batch norm adds beside it


def float_constants(graph: Graph) -> dict[str, StoredTensor]:
    return {
        c.name: StoredTensor(
            graph.path.parent / c.file, _OF_A_GRAPH[c.dtype], c.shape, c.span.start, 0
        )
        for c in graph.constants
        if c.dtype in _OF_A_GRAPH and c.span and not c.varints
    }


def _as_float32(stored: StoredTensor, index: Any = ...) -> np.ndarray:
    return stored.read(index).astype(np.float32, copy=False)


class Checkpoint:
    def __init__(self, files: Sequence[Path]) -> None:
        self.tensors: dict[str, Original] = {}
        for number, file in enumerate(files):
            tensors = float_constants(read_graph(file)) if is_graph(file) else read_header(file)
            for name, stored in tensors.items():
                if stored.dtype in FLOAT_TYPES and all(stored.shape):
                    name = f"{file.parent.name}/{name}" if name in self.tensors and number else name
                    self.tensors[name] = Original(name, stored.shape, partial(_as_float32, stored))
        self._add_normed_weights()
        self.matrices = [tensor for tensor in self.tensors.values() if len(tensor.sides) > 1]
        self._vectors: dict[int, list[Original]] = defaultdict(list)
        for tensor in self.tensors.values():
            if len(tensor.sides) < 2:
                self._vectors[max(tensor.sides, default=1)].append(tensor)
        self._gains: dict[int, list[Gain]] = {}

    def _add_normed_weights(self) -> None:
        for name in list(self.tensors):
            for length, direction in _WEIGHT_NORMS:
                module = name.removesuffix(length)
                if module != name and (other := self.tensors.get(module + direction)):
                    read = partial(_normed, self.tensors[name], other)
                    self.tensors[f"{module}weight"] = Original(f"{module}weight", other.shape, read)
                    del self.tensors[other.name]

    def vectors(self, length: int) -> list[Original]:
        return self._vectors.get(length, [])

    @property
    def vector_lengths(self) -> Iterable[int]:
        return self._vectors.keys()

    def beside(self, name: str, part: str) -> np.ndarray | None:
        """Another tensor of the same module."""
        found = self.tensors.get(".".join([*name.split(".")[:-1], part]))
        return found.read().ravel() if found else None

    def gains(self, length: int) -> list[Gain]:
        if length not in self._gains:
            self._gains[length] = [g for v in self.vectors(length) for g in self._gains_of(v)]
        return self._gains[length]

    def _gains_of(self, vector: Original) -> list[Gain]:
        values = vector.read().ravel()
        if vector.name.endswith(("bias", "running_mean")):
            return []
        if not vector.name.endswith("running_var"):
            return [Gain(vector.name, values), Gain(f"1 + {vector.name}", 1 + values)]
        weight, bias, mean, epsilon = (
            self.beside(vector.name, part) for part in ("weight", "bias", "running_mean", "eps")
        )
        found = []
        for small in _EPSILONS if epsilon is None else epsilon.tolist():
            gain = (1 if weight is None else weight) / np.sqrt(np.abs(values) + np.float32(small))
            shift = (0 if bias is None else bias) - (0 if mean is None else mean) * gain
            found.append(Gain(vector.name, gain, shift))
        return found


def _normed(length: Original, direction: Original, index: Any = ...) -> np.ndarray:
    gain, values = length.read(), direction.read()
    axes = tuple(axis for axis in range(values.ndim) if not gain.ndim or gain.shape[axis] == 1)
    return np.asarray((values * gain / np.sqrt(np.square(values).sum(axes, keepdims=True)))[index])
