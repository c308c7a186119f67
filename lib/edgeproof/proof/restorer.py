"""Find the original of each rounded weight of a graph, and give it in the graph's own form."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter

import numpy as np

from edgeproof.graphs.quantized import Quantized, Quantizer, Rounded
from edgeproof.proof.biases import Bias, Correction
from edgeproof.proof.checkpoint import Checkpoint, Gain
from edgeproof.proof.equalization import Fit, equalized
from edgeproof.proof.folds import Fold, Folds, cosine, error_in_steps, not_rounded
from edgeproof.proof.numbers import is_exact, likeliest_number
from edgeproof.proof.pairing import Pairer, Piece, View
from edgeproof.proof.weights import FEWEST_VALUES, Measured, is_matrix, measure

_LIKE_ITS_ORIGINAL = 0.7  # the least cosine of a matrix that is off its grid
_LIKE_A_VECTOR = 0.9  # coarse steps would take any small vector for an original
_NEARER = 0.9  # the share of the distance that a less likely original must stay under
_MOST_FITTED_VALUES = 1 << 27  # that are kept in memory, of all matrices together


@dataclass
class _Part:
    """Rows of a graph's matrix that come from one matrix of the checkpoint."""

    weight: Quantized
    view: View
    piece: Piece
    fold: Fold
    measured: Measured
    fit: Fit | None = None  # if factors for its channels would explain it
    row_lengths: tuple[float, float] = (0.0, 0.0)  # of its rounding error, and of itself

    @property
    def name(self) -> str:
        return self.piece.source.original.name

    @property
    def rows(self) -> slice | np.ndarray:
        is_whole = len(self.piece.here) * self.view.width == math.prod(self.view.shape)
        return slice(None) if is_whole else self.piece.here


