"""Are the weights the checkpoint's? Each is paired, measured against its original, and replaced."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np

from edgeproof.graphs.quantized import Quantized, Rounded
from edgeproof.proof.checkpoint import Checkpoint
from edgeproof.proof.folds import Fold, Folds, clipped_too_far, error_in_steps, off_grid, slopes
from edgeproof.proof.pairing import Pairer, Piece

_FEWEST_VALUES = 16
# Tuning shrinks a matrix by about 1%. One that is further from the others than this was scaled.
_SLOPE_OF_TUNING = 0.02
_NEAREST_ROUNDING = 0.31  # its RMS error in steps, with room for chance


@dataclass
class Measured:
    """One matrix of the checkpoint, or a part of one, as the graph stores it."""

    name: str
    like: str
    weight: str  # the graph's own tensor
    bits: int
    is_on_grid: bool
    fold: str  # what was multiplied into it: "", "known", "fitted", or a constant
    off_share: float = 0.0
    slope: float = 1.0
    is_scaled: bool = False  # it is a plain rounding of a multiple of the original
    slope_doubt: float = 0.0
    fingerprint: list[Any] = field(default_factory=list)


def is_matrix(weight: Quantized) -> bool:
    return sum(size > 1 for size in weight.shape) > 1 and math.prod(weight.shape) >= _FEWEST_VALUES


class Restorer:
    """Gives the original of each weight, in the graph's own form. Matrices must come first."""

    def __init__(
        self, checkpoint: Checkpoint, graph_vectors: Sequence[np.ndarray], unfolded: Collection[str]
    ) -> None:
        """The tensors in `unfolded` are put back as the checkpoint has them."""
        self._checkpoint, self._unfolded = checkpoint, unfolded
        self._pairer, self._folds = Pairer(checkpoint), Folds(checkpoint, graph_vectors)
        self._folded_biases: list[np.ndarray] = []
        self.measured: list[Measured] = []
        self.unpaired: list[Quantized] = []  # they stay as they are stored

    def restore(self, weight: Quantized) -> np.ndarray:
        stored = weight.read()
        with np.errstate(all="ignore"):
            original = self._matrix(weight, stored) if is_matrix(weight) else self._vector(stored)
        if original is None and stored.steps.any():
            self.unpaired.append(weight)
        return stored.values if original is None else original

    def _matrix(self, weight: Quantized, stored: Rounded) -> np.ndarray | None:
        if not (paired := self._pairer.pair(stored.values)):
            return None
        view, pieces = paired
        matrix = stored.change(view.of)
        restored, measured = np.zeros(matrix.values.shape, np.float32), []
        for piece in pieces:
            whole = len(piece.here) == len(restored)
            here = slice(None) if whole else piece.here
            own = matrix.change(itemgetter(here))
            restored[here], fold = self._original(piece, own)
            measured.append(_measure(piece, weight, own, restored[here], fold))
        if not all(one.is_on_grid for one in measured) and _cosine(matrix.values, restored) < 0.7:
            return None
        self.measured += measured
        return view.back(restored)

    def _original(self, piece: Piece, stored: Rounded) -> tuple[np.ndarray, Fold]:
        original, name, fold = piece.read(), piece.source.original.name, Fold()
        if name not in self._unfolded:
            fold = self._folds.explain(stored, original, piece.there, piece.source.shape[0])
        bias = self._checkpoint.beside(name, "bias")
        for gain in filter(None, (fold.rows, fold.columns)):
            length = len(gain.shift if gain.shift is not None else gain.values)
            values = gain.values[:: max(len(gain.values) // length, 1)]
            if len(values) == length and (bias is None or len(bias) == length):
                shifted = (0 if bias is None else bias) * values + (
                    0 if gain.shift is None else gain.shift
                )
                self._folded_biases.append(shifted * np.float32(fold.scalar))
        if bias is not None and fold.scalar != 1:
            self._folded_biases.append(bias * np.float32(fold.scalar))
        return fold.apply(original), fold

    def _vector(self, stored: Rounded) -> np.ndarray | None:
        """One that is no plain rounding of an original stays, for the restored graph to judge."""
        flat, at = stored.change(np.ravel), 0
        restored = np.empty_like(flat.values)
        while at < len(restored):
            fitting: list[tuple[int, float, int, np.ndarray]] = []
            for original in self._vectors(len(restored) - at, whole=not at):
                part = flat.change(itemgetter(slice(at, at + len(original))))
                if not _not_rounded(part, original).any() and _cosine(part.values, original) > 0.9:
                    distance = float(np.square(part.values - original).mean())
                    fitting.append((-len(original), distance, len(fitting), original))
            if not fitting:
                return None
            original = min(fitting)[-1]
            restored[at : (at := at + len(original))] = original
        return restored.reshape(stored.values.shape)

    def _vectors(self, most: int, whole: bool) -> Iterator[np.ndarray]:
        """Fused matrices have their biases end to end."""
        yield from (bias for bias in self._folded_biases if len(bias) == most)
        for length in self._checkpoint.vector_lengths:
            if length == most or _FEWEST_VALUES <= length < most <= 8 * length:
                yield from (vector.read().ravel() for vector in self._checkpoint.vectors(length))
        for gain in self._checkpoint.gains(most) if whole else ():
            yield from (gain.values, *([] if gain.shift is None else [gain.shift]))


def _not_rounded(stored: Rounded, original: np.ndarray) -> np.ndarray:
    return np.asarray(off_grid(stored, original) | clipped_too_far(stored, original))


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    sizes = np.linalg.norm(first.astype(float)) * np.linalg.norm(second.astype(float))
    return float((first * second).sum(dtype=float) / sizes) if sizes else float(not second.any())


def _measure(
    piece: Piece, weight: Quantized, stored: Rounded, original: np.ndarray, fold: Fold
) -> Measured:
    off, source = _not_rounded(stored, original), piece.source.original
    kind = "known" if fold.rows or fold.columns else ""
    kind = f"{fold.scalar:.6g}" if fold.scalar != 1 else kind
    kind = "fitted" if "a fit" in (g.name for g in (fold.rows, fold.columns) if g) else kind
    found = Measured(source.name, source.like, weight.name, weight.bits, not off.any(), kind)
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
        elif is_our_graph:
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
    """The matrices with a factor that may be a fault: a fit, or a constant that its like lack."""
    folds = defaultdict(list)
    for found in measured:
        folds[found.like].append(found.fold)
    return [
        found.name
        for found in measured
        if found.fold not in ("", "known")
        and (
            found.fold == "fitted"
            or 2 * folds[found.like].count(found.fold) <= max(len(folds[found.like]), 2)
        )
    ]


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
