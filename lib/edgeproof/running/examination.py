"""What running a graph on its cases and judging them has shown."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edgeproof.compare import budget, scores
from edgeproof.compare.comparison import Comparison, Measures
from edgeproof.compare.judge import Judge
from edgeproof.errors import StepError
from edgeproof.steps.gates import Control
from edgeproof.storage.arrays import Arrays


@dataclass
class Examination:
    whole: Comparison = field(default_factory=Comparison)
    cases: dict[str, Comparison] = field(default_factory=dict)
    entries: dict[str, dict[str, Any]] = field(default_factory=dict)  # of the cases that are done
    copies: dict[str, int] = field(default_factory=dict)  # the nudged ones that ran each case
    controls: list[Control] = field(default_factory=list)
    unfinished: str = ""  # what is still to be run
    scores: dict[str, Any] | None = None
    outputs_of: Callable[[str], Arrays] = lambda case: {}

    @property
    def has_noise(self) -> bool:
        """Whether its error was set against a measured noise."""
        return bool(self.copies) and any("excess" in m for m in self.whole.outputs.values())

    def measures(self, cases: Iterable[str] | None = None) -> Iterator[Measures]:
        """Of each output of those cases, or of all."""
        for case in self.cases if cases is None else cases:
            yield from self.cases[case].outputs.values()

    def add_scores(self, judge: Judge) -> None:
        """And the budget's gate. Outputs of a wrong shape, or with NaN, have no score."""
        if self.unfinished or not all(map(_was_compared, self.measures())):
            return
        self.scores = scores.measure(judge, self.outputs_of)
        if self.scores and judge.limits.max_drop:
            self.whole.add("", *budget.checks(self.scores, judge.limits))
        elif judge.limits.max_drop and not judge.limits.one_of_a_pair:
            raise StepError("no sample has a score, so no drop is measured. Leave MAX_DROP= out.")

    def take(self, judge: Judge, compared: Iterable[tuple[str, Comparison]]) -> "Examination":
        """Keep the comparison of each case, and judge all of them together."""
        pool = judge.pool()
        for case, comparison in compared:
            self.cases[case] = comparison
            pool.add(comparison)
        self.whole = pool.result()
        return self

    def judge_all(self, judge: Judge, screen: bool = False) -> None:
        self.take(judge, judge.compare_all(self.entries, self.outputs_of, screen))

    def worst_case(self) -> str:
        """The one with the row that agrees least."""

        def agreement(case: str) -> float:
            return min(m.get("worst_row_snr_db", np.inf) for m in self.measures([case]))

        return min(self.cases, key=agreement)

    def failing(self) -> list[str]:
        """The cases that fail; or else those that stand out where all together fail."""
        failed = [case for case, comparison in self.cases.items() if not comparison.passed]
        if failed or self.whole.passed:
            return failed
        excess = {case: comparison.excess for case, comparison in self.cases.items()}
        return [case for case in excess if excess[case] >= np.median(list(excess.values()))]


def _was_compared(measures: Measures) -> bool:
    return "exact" in measures and not measures.get("nonfinite")
