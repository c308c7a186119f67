"""Embeddings, whose directions and nearest neighbours matter."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgeproof.compare import metrics
from edgeproof.compare.comparison import Comparison, Measures
from edgeproof.compare.kinds.kind import Kind, combined
from edgeproof.compare.kinds.quantities import judge_variation
from edgeproof.compare.limits import Limits
from edgeproof.compare.meaning import Meaning
from edgeproof.compare.measures import AGREEMENT, Notes, share_right
from edgeproof.compare.output import Output
from edgeproof.compare.scorer import Scorer
from edgeproof.compare.sizes import as_rows
from edgeproof.compare.values import Values
from edgeproof.steps.gates import Check

_FEWEST_NEIGHBOURS, _MOST_NEIGHBOURS = 8, 512
_NEIGHBOURS_AT_ONCE = 1024
_NEARLY_AS_NEAR = 1.01  # of two distances


class Embeddings(Kind):
    table_words = (
        "cosine {cosine:.4f} at worst, {same_nearest_neighbour:.0%} keep their neighbour",
        "cosine {cosine:.4f} at worst",
    )

    def takes_groups(self, meaning: Meaning) -> bool:
        return True

    def judge_case(self, values: Values, into: Comparison, measures: Measures) -> None:
        of_rows = cosines(as_rows(values.expected), as_rows(values.got))
        measures["cosine"] = values.by_case(of_rows).min(1)
        if values.limits.gates_values("min_cosine"):
            worst, place = float(of_rows.min()), values.row(of_rows.argmin())
            into.add(values.where, Check("cosine", worst, ">=", values.limits.min_cosine, place))
        judge_variation(values, into, measures)

    def tally(self, values: Values) -> np.ndarray | None:
        """Both sides of each sample's one embedding."""
        if values.expected.ndim != 2:
            return None
        return np.stack([values.expected, values.got], 1)[:_MOST_NEIGHBOURS]

    def joined(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        room = _MOST_NEIGHBOURS - len(earlier)
        if not room or earlier.shape[1:] != later.shape[1:]:
            return earlier
        return np.concatenate([earlier, later[:room]])

    def judge_all_cases(self, tally: np.ndarray, limits: Limits, measures: Measures) -> list[Check]:
        limit = limits.max_neighbour_loss
        if len(tally) < _FEWEST_NEIGHBOURS or limit is None or not limits.gates_by_default:
            return []
        loss, measures["same_nearest_neighbour"] = neighbour_loss(tally[:, 0], tally[:, 1])
        if not limits.task_gate("max_neighbour_loss"):
            return []
        return [Check("neighbour_loss", loss, "<=", limit)]

    def scorers_against_pytorch(self, output: Output) -> list[Scorer]:
        return [Scorer(output, COSINE), _NeighbourScorer(output, NEIGHBOURS)]

    def worst_figures(self, measured: Sequence[Measures]) -> dict[str, Any]:
        return combined(measured, cosine=min, same_nearest_neighbour=min)


class _NeighbourScorer(Scorer):
    """Embeddings may share so large a part that their cosine stays near 1, whatever is lost."""

    def add(self, label: Any, theirs: Any, ours: Any) -> None:
        for embeddings, tokens in ((self._theirs, theirs), (self._ours, ours)):
            embeddings.append(
                tokens.reshape(-1, tokens.shape[-1]).sum(0) if tokens.ndim else [tokens]
            )

    def notes(self) -> tuple[Notes, Notes]:
        widths = {len(embedding) for embedding in self._theirs}
        if len(self._theirs) < _FEWEST_NEIGHBOURS or len(widths) > 1:
            return [], []
        kept = kept_neighbours(np.stack(self._theirs), np.stack(self._ours))
        return [(1, 1)] * len(kept), [(int(one), 1) for one in kept]


def cosines(expected: np.ndarray, got: np.ndarray) -> np.ndarray:
    """Of rows. One that the reference has as zeros has no direction."""
    return np.where(
        expected.any(1), (metrics.unit_rows(expected) * metrics.unit_rows(got)).sum(1), 1.0
    )


def neighbour_loss(expected: np.ndarray, got: np.ndarray) -> tuple[float, float]:
    """How much less alike a sample's new nearest neighbour is, at worst, in standard deviations of
    its cosines to all others; and the share of samples that keep their neighbour."""
    right, found = (metrics.unit_rows(rows) @ metrics.unit_rows(rows).T for rows in (expected, got))
    others = ~np.eye(len(right), dtype=bool)
    gaps = metrics.top_label_gap(*(np.where(others, x, -np.inf) for x in (right, found)))
    spread = np.maximum(right.std(1, where=others), 1e-6)
    return float((gaps / spread).max()), float((gaps == 0).mean())


def _cosines(truth: np.ndarray, answer: np.ndarray) -> tuple[float, int]:
    right, found = (x.reshape(-1, x.shape[-1] if x.ndim else 1) for x in (truth, answer))
    real = right.any(1)
    return float(cosines(right[real], found[real]).sum()), int(real.sum())


def kept_neighbours(right: np.ndarray, found: np.ndarray) -> np.ndarray:
    """For each embedding, whether the nearest other one by `found` is, by `right`, the nearest or
    within 1% of it. Many samples are searched in groups, so that the time grows with their number.
    """
    kept = np.zeros(len(right), bool)
    groups = -(-len(right) // _NEIGHBOURS_AT_ONCE)
    for first in range(groups):
        group = slice(first, None, groups)
        true_distances, own_distances = _distances(right[group]), _distances(found[group])
        chosen = true_distances[np.arange(len(true_distances)), own_distances.argmin(1)]
        kept[group] = chosen <= _NEARLY_AS_NEAR * true_distances.min(1) + 1e-6
    return kept


def _distances(embeddings: np.ndarray) -> np.ndarray:
    """Between their directions. No embedding is its own neighbour."""
    directions = metrics.unit_rows(embeddings.astype(np.float64))
    distances = np.sqrt((2 - 2 * directions @ directions.T).clip(0))
    np.fill_diagonal(distances, np.inf)
    return np.asarray(distances)


COSINE = share_right("mean cosine", _cosines)
NEIGHBOURS = replace(AGREEMENT, name="nearest-neighbour agreement")
