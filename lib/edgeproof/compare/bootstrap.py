"""How large may the true drop be, given the samples?

This is a Bayesian bootstrap: the drop is computed many times, with random weights on the samples.
Those show only the harm that was seen. So one imagined sample joins them, which PyTorch gets right
and the graph wrong (Learned-Miller and Thomas, 2019, after Gaffke). For a count of changed labels,
that gives exactly the Clopper-Pearson bound.
"""

from dataclasses import dataclass

import numpy as np

from edgeproof.compare import measures
from edgeproof.compare.measures import Metric, Notes, SummedMetric

_DRAWS, _DRAWS_AT_ONCE = 20_000, 2_000
_MOST_GROUPS = 400
# A score that is no sum is computed anew with each group of samples left out, which is slow. So
# the groups are few, and their spread is widened as Student's t for that number would widen it.
_JACKKNIFE_GROUPS, _JACKKNIFE_WIDENING = 20, 1.25


@dataclass(frozen=True)
class Bootstrap:
    metric: SummedMetric
    groups: np.ndarray  # [group, side, ...]: the summed notes of PyTorch's side and of the graph's
    repeats: np.ndarray  # how often each group occurs
    right: np.ndarray  # the notes of the imagined sample
    wrong: np.ndarray

    @classmethod
    def of(cls, metric: Metric, theirs: Notes, ours: Notes) -> "Bootstrap":
        if not isinstance(metric, SummedMetric):
            return _from_a_jackknife(metric, theirs, ours)
        notes = np.stack([np.array(side, np.float64) for side in (theirs, ours)], 1)
        groups, repeats = np.unique(notes, axis=0, return_counts=True)
        if len(groups) > _MOST_GROUPS:
            groups = np.stack([part.sum(0) for part in np.array_split(notes, _MOST_GROUPS)])
            repeats = np.ones(_MOST_GROUPS, int)
        return cls(metric, groups, repeats, *metric.extremes(notes[:, 1]))

    def highest_drop(self, risk: float, times_as_many: float = 1) -> float:
        """In points. The true drop lies above it with that probability at most. `times_as_many`
        tells what more samples of the same kind would show."""
        drops = self._drops(np.stack([self.right, self.wrong]), times_as_many)
        return float(np.quantile(drops, 1 - risk))

    def lowest_drop(self, risk: float, can_gain: bool) -> float:
        """A graph `can_gain` on PyTorch only where both are scored on labels."""
        imagined = np.stack([self.wrong if can_gain else self.right, self.right])
        return float(np.quantile(self._drops(imagined, 1), risk))

    def _drops(self, imagined: np.ndarray, times_as_many: float) -> np.ndarray:
        random = np.random.default_rng(0)
        # Even quantiles in place of random draws, as this one weight decides most of the bound.
        imagined_weights = -np.log((np.arange(_DRAWS) + 0.5) / _DRAWS)
        notes = np.concatenate([self.groups, imagined[None]])
        drops = []
        for own_weights in imagined_weights.reshape(-1, _DRAWS_AT_ONCE):
            shape = _DRAWS_AT_ONCE, len(self.repeats)
            weights = random.standard_gamma(self.repeats * times_as_many, shape)
            sums = np.tensordot(np.column_stack([weights, own_weights]), notes, 1)
            drops.append(self.metric.of_sums(sums[:, 0]) - self.metric.of_sums(sums[:, 1]))
        return np.concatenate(drops) * (-100 if self.metric.is_error else 100)


def _from_a_jackknife(metric: Metric, theirs: Notes, ours: Notes) -> Bootstrap:
    """Turn the score into a share, to which each group adds its pseudo-value."""
    count = min(len(theirs), _JACKKNIFE_GROUPS)
    size = len(theirs) / count
    groups = np.full((count, 2, 2), size)
    for side, notes in enumerate((theirs, ours)):
        others = ([x for n, x in enumerate(notes) if n % count != out] for out in range(count))
        without_each = np.array([metric.score(part) for part in others])
        spread = _JACKKNIFE_WIDENING * (count - 1) * (without_each.mean() - without_each)
        groups[:, side, 0] = size * (metric.score(notes) + spread)
    right, wrong = np.array([[1.0, 1], [0, 1]])
    return Bootstrap(measures.AGREEMENT, groups, np.ones(count), right, wrong)
