"""The gates on one output that allow no noise: its shape, type, masks and ids."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from edgeproof.compare.comparison import SLIGHT_DOUBT, Comparison, Measures, place
from edgeproof.compare.groups import members_of
from edgeproof.compare.limits import Limits
from edgeproof.compare.meaning import CHOOSES_AN_INDEX, masks
from edgeproof.compare.output import Output
from edgeproof.compare.sizes import as_rows
from edgeproof.graphs.precision import PRECISIONS
from edgeproof.steps.gates import Check

Sides = tuple[np.ndarray, np.ndarray, np.ndarray]  # PyTorch's, the graph's, and what counts


@dataclass
class ExactComparison:
    output: Output
    case: str
    limits: Limits
    into: Comparison
    siblings: Collection[Output]  # all compared outputs of the graph
    nudged: Callable[[], tuple[np.ndarray, list[np.ndarray]]]  # its own run, and each copy's

    @property
    def _measures(self) -> Measures:
        return self.into.outputs[self.output.name]

    def _add(self, *checks: Check, bug: bool = True, doubt: float = 0.0) -> None:
        self.into.add(self.output.where(self.case), *checks, bug=bug, doubt=doubt)

    def floats_left(self, got: np.ndarray) -> Sides | None:
        """Apply the gates. Returns what remains to be judged against the noise, if anything."""
        expected = self.output.expected(self.case)
        cases = len(members_of(self.case))
        shape = (len(got) // cases, *got.shape[1:]) if got.ndim else ()
        self.into.outputs[self.output.name] = {"shape": shape}
        if not self._has_the_form(expected, got):
            return None
        if not expected.size:
            self._measures["exact"] = True
            return None
        unpadded = self.output.unpadded(self.case, expected.shape)
        if expected.dtype.kind == "S":
            expected = np.char.decode(expected, errors="replace")
        self._measures["exact"] = np.reshape((expected == got) | ~unpadded, (cases, -1)).all(1)
        if expected.dtype.kind != "f":
            self._compare_ids(expected, got, np.asarray(unpadded & (expected != got)))
            return None

        signal, counted = self.output.signal(self.case)
        counted = self._compare_masks(expected, got, unpadded, counted)
        if self._measures["nonfinite"]:
            return None
        counted = self._compare_ids_among_floats(signal, got, counted)
        if not counted.any():
            return None
        return np.where(counted, signal, 0), np.where(counted, got.astype(np.float64), 0), counted

    def _has_the_form(self, expected: np.ndarray, got: np.ndarray) -> bool:
        shapes = f"graph {list(got.shape)}, reference {list(expected.shape)}"
        dtypes = f"graph {got.dtype}, reference {expected.dtype}"
        checks = [
            Check("shape_matches", expected.shape == got.shape, "==", True, shapes),
            Check("dtype_matches", self._same_type(expected, got), "==", True, dtypes),
        ]
        self._add(*checks)
        return all(check.passed for check in checks)

    def _same_type(self, expected: np.ndarray, got: np.ndarray) -> bool:
        """Widths may differ, but a graph that gives halves is no fp32 graph."""
        if self.limits.precision == "fp32" and got.dtype == np.float16 != expected.dtype:
            return False
        return any(
            {expected.dtype.kind, got.dtype.kind} <= set(kinds) for kinds in ("f", "biu", "US")
        )

    def _compare_masks(
        self, expected: np.ndarray, got: np.ndarray, unpadded: np.ndarray, counted: np.ndarray
    ) -> np.ndarray:
        """Masks and infinities must lie at the same places. Returns where values remain."""
        limits = self.limits
        if limits.mask_below is not None:
            both = (expected <= limits.mask_below) & (got <= limits.mask_below)
            unpadded, counted = unpadded & ~both, counted & ~both
        masked = unpadded & ~counted
        stray, moved = unpadded & ~np.isfinite(got), 0
        if masked.any():
            expected, got = expected.astype(np.float64), got.astype(np.float64)
            # A converter must clamp a mask that its type cannot hold. Any other mask does as well.
            clamped = np.isfinite(expected) & (expected < -PRECISIONS[limits.precision].largest)
            same = (expected == got) | (clamped & masks(np.where(unpadded, got, 0)) & (got < 0))
            stray = (stray | (masked & np.isinf(expected))) & ~(masked & same)
            near = np.abs(got - expected) <= limits.max_relative_error * np.abs(expected)
            moved = int(np.count_nonzero(masked & ~(same | near | stray)))
        self._measures.update(masked=int(masked.sum()), nonfinite=int(stray.sum()))
        self._add(Check("nonfinite_mismatches", int(stray.sum()), "==", 0))
        if masked.any():
            self._add(Check("mask_mismatches", moved, "==", 0))
        return np.asarray(counted)

    def _compare_ids_among_floats(
        self, expected: np.ndarray, got: np.ndarray, counted: np.ndarray
    ) -> np.ndarray:
        """Returns what counts, without the wrong ids."""
        meaning = self.output.meaning
        if meaning.kind != "ids" and not meaning.id_columns:
            return counted
        are_ids = np.full(expected.shape, not meaning.id_columns)
        as_rows(are_ids)[:, list(meaning.id_columns)] = True
        differ = np.abs(got - expected) > max(0.5, self.limits.atol)
        wrong = np.asarray(are_ids & counted & differ)
        self._compare_ids(expected, np.rint(got), wrong)
        return np.asarray(counted & ~wrong)

    def _compare_ids(self, expected: np.ndarray, got: np.ndarray, wrong: np.ndarray) -> None:
        """A changed id always fails, unless a budget allows it and rounding explains it."""
        if wrong.any() and (scores := self._top_k_scores(expected.shape)) is not None:
            rows = as_rows(expected), as_rows(got), as_rows(scores)
            tied = tied_places(*rows, self.limits.tie_margin).reshape(wrong.shape)
            self._measures["ties"], wrong = int((wrong & tied).sum()), wrong & ~tied
        self._measures["mismatches"] = count = int(wrong.sum())

        detail, is_a_bug = "", False
        if count:
            first = np.unravel_index(wrong.argmax(), wrong.shape)
            detail = place(first, wrong.shape, self.output.samples(self.case))
            is_a_bug = count > self._changes_by_rounding(wrong.size)
        if is_a_bug or self.limits.max_drop is None:
            doubt = SLIGHT_DOUBT if is_a_bug and self.limits.precision != "fp32" else 0.0
            self._add(Check("exact_mismatches", count, "==", 0, detail), bug=is_a_bug, doubt=doubt)

    def _changes_by_rounding(self, ids: int) -> float:
        """How many of so many ids rounding may change, by what it does in the nudged copies."""
        own, copies = self.nudged()
        columns = list(self.output.meaning.id_columns) or slice(None)
        changes = [
            np.count_nonzero(as_rows(own != copy)[:, columns])
            for copy in copies
            if copy.shape == own.shape
        ]
        allowed = (self.limits.max_excess or 0) ** 2 * max(changes, default=0)
        is_chosen = self.output.tensor.made_by in CHOOSES_AN_INDEX
        if is_chosen and self.limits.precision != "fp32" and ids > 2:
            allowed = max(allowed, 1)  # one near-tie that the copies happened to spare
        return float(min(allowed, (ids + 1) // 2))

    def _top_k_scores(self, shape: tuple[int, ...]) -> np.ndarray | None:
        """The reference's scores, if this output holds the indices of a top-k that gives both."""
        if self.output.tensor.made_by != "TopK":
            return None
        for other in self.siblings:
            if other.name != self.output.name and other.tensor.node == self.output.tensor.node:
                scores = other.expected(self.case)
                if scores.dtype.kind == "f" and scores.shape == shape:
                    return scores
        return None


def tied_places(
    right: np.ndarray, found: np.ndarray, scores: np.ndarray, margin: float
) -> np.ndarray:
    """Where a top-k's index differs only because its score is tied. All three are rows of k.

    A tie that reaches the last place may go on past it, to entries that the reference does not
    list. Their scores are compared all the same, and places before the tie vouch for the indices.
    """
    excused = np.zeros(right.shape, bool)
    for row in np.flatnonzero((right != found).any(1)):
        if len(set(found[row])) < right.shape[1]:
            continue
        groups = np.cumsum(np.abs(np.diff(scores[row], prepend=scores[row, 0])) > margin)
        group_of = dict(zip(right[row].tolist(), groups, strict=True))
        past_the_end = groups[-1] if groups[-1] or len(groups) > 1 else -1
        excused[row] = [
            group_of.get(index, past_the_end) for index in found[row].tolist()
        ] == groups
    return excused
