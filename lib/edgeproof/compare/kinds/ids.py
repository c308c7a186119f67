"""Whole numbers and strings, such as chosen labels, tokens and indices. They must match."""

from typing import Any

import numpy as np

from edgeproof.compare.kinds.kind import Kind, counted_in
from edgeproof.compare.kinds.labels import LabelScorer, without_a_background
from edgeproof.compare.meaning import CHOOSES_AN_INDEX
from edgeproof.compare.measures import AGREEMENT
from edgeproof.compare.output import Output
from edgeproof.compare.scorer import Scorer
from edgeproof.storage.arrays import Arrays


class Ids(Kind):
    def answers(self, output: Output, case: str, outputs: Arrays) -> list[Any]:
        rows = zip(np.atleast_1d(outputs[output.name]), counted_in(output, case), strict=True)
        return [row[counted] for row, counted in rows]

    def scorers_against_pytorch(self, output: Output) -> list[Scorer]:
        if _is_handed_through(output):
            return []
        return [_IdScorer(output, without_a_background(self.some_answers(output)) or AGREEMENT)]


class _IdScorer(LabelScorer):
    def _known(self, truth: np.ndarray) -> np.ndarray:
        return np.ones(truth.shape, bool)  # an id may be negative

    def lost_classes(self) -> list[dict[str, Any]]:
        """Any id but a chosen index may be the user's own, which no report may list."""
        return super().lost_classes() if self.output.tensor.made_by in CHOOSES_AN_INDEX else []


def _is_handed_through(output: Output) -> bool:
    """Whether it only repeats an input, or says where the padding is."""

    def repeats_an_input(case: str) -> bool:
        values = output.reference.output(case, output.name)
        return any(np.array_equal(values, x) for x in output.reference.inputs(case).values())

    return output.name.endswith("attention_mask") or all(map(repeats_an_input, output.some_cases))
