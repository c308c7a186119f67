"""A prefill graph's own gates, beside the judge's: on its weights, and on the model's answers."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgeproof.compare import metrics
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import PREFILL
from edgeproof.graphs import Graph
from edgeproof.graphs.precision import PRECISIONS
from edgeproof.steps.gates import Check
from flows.row.model_io import ModelIO
from flows.row.records import Question

NEAR_TIE = PREFILL["fp32"].tie_margin
RED_ARM_MOVES = 0.02
_NAMES = {"worst_row_snr_db": "worst_token_snr_db", "nonfinite_mismatches": "nonfinite_values"}


def in_tokens(checks: list[Check]) -> list[Check]:
    """The judge's checks, under the names that this flow's reports have."""
    return [
        replace(
            check,
            name=_NAMES.get(check.name, check.name),
            detail=check.detail.replace(": row ", ", token "),
        )
        for check in checks
    ]


def describe(judge: Judge, checks: list[Check]) -> dict[str, Any]:
    limits, described = judge.limits, judge.describe(checks)
    return {
        "worst_token_snr_db": described["min_row_snr_db"],
        "probability_difference": limits.max_probability_difference,
        "mean_probability_difference": limits.max_mean_probability_difference,
        "near_tie": limits.tie_margin,
        **{key: described[key] for key in ("max_excess", "min_rounding_snr_db", "min_cosine")},
    }


def weights_check(graph: Graph, precision: str) -> Check:
    """Looser gates are only for a file that really holds the smaller weights, and the reverse."""
    found = ", ".join(f"{count} {dtype}" for dtype, count in graph.weights.items())
    stored = precision if PRECISIONS[precision].weight_types else "fp32"
    return Check(f"share_of_{stored}_weights", graph.share(stored), ">=", 0.9, found)


@dataclass(frozen=True)
class Answer:
    """The model's own head on the graph's last hidden state, beside the reference's answer."""

    max_difference: float
    mean_difference: float
    changed: bool
    margin: float  # between the reference's top two

    @classmethod
    def score(cls, io: ModelIO, question: Question, hidden: np.ndarray) -> "Answer":
        expected = question.probabilities
        got = metrics.softmax(io.logits(hidden[-1], question.token_ids or ()))
        top_two = np.sort(expected)[-2:]
        return cls(
            metrics.max_abs_difference(expected, got),
            float(np.abs(expected - got).mean()),
            bool(metrics.top_label_gap(expected, got) > 0),
            float(top_two[-1] - top_two[0]),
        )
