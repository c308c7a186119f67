"""A quantized weight as its graph stores it, in either format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from edgeproof.errors import StepError


class NotUnderstood(StepError):
    """The graph runs, but its rounding cannot be taken out."""

    def __init__(self, cause: str, remedy: str = "quantize it to QDQ or MatMulNBits") -> None:
        super().__init__(cause)
        self.with_remedy = f"{cause}; to close that, {remedy}"


@dataclass(frozen=True)
class Rounded:
    """Three arrays of one shape."""

    values: np.ndarray
    steps: np.ndarray  # between each value and its neighbours
    outward: np.ndarray  # at an end of the range, the side on which an original may lie; else 0

    @classmethod
    def of(cls, levels: np.ndarray, scale: np.ndarray, zero: np.ndarray | float) -> "Rounded":
        values = (levels.astype(np.float32) - np.asarray(zero, np.float32)) * scale
        steps = np.broadcast_to(np.abs(scale), values.shape)
        return cls(values, steps, ends_of(levels) * np.sign(scale).astype(np.int8))

    def exact_if_lone(self, bits: int) -> "Rounded":
        """A lone number, or a mask, sets its own scale. A bias of 32 bits gets its layer's."""
        low, high = self.values.min(initial=0), self.values.max(initial=0)
        if bits >= 32 or (low and high) or ((self.values != low) & (self.values != high)).any():
            return self
        return Rounded(
            self.values, np.zeros_like(self.values), np.zeros(self.values.shape, np.int8)
        )

    def change(self, how: Callable[[np.ndarray], np.ndarray]) -> "Rounded":
        return Rounded(how(self.values), how(self.steps), how(self.outward))


def ends_of(levels: np.ndarray) -> np.ndarray:
    """1 at the highest level in use, and -1 at the lowest: a quantizer need not use all."""
    return (levels == levels.max()).astype(np.int8) - (levels == levels.min())


@dataclass(frozen=True)
class Quantized:
    name: str
    shape: tuple[int, ...]
    bits: int
    read: Callable[[], Rounded] = field(repr=False)
    nodes: Sequence[str] = ()  # that hold it, or compute with it


Places = dict[str, tuple[str, int, str]]  # of each weight in a copy: its file, offset and type
Values = Callable[[Quantized], np.ndarray]


class InFloat(Protocol):
    """A graph with its activations in float, and with its weights still to be chosen."""

    weights: list[Quantized]
    metadata: dict[str, str]

    def write(self, folder: Path, values: Values) -> tuple[Path, Places]:
        """One weight is in memory at a time, and they are asked for in their list's order."""


def unpacked(raw: np.ndarray, bits: int, signed: bool = False) -> np.ndarray:
    """The values of each byte along the last axis, from its lowest bits up."""
    if bits < 8:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        raw = (raw[..., None] >> shifts & (1 << bits) - 1).reshape(*raw.shape[:-1], -1)
    half = 1 << bits - 1
    return (raw ^ half).view(np.int8) - np.int8(half) if signed and bits < 8 else raw
