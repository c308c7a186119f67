"""Logits and probabilities, which give a label for each sample, token, frame or pixel."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from edgeproof.compare import metrics
from edgeproof.compare.cases import Cases
from edgeproof.compare.class_counts import ClassCounts
from edgeproof.compare.comparison import SLIGHT_DOUBT, Comparison, Measures
from edgeproof.compare.groups import joined_arrays
from edgeproof.compare.kinds.kind import Kind, combined, counted_in, total
from edgeproof.compare.meaning import Meaning
from edgeproof.compare.measures import (
    AGREEMENT,
    SCORES_EXTRA,
    Metric,
    SummedMetric,
    share_right,
    share_wrong,
)
from edgeproof.compare.metrics import classes_last
from edgeproof.compare.output import Output
from edgeproof.compare.scorer import Scorer
from edgeproof.compare.values import Values
from edgeproof.errors import require
from edgeproof.steps.gates import Check
from edgeproof.storage.arrays import Arrays

NO_ANSWER = -1  # at a position that is padding
_SMALLEST_VOCABULARY = 1000
_LEAST_PROBABILITY = 1e-6  # a quantized softmax gives exact zeros, which KL would call infinite


class Labels(Kind):
    table_words = (
        "{changed_labels} of {labels} labels changed, "
        "probability off by {probability_difference:.2g}",
    )

    def takes_groups(self, meaning: Meaning) -> bool:
        return meaning.blank is None and meaning.axis in (None, -1, 1)

    def judge_case(self, values: Values, into: Comparison, measures: Measures) -> None:
        rows, limits, by_case = _Rows(values), values.limits, values.by_case
        differences = metrics.row_max_abs_difference(rows.expected_shares, rows.got_shares)
        divergences = by_case(_kl_divergence(rows.expected_shares, rows.got_shares)).mean(1)
        gaps, margin = metrics.top_label_gap(rows.expected, rows.got), rows.tie_margin()
        changes = by_case(gaps > margin).sum(1)
        measures.update(
            probability_difference=by_case(differences).max(1),
            kl_divergence=divergences,
            samples=by_case(gaps).shape[1],
            argmax_disagreements=changes,
            ties=by_case(rows.expected.argmax(1) != rows.got.argmax(1)).sum(1) - changes,
            top_label_gap=by_case(gaps).max(1),
        )
        if values.meaning.kind == "logits" and not rows.is_yes_or_no:
            measures["centered_snr_db"] = rows.centred_snr_db()

        difference, divergence = float(differences.max()), float(divergences.max())
        changed, most_moved = int(changes.max()), rows.worst(differences)
        limit = limits.max_probability_difference
        into.add(values.where, Check("probability_difference", difference, "<=", limit, most_moved))
        first_changed = rows.worst(gaps - margin) if changed else ""
        # With more noise, one of many changed labels may turn out to be a near-tie.
        doubt = SLIGHT_DOUBT if len(gaps) > rows.batch else 0.0
        check = Check("argmax_disagreements", changed, "<=", 0, first_changed)
        into.add(values.where, check, doubt=doubt)
        # A user who says how far probabilities may move has set their only limit.
        if "max_kl_divergence" in limits.given or "max_probability_difference" not in limits.given:
            check = Check("kl_divergence", divergence, "<=", limits.max_kl_divergence, most_moved)
            into.add(values.where, check)
        if values.meaning.blank is not None:
            into.add(values.where, _transcript_check(values, values.meaning.blank, measures))

    def answers(self, output: Output, case: str, outputs: Arrays) -> list[Any]:
        meaning, counted = output.meaning, counted_in(output, case)
        scores = classes_last(np.where(counted, outputs[output.name], -np.inf), meaning.axis)
        labels = scores.argmax(-1)
        if scores.shape[-1] == 1:
            labels = scores[..., 0] > (0 if meaning.kind == "logits" else 0.5)
        asked = np.asarray(classes_last(counted, meaning.axis).any(-1))
        asked = asked & _masked_words(output.reference, case, asked)
        return list(np.atleast_1d(np.where(asked, labels, NO_ANSWER)))

    def scorer_with_labels(self, output: Output, kind_of_label: str) -> Scorer | None:
        match kind_of_label:
            case "class":
                return LabelScorer(output, ACCURACY, labelled=True)
            case "classes":
                return _MultiLabelScorer(output, MICRO_F1, labelled=True)
            case "tags":
                return LabelScorer(output, self._metric(output, ACCURACY), labelled=True)
            case "entities":
                return _EntityScorer(output, ENTITY_F1, labelled=True)
            case "transcript":
                return _TranscriptScorer(output, WORD_ERRORS, labelled=True)
        return None

    def scorers_against_pytorch(self, output: Output) -> list[Scorer]:
        if output.meaning.blank is not None:
            return [_TranscriptScorer(output, WORD_ERRORS)]
        scorer = _MultiLabelScorer if _is_multi_label(output) else LabelScorer
        return [scorer(output, self._metric(output, AGREEMENT))]

    def _metric(self, output: Output, otherwise: Metric) -> Metric:
        answers = (np.extract(labels != NO_ANSWER, labels) for labels in self.some_answers(output))
        return without_a_background(answers) or otherwise

    def loss_in_words(self, cases: Sequence[Measures], whole: Measures) -> str:
        changed = total(cases, "argmax_disagreements")
        return f"{changed} of {total(cases, 'samples')} labels changed" if changed else ""

    def worst_figures(self, measured: Sequence[Measures]) -> dict[str, Any]:
        own = [measures for measures in measured if "argmax_disagreements" in measures]
        if not own:
            return {}
        return {
            "labels": total(own, "samples"),
            "changed_labels": total(own, "argmax_disagreements") + total(own, "ties"),
            **combined(own, probability_difference=max, transcripts=sum, same_transcripts=sum),
        }


class _Rows:
    """Both sides of a case, with a row for each label that counts and a column for each class."""

    def __init__(self, values: Values) -> None:
        self._values, meaning = values, values.meaning
        counted = classes_last(values.counted, meaning.axis)
        self._kept = counted.any(-1)
        self._counted = counted[self._kept]
        self.batch = max(values.expected.shape[:1], default=1)
        self.is_yes_or_no = self._counted.shape[1] == 1
        self.expected, self.got = map(self._as_rows, (values.expected, values.got))
        self.expected_shares, self.got_shares = self.expected, self.got
        if meaning.kind == "logits":
            self.expected_shares, self.got_shares = map(metrics.softmax, (self.expected, self.got))

    def _as_rows(self, side: np.ndarray) -> np.ndarray:
        are_logits = self._values.meaning.kind == "logits"
        rows = classes_last(side, self._values.meaning.axis)[self._kept]
        rows = np.where(self._counted, rows, -np.inf if are_logits else 0)
        if self.is_yes_or_no:  # it stands against its opposite
            return np.hstack([np.zeros_like(rows) if are_logits else 1 - rows, rows])
        return rows

    def tie_margin(self) -> float | np.ndarray:
        """A sample's only label may not change. Of one for each token or pixel, some always do,
        so there the noise of the two rival classes widens the margin."""
        limits, reach = self._values.limits, self._values.reach_of_noise
        has_many_a_sample = self._kept.size > max(self._kept.shape[:1], default=1)
        if not has_many_a_sample or reach is None or "tie_margin" in limits.given:
            return limits.tie_margin
        reach = classes_last(reach, self._values.meaning.axis)[self._kept]
        if self.is_yes_or_no:
            return np.maximum(2 * reach[:, 0], limits.tie_margin)
        rows = np.arange(len(reach))
        of_both = reach[rows, self.expected.argmax(1)] + reach[rows, self.got.argmax(1)]
        return np.asarray(np.maximum(of_both, limits.tie_margin))

    def centred_snr_db(self) -> np.ndarray:
        """A softmax ignores the logits' common offset, which a plain SNR counts as signal."""
        counted, sides = self._counted, (self.expected, self.got)
        centred = (np.where(counted, x - x.mean(1, where=counted, keepdims=True), 0) for x in sides)
        return metrics.row_snr_db(*map(self._values.by_case, centred))

    def worst(self, harm: np.ndarray) -> str:
        """The place, in the output, of the row with the most harm."""
        axis, rank = self._values.meaning.axis, self._values.expected.ndim
        index: list[Any] = []
        if self._kept.ndim:
            index = np.argwhere(self._kept)[harm.argmax()].tolist()
        if axis is not None and rank:
            index.insert(axis % rank, ":")
        return self._values.place(index)


