"""Find, by value, the checkpoint's rows that a graph's matrix was made from.

Names are often lost, and matrices are transposed, fused, split or shuffled. So each row is paired.
With a wrong pairing the restored graph is not the model, and nothing is proven.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import permutations, product

import numpy as np

from edgeproof.proof.checkpoint import Checkpoint, Original

_HEAD_ROWS, _COLUMNS = 8, 256  # of a matrix, by which it is looked for
_ALIKE = 0.6  # the cosine of a row and its original; int4 by tensor has over 0.9
_THE_SAME_ROW, _ANOTHER_ROW = 0.995, 0.95
_SEARCHES = 4  # for rows that start no matrix
_ROWS_AT_ONCE = 2048
_MOST_TO_SEARCH_AGAIN = 1 << 23  # values


@dataclass(frozen=True)
class Rows:
    """A tensor of the checkpoint as a matrix: with its first axis down, or else across."""

    original: Original
    across: bool

    @property
    def shape(self) -> tuple[int, int]:
        sides = self.original.sides
        return (sides[1], sides[0]) if self.across else (sides[0], math.prod(sides[1:]))

    def read(self, rows: slice = slice(None), columns: int | None = None) -> np.ndarray:
        sides, plain = self.original.sides, self.original.shape == self.original.sides
        if not plain or (len(sides) > 2 and self.across):
            whole = self.original.read().reshape(sides[0], -1)
            return (whole.T if self.across else whole)[rows, :columns]
        if self.across:
            return self.original.read((slice(columns), rows)).T
        if len(sides) == 2:
            return self.original.read((rows, slice(columns)))
        return self.original.read(rows).reshape(-1, self.shape[1])[:, :columns]


@dataclass(frozen=True)
class Piece:
    source: Rows
    here: np.ndarray  # the graph's rows
    there: np.ndarray  # and the original's

    def read(self) -> np.ndarray:
        first, last = int(self.there.min()), int(self.there.max())
        rows = self.source.read(slice(first, last + 1))
        return (
            rows
            if np.array_equal(self.there, np.arange(first, last + 1))
            else rows[self.there - first]
        )


@dataclass(frozen=True)
class View:
    """A graph's tensor as a matrix."""

    shape: tuple[int, ...]
    order: tuple[int, ...]  # of its axes that are longer than 1
    width: int

    def of(self, values: np.ndarray) -> np.ndarray:
        return np.squeeze(values).transpose(self.order).reshape(-1, self.width)

    def back(self, matrix: np.ndarray) -> np.ndarray:
        sides = [size for size in self.shape if size != 1]
        ordered = matrix.reshape([sides[axis] for axis in self.order])
        return ordered.transpose(np.argsort(self.order)).reshape(self.shape)


def _unit(rows: np.ndarray) -> np.ndarray:
    rows = np.nan_to_num(rows[..., :_COLUMNS], posinf=0, neginf=0)
    peaks = np.abs(rows).max(-1, keepdims=True)
    rows = rows / np.where(peaks > 0, peaks, 1)
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-30)


def _upright(view: View, pieces: list[Piece]) -> tuple[View, list[Piece]]:
    """A whole matrix that was found by its columns, with its rows as the checkpoint has them."""
    first, (count, width) = pieces[0], pieces[0].source.shape
    is_whole = len(view.order) == 2 and count * width == math.prod(view.shape)
    if not (
        first.source.across
        and is_whole
        and np.array_equal(first.here, first.there)
        and len(first.here) == count
    ):
        return view, pieces
    rows = np.arange(width)
    return View(view.shape, view.order[::-1], count), [
        Piece(Rows(first.source.original, False), rows, rows)
    ]


