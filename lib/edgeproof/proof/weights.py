"""Are the matrices the checkpoint's? Each is measured against its original, and judged."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from edgeproof.graphs.quantized import Quantized, Rounded
from edgeproof.proof.checkpoint import Checkpoint, Original
from edgeproof.proof.folds import (
    Fold,
    error_in_steps,
    not_rounded,
    slopes,
)

FEWEST_VALUES = 16
# Tuning shrinks a matrix by about 1%. One that is further from the others than this was scaled.
_SLOPE_OF_TUNING = 0.02
_NEAREST_ROUNDING = 0.31  # its RMS error in steps, with room for chance
_STANDARD_ERRORS = 4  # by which a fitted factor may be off


@dataclass
class Measured:
    """One matrix of the checkpoint, or a part of one, as the graph stores it."""

    name: str
    like: str
    weight: str  # the graph's own tensor
    bits: int
    is_on_grid: bool
    fold: str  # what was multiplied into it: "", "known", "equalized", or a constant
    is_float: bool = False
    off_share: float = 0.0
    slope: float = 1.0
    is_scaled: bool = False  # it is a plain rounding of a multiple of the original
    slope_doubt: float = 0.0
    fingerprint: list[Any] = field(default_factory=list)


def is_matrix(weight: Quantized) -> bool:
    return sum(size > 1 for size in weight.shape) > 1 and math.prod(weight.shape) >= FEWEST_VALUES


def measure(
    source: Original, weight: Quantized, stored: Rounded, original: np.ndarray, fold: Fold
) -> Measured:
    """`original` has its fold in it."""
    is_only_cast = weight.is_float and not _kind(fold)
    grid = _as_a_cast(stored, original) if is_only_cast else _with_doubt(stored, original, fold)
    off = not_rounded(grid, original)
    found = Measured(
        source.name,
        source.like,
        weight.name,
        weight.bits,
        not off.any(),
        _kind(fold),
        weight.is_float,
    )
    if found.is_on_grid:
        return found
    found.off_share, found.slope = float(off.mean()), float(slopes(stored.values, original, None))
    scaled = original * np.float32(found.slope)
    spread = np.linalg.norm((stored.values - scaled).astype(float)) / np.linalg.norm(
        original.astype(float)
    )
    found.slope_doubt = float(4 * spread / math.sqrt(original.size))
    plain_rounding = (
        error_in_steps(stored, scaled) < _NEAREST_ROUNDING < error_in_steps(stored, original)
    )
    found.is_scaled = plain_rounding and abs(found.slope - 1) > max(found.slope_doubt, 2e-3)
    found.fingerprint = _fingerprint(stored.values, original)
    return found


def _as_a_cast(stored: Rounded, original: np.ndarray) -> Rounded:
    """A cast takes the nearest value, or cuts bits off. The slack is only for a gain that is too
    near to 1 to be found."""
    may_be_cut = np.abs(stored.values) < np.abs(original)
    steps = np.where(may_be_cut, 2 * stored.steps, stored.steps)
    return replace(stored, steps=steps, slack=stored.slack / 4)


def _with_doubt(stored: Rounded, original: np.ndarray, fold: Fold) -> Rounded:
    """A fitted factor may move a value past half a step, if all together are a plain rounding."""
    if (
        not fold.doubts
        or error_in_steps(stored, original) > _NEAREST_ROUNDING + original.size**-0.5
    ):
        return stored
    doubt = fold.doubts[0][:, None] + fold.doubts[1]
    return replace(stored, steps=stored.steps + 2 * _STANDARD_ERRORS * doubt * np.abs(original))


def _kind(fold: Fold) -> str:
    if fold.doubts:
        return "equalized"
    if fold.scalar != 1:
        return f"{fold.scalar:.6g}"
    return "known" if fold.rows or fold.columns else ""


def _fingerprint(stored: np.ndarray, original: np.ndarray) -> list[Any]:
    """The same, however both are transposed. A bit of each stored value signs its original."""
    bits = (stored.astype(np.float32) + np.float32(0)).view(np.uint32)
    digest = hashlib.sha256(np.sort(bits, axis=None).data).hexdigest()[:16]
    odd = (bits * np.uint32(0x9E3779B1)) >> 31
    projection = np.where(odd, original, -original).sum(dtype=float)
    return [digest, float(projection), float(np.linalg.norm(original))]


def _was_tuned_by_us(found: Measured, ours: Sequence[Any]) -> bool:
    """These very values, from this very original."""
    digest, projection, size = found.fingerprint
    return any(digest == own[0] and abs(projection - own[1]) <= 1e-5 * size for own in ours)


def judge_weights(
    measured: Sequence[Measured], ours: Sequence[Any] | None
) -> tuple[dict[str, str], list[str]]:
    """Why each weight at fault is so; and those that another tool may have tuned.

    `ours` has the fingerprints of the matrices that we tuned, if we wrote the graph.
    """
    off_their_grid = [matrix for matrix in measured if not matrix.is_on_grid]
    usual_slope = float(np.clip(np.median([m.slope for m in off_their_grid] or [1]), 0.92, 1))
    # If none of a graph's matrices is as we made it, they are all of another checkpoint.
    is_our_graph = ours is not None and any(
        matrix.is_on_grid or _was_tuned_by_us(matrix, ours) for matrix in measured
    )
    faults, tuned = {}, []
    for matrix in off_their_grid:
        distance = min(abs(matrix.slope - 1), abs(matrix.slope - usual_slope))
        was_scaled_before = matrix.is_scaled and distance > _SLOPE_OF_TUNING
        if ours and _was_tuned_by_us(matrix, ours) and not was_scaled_before:
            continue
        share = f"{matrix.off_share:.2%} of its values lie off their grid"
        if matrix.is_scaled or distance > _SLOPE_OF_TUNING + matrix.slope_doubt:
            faults[matrix.name] = f"it is {matrix.slope:.3f} times as large"
        elif is_our_graph or matrix.is_float:  # nothing tunes floats
            faults[matrix.name] = share
        elif _is_alone_off_its_grid(matrix, measured):
            faults[matrix.name] = f"{share}, and those of its like lie on theirs"
        else:
            tuned.append(matrix.name)
    return faults, tuned


def _is_alone_off_its_grid(matrix: Measured, measured: Sequence[Measured]) -> bool:
    """A tool that tunes one matrix tunes the same one in every layer. A matrix with no like in
    other layers is alone if all others lie on their grids."""
    others = [other for other in measured if other is not matrix]
    of_its_bits = [other for other in others if other.bits == matrix.bits]
    if alike := [other for other in of_its_bits if other.like == matrix.like]:
        return any(other.is_on_grid for other in alike)
    return bool(of_its_bits) and all(other.is_on_grid for other in others)


def odd_folds(measured: Sequence[Measured]) -> list[str]:
    """The matrices with a constant factor that their like lack, and that may be a fault."""
    folds = defaultdict(list)
    for found in measured:
        folds[found.like].append(found.fold)

    def is_odd(found: Measured) -> bool:
        alike = folds[found.like]
        return 2 * alike.count(found.fold) <= max(len(alike), 2)

    constants = (found for found in measured if found.fold not in ("", "known", "equalized"))
    return [found.name for found in constants if is_odd(found)]


def lost_matrices(
    checkpoint: Checkpoint, measured: Sequence[Measured], unpaired: Sequence[Quantized]
) -> dict[str, str]:
    """A matrix that the graph lacks, though it has its like, and has another of its size."""
    used, like = {found.name for found in measured}, {found.like for found in measured}
    lost = [m for m in checkpoint.matrices if m.name not in used and m.like in like]
    sizes = Counter(tuple(sorted(n for n in w.shape if n > 1)) for w in unpaired if is_matrix(w))
    lacking = Counter(tuple(sorted(original.sides)) for original in lost)
    return {
        original.name: "the graph holds other values in its place"
        for original in lost
        if 0 < lacking[key := tuple(sorted(original.sides))] == sizes[key] <= len(used) // 4 + 1
    }