class Restorer:
    """`plan` comes first. Only then is it known which matrices were rescaled together."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        fp32_vectors: Sequence[np.ndarray],
        unfolded: Collection[str] = (),
        kept: Collection[str] = (),
    ) -> None:
        """Of the checkpoint's matrices, those `unfolded` are put back as they are, and those `kept`
        are not put back."""
        self._checkpoint, self._unfolded, self._kept = checkpoint, unfolded, kept
        self._pairers = Pairer(checkpoint), Pairer(checkpoint, by_signs=True)
        self._folds = Folds(checkpoint, fp32_vectors)
        self._fp32_vectors = fp32_vectors
        self._parts: dict[str, list[_Part]] = {}
        self._vectors: dict[str, np.ndarray] = {}
        self._folded_biases: list[np.ndarray] = []
        self._fitted_values = 0
        self.unpaired: list[Quantized] = []  # they stay as they are stored
        self.overflowed = 0  # values of biases
        self.corrections: list[Correction] = []
        self.fp32_biases: dict[bytes, np.ndarray] = {}  # the originals, by the stored values

    @property
    def measured(self) -> list[Measured]:
        return [part.measured for parts in self._parts.values() for part in parts]

    def plan(
        self, weights: Iterable[Quantized], inputs: Mapping[str, Quantizer], tables: Collection[str]
    ) -> None:
        """`inputs` has the quantizer before each matrix that has one."""
        others = []
        with np.errstate(all="ignore"):
            for weight in weights:
                if is_matrix(weight):
                    self._pair(weight, is_a_table=weight.name in tables)
                else:
                    others.append((weight, weight.read()))
            self._equalize([stored.values.ravel() for _, stored in others])
            parts = [part for parts in self._parts.values() for part in parts]
            self._folded_biases = [bias for part in parts for bias in self._biases_of(part)]
            left = [
                (weight, stored) for weight, stored in others if not self._found(weight, stored)
            ]
            for part in parts:
                self._find_bias(part, inputs.get(part.weight.name), left)
        for weight, stored in left:
            self._leave(weight, stored)

    def values(self, weight: Quantized) -> np.ndarray:
        if weight.name in self._vectors:
            return self._vectors[weight.name].reshape(weight.shape)
        if not (parts := self._parts.get(weight.name)):
            return weight.read().values
        view = parts[0].view
        matrix = np.zeros((math.prod(view.shape) // view.width, view.width), np.float32)
        for part in parts:
            matrix[part.rows] = part.fold.apply(part.piece.read())
        return view.back(matrix)

    def _leave(self, weight: Quantized, stored: Rounded) -> None:
        if weight.name in self._vectors or not stored.steps.any():
            return
        if stored.values.size == 1:
            number = likeliest_number(stored.values.item(), stored.steps.item())
            self._vectors[weight.name] = np.array(number, np.float32)
        if not (weight.is_float and is_exact(stored)):
            self.unpaired.append(weight)

    def _pair(self, weight: Quantized, is_a_table: bool) -> None:
        stored = weight.read()
        values = stored.values
        if weight.is_float:  # a converter raises what is too small for it, as in a dead channel
            values = np.where(np.abs(values) > stored.steps, values, 0)
        in_order = self._pairers[0].pair_in_order(values) if is_a_table else None
        paired = (pairer.pair(values) for pairer in self._pairers)
        view, pieces = in_order or next(filter(None, paired), (None, []))
        if not view or any(piece.source.original.name in self._kept for piece in pieces):
            self._leave(weight, stored)
            return
        matrix = stored.change(view.of)
        parts = self._parts[weight.name] = [self._part(weight, view, p, matrix) for p in pieces]
        is_explained = in_order or all(part.measured.is_on_grid or part.fit for part in parts)
        if not is_explained and cosine(stored.values, self.values(weight)) < _LIKE_ITS_ORIGINAL:
            del self._parts[weight.name]
            self._leave(weight, stored)

    def _part(self, weight: Quantized, view: View, piece: Piece, matrix: Rounded) -> _Part:
        is_whole, source = len(piece.here) == len(matrix.values), piece.source
        stored = matrix if is_whole else matrix.change(itemgetter(piece.here))
        original, fold = piece.read(), Fold()
        if source.original.name not in self._unfolded:
            fold = self._folds.explain(stored, original, piece.there, source.shape[0])
        folded = fold.apply(original)
        part = _Part(
            weight, view, piece, fold, measure(source.original, weight, stored, folded, fold)
        )
        part.row_lengths = _row_lengths(stored, folded)
        if not part.measured.is_on_grid and self._fitted_values < _MOST_FITTED_VALUES:
            kernel = 1 if source.across else math.prod(source.original.shape[2:])
            if view.width % kernel == 0:
                fit = Fit(stored, original, kernel)
                if fit.explains_more_than(error_in_steps(stored, folded)):
                    part.fit, self._fitted_values = (
                        fit,
                        self._fitted_values + original.size // kernel,
                    )
        return part

    def _equalize(self, quantized_vectors: list[np.ndarray]) -> None:
        parts = {part.fit: part for own in self._parts.values() for part in own if part.fit}
        vectors = [*quantized_vectors, *self._fp32_vectors]
        for fit, part in parts.items():
            count, there = part.piece.source.shape[0], part.piece.there
            fit.norms += [
                Gain(gain.name, gain.values[there], gain.shift[there])
                for gain in self._checkpoint.gains(count)
                if gain.shift is not None
            ]
            fit.bias = self._own_bias(part)
            fit.find_norm([vector for vector in vectors if len(vector) == len(there)])
        for fit, fold in equalized(list(parts)).items():
            part = parts[fit]
            stored = part.weight.read().change(part.view.of).change(itemgetter(part.rows))
            folded, source = fold.apply(part.piece.read()), part.piece.source.original
            part.fold, part.measured = fold, measure(source, part.weight, stored, folded, fold)
            part.row_lengths = _row_lengths(stored, folded)

    def _own_bias(self, part: _Part) -> np.ndarray | float:
        """For its rows, if they are its layer's outputs. Otherwise 0."""
        bias = self._checkpoint.beside(part.name, "bias")
        is_of_rows = bias is not None and len(bias) == part.piece.source.shape[0]
        return bias[part.piece.there] if bias is not None and is_of_rows else 0.0

    def _biases_of(self, part: _Part) -> Iterator[np.ndarray]:
        """What its fold would make of its layer's bias, if the outputs lie along either side."""
        bias, fold = self._checkpoint.beside(part.name, "bias"), part.fold
        if fold.bias is not None:
            yield fold.bias
            return
        for gain in filter(None, (fold.rows, fold.columns)):
            length = len(gain.values if gain.shift is None else gain.shift)
            values = gain.values[:: max(len(gain.values) // length, 1)]
            if len(values) == length and (bias is None or len(bias) == length):
                scaled = (0 if bias is None else bias) * values
                yield (scaled + (0 if gain.shift is None else gain.shift)) * np.float32(fold.scalar)
        if bias is not None:
            yield bias * np.float32(fold.scalar)
        yield from self._with_the_shift_of_a_norm(part)

    def _with_the_shift_of_a_norm(self, part: _Part) -> Iterator[np.ndarray]:
        """A norm before the layer whose gain went into its columns leaves its shift in the bias."""
        gain = part.fold.columns
        shift = self._checkpoint.beside(gain.name, "bias") if gain else None
        if shift is not None and len(shift) == part.view.width:
            yield (part.piece.read() @ shift + self._own_bias(part)) * np.float32(part.fold.scalar)

    def _found(self, weight: Quantized, stored: Rounded) -> bool:
        """Whether it is a plain rounding of an original, or of several end to end."""
        flat, at = stored.change(np.ravel), 0
        restored = np.empty_like(flat.values)
        while at < len(restored):
            rest = flat.change(itemgetter(slice(at, None)))
            if (original := self._start_of(rest, is_whole=not at)) is None:
                return False
            restored[at : (at := at + len(original))] = original
        self._vectors[weight.name] = restored
        self.overflowed += int(np.isinf(stored.steps).sum())
        return True

    def _start_of(self, stored: Rounded, is_whole: bool) -> np.ndarray | None:
        """The longest original that it starts with. Of those about as near, the likeliest."""
        best, best_rank = None, (0, math.inf)
        candidates = self._candidates(len(stored.values), is_whole)
        for original in chain(candidates, self._with_a_number_added(stored) if is_whole else ()):
            part = stored.change(itemgetter(slice(len(original))))
            values = np.where(np.isinf(part.steps), original, part.values)
            if not_rounded(part, original).any() or cosine(values, original) < _LIKE_A_VECTOR:
                continue
            distance = float(np.square(values - original).mean())
            if (-len(original), distance / _NEARER) < best_rank:
                best, best_rank = original, (-len(original), distance)
        return best

    def _with_a_number_added(self, stored: Rounded) -> Iterator[np.ndarray]:
        """A converter may fold the next addition into a bias, as the 3 of a hard sigmoid."""
        for bias in self._folded_biases:
            if len(bias) == len(stored.values) >= FEWEST_VALUES:
                number = np.round(2 * np.median(stored.values - bias)) / 2
                yield from [bias + np.float32(number)] if number else []

    def _candidates(self, most: int, whole: bool) -> Iterator[np.ndarray]:
        """The likeliest first. Fused matrices have their biases end to end."""

        def fits(length: int) -> bool:
            return length == most or FEWEST_VALUES <= length < most <= 8 * length

        yield from (bias for bias in self._folded_biases if fits(len(bias)))
        for length in filter(fits, self._checkpoint.vector_lengths):
            yield from (vector.read().ravel() for vector in self._checkpoint.vectors(length))
        for gain in self._checkpoint.gains(most) if whole else ():
            yield from (gain.values, *([] if gain.shift is None else [gain.shift]))

    def _find_bias(
        self, part: _Part, quantizer: Quantizer | None, left: list[tuple[Quantized, Rounded]]
    ) -> None:
        """Among the vectors that are no plain rounding of any original."""
        weight, fold = part.weight, part.fold
        is_folded_in_16_bits = weight.is_float and weight.bits == 16 and bool(fold.rows)
        if not (quantizer or fold.doubts or is_folded_in_16_bits):
            return
        if not (nearest := self._nearest_vector(part, left)):
            return
        original, holder, stored = nearest
        is_along_rows = fold.doubts and len(fold.doubts[0]) == len(original)
        doubt = fold.doubts[0] if fold.doubts and is_along_rows else 0.0
        name = f"{part.name.rpartition('.')[0] or part.name}.bias"
        bias = Bias(name, original, doubt, *part.row_lengths, quantizer)
        if not bias.rounds_to(stored, is_folded_in_16_bits):
            if not (correction := bias.correction_to(stored.values)):
                return
            self.corrections.append(correction)
        if holder:
            self._vectors[holder.name] = original
        else:
            self.fp32_biases[stored.values.tobytes()] = original

    def _nearest_vector(
        self, part: _Part, left: list[tuple[Quantized, Rounded]]
    ) -> tuple[np.ndarray, Quantized | None, Rounded] | None:
        """The form of the layer's bias that is nearest to a stored vector, with that vector and the
        weight that holds it. None if the bias was found already."""
        forms = [form for form in self._biases_of(part) if form.any()]
        if any(np.array_equal(form, found) for form in forms for found in self._vectors.values()):
            return None
        lengths = set(map(len, forms))
        stored: list[tuple[Quantized | None, Rounded]] = [
            *((weight, rounded.change(np.ravel)) for weight, rounded in left),
            *((None, _exactly(vector)) for vector in self._fp32_vectors if len(vector) in lengths),
        ]
        pairs = [
            (form, *one) for form in forms for one in stored if len(form) == one[1].values.size
        ]
        return min(pairs, key=lambda pair: np.square(pair[0] - pair[2].values).mean(), default=None)


def _exactly(vector: np.ndarray) -> Rounded:
    steps = np.full(len(vector), 1e-6 * np.abs(vector).max(), np.float32)
    return Rounded(vector, steps, np.zeros(len(vector), np.int8), slack=1e-6)


def _row_lengths(stored: Rounded, original: np.ndarray) -> tuple[float, float]:
    rows = math.sqrt(len(original))
    error = np.linalg.norm(stored.values - original)
    return float(error) / rows, float(np.linalg.norm(original)) / rows
