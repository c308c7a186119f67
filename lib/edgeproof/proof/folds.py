"""What a converter or a quantizer multiplied into a matrix: a norm, a constant, or a smoothing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from edgeproof.graphs.quantized import Rounded, is_power_of_two
from edgeproof.proof.checkpoint import Checkpoint, Gain

# Of a matrix: those by which its fold is chosen, and those that an exact one must also explain.
_FEW_VALUES, _MOST_VALUES = 1 << 15, 1 << 19
_BETTER = 0.9  # the share of the error that a fold must stay under, to be believed
_OF_POWERS_OF_TWO = 4  # their next larger step rounds with four times the error


@dataclass(frozen=True)
class Fold:
    rows: Gain | None = None
    columns: Gain | None = None
    scalar: float = 1.0
    # Where the gains were fitted: the relative standard error of each row's, and of each column's.
    doubts: tuple[np.ndarray, np.ndarray] | None = None
    bias: np.ndarray | None = None  # and what they make of the layer's bias

    def apply(self, original: np.ndarray, rows: slice = slice(None)) -> np.ndarray:
        if self.rows:
            original = original * self.rows.values[rows, None]
        if self.columns:
            original = original * self.columns.values
        return original * np.float32(self.scalar) if self.scalar != 1 else original


def off_grid(stored: Rounded, original: np.ndarray, slack: float | None = None) -> np.ndarray:
    """Which values are no rounding of the original."""
    error, slack = original - stored.values, stored.slack if slack is None else slack
    allowed = stored.steps * np.float32(0.5001 + slack) + np.abs(original) * np.float32(slack)
    return np.asarray(~(np.abs(error) <= allowed) & ~(error * stored.outward > 0))


def clipped_too_far(stored: Rounded, original: np.ndarray) -> np.ndarray:
    """Which values lie beyond their range, if together they lose more than a quantizer would: one
    that clips for the least error loses less by that than by rounding, 1/12 of a squared step."""
    beyond = (original - stored.values) * stored.outward
    clipped = (beyond > stored.steps) & (stored.steps > 0)
    lost = np.square(beyond[clipped] / stored.steps[clipped], dtype=float).sum()
    most = original.size / 6
    if lost > most and is_power_of_two(float(stored.steps.flat[0])):
        most *= _OF_POWERS_OF_TWO
    return np.asarray(clipped & (lost > most))


def not_rounded(stored: Rounded, original: np.ndarray) -> np.ndarray:
    return np.asarray(off_grid(stored, original) | clipped_too_far(stored, original))


def error_in_steps(stored: Rounded, original: np.ndarray) -> float:
    """The RMS. Rounding to the nearest step gives 0.29."""
    error = original - stored.values
    counted = (stored.steps > 0) & ~(error * stored.outward > 0)
    in_steps = np.divide(error, stored.steps, out=np.zeros_like(error), where=counted)
    return float(np.sqrt(np.square(in_steps, dtype=float).sum() / max(counted.sum(), 1)))


def slopes(values: np.ndarray, original: np.ndarray, axis: int | None) -> np.ndarray:
    kept = {None: "", 0: "c", 1: "r"}[axis]
    power, shared = (
        np.einsum(f"rc,rc->{kept}", x, original, dtype=float) for x in (original, values)
    )
    return np.asarray(np.where(power > 0, shared / np.maximum(power, 1e-300), 1))


class Folds:
    def __init__(self, checkpoint: Checkpoint, graph_vectors: Sequence[np.ndarray]) -> None:
        self._checkpoint = checkpoint
        self._of_the_graph: dict[int, list[np.ndarray]] = defaultdict(list)
        for vector in graph_vectors:
            if vector.all() and np.isfinite(vector).all():
                self._of_the_graph[len(vector)].append(vector)

    def explain(self, stored: Rounded, original: np.ndarray, rows: np.ndarray, count: int) -> Fold:
        """`rows` says which of the `count` rows of its tensor the original holds."""
        some, more = (
            slice(None, None, max(original.size // count, 1))
            for count in (_FEW_VALUES, _MOST_VALUES)
        )
        sample, theirs = stored.change(lambda x: x[some].copy()), original[some].copy()

        def is_exact(fold: Fold) -> bool:
            if off_grid(sample, fold.apply(theirs, some), slack=4e-6).any():
                return False
            larger = stored.change(lambda x: x[more])
            return not off_grid(larger, fold.apply(original[more], more), slack=4e-6).any()

        if is_exact(Fold()):
            return Fold()
        by_row, by_column = self._slopes(stored.values, original)
        # A dead channel says nothing of its gain, which may be huge.
        trust = [np.linalg.norm(original, axis=n) * stored.values.any(n) for n in (0, 1)]
        choices = product(
            [None, *self._known(by_column, trust[0], len(by_column), slice(None))],
            [None, *self._known(by_row, trust[1], count, rows)],
        )
        folds = [Fold(row, column) for column, row in choices]
        folds += [
            scaled
            for fold in folds[:]
            for scaled in _scaled(fold, sample, fold.apply(theirs, some))
        ]
        best, least = Fold(), error_in_steps(sample, theirs)
        for fold in folds[1:]:
            if is_exact(fold):
                return fold
            error = error_in_steps(sample, fold.apply(theirs, some))
            if error < least * (_BETTER if best == Fold() else 0.99):
                best, least = fold, error
        return best

    def _slopes(self, values: np.ndarray, original: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the rows and of the columns, each with the other's taken out if that helps."""
        by_row, by_column = slopes(values, original, 1), slopes(values, original, 0)
        errors = [
            np.square(values - x).sum()
            for x in (
                original * by_row[:, None].astype(np.float32),
                original * by_column.astype(np.float32),
            )
        ]
        if errors[0] < errors[1]:
            return by_row, slopes(values, original * by_row[:, None].astype(np.float32), 0)
        return slopes(values, original * by_column.astype(np.float32), 1), by_column

    def _known(
        self, fitted: np.ndarray, trust: np.ndarray, length: int, part: np.ndarray | slice
    ) -> Iterator[Gain]:
        """The few vectors that are most like those slopes, up to a constant."""
        own = self._checkpoint.gains(length)
        # A transposed convolution has its output channels along its columns, each several times.
        for short in (
            n for n in self._checkpoint.vector_lengths if 1 < n < length and not length % n
        ):
            norms = (gain for gain in self._checkpoint.gains(short) if gain.shift is not None)
            own = [*own, *(replace(g, values=np.repeat(g.values, length // short)) for g in norms)]
        graphs = self._of_the_graph[length]
        smoothed = [Gain("a vector of the graph", x) for v in graphs for x in (1 / v, v)]
        if graphs and own:  # a norm's gain that was divided by the smoothing
            table = (
                _unit(np.stack(graphs)[:, part] * fitted * trust)
                @ _unit(np.stack([g.values[part] for g in own]) * trust).T
            )
            ours, theirs = np.unravel_index(table.argmax(), table.shape)
            smoothed.append(Gain(own[theirs].name, own[theirs].values / graphs[ours]))
        for pool, most in ((own, 4), (smoothed, 1)):
            if pool:
                gains = np.stack([gain.values[part] for gain in pool])
                cosines = _unit(gains * trust) @ _unit(fitted * trust)
                # Those that differ only by an epsilon keep their order.
                for n in sorted(np.argsort(-cosines, kind="stable")[:most]):
                    yield replace(pool[n], values=pool[n].values[part])


def _unit(rows: np.ndarray) -> np.ndarray:
    rows = np.nan_to_num(rows.astype(float), posinf=0, neginf=0)
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-300)


def _scaled(fold: Fold, stored: Rounded, folded: np.ndarray) -> Iterator[Fold]:
    """Models' constants are roots of a size, as in attention and after an embedding."""
    slope = float(slopes(stored.values, folded, None))
    if 1e-3 < slope < 1e3:
        square = max(slope, 1 / slope) ** 2
        for size in dict.fromkeys(
            (2 ** round(np.log2(square)), 8 * round(square / 8), round(square))
        ):
            if size > 1 and abs(size / square - 1) < 0.04:
                yield replace(fold, scalar=size ** (0.5 if slope > 1 else -0.5))


def cosine(first: np.ndarray, second: np.ndarray) -> float:
    """Zeros are like zeros, and like nothing else."""
    sizes = np.linalg.norm(first.astype(float)) * np.linalg.norm(second.astype(float))
    if not sizes:
        return float(not (first.any() or second.any()))
    return float((first * second).sum(dtype=float) / sizes)