def _kl_divergence(right: np.ndarray, found: np.ndarray) -> np.ndarray:
    right, found = (np.maximum(x, _LEAST_PROBABILITY) for x in (right, found))
    return (right * np.log(right / found) - right + found).sum(1)


def _transcript_check(values: Values, blank: int, measures: Measures) -> Check:
    """Of CTC's logits, as [clip, frame, label]."""
    right, found = (
        [spelled(frames, blank, ()) for frames in side.argmax(-1)]
        for side in (values.expected, values.got)
    )
    changed = [clip for clip in range(len(right)) if right[clip] != found[clip]]
    measures.update(transcripts=len(right), same_transcripts=len(right) - len(changed))
    first = values.place(changed[:1]) if changed else ""
    return Check("changed_transcripts", len(changed), "<=", 0, first)


def spelled(frames: np.ndarray, blank: int, names: Sequence[str]) -> str:
    """The text of CTC's labels. With no `names`, each label is a word."""
    labels = [n for n, _ in groupby(frames.tolist()) if n not in (blank, NO_ANSWER)]
    return "".join(names[n] if n < len(names) else f"{n} " for n in labels)


def _masked_words(reference: Cases, case: str, asked: np.ndarray) -> np.ndarray:
    """A model that fills in masked words only repeats the others, whatever it has lost."""
    mask_token = reference.about_labels.get("mask_token")
    if mask_token is None:
        return asked
    for ids in (joined_arrays(case, reference.inputs) or {}).values():
        are_tokens = ids.shape == asked.shape and ids.max() > 1  # an attention mask is not
        if are_tokens and (is_masked := ids == mask_token).any():
            return np.asarray(is_masked | ~is_masked.any(-1, keepdims=True))
    return asked


