"""A matrix on a grid of 4 or 8 bits, with a scale for each block of a row."""

from dataclasses import dataclass

import numpy as np

from flows.toolchains.rounding.feedback import round_with_feedback

BLOCK = 32
_SHRINKS = (1.0, 0.93, 0.86, 0.79)  # of a block's range: clipping one value may serve the others
_DAMPING = 0.03


@dataclass(frozen=True)
class Storage:
    """What a runtime's kernels can take."""

    zero_points: bool
    wide_block: int | None  # in 8 bits; None for a whole row


@dataclass(frozen=True)
class Rounded:
    levels: np.ndarray  # as [output, input], from 0 up
    scales: np.ndarray  # as [output, block]; bfloat16 holds them exactly
    zeros: np.ndarray  # likewise
    bits: int

    @property
    def block(self) -> int:
        return int(self.levels.shape[1] // self.scales.shape[1])

    def values(self) -> np.ndarray:
        steps = self.levels.reshape(*self.scales.shape, -1) - self.zeros[..., None].astype("f4")
        return np.asarray((steps * self.scales[..., None]).reshape(self.levels.shape))


def suits(weight: np.ndarray) -> bool:
    return weight.ndim == 2 and weight.shape[1] % BLOCK == 0 and bool(np.isfinite(weight).all())


def rounded(
    weight: np.ndarray, bits: int, storage: Storage, moments: np.ndarray | None = None
) -> Rounded:
    """With the `moments` of its inputs, by error feedback; and else to the nearest step."""
    rows, columns = weight.shape
    block = BLOCK if bits == 4 else storage.wide_block or columns
    blocks = weight.reshape(rows, -1, BLOCK if columns % block else block)
    scales, zeros = _grid(blocks, bits, storage, 1.0)
    # In 8 bits, the lowest level stays unused, as LiteRT's kernels demand.
    low, high = int(bits == 8) - zeros, (1 << bits) - 1 - zeros
    if moments is None:
        steps = np.rint(blocks / scales).clip(low, high)
    else:
        if bits == 4:
            scales, zeros = _best_grid(blocks, storage, np.diag(moments).reshape(blocks.shape[1:]))
            low, high = -zeros, 15 - zeros
        each = [np.broadcast_to(x, blocks.shape).reshape(rows, -1) for x in (scales, low, high)]
        steps = round_with_feedback(weight, each[0], (each[1], each[2]), moments, _DAMPING)
    levels = (steps.reshape(blocks.shape) + zeros).astype(np.uint8).reshape(weight.shape)
    return Rounded(levels, scales[..., 0], zeros[..., 0].astype(np.uint8), bits)


def _grid(
    blocks: np.ndarray, bits: int, storage: Storage, shrink: float
) -> tuple[np.ndarray, np.ndarray]:
    low, high = blocks.min(2, keepdims=True, initial=0), blocks.max(2, keepdims=True, initial=0)
    half = 1 << bits - 1
    if bits == 4 and storage.zero_points:
        scales = _in_bfloat16((high - low) * shrink / 15)
        return scales, np.rint(7.5 - (high + low) / 2 / scales).clip(0, 15)
    scales = np.maximum(high / (half - 1), -low / (half - (bits == 8)))
    return _in_bfloat16(scales * shrink), np.full_like(scales, half)


def _in_bfloat16(scales: np.ndarray) -> np.ndarray:
    """Rounded up, and within what LiteRT's fp16 holds of that type."""
    bits = np.maximum(scales, 2.0**-17).astype(np.float32).view(np.uint32)
    return ((bits + 0xFFFF) & 0xFFFF0000).astype(np.uint32).view(np.float32)


def _best_grid(
    blocks: np.ndarray, storage: Storage, importance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    grids = [_grid(blocks, 4, storage, shrink) for shrink in _SHRINKS]
    errors = [
        np.square(np.rint(blocks / scales).clip(-zeros, 15 - zeros) * scales - blocks)
        for scales, zeros in grids
    ]
    best = np.argmin([np.einsum("rbv,bv->rb", x, importance) for x in errors], 0)[..., None]
    scales, zeros = (np.choose(best, side) for side in zip(*grids, strict=True))
    return scales, zeros
