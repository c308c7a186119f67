"""One description for a graph file of any format."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from edgeproof.graphs.precision import PRECISIONS, TWO_BITS

DECODE_ADVICE = "This graph carries a KV cache, which `make decode-check GRAPH= MODEL=` proves."
LARGE_BYTES = 2 << 30
_LONGEST_NAME = 72
NO_TENSOR = "not a tensor"  # the type of a sequence, a map, or an optional output


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int | str, ...] | None  # a name stands for a dynamic size; None for any rank
    quantization: tuple[float, int] | None = None  # scale and zero point
    optional: bool = False
    # The rest comes from the operators beside it, named as in ONNX.
    step: float = 0.0  # to which the graph rounds it; NaN if that follows its range
    made_by: str = ""
    node: int = -1  # the outputs of one operator have the same number
    channel_axis: int | None = None
    keys: tuple[int | str, ...] = ()  # of a map, in the graph's order


@dataclass(frozen=True)
class Constant:
    """Where a stored tensor's bytes lie."""

    file: str  # relative to the graph's folder
    span: range
    dtype: str
    shape: tuple[int, ...]
    varints: bool = False  # protobuf's numbers of any length, not raw values
    quantizer: "tuple[Constant, int, int] | None" = None  # the scale, axis and block that round it
    name: str = ""


@dataclass(frozen=True)
class Graph:
    path: Path
    format: str
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    weights: Mapping[str, int]  # the number of stored values of each type
    operators: Mapping[str, int]
    external_files: tuple[Path, ...] = ()
    opset: Mapping[str, int] = field(default_factory=dict)
    domains: tuple[str, ...] = ()  # of the operators that it uses
    signature: str | None = None
    other_signatures: tuple[str, ...] = ()
    stateful: bool = False  # a run leaves something behind for the next
    rounds_to: frozenset[str] = frozenset()  # the types to which it casts or quantizes
    quantizes_activations: bool = False
    may_draw_random_numbers: bool = False
    is_compiled: bool = False  # only the provider that compiled it can load it
    widens_weights: bool = False  # its runtime keeps narrower weights in fp32
    section: range | None = None  # where in its file it lies, if that is a package
    constants: tuple[Constant, ...] = field(default=(), repr=False)  # those that were rounded

    def read_section(self) -> bytes:
        assert self.section
        with self.path.open("rb") as stream:
            stream.seek(self.section.start)
            return stream.read(len(self.section))

    @property
    def files(self) -> tuple[Path, ...]:
        return self.path, *self.external_files

    def copy_to(self, folder: Path) -> "Graph":
        copies = [folder / file.relative_to(self.path.parent) for file in self.files]
        for file, copy in zip(self.files, copies, strict=True):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        return replace(self, path=copies[0], external_files=tuple(copies[1:]))

    @property
    def outputs_given_back(self) -> list[str]:
        """Those that no operator computes, as they are inputs or constants."""
        return [name for name, tensor in self.outputs.items() if not tensor.made_by]

    @property
    def is_large(self) -> bool:
        """Whether its weights in fp32, as XNNPACK may pack them, are too many to keep in memory."""
        widened = self.weights if self.widens_weights else ["float32"]
        return 4 * sum(self.weights.get(dtype, 0) for dtype in widened) > LARGE_BYTES

    def share(self, precision: str) -> float:
        """The share of the weights that the file stores at `precision`."""
        counts = {
            name: sum(self.weights.get(dtype, 0) for dtype in entry.weight_types)
            for name, entry in PRECISIONS.items()
        }
        return counts[precision] / max(sum(counts.values()), 1)

    @property
    def has_two_bit_weights(self) -> bool:
        return any(c.dtype in TWO_BITS and len(c.shape) > 1 for c in self.constants)

    @property
    def precision(self) -> str:
        """The lowest precision that holds a real part of the weights."""
        return next((name for name in reversed(PRECISIONS) if self.share(name) > 0.05), "fp32")

    @property
    def inferred_precision(self) -> str:
        """The lowest in which it stores or computes: for a user who claims none."""
        return next(
            name
            for name, entry in reversed(PRECISIONS.items())
            if name == self.precision or self.rounds_to.intersection(entry.weight_types)
        )

    def describe(self) -> dict[str, Any]:
        def tensors(group: Mapping[str, Tensor]) -> dict[str, Any]:
            return {name: {"dtype": t.dtype, "shape": t.shape} for name, t in group.items()}

        return {
            "format": self.format,
            "opset": self.opset,
            "signature": self.signature,
            "weights": self.weights,
            "operators": self.operators,
            "inputs": tensors(self.inputs),
            "outputs": tensors(self.outputs),
        }


def shortened(name: str) -> str:
    """For a sentence. LiteRT names a tensor after every module that was fused into it."""
    return name if len(name) <= _LONGEST_NAME else f"...{name[-_LONGEST_NAME:]}"