def _is_multi_label(output: Output) -> bool:
    shape, *others = output.sample_shapes
    is_one_vector = not others and len(shape) == 1 and shape[0] > 1
    return is_one_vector and output.meaning.axis is None


def without_a_background(answers: Iterable[np.ndarray]) -> Metric | None:
    """The metric for samples that have many labels, most of which are the same one."""
    counts: Counter[Any] = Counter()
    most_in_a_sample = 0
    for labels in answers:
        classes, numbers = np.unique(labels, return_counts=True)
        counts.update(dict(zip(classes.tolist(), numbers.tolist(), strict=True)))
        most_in_a_sample = max(most_in_a_sample, np.size(labels))
    if most_in_a_sample < 2 or len(counts) < 2:
        return None
    ((commonest, count),) = counts.most_common(1)
    return micro_f1_without(commonest) if 2 * count > counts.total() else None


class LabelScorer(Scorer):
    def add(self, label: Any, theirs: Any, ours: Any) -> None:
        truth = theirs if label is None else label
        truth, theirs, ours = (np.ravel(labels) for labels in (truth, theirs, ours))
        known = self._known(truth)
        truth, theirs, ours = truth[known], theirs[known], ours[known]
        self._count(self._kept, theirs, ours)
        self._count(self._learned, truth, theirs)
        self._note(truth, theirs, ours)

    def _known(self, truth: np.ndarray) -> np.ndarray:
        return np.asarray(truth != NO_ANSWER)

    def _count(self, counts: ClassCounts, wanted: np.ndarray, given: np.ndarray) -> None:
        counts.add_labels(wanted, given)

    def lost_classes(self) -> list[dict[str, Any]]:
        """Words may be those of the user's own texts, which no report may list."""
        has_a_vocabulary = any(
            len(shape) == 2 and shape[-1] >= _SMALLEST_VOCABULARY
            for shape in self.output.sample_shapes
        )
        if has_a_vocabulary or "mask_token" in self.output.reference.about_labels:
            return []
        return super().lost_classes()


class _MultiLabelScorer(LabelScorer):
    def _count(self, counts: ClassCounts, wanted: np.ndarray, given: np.ndarray) -> None:
        counts.add_marks(wanted, given)


class _EntityScorer(LabelScorer):
    def _note(self, truth: Any, theirs: Any, ours: Any) -> None:
        tags = ([self.output.class_names[n] for n in side] for side in (truth, theirs, ours))
        super()._note(*tags)


class _TranscriptScorer(Scorer):
    def add(self, label: Any, theirs: Any, ours: Any) -> None:
        blank = self.output.meaning.blank or 0
        theirs, ours = (
            spelled(frames, blank, self.output.class_names) for frames in (theirs, ours)
        )
        self._note(theirs if label is None else str(label), theirs, ours)


def _right_labels(truth: np.ndarray, answer: np.ndarray) -> tuple[int, int]:
    known = truth >= 0
    return int((known & (truth == answer)).sum()), int(known.sum())


def micro_f1_without(background: Any) -> SummedMetric:
    """Over all labels but one, which is so common that it would hold any agreement up."""

    def shared_labels(truth: np.ndarray, answer: np.ndarray) -> tuple[int, int]:
        wanted, given = truth != background, answer != background
        return 2 * int((wanted & (truth == answer)).sum()), int(wanted.sum() + given.sum())

    return share_right("micro F1", shared_labels)


def _shared_entities(truth: list[str | None], answer: list[str | None]) -> tuple[int, int]:
    """Only the first token of each word has a tag."""
    words = [place for place, tag in enumerate(truth) if tag]
    found, right = ([[side[place] for place in words]] for side in (answer, truth))
    scoring = require("seqscore.scoring", SCORES_EXTRA)
    counts = scoring.score_label_sequences(found, right, "BIO", repair="conlleval")[0]
    return 2 * counts.true_pos, counts.total_pos + counts.total_ref


def _word_errors(truth: str, answer: str) -> tuple[int, int]:
    jiwer = require("jiwer", SCORES_EXTRA)
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    right, found = (" ".join(plain(text).split()) for text in (truth, answer))
    counts = jiwer.process_words(right, found)
    return counts.substitutions + counts.deletions + counts.insertions, len(right.split())


ACCURACY = share_right("accuracy", _right_labels)
MICRO_F1 = micro_f1_without(0)
ENTITY_F1 = share_right("entity F1", _shared_entities)
WORD_ERRORS = share_wrong("word error rate", _word_errors)
