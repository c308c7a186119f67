"""One description for an ONNX or a LiteRT file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_PRECISION_OF_TYPE = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "fp16",
    "int8": "int8",
    "uint8": "int8",
    "int4": "int8",
    "uint4": "int8",
}


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int | str, ...] | None  # a name stands for a dynamic size; None for any rank
    quantization: tuple[float, int] | None = None  # scale and zero point
    optional: bool = False


@dataclass(frozen=True)
class Graph:
    path: Path
    format: str  # "onnx" or "tflite"
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    weights: Mapping[str, int]  # the number of stored values of each type
    operators: Mapping[str, int]
    external_files: tuple[Path, ...] = ()
    opset: Mapping[str, int] = field(default_factory=dict)
    signature: str | None = None

    @property
    def files(self) -> tuple[Path, ...]:
        return self.path, *self.external_files

    def share(self, precision: str) -> float:
        """The share of the weights that the file stores at `precision`."""
        known = {t: count for t, count in self.weights.items() if t in _PRECISION_OF_TYPE}
        held = sum(count for t, count in known.items() if _PRECISION_OF_TYPE[t] == precision)
        return held / max(sum(known.values()), 1)

    @property
    def precision(self) -> str:
        """The lowest precision that holds a real part of the weights."""
        return next((p for p in ("int8", "fp16") if self.share(p) > 0.05), "fp32")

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
