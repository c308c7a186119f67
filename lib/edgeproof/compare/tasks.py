"""Does the difference matter? The measures of each kind of output."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from edgeproof.compare import metrics
from edgeproof.compare.limits import Limits
from edgeproof.compare.meaning import Meaning
from edgeproof.steps.gates import Check

Measures = dict[str, Any]
Place = Callable[[Sequence[Any]], str]  # words for an index into the output
_LEAST_PROBABILITY = 1e-6  # a quantized softmax gives exact zeros, which KL would call infinite


def classes_last(values: np.ndarray, axis: int | None) -> np.ndarray:
    return values[..., None] if axis is None or not values.ndim else np.moveaxis(values, axis, -1)


def label_checks(
    meaning: Meaning,
    expected: np.ndarray,
    got: np.ndarray,
    counted: np.ndarray,
    bridged: np.ndarray | None,
    limits: Limits,
    measures: Measures,
    place: Place,
) -> list[Check]:
    """`bridged` says for each value how far the noise can move it."""
    counted = classes_last(counted, meaning.axis)
    rows = counted.any(-1)
    # A label for each sample may not change. Of one for each token or pixel, some always do.
    dense = rows.size > max(rows.shape[:1], default=1)
    logits, counted = meaning.kind == "logits", counted[rows]
    pair = [
        np.where(counted, classes_last(values, meaning.axis)[rows], -np.inf if logits else 0)
        for values in (expected, got)
    ]
    if binary := counted.shape[1] == 1:  # it stands against its opposite
        pair = [np.hstack([np.zeros_like(x) if logits else 1 - x, x]) for x in pair]
    right, found = map(metrics.softmax, pair) if logits else pair
    top, chosen = (x.argmax(1) for x in pair)

    margin: Any = limits.tie_margin
    if dense and bridged is not None and "tie_margin" not in limits.given:
        moves, each = classes_last(bridged, meaning.axis)[rows], np.arange(len(top))
        both = 2 * moves[:, 0] if binary else moves[each, top] + moves[each, chosen]
        margin = np.maximum(both, margin)
    gaps = metrics.top_label_gap(*pair)
    flips = int(np.count_nonzero(gaps > margin))
    ties = int(np.count_nonzero(top != chosen)) - flips
    difference = metrics.max_abs_difference(right, found)
    divergence = float(_kl_divergence(right, found).mean())
    measures.update(
        probability_difference=difference,
        kl_divergence=divergence,
        samples=len(top),
        argmax_disagreements=flips,
        ties=ties,
        top_label_gap=float(gaps.max()),
    )
    if logits and not binary:  # softmax ignores their common offset, which plain SNR calls signal
        centered = (np.where(counted, x - x.mean(1, where=counted, keepdims=True), 0) for x in pair)
        measures["centered_snr_db"] = metrics.snr_db(*centered)

    def worst(harm: np.ndarray) -> str:
        index: list[Any] = np.argwhere(rows)[harm.argmax()].tolist() if rows.ndim else []
        if meaning.axis is not None and expected.ndim:
            index.insert(meaning.axis % expected.ndim, ":")
        return place(index)

    moved, limit = worst(np.abs(right - found).max(1)), limits.max_probability_difference
    checks = [
        Check("probability_difference", difference, "<=", limit, moved),
        Check("argmax_disagreements", flips, "<=", 0, worst(gaps - margin) if flips else ""),
    ]
    if "max_probability_difference" in limits.given and "max_kl_divergence" not in limits.given:
        return checks  # the user has said how far probabilities may move
    return [*checks, Check("kl_divergence", divergence, "<=", limits.max_kl_divergence, moved)]


def transcript_check(
    blank: int, expected: np.ndarray, got: np.ndarray, measures: Measures, place: Place
) -> Check:
    """Of CTC's logits, as [clip, frame, label]."""

    def spelled(logits: np.ndarray) -> list[int]:
        return [label for label, _ in groupby(logits.argmax(-1).tolist()) if label != blank]

    changed = [n for n in range(len(expected)) if spelled(expected[n]) != spelled(got[n])]
    measures.update(transcripts=len(expected), same_transcripts=len(expected) - len(changed))
    return Check("changed_transcripts", len(changed), "<=", 0, place(changed[:1]) * bool(changed))


def _kl_divergence(right: np.ndarray, found: np.ndarray) -> np.ndarray:
    right, found = (np.maximum(x, _LEAST_PROBABILITY) for x in (right, found))
    return (right * np.log(right / found) - right + found).sum(1)


def cosines(expected: np.ndarray, got: np.ndarray) -> np.ndarray:
    """Of rows. One that the reference has as zeros has no direction."""
    return np.where(
        expected.any(1), (metrics.unit_rows(expected) * metrics.unit_rows(got)).sum(1), 1.0
    )


def cosine_check(
    expected: np.ndarray, got: np.ndarray, limits: Limits, measures: Measures, row: Callable
) -> Check:
    found = cosines(expected, got)
    measures["cosine"] = float(found.min())
    return Check("cosine", measures["cosine"], ">=", limits.min_cosine, row(found.argmin()))


