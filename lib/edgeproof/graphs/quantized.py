"""What a graph of either format rounds: its stored weights, and its activations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from edgeproof.errors import StepError
from edgeproof.graphs.copies import Operation
from edgeproof.graphs.settings import Setting

_MANTISSA_BITS = {"float16": 10, "bfloat16": 7}
_FP32_STEP = 2e-4  # as a share of the largest value: a fold that we redo is not exact to the bit
_LEAST_FP16_STEP = 2.4e-7  # converters raise smaller values to 1e-7, to keep them from 0
_MASKS_FROM = 1e4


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
    slack: float = 1e-3  # the share of a value by which a rounded scale or gain may move it

    @classmethod
    def of(cls, levels: np.ndarray, scale: np.ndarray, zero: np.ndarray | float) -> "Rounded":
        values = (levels.astype(np.float32) - np.asarray(zero, np.float32)) * scale
        steps = np.broadcast_to(np.abs(scale), values.shape)
        return cls(values, steps, ends_of(levels) * np.sign(scale).astype(np.int8))

    @classmethod
    def of_floats(cls, stored: np.ndarray, dtype: str) -> "Rounded":
        values = stored.astype(np.float32, copy=False)
        finite = np.where(np.isfinite(values), np.abs(values), 0)
        outward = np.zeros(values.shape, np.int8)
        if dtype == "float32":
            return cls(values, np.broadcast_to(finite.max() * _FP32_STEP, values.shape), outward)
        bits = _MANTISSA_BITS[dtype]
        steps = np.ldexp((finite > 0).astype(np.float32), np.frexp(finite)[1] - 1 - bits)
        if dtype == "float16":
            steps = np.maximum(steps, np.float32(_LEAST_FP16_STEP))
            is_a_mask = np.abs(values) >= _MASKS_FROM  # which converters clamp, and which is exact
            steps, outward = np.where(is_a_mask, 0, steps), np.sign(values) * is_a_mask
        return cls(values, steps, np.asarray(outward, np.int8), slack=2.0**-bits)

    def exact_if_lone(self, bits: int) -> "Rounded":
        """A mask sets its own scale, as does a lone number that fills its range. A bias of 32 bits
        gets its layer's."""
        low, high = self.values.min(initial=0), self.values.max(initial=0)
        if bits >= 32 or (low and high) or ((self.values != low) & (self.values != high)).any():
            return self
        number, step = float(low + high), float(self.steps.max(initial=0))
        if self.values.size == 1 and number and not _sets_its_step(number, step, bits):
            return self
        exact = np.zeros_like(self.values)
        return Rounded(self.values, exact, exact.astype(np.int8))

    def with_overflow(self, levels: np.ndarray) -> "Rounded":
        """The bias of a channel with tiny weights may not fit 32 bits. It then says nothing of its
        original, and has a step of infinity."""
        if levels.dtype != np.int32 or not (is_at_an_end := overflows(levels)).any():
            return self
        return replace(
            self, steps=np.where(is_at_an_end.reshape(self.steps.shape), np.inf, self.steps)
        )

    def change(self, how: Callable[[np.ndarray], np.ndarray]) -> "Rounded":
        return Rounded(how(self.values), how(self.steps), how(self.outward), self.slack)


def _sets_its_step(number: float, step: float, bits: int) -> bool:
    """It lies at the end of the levels: of all, of one sign's, or of those of a reduced range.
    The bound of a MINIMUM does not, as it has the step of the activation beside it."""
    if not step or is_power_of_two(step):
        return not step
    levels = round(abs(number) / step)
    return any(0 <= (1 << used) - levels <= 2 for used in (bits, bits - 1, bits - 2))


def overflows(levels: np.ndarray) -> np.ndarray:
    """Of 32 bits. A quantizer that computes in fp32 stops a little short of the end."""
    return np.asarray(np.abs(levels.astype(np.int64)) > (1 << 31) - 256)


def is_power_of_two(number: float) -> bool:
    return math.frexp(number)[0] == 0.5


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
    is_float: bool = False


@dataclass(frozen=True)
class Quantizer:
    """Rounds an activation to steps of a fixed size, and clips it to a range."""

    tensor: str  # what it gives
    shown: str  # the name by which a user knows that tensor
    step: float
    low: float
    high: float


Places = dict[str, tuple[str, int, str]]  # of each weight in a copy: its file, offset and type
Values = Callable[[Quantized], np.ndarray]


@dataclass(frozen=True)
class Reading:
    """How a graph is to be read in float."""

    exact_functions: bool = False  # each known approximation becomes the function that it is for
    exact_sums: bool = False  # the long sums of norms and means are made in float64


class InFloat(Protocol):
    """A graph with its activations in fp32, and with its weights still to be chosen."""

    weights: list[Quantized]
    quantizers: list[Quantizer]
    metadata: dict[str, str]
    replaced: list[str]  # the nodes that its `Reading` has changed
    settings: list[Setting]  # complete once it is written

    def operations(self) -> list[Operation]:
        """In their order of running, each named as its kind. Their tensors have the names that
        `weights` and `quantizers` have."""

    def add_switches(self) -> None:
        """The input `SWITCHES` then says, for each of `quantizers`, whether it rounds."""

    def write(self, folder: Path, values: Values) -> tuple[Path, Places]:
        """One weight is in memory at a time."""


def as_stored(weight: Quantized) -> np.ndarray:
    return weight.read().values


def unpacked(raw: np.ndarray, bits: int, signed: bool = False) -> np.ndarray:
    """The values of each byte along the last axis, from its lowest bits up."""
    if bits < 8:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        raw = (raw[..., None] >> shifts & (1 << bits) - 1).reshape(*raw.shape[:-1], -1)
    half = 1 << bits - 1
    return (raw ^ half).view(np.int8) - np.int8(half) if signed and bits < 8 else raw


def has_only_powers_of_two(quantizers: Sequence[Quantizer]) -> bool:
    """As steps. Such a graph is made for an NPU that rescales by shifting."""
    return bool(quantizers) and all(is_power_of_two(quantizer.step) for quantizer in quantizers)
