"""The drop of a score, and the promise of MAX_DROP= about it.

The measured drop must be within the budget. And the samples must rule out a true drop of twice the
budget, so firmly that such a graph passes at most one time in twenty.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from edgeproof.compare import measures
from edgeproof.compare.bootstrap import Bootstrap
from edgeproof.compare.limits import Limits
from edgeproof.compare.measures import Metric, Notes
from edgeproof.errors import StepError
from edgeproof.steps.gates import Check

KEYS = ("metric", "score", "reference_score", "drop", "drop_interval")
DROP, DROP_BOUND = "drop", "drop_bound"  # the names of the two gates
Scores = dict[str, Any]
_TAIL_OF_THE_INTERVAL = 0.025
_MOST_TIMES_AS_MANY = 1000
_NAMED_CLASSES = 5


def fewest_samples(limits: Limits) -> int:
    """On which a graph that changes nothing at all can pass."""
    assert limits.max_drop
    count = math.ceil(-math.log(limits.drop_risk) * 100 / (2 * limits.max_drop))
    one_sample = Bootstrap.of(measures.AGREEMENT, [(1, 1)], [(1, 1)])
    while one_sample.highest_drop(limits.drop_risk, count) > 2 * limits.max_drop:
        count = math.ceil(1.002 * count)  # the formula may miss the bootstrap's bound by a hair
    return count


def refuse_too_few(samples: int, limits: Limits, is_a_search: bool = False) -> None:
    if not limits.max_drop or samples >= (needed := fewest_samples(limits)):
        return
    inputs = f"{needed} or more different inputs"
    if is_a_search:
        inputs = f"{math.ceil(1.5 * needed)} or more inputs, as a third go to the search"
    raise StepError(
        f"a budget of {limits.max_drop:g} points cannot be shown to hold on {samples} samples: it "
        f"needs {needed}. Repeats do not count, nor do samples that chose the recipe. Give "
        f"{inputs}, or a larger MAX_DROP=."
    )


def measured_drop(metric: Metric, theirs: Notes, ours: Notes) -> float:
    difference = 100 * (metric.score(theirs) - metric.score(ours))
    return round(-difference if metric.is_error else difference, 9) + 0  # never -0


@np.errstate(all="ignore")
def paired(
    metric: Metric, theirs: Notes, ours: Notes, limits: Limits, labelled: bool = False
) -> Scores:
    """Of the metric's notes on each sample, for PyTorch and for the graph. In points of 100."""
    bootstrap, reference_score = Bootstrap.of(metric, theirs, ours), metric.score(theirs)
    scores: Scores = {
        "metric": metric.name,
        "score": 100 * metric.score(ours),
        "reference_score": 100 * reference_score,
        "drop": measured_drop(metric, theirs, ours),
        "drop_interval": [
            bootstrap.lowest_drop(_TAIL_OF_THE_INTERVAL, can_gain=labelled),
            bootstrap.highest_drop(_TAIL_OF_THE_INTERVAL),
        ],
        "samples": len(theirs),
        "labelled": labelled,
        "held_out": False,
    }
    if labelled:
        quality = 1 - reference_score if metric.is_error else reference_score
        scores["at_chance"] = not quality > metric.useless_below
    if limits.max_drop:
        times_as_many = (limits.planned_samples or len(theirs)) / len(theirs)
        scores["drop_bound"] = bootstrap.highest_drop(limits.drop_risk, times_as_many)
        if scores["drop"] <= limits.max_drop and scores["drop_bound"] > 2 * limits.max_drop:
            scores["samples_needed"] = math.ceil(len(theirs) * _growth_needed(bootstrap, limits))
    return scores


def _growth_needed(bootstrap: Bootstrap, limits: Limits) -> float:
    """How many times as many samples would do, if the further ones are like these."""
    assert limits.max_drop
    growth = 1.25
    while growth < _MOST_TIMES_AS_MANY:
        if bootstrap.highest_drop(limits.drop_risk, growth) <= 2 * limits.max_drop:
            break
        growth *= 1.25
    return growth


def checks(scores: Scores, limits: Limits) -> list[Check]:
    """The gates of the budget. Raises `StepError` for labels against which nothing can be lost."""
    assert limits.max_drop
    if scores.get("at_chance"):
        raise StepError(
            f"PyTorch itself is no better than chance on these labels ({scores['metric']} "
            f"{scores['reference_score']:.1f}), so no drop could show. Check that they are named "
            "or numbered as the model's are; or remove them, to score against PyTorch's answers."
        )
    drop = Check(DROP, scores["drop"], "<=", limits.max_drop, told(scores))
    if not drop.passed:
        return [drop]
    detail = f"the true drop is under that with a confidence of {1 - limits.drop_risk:.1%}"
    return [drop, Check(DROP_BOUND, scores["drop_bound"], "<=", 2 * limits.max_drop, detail)]


def too_few_in_words(scores: Mapping[str, Any]) -> str:
    return (
        f"Too few samples: the measured drop is within the budget, but {scores['samples']} samples "
        f"cannot rule out twice as much, and about {scores['samples_needed']} would; give more "
        "inputs, or a larger MAX_DROP="
    )


def told(scores: Mapping[str, Any]) -> str:
    low, high = scores["drop_interval"]
    words = f"{scores['metric']} {scores['score']:.2f}"
    if scores.get("output"):
        words += f" in {scores['output']}"
    if scores.get("labelled"):
        words += f", PyTorch {scores['reference_score']:.2f}"
    if scores.get("at_chance"):
        words += ", which is no better than chance"
    words += (
        f": a drop of {scores['drop']:.2f} points (95% interval {low:.2f} to {high:.2f}, on "
        f"{scores['samples']} samples)"
    )
    if lost := scores.get("lost_classes"):
        words += f"; {lost_classes_in_words(lost)}"
    return words


def lost_classes_in_words(lost: list[dict[str, Any]]) -> str:
    named = [
        f"class {entry['class']} is lost, as the graph keeps {entry['kept']} of {entry['of']}"
        for entry in lost[:_NAMED_CLASSES]
    ]
    if more := len(lost) - len(named):
        named.append(f"{more} more classes are lost")
    return "; ".join(named)
