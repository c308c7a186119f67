"""How often does a graph pass MAX_DROP=1, if its true drop is a half, one or two points?

Samples are drawn from a seed, and go through the product's own gates. In a search, every candidate
has that true drop, and their errors are independent, which is the worst case for the promise.
"""

from functools import cache

import numpy as np
from measure import Result

from edgeproof.compare import budget
from edgeproof.compare.kinds.labels import ACCURACY
from edgeproof.compare.limits import Limits

LIMITS = Limits.of("int8", max_drop=1)
TRIALS, CANDIDATES = 2000, 8
SIZES, TRUE_DROPS = (150, 600, 5000), (0.5, 1, 2)
# With labels, rounding also turns some of PyTorch's wrong answers into right ones.
GAINED = {"agreement": 0.0, "accuracy": 0.005}


fewest_samples = cache(budget.fewest_samples)


@cache
def passes(count, lost, gained, candidate):
    limits = LIMITS.for_candidate(candidate) if candidate else LIMITS
    if count < fewest_samples(limits) or 100 * (lost - gained) / count > limits.max_drop:
        return False  # refused, or over the budget as measured
    theirs, ours = np.ones((2, count, 2))
    ours[:lost, 0], theirs[lost : lost + gained, 0] = 0, 0
    scores = budget.paired(ACCURACY, theirs, ours, limits, labelled=True)
    return all(check.passed for check in budget.checks(scores, limits))


def share_that_passes(random, count, true_drop, gained, candidates):
    shares = [true_drop / 100 + gained, gained, 1 - true_drop / 100 - 2 * gained]
    passed = 0
    for _ in range(TRIALS):
        draws = zip(candidates, random.multinomial(count, shares, len(candidates)), strict=True)
        passed += any(passes(count, *map(int, drawn[:2]), number) for number, drawn in draws)
    return 100 * passed / TRIALS


def run(folder):
    random, worst = np.random.default_rng(0), 0
    print(
        "| Score | Samples | Judged | 0.5 points | 1 point | 2 points |\n|---|---|---|---|---|---|"
    )
    for metric, gained in GAINED.items():
        for count in SIZES:
            for judged, candidates in (
                ("one graph", [None]),
                ("a search", range(1, CANDIDATES + 1)),
            ):
                shares = [
                    share_that_passes(random, count, drop, gained, candidates)
                    for drop in TRUE_DROPS
                ]
                print(
                    f"| {metric} | {count} | {judged} | {' | '.join(f'{x:.1f}%' for x in shares)} |"
                )
                worst = max(worst, shares[-1])
    print()
    yield Result("Passes at twice the budget, at worst / one in twenty", worst, 5, "%", "<=", 1)