def top_classes(scores: np.ndarray) -> np.ndarray:
    """Along the last axis. A lone score is a yes or no."""
    return (scores[..., 0] > 0).astype(int) if scores.shape[-1] == 1 else scores.argmax(-1)


def overlaps(right: np.ndarray, found: np.ndarray, classes: int) -> np.ndarray:
    """For each class, how many pixels have it on both sides, and on either."""
    shared, *each = (
        np.bincount(pixels.ravel(), minlength=classes)
        for pixels in (right[right == found], right, found)
    )
    return np.stack([shared, sum(each) - shared])


def class_overlaps(
    meaning: Meaning, expected: np.ndarray, got: np.ndarray, margin: float
) -> np.ndarray:
    """A pixel whose two best classes are tied keeps its class."""
    scores = [classes_last(values, meaning.axis) for values in (expected, got)]
    if scores[0].shape[-1] == 1:
        scores = [np.concatenate([np.zeros_like(x), x], -1) for x in scores]
    right, found = map(top_classes, scores)
    gaps = scores[0].max(-1) - np.take_along_axis(scores[0], found[..., None], -1)[..., 0]
    return overlaps(right, np.where(gaps <= margin, right, found), scores[0].shape[-1])


def depth_error(expected: np.ndarray, got: np.ndarray) -> float:
    """The mean relative error of one map. A depth near 0 counts as a tenth of the mean one."""
    sizes = np.maximum(np.abs(expected), np.abs(expected).mean() / 10 or 1)
    return float((np.abs(got - expected) / sizes).mean())


def what_was_lost(cases: Sequence[Measures], whole: Measures) -> str:
    """Of one output, in the words of its task; empty where it has none."""

    def total(key: str) -> int:
        return sum(measures.get(key, 0) for measures in cases)

    if total("detections"):
        lost = f"{total('lost_detections')} of {total('detections')} detections are lost"
        return f"{lost}, and {total('added_detections')} are new"
    if "class_iou" in whole:
        return f"class {whole['worst_class']} keeps an overlap of {whole['class_iou']:.0%}"
    if errors := [measures["depth_error"] for measures in cases if "depth_error" in measures]:
        return f"the depth is off by {max(errors):.1%} in the worst picture"
    if changed := total("argmax_disagreements"):
        return f"{changed} of {total('samples')} labels changed"
    return ""


def neighbour_loss(expected: np.ndarray, got: np.ndarray) -> tuple[float, float]:
    """How much less alike a sample's new nearest neighbour is, at worst, in standard deviations of
    its cosines to all others; and the share of samples that keep their neighbour."""
    right, found = (metrics.unit_rows(rows) @ metrics.unit_rows(rows).T for rows in (expected, got))
    others = ~np.eye(len(right), dtype=bool)
    gaps = metrics.top_label_gap(*(np.where(others, x, -np.inf) for x in (right, found)))
    spread = np.maximum(right.std(1, where=others), 1e-6)
    return float((gaps / spread).max()), float((gaps == 0).mean())


def order_check(
    meaning: Meaning,
    expected: np.ndarray,
    got: np.ndarray,
    counted: np.ndarray,
    margin: float,
    measures: Measures,
) -> Check:
    """Scores that the graph ranks above one that is better by more than `margin`."""
    lists = [classes_last(x, meaning.axis) for x in (np.where(counted, expected, -np.inf), got)]
    width = lists[0].shape[-1]  # with one score a sample, the samples are the list
    right, found = (x.reshape(-1, width) if width > 1 else x.reshape(1, -1) for x in lists)
    rising = np.take_along_axis(right, np.argsort(found, axis=1, kind="stable"), 1)
    passed_over = np.where(np.isfinite(rising), np.maximum.accumulate(rising, 1) - rising, 0)
    measures["order_changes"] = changes = int(np.count_nonzero(passed_over > margin))
    measures["ties"] = int(np.count_nonzero(passed_over > 0)) - changes
    return Check("order_changes", changes, "<=", 0)


def tied_places(
    right: np.ndarray, found: np.ndarray, scores: np.ndarray, margin: float
) -> np.ndarray:
    """Where a top-k's index differs only because its score is tied. All three are rows of k.

    A tie that reaches the last place may go on past it, to entries that the reference does not
    list. Their scores are compared all the same, and places before the tie vouch for the indices.
    """
    excused = np.zeros(right.shape, bool)
    for row in np.flatnonzero((right != found).any(1)):
        if len(set(found[row])) < right.shape[1]:
            continue
        groups = np.cumsum(np.abs(np.diff(scores[row], prepend=scores[row, 0])) > margin)
        group_of = dict(zip(right[row].tolist(), groups, strict=True))
        past_the_end = groups[-1] if groups[-1] or len(groups) > 1 else -1
        excused[row] = [
            group_of.get(index, past_the_end) for index in found[row].tolist()
        ] == groups
    return excused