def _in_another_gate(cosines: np.ndarray) -> np.ndarray:
    """The gates of a recurrent layer are blocks of rows, which formats order otherwise. Trained
    ones can be much alike, but not as a row is like its own original."""
    for gates in (4, 3):
        if len(cosines) % gates == 0 and len(cosines) >= 4 * gates:
            middle = np.median(cosines.reshape(gates, -1), 1)
            if middle.max() > _THE_SAME_ROW and (unlike := middle < _ANOTHER_ROW).any():
                return np.repeat(unlike, len(cosines) // gates)
    return np.zeros(len(cosines), bool)


class Pairer:
    def __init__(self, checkpoint: Checkpoint, by_signs: bool = False) -> None:
        """Rows stay alike `by_signs` however their columns were rescaled."""
        self._by_signs = by_signs
        self._by_width: dict[int, list[Rows]] = defaultdict(list)
        self._sides = {original.sides for original in checkpoint.matrices}
        for across in (False, True):
            for original in checkpoint.matrices:
                if not across or len(original.sides) == 2:
                    self._by_width[(rows := Rows(original, across)).shape[1]].append(rows)
        self._heads = cache(self._read_heads)

    def _unit(self, rows: np.ndarray) -> np.ndarray:
        return _unit(np.sign(rows[..., :_COLUMNS]) if self._by_signs else rows)

    def _read_heads(self, width: int) -> np.ndarray:
        heads = np.zeros((len(self._by_width[width]), _HEAD_ROWS, min(width, _COLUMNS)), np.float32)
        for head, rows in zip(heads, self._by_width[width], strict=True):
            found = self._unit(rows.read(slice(_HEAD_ROWS), _COLUMNS))
            head[: len(found)] = found
        return heads

    def _views(self, shape: tuple[int, ...]) -> Iterator[View]:
        sides = [size for size in shape if size != 1]
        plain = tuple(range(len(sides)))
        for order in permutations(plain) if len(sides) <= 5 else [plain]:
            ordered = tuple(sides[axis] for axis in order)
            if len(sides) == 2 or order == plain or ordered in self._sides:
                yield View(shape, order, math.prod(ordered[1:]))
        if len(sides) > 2:
            yield View(shape, plain, sides[-1])
            yield View(shape, (*plain[:-2], plain[-1], plain[-2]), sides[-2])

    def pair(self, values: np.ndarray) -> tuple[View, list[Piece]] | None:
        """None unless every row that is not all zeros has an original."""
        views = [view for view in self._views(values.shape) if self._by_width.get(view.width)]
        units = {view: self._unit(view.of(values)) for view in views}
        starts = {view: self._starts(view, units[view], 0)[0] for view in views}
        # A transposed view fits as well as a plain one, but is slower to read.
        views.sort(key=lambda view: (-round(starts[view][0], 1), starts[view][1].across))
        found = None
        for searches, view in product((0,) if self._by_signs else (0, _SEARCHES), views):
            if pieces := self._pieces(view, units[view], view.of(values), searches):
                # Columns that are only roughly alike may be rows in another order.
                is_rough = pieces[0].source.across and starts[view][0] < _ANOTHER_ROW
                if not (is_rough and values.size < _MOST_TO_SEARCH_AGAIN):
                    return _upright(view, pieces)
                found = found or _upright(view, pieces)
        return found

    def pair_in_order(self, table: np.ndarray) -> tuple[View, list[Piece]] | None:
        """With a matrix of its shape that starts as it does. The outputs would not show that rows
        which no input reaches are out of place."""
        if table.ndim != 2 or not self._by_width.get(table.shape[1]):
            return None
        view, rows = View(table.shape, (0, 1), table.shape[1]), np.arange(len(table))
        for score, source in self._starts(view, self._unit(table[:_HEAD_ROWS]), 0):
            if score > _ANOTHER_ROW and source.shape == table.shape:
                return view, [Piece(source, rows, rows)]
        return None

    def _starts(self, view: View, units: np.ndarray, at: int) -> list[tuple[float, Rows]]:
        """The matrices whose first rows are most like those from `at` on."""
        heads, own = self._heads(view.width), units[at : at + _HEAD_ROWS]
        cosines = np.einsum("mrc,rc->mr", heads[:, : len(own)], own)
        counted = heads[:, : len(own)].any(2) & own.any(1)
        scores = np.abs(cosines).sum(1) / np.maximum(counted.sum(1), 1)  # a gain may be negative
        near = np.flatnonzero(scores >= scores.max() - 0.02)
        best = near[np.argsort(-scores[near], kind="stable")][:4]
        return [(float(scores[n]), self._by_width[view.width][n]) for n in best]

    def _pieces(
        self, view: View, units: np.ndarray, matrix: np.ndarray, searches: int
    ) -> list[Piece] | None:
        open_, pieces, doubtful = np.asarray(matrix.any(1)), [], []
        at = 0
        while at < len(units) and open_[at:].any():
            if not (found := self._run(view, units, matrix, at)):
                break
            piece, alike = found
            # A few rows that differ are a fault in this matrix. Many belong elsewhere.
            if alike.mean() < 0.9:
                doubtful.append(Piece(piece.source, piece.here[~alike], piece.there[~alike]))
                piece = Piece(piece.source, piece.here[alike], piece.there[alike])
            pieces.append(piece)
            open_[piece.here], at = False, at + len(alike)
        for _ in range(searches):
            if not open_.any() or not (moved := self._search(view, units, np.flatnonzero(open_))):
                break
            pieces.append(moved)
            open_[moved.here] = False
        for piece in doubtful if searches else ():
            kept = open_[piece.here]
            pieces.append(Piece(piece.source, piece.here[kept], piece.there[kept]))
            open_[piece.here] = False
        return None if open_.any() else [piece for piece in pieces if len(piece.here)]

    def _run(
        self, view: View, units: np.ndarray, matrix: np.ndarray, at: int
    ) -> tuple[Piece, np.ndarray] | None:
        """The rows from `at` on as one matrix of the checkpoint, and which of them are like it."""
        runs: list[tuple[float, float, int, Piece, np.ndarray]] = []
        for score, rows in self._starts(view, units, at):
            if score > _ALIKE:
                count = min(len(units) - at, rows.shape[0])
                theirs, own = rows.read(slice(count), _COLUMNS), slice(at, at + count)
                cosines = np.abs((self._unit(theirs) * units[own]).sum(1))
                is_mostly_zeros = (units[own] == 0).mean(1) > 0.5  # too coarse to be told apart
                alike = (cosines > _ALIKE) & ~_in_another_gate(cosines) | is_mostly_zeros
                distance = float(np.square(theirs - matrix[own, :_COLUMNS]).mean())
                piece = Piece(rows, np.arange(at, at + count), np.arange(count))
                runs.append((-round(float(cosines.mean()), 2), distance, len(runs), piece, alike))
        return min(runs)[3:] if runs else None

    def _search(self, view: View, units: np.ndarray, wanted: np.ndarray) -> Piece | None:
        """The one matrix that has a row most like the first wanted ones, and all that it has."""
        probes, best, source = units[wanted[:_HEAD_ROWS]], _ALIKE, None
        for rows in self._by_width[view.width]:
            cosines = np.abs(self._unit(rows.read(columns=_COLUMNS)) @ probes.T).max(0)
            if (score := float(cosines[0] + cosines.mean()) / 2) > best:
                best, source = score, rows
        # Among many short rows, some are alike by chance.
        if source is None or best < 1 - (1 - _ALIKE) * min(view.width / 64, 1) ** 2 - 0.02:
            return None
        theirs, there, alike = self._unit(source.read(columns=_COLUMNS)), [], []
        for start in range(0, len(wanted), _ROWS_AT_ONCE):
            cosines = np.abs(units[wanted[start : start + _ROWS_AT_ONCE]] @ theirs.T)
            there.append(cosines.argmax(1))
            alike.append(cosines.max(1) > max(best - 0.15, _ALIKE))
        found = np.concatenate(alike)
        return Piece(source, wanted[found], np.concatenate(there)[found]) if found.any() else None
