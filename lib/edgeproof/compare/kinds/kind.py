"""What a kind of output decides: whether a difference matters, what it costs, and how to say so."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from edgeproof.compare.comparison import Comparison, Measures
from edgeproof.compare.limits import Limits
from edgeproof.compare.meaning import Meaning
from edgeproof.compare.output import Output
from edgeproof.compare.scorer import Scorer
from edgeproof.compare.values import Values
from edgeproof.steps.gates import Check
from edgeproof.storage.arrays import Arrays


class Kind:
    """The methods here judge nothing, and a kind overrides those that it needs."""

    # For the table of variants. The first is used whose figures `worst_figures` gave.
    table_words: tuple[str, ...] = ()
    drawn_as: Literal["boxes", "classes", "levels"] | None = None  # on the results page

    def takes_groups(self, meaning: Meaning) -> bool:
        """Whether `judge_case` can take several cases, and gives the measures of each."""
        return False

    def judge_case(self, values: Values, into: Comparison, measures: Measures) -> None:
        """Add the gates on one output of one case, and put what they measured into `measures`."""

    def judge_with_other_outputs(
        self, output: Output, sides: tuple[Arrays, Arrays], limits: Limits, into: Comparison
    ) -> list[Check]:
        """The gates of a case that need further outputs. `sides` are PyTorch's and the graph's."""
        return []

    def tally(self, values: Values) -> Any:
        """What `judge_all_cases` needs of this case; or None."""

    def joined(self, earlier: Any, later: Any) -> Any:
        """The tally of the cases of both."""
        return earlier + later

    def judge_all_cases(self, tally: Any, limits: Limits, measures: Measures) -> list[Check]:
        return []

    def answers(self, output: Output, case: str, outputs: Arrays) -> list[Any]:
        """One for each row of the output, as its scorers take them."""
        values = np.atleast_1d(outputs[output.name])
        return list(np.where(counted_in(output, case), values, 0))

    def scorer_with_labels(self, output: Output, kind_of_label: str) -> Scorer | None:
        """None if it cannot be scored on such labels."""
        return None

    def scorers_against_pytorch(self, output: Output) -> list[Scorer]:
        return []

    def loss_in_words(self, cases: Sequence[Measures], whole: Measures) -> str:
        """What was lost, in the words of its task."""
        return ""

    def worst_figures(self, measured: Sequence[Measures]) -> dict[str, Any]:
        """Of all that a report measured, on any output."""
        return {}

    def drawing(self, output: Output, outputs: Arrays, row: int) -> np.ndarray:
        """One picture's answer, in the form that `drawn_as` names."""
        raise NotImplementedError

    def some_answers(self, output: Output) -> Iterator[Any]:
        """A sample of PyTorch's."""
        for case in output.some_cases:
            if (expected := output.expected(case)).size:
                yield from self.answers(output, case, {output.name: expected})


class Intermediate(Kind):
    """What its rounding costs is judged in an output that is made from it."""

    def takes_groups(self, meaning: Meaning) -> bool:
        return True


def counted_in(output: Output, case: str) -> np.ndarray:
    return np.atleast_1d(output.unpadded(case, output.expected(case).shape))


def total(measured: Iterable[Measures], key: str) -> int:
    return sum(measures.get(key) or 0 for measures in measured)


def combined(measured: Sequence[Measures], **how: Callable[[list[Any]], Any]) -> dict[str, Any]:
    """Each of those keys that was measured, with its values combined as its keyword says."""
    values = {key: [m[key] for m in measured if m.get(key) is not None] for key in how}
    return {key: how[key](own) for key, own in values.items() if own}
