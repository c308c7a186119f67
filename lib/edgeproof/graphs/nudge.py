"""Copy a graph and its inputs with the last bit of some values moved, as rounding moves them.

A stored value lies anywhere within half a step of the true one, so its error has a variance of
1/12 of a step squared. Moving one value in twelve by a whole step adds just as much, and makes
every later rounding fall anew. What that does to the outputs is the graph's rounding noise.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from edgeproof.graphs.graph import Constant, Graph, Tensor
from edgeproof.graphs.precision import PRECISIONS
from edgeproof.storage.arrays import Arrays, from_bfloat16

_METHOD = 1  # stored noise runs are filed under it
_ONE_IN = 12
# Longer sums need more dither, but a pair's mean keeps its square, which a model may magnify.
DITHERS = (2.0**-11, 2.0**-14, 2.0**-17)
_BLOCK = 1 << 20  # values in memory at a time
_FEWEST_IN_A_VECTOR = 16  # shorter ones are sizes and settings
_FLOAT_BITS = {"float64": 64, "float32": 32, "float16": 16, "bfloat16": 16}
_FLOAT32_MANTISSA, _INT8_MANTISSA = 23, 6
BNB_FP4 = np.outer([1, -1], [0, 0.0625, 8, 12, 4, 6, 2, 3]).ravel() / 12


@dataclass(frozen=True)
class Nudge:
    """A nudged copy of a graph. The same copy always gets the same nudges, and copy 0 none."""

    graph: Graph = field(compare=False)
    precision: str
    copy: int
    inputs_only: bool = False  # the weights stay as they are, so no file is written

    @property
    def name(self) -> str:
        return f"{_METHOD}-{self.precision}-{self.copy}" + "-inputs" * self.inputs_only

    @cached_property
    def constants(self) -> list[Constant]:
        """Weights stored more coarsely than the claim allows earn the graph no excuse."""
        rounds = PRECISIONS[self.precision].rounds
        return [c for c in self.graph.constants if c.dtype in rounds and _is_weight(c)]

    @cached_property
    def _float32_step(self) -> int:
        """In last bits. Where they end in a coarser rounding, that would not feel a single one."""
        claimed, bits = PRECISIONS[self.precision], _FLOAT32_MANTISSA
        if claimed.quantizes and self.graph.quantizes_activations:
            bits = _INT8_MANTISSA
        elif self.graph.precision == "fp32":  # a device computes it in the claimed type
            bits = claimed.mantissa_bits
        return 1 << _FLOAT32_MANTISSA - bits

    @cached_property
    def _levels(self) -> int:
        """If a file with no quantizer is claimed to be quantized, as a device may do to it: into
        how many steps that cuts a matrix's largest value."""
        claimed = PRECISIONS[self.precision]
        if not claimed.quantizes or PRECISIONS[self.graph.inferred_precision].quantizes:
            return 0
        return 2 ** (_bits(claimed.weight_types[0]) - 1) - 1

    def write(self, folder: Path) -> Graph:
        """The copy, in `folder`; or the graph itself, if it has no weight to nudge."""
        if self.inputs_only or not (self.copy and self.constants):
            return self.graph
        copied = self.graph.copy_to(folder)
        picker = _Picker(np.random.default_rng(self.copy))
        for constant in self.constants:
            self._nudge_constant(constant, folder, picker)
        return copied

    def _nudge_constant(self, constant: Constant, folder: Path, picker: "_Picker") -> None:
        if constant.quantizer and PRECISIONS[self.precision].quantizes:
            _nudge_before_quantizer(constant, folder, picker.random)
            return
        bits = _FLOAT_BITS.get(constant.dtype) or _bits(constant.dtype)
        width = 1 if constant.varints else max(bits // 8, 1)
        size = len(constant.span)
        if bits >= 8 and not constant.varints:  # a weight file need not state the length
            size = min(size, math.prod(constant.shape) * width)
        with (folder / constant.file).open("r+b") as stream:
            for start in constant.span[: size : _BLOCK * width]:
                stream.seek(start)
                block = bytearray(min(_BLOCK * width, constant.span.start + size - start))
                raw = np.frombuffer(block, f"<u{width}", stream.readinto(block) // width)
                if constant.varints:
                    _nudge_varints(raw, picker)
                elif self._levels and constant.dtype == "float32" and len(constant.shape) > 1:
                    _add_quantization_noise(raw.view("<f4"), self._levels, picker.random)
                elif constant.dtype in _FLOAT_BITS:
                    coarse = constant.dtype == "float32" and len(constant.shape) > 1
                    _nudge_floats(raw, constant.dtype, self._float32_step if coarse else 1, picker)
                elif constant.dtype == "float4bnb":
                    _nudge_bnb_floats(raw, picker)
                elif constant.dtype.startswith("float"):
                    _nudge_small_floats(raw, bits, picker)
                elif raw.size and not np.isin(raw[:4096], (0, 1)).all():  # else it is a mask
                    _nudge_integers(raw, bits, constant.dtype.startswith("int"), picker)
                stream.seek(start)
                stream.write(raw.data)

    def feed(self, feed: Arrays) -> Arrays:
        """Inputs are rounded too, and a graph with no weights has no other noise."""
        if not self.copy:
            return feed
        random, tensors = np.random.default_rng(self.copy), self.graph.inputs
        return {
            name: self._nudged_input(x, tensors[name], random) if name in tensors else x
            for name, x in feed.items()
        }

    def _nudged_input(
        self, values: np.ndarray, tensor: Tensor, random: np.random.Generator
    ) -> np.ndarray:
        precision, kind = PRECISIONS[self.precision], values.dtype.kind
        if tensor.quantization and kind in "iu" and precision.quantizes:
            moved = values + np.rint(random.uniform(-1, 1, values.shape) * 6 / 11)  # one in twelve
            limits = np.iinfo(values.dtype)
            return np.asarray(np.clip(moved, limits.min, limits.max), values.dtype)
        if kind != "f" or not (finite := np.isfinite(values)).any():
            return values
        step: float | np.ndarray
        if tensor.step and precision.quantizes:
            whole_range = float(
                values.max(initial=0, where=finite) - values.min(initial=0, where=finite)
            )
            step = whole_range / 255 if math.isnan(tensor.step) else tensor.step
            movable = finite & (values != 0)
        else:
            bits = min(precision.mantissa_bits, np.finfo(values.dtype).nmant)
            # Two steps wide, as a smaller move would be rounded away again.
            step = np.abs(np.where(finite, values, 0)) * 2.0 ** (1 - bits)
            movable = values != np.rint(values)
        moved = values + step * random.uniform(-0.5, 0.5, values.shape)
        return np.asarray(np.where(movable, moved, values), values.dtype)


def dithered(feed: Arrays, share: float) -> Arrays:
    """Float inputs with noise of that share of their size added; or, if negative, taken away.

    A long sum of like values, as a norm takes over a flat picture, rounds the same way each time,
    and a last bit is too little to change that. Under this noise it does not, and the mean of the
    two runs is rid of the noise itself.
    """
    random, moved = np.random.default_rng(0), dict(feed)
    for name, values in feed.items():
        if values.dtype == np.float32 and (values != np.rint(values)).any():
            size = np.sqrt(np.square(values, dtype=float).mean(where=np.isfinite(values)))
            noise = share * size * random.uniform(-1, 1, values.shape)
            moved[name] = np.asarray(values + noise, np.float32)
    return moved


class _Picker:
    """Draws the places to move, and for each a direction. One long draw serves every block."""

    def __init__(self, random: np.random.Generator) -> None:
        self.random = random
        self._places = np.flatnonzero(random.random(2 * _BLOCK, np.float32) < 1 / _ONE_IN)
        self._signs = 2 * random.integers(0, 2, len(self._places), np.int8) - 1

    def pick(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        start = int(self.random.integers(_BLOCK))
        chosen = slice(*np.searchsorted(self._places, [start, start + count]))
        return self._places[chosen] - start, self._signs[chosen]


def _is_weight(constant: Constant) -> bool:
    long_vector = constant.dtype in _FLOAT_BITS and math.prod(constant.shape) >= _FEWEST_IN_A_VECTOR
    return len(constant.shape) > 1 or long_vector


def _bits(dtype: str) -> int:
    return int(dtype[5] if dtype.startswith("float") else dtype.partition("int")[2])


def _add_quantization_noise(values: np.ndarray, levels: int, random: np.random.Generator) -> None:
    with np.errstate(invalid="ignore"):
        movable = np.abs(values - np.rint(values)) > 0
    step = np.abs(values).max(initial=0, where=movable) / levels
    values += (random.random(len(values), np.float32) - 0.5) * step * movable


def _nudge_floats(raw: np.ndarray, dtype: str, step: int, picker: _Picker) -> None:
    """Whole numbers stay: zeros, masks, ids and counts were never rounded."""
    places, signs = picker.pick(len(raw))
    bits = raw[places]
    values = from_bfloat16(bits) if dtype == "bfloat16" else bits.view(dtype)
    with np.errstate(invalid="ignore"):
        movable = (np.abs(values - np.rint(values)) > 0) & (bits << 1 > 2 * step)
    raw[places] = bits + (signs * movable).astype(raw.dtype) * step


def _nudge_integers(raw: np.ndarray, bits: int, signed: bool, picker: _Picker) -> None:
    top, offset = (1 << bits) - 1, signed << (bits - 1)
    for shift in range(0, 8 * raw.itemsize, bits):
        places, signs = picker.pick(len(raw))
        stored = raw[places].astype(np.int32)
        level = (stored >> shift & top) ^ offset
        # Within the levels in use: they may index a table, and int8 kernels may shun -128.
        moved = np.clip(level + signs, level.min(initial=top), level.max(initial=0))
        raw[places] = stored ^ (level ^ moved) << shift


def _nudge_small_floats(raw: np.ndarray, bits: int, picker: _Picker) -> None:
    """Zeros stay, and magnitudes within those in use: the highest codes may be NaN."""
    for shift in range(0, 8, bits):
        places, signs = picker.pick(len(raw))
        stored = raw[places].astype(np.int32)
        size = stored >> shift & (1 << bits - 1) - 1
        moved = np.where(size, np.clip(size + signs, 1, size.max(initial=1)), 0)
        raw[places] = stored ^ (size ^ moved) << shift


def _nudge_bnb_floats(raw: np.ndarray, picker: _Picker) -> None:
    """The codes of bitsandbytes' FP4 are not in the order of their values."""
    codes = np.argsort(BNB_FP4, kind="stable").astype(np.uint8)
    ranks = np.argsort(codes).astype(np.uint8)
    raw[:] = ranks[raw >> 4] << 4 | ranks[raw & 15]
    _nudge_integers(raw, 4, False, picker)
    raw[:] = codes[raw >> 4] << 4 | codes[raw & 15]


def _nudge_varints(raw: np.ndarray, picker: _Picker) -> None:
    """Only each number's first byte, and with no carry, so that no length changes."""
    firsts = np.flatnonzero(raw[:-1] < 0x80) + 1
    places, signs = picker.pick(len(firsts))
    low = raw[firsts[places]] & 0x7F
    raw[firsts[places]] += (signs * ((low > 1) & (low < 0x7F))).astype(np.uint8)


def _nudge_before_quantizer(constant: Constant, folder: Path, random: np.random.Generator) -> None:
    """Weights that the file holds as floats, and that the graph itself quantizes."""
    assert constant.quantizer
    scale, axis, block = constant.quantizer
    if (constant.dtype, scale.dtype) != ("float32", "float32") or not all(constant.shape):
        return
    steps = np.fromfile(folder / scale.file, "<f4", math.prod(scale.shape), offset=scale.span.start)
    weights = np.memmap(folder / constant.file, "<f4", "r+", constant.span.start, constant.shape)
    if block:
        steps = steps.reshape(scale.shape).take(np.arange(weights.shape[axis]) // block, axis)
    elif steps.size > 1:
        steps = steps.reshape(-1, *[1] * (weights.ndim - 1 - axis % weights.ndim))
    signs = np.rint((random.random(weights.shape, np.float32) - 0.5) * 12 / 11)  # one in twelve
    weights += signs * steps
    weights.flush()
