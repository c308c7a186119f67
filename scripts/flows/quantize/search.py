"""Give the candidates that hold on the search cases, in an order that is fixed beforehand: the
recipes from the best at the goal to the most exact, then ever more layers in float.

The held-out cases can fail a candidate, but never change the order.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from flows.figures.cost import Cost
from flows.quantize.job import Job
from flows.quantize.trial import Trial
from flows.quantize.trials import Trials

_MOST_PRUNED = 12
_MEMORY_NOISE = 8 << 20  # by which the peak of one graph differs between runs


class Search:
    def __init__(self, trials: Trials, job: Job) -> None:
        self.trials, self._job = trials, job
        self.order = list(job.recipes) or trials.quantizer.usual_recipes(job.goal, job.for_npu)

    def candidates(self) -> Iterator[Trial]:
        """The order decides, and never a timing: two speeds may differ by chance."""
        holding: Iterable[Trial] = filter(self._serves, map(self.trials.of, self.order))
        if self._job.goal == "memory":
            holding = _leanest_first(list(holding))
        any_held = False
        for trial in holding:
            any_held = True
            yield trial

        judged = [trial for trial in self.trials.made if not trial.outcome.error]
        if not judged:
            return
        if not any_held:
            self.trials.refuse_a_wrong_float_graph()
        most_exact = max(judged, key=lambda trial: trial.outcome.snr_db or 0)
        if not self._job.for_npu:  # an NPU would leave a float layer to the CPU
            yield from filter(self._serves, self._with_layers_in_float(most_exact))
        if not most_exact.outcome.passed:  # the held-out limits are looser, so it may still pass
            yield self.trials.with_cost(most_exact)

    def _serves(self, trial: Trial) -> bool:
        """Whether it holds, and needs no more memory than the float graph. A user who asks for the
        smallest file, a recipe or an NPU gets it whatever its memory."""
        if not trial.outcome.passed:
            return False
        memory = _memory(self.trials.with_cost(trial).cost)
        if self._job.goal == "size" or self._job.recipes or self._job.for_npu:
            return True
        return memory <= _memory(self.trials.fp32_cost) + _MEMORY_NOISE

    def _with_layers_in_float(self, start: Trial) -> Iterator[Trial]:
        """The fewest of its most harmful layers that make it hold, and then twice as many each
        time."""
        recipe, ranked = start.recipe, self.trials.most_harmful_layers(start)
        count = 1 if start.outcome.passed else self._fewest_that_hold(recipe, ranked)
        if count >= len(ranked):  # with every layer in float, nothing would be quantized
            return
        yield self.trials.of(recipe, self._without_idle_layers(recipe, ranked[:count]))
        while (count := 2 * count) < len(ranked):
            yield self.trials.of(recipe, ranked[:count])

    def _fewest_that_hold(self, recipe: str, ranked: Sequence[str]) -> int:
        """By bisection. It is the number of all layers if no smaller one holds."""
        counts = range(1, len(ranked))
        return 1 + bisect_left(counts, True, key=lambda count: self._holds(recipe, ranked[:count]))

    def _without_idle_layers(self, recipe: str, layers: list[str]) -> list[str]:
        """The ranking is by the average error and the gates are on the worst, so some layers may
        not be needed in float. The last one is, as the bisection has shown."""
        most_tries = _MOST_PRUNED if self._job.goal == "size" else _MOST_PRUNED // 3
        for name in islice(reversed(layers[:-1]), most_tries):
            fewer = [other for other in layers if other != name]
            if self._holds(recipe, fewer):
                layers = fewer
        return layers

    def _holds(self, recipe: str, float_layers: Sequence[str]) -> bool:
        return self.trials.of(recipe, float_layers).outcome.passed


def _memory(cost: Cost) -> float:
    return cost.peak_memory_bytes or 0


def _leanest_first(trials: list[Trial]) -> list[Trial]:
    """Those within the noise of the leanest keep their order."""
    least = min((_memory(trial.cost) for trial in trials), default=0)
    return sorted(trials, key=lambda trial: max(_memory(trial.cost) - least, _MEMORY_NOISE))
