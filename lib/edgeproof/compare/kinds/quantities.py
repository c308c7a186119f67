"""Measured quantities, and scores by which things are ranked."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgeproof.compare import metrics
from edgeproof.compare.comparison import SLIGHT_DOUBT, Comparison, Measures
from edgeproof.compare.kinds.kind import Kind, total
from edgeproof.compare.meaning import MOST_QUANTITIES, Meaning
from edgeproof.compare.measures import Extremes, SummedMetric, summed_metric
from edgeproof.compare.metrics import classes_last
from edgeproof.compare.output import Output
from edgeproof.compare.scorer import Scorer
from edgeproof.compare.sizes import as_rows
from edgeproof.compare.values import Values
from edgeproof.steps.gates import Check


class Quantities(Kind):
    def takes_groups(self, meaning: Meaning) -> bool:
        return True

    def judge_case(self, values: Values, into: Comparison, measures: Measures) -> None:
        judge_variation(values, into, measures)

    def scorer_with_labels(self, output: Output, kind_of_label: str) -> Scorer | None:
        return Scorer(output, CORRELATION, labelled=True) if kind_of_label == "number" else None

    def scorers_against_pytorch(self, output: Output) -> list[Scorer]:
        return [Scorer(output, relative_error(output.sample_shapes, self._mean_sample(output)))]

    def _mean_sample(self, output: Output) -> np.ndarray | float:
        """0 where the samples differ in shape, or are too few."""
        if len(output.sample_shapes) > 1:
            return 0.0
        summed, count = np.zeros(()), 0
        for answer in self.some_answers(output):
            summed, count = summed + np.where(np.isfinite(answer), answer, 0), count + 1
        return summed / count if count > 1 else 0.0


class Ranking(Quantities):
    table_words = ("{order_changes} changes of order",)

    def takes_groups(self, meaning: Meaning) -> bool:
        return False  # the samples of one case may be the list that is ranked

    def judge_case(self, values: Values, into: Comparison, measures: Measures) -> None:
        margin, reach = values.limits.tie_margin, values.reach_of_noise
        if reach is not None and "tie_margin" not in values.limits.given:
            margin = max(margin, 2 * float(np.median(reach[values.counted])))
        passed_over = _passed_over(values)
        changes = int(np.count_nonzero(passed_over > margin))
        measures.update(order_changes=changes, ties=int(np.count_nonzero(passed_over)) - changes)
        into.add(values.where, Check("order_changes", changes, "<=", 0), doubt=SLIGHT_DOUBT)
        judge_variation(values, into, measures)

    def worst_figures(self, measured: Sequence[Measures]) -> dict[str, Any]:
        own = [measures for measures in measured if "order_changes" in measures]
        return {"order_changes": total(own, "order_changes") + total(own, "ties")} if own else {}


def judge_variation(values: Values, into: Comparison, measures: Measures) -> None:
    """Each row's error, against how much the output differs between inputs."""
    variation = values.scale.variation(as_rows(values.expected), as_rows(values.counted))
    variation = np.where(variation > 0, variation, np.square(values.sizes.of_rows))
    snr = metrics.decibels(variation, values.row_error)
    measures["variation_snr_db"] = values.by_case(snr).min(1)
    least = values.limits.min_variation_snr_db
    if least is not None and values.limits.gates_values("min_variation_snr_db"):
        check = Check("variation_snr_db", float(snr.min()), ">=", least, values.row(snr.argmin()))
        into.add(values.where, check)


def _passed_over(values: Values) -> np.ndarray:
    """For each score, by how much better the best one is that the graph ranks below it."""
    expected = np.where(values.counted, values.expected, -np.inf)
    lists = [classes_last(side, values.meaning.axis) for side in (expected, values.got)]
    width = lists[0].shape[-1]
    shape = (-1, width) if width > 1 else (1, -1)  # with one score a sample, they are the list
    right, found = (side.reshape(shape) for side in lists)
    rising = np.take_along_axis(right, np.argsort(found, axis=1, kind="stable"), 1)
    return np.where(np.isfinite(rising), np.maximum.accumulate(rising, 1) - rising, 0)


def _squares(truth: np.ndarray, answer: np.ndarray) -> np.ndarray:
    """For each column: the sums of the squared errors, of the squares and of the values, and the
    number of values."""
    real = np.isfinite(truth)
    right, found = (np.where(real, x, 0).astype(np.float64) for x in (truth, answer))
    return np.stack([np.square(right - found), np.square(right), right, real]).sum(1)


def relative_error(sample_shapes: set[tuple[int, ...]], mean_sample: Any = 0.0) -> SummedMetric:
    """Of an output whose samples have these shapes. Where each is a short vector, or a list of
    such, its values may be in different units. The worst column then gives the score.

    Where positions are pooled, the differences within `mean_sample` are taken out first: a constant
    answer has those too.
    """
    widths = {shape[-1] if shape else 1 for shape in sample_shapes}
    is_a_table = len(widths) == 1 and all(len(shape) <= 2 for shape in sample_shapes)
    columns = min(widths) if is_a_table and 0 < min(widths) <= MOST_QUANTITIES else 1
    offsets = mean_sample - np.mean(mean_sample) if columns == 1 else 0.0

    def note(truth: np.ndarray, answer: np.ndarray) -> np.ndarray:
        return _squares(*(np.reshape(x - offsets, (-1, columns)) for x in (truth, answer)))

    return summed_metric("relative error", note, _relative_error, _exact_and_far_off, is_error=True)


def _relative_error(sums: np.ndarray) -> np.ndarray:
    """Against how much the values vary, as a large mean would hide a constant answer."""
    error, squares, total, count = np.moveaxis(sums, 1, 0)
    variation = squares - total**2 / np.where(count, count, 1)
    is_constant = variation <= 1e-12 * squares
    size = np.where(is_constant, squares, variation)
    size = np.where(size > 0, size, squares.max(-1, keepdims=True))  # a column of zeros
    return np.asarray(np.sqrt(error / np.where(size > 0, size, 1)).max(-1))


def _exact_and_far_off(notes: np.ndarray) -> Extremes:
    """An error has no worst case, so twice the largest that was seen stands for one."""
    exact, far_off = notes.mean(0), notes.mean(0)
    exact[0], far_off[0] = 0, 4 * notes[:, 0].max(0)
    return exact, far_off


def _products(truth: Any, answer: Any) -> tuple[float, ...]:
    x, y = float(truth), float(np.ravel(answer)[0])
    return 1, x, y, x * x, y * y, x * y


def _correlation(sums: np.ndarray) -> np.ndarray:
    _, x, y, xx, yy, xy = (sums / sums[:, :1]).T
    return np.asarray((xy - x * y) / np.sqrt((xx - x * x) * (yy - y * y)))


def _related_and_unrelated(notes: np.ndarray) -> Extremes:
    related, unrelated = notes.mean(0), notes.mean(0)
    unrelated[5] = unrelated[1] * unrelated[2]
    return related, unrelated


CORRELATION = summed_metric(
    "Pearson correlation", _products, _correlation, _related_and_unrelated, useless_below=0.2
)
