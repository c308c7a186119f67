"""The limits for a row graph, and how one record is measured against them."""

from dataclasses import dataclass

import numpy as np

from edgeproof import metrics
from edgeproof.gates import Check
from edgeproof.graphs import Graph
from flows.row.host import HostModel
from flows.row.records import Question

NEAR_TIE = 0.02
RED_ARM_MOVES = 0.02


@dataclass(frozen=True)
class RowLimits:
    worst_token_snr_db: float
    probability_difference: float
    mean_probability_difference: float
    near_tie: float  # the reference's top-two margin up to which the answer may change


LIMITS = {
    "fp32": RowLimits(90.0, 0.02, 0.002, NEAR_TIE),
    "fp16": RowLimits(40.0, 0.02, 0.002, NEAR_TIE),
    "int8": RowLimits(10.0, 0.15, 0.02, 0.15),
}


def weights_check(graph: Graph, precision: str) -> Check:
    """Looser gates are only for a file that really holds the smaller weights, and the reverse."""
    found = ", ".join(f"{count} {dtype}" for dtype, count in graph.weights.items())
    return Check(f"share_of_{precision}_weights", graph.share(precision), ">=", 0.9, found)


def hidden_checks(
    expected: np.ndarray, got: np.ndarray, limits: RowLimits, name: str
) -> tuple[list[Check], np.ndarray | None]:
    """The checks of one record's hidden states, and the SNR of each token if there is one."""
    shapes = f"record {name}: graph {list(got.shape)}, reference {list(expected.shape)}"
    same_shape = Check("shape_matches", expected.shape == got.shape, "==", True, shapes)
    if not same_shape.passed:
        return [same_shape], None
    snr, nonfinite = metrics.row_snr_db(expected, got), int((~np.isfinite(got)).sum())
    where = f"record {name}, token {snr.argmin()}"
    return [
        same_shape,
        Check("nonfinite_values", nonfinite, "==", 0, f"record {name}" if nonfinite else ""),
        Check("worst_token_snr_db", float(snr.min()), ">=", limits.worst_token_snr_db, where),
    ], snr


@dataclass(frozen=True)
class Answer:
    """The model's own head on the graph's last hidden state, beside the reference's answer."""

    max_difference: float
    mean_difference: float
    changed: bool
    margin: float  # between the reference's top two

    @classmethod
    def score(cls, host: HostModel, question: Question, hidden: np.ndarray) -> "Answer":
        expected = question.probabilities
        got = metrics.softmax(host.logits(hidden[-1], question.token_ids or ()))
        top_two = np.sort(expected)[-2:]
        return cls(
            metrics.max_abs_difference(expected, got),
            float(np.abs(expected - got).mean()),
            bool(metrics.top_label_gap(expected, got) > 0),
            float(top_two[-1] - top_two[0]),
        )
