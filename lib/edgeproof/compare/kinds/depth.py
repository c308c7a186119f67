"""Depth maps, whose mean relative error matters."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgeproof.compare.comparison import Comparison, Measures
from edgeproof.compare.kinds.kind import Kind, combined
from edgeproof.compare.measures import share_wrong
from edgeproof.compare.output import Output
from edgeproof.compare.scorer import Scorer
from edgeproof.compare.values import Values
from edgeproof.steps.gates import Check
from edgeproof.storage.arrays import Arrays


class Depth(Kind):
    table_words = ("depth off by {depth_error:.1%} at worst",)
    drawn_as = "levels"

    def judge_case(self, values: Values, into: Comparison, measures: Measures) -> None:
        errors = list(map(depth_error, *np.atleast_3d(values.expected, values.got)))
        measures["depth_error"] = worst = max(errors)
        picture, limit = values.place([errors.index(worst)]), values.limits.max_depth_error
        into.add(values.where, Check("depth_error", worst, "<=", limit, picture))

    def scorers_against_pytorch(self, output: Output) -> list[Scorer]:
        return [Scorer(output, DEPTH_ERROR)]

    def loss_in_words(self, cases: Sequence[Measures], whole: Measures) -> str:
        if not (worst := self.worst_figures(cases)):
            return ""
        return f"the depth is off by {worst['depth_error']:.1%} in the worst picture"

    def worst_figures(self, measured: Sequence[Measures]) -> dict[str, Any]:
        return combined(measured, depth_error=max)

    def drawing(self, output: Output, outputs: Arrays, row: int) -> np.ndarray:
        return np.squeeze(outputs[output.name][row])


def depth_error(expected: np.ndarray, got: np.ndarray) -> float:
    """The mean relative error of one map. A depth near 0 counts as a tenth of the mean one."""
    sizes = np.maximum(np.abs(expected), np.abs(expected).mean() / 10 or 1)
    return float((np.abs(got - expected) / sizes).mean())


DEPTH_ERROR = share_wrong("relative depth error", lambda *pair: (depth_error(*pair), 1))
