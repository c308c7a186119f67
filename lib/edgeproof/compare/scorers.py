"""A scorer takes one output's answers, sample by sample, and gives the drop of its metric."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from edgeproof.compare import budget, measures, tasks
from edgeproof.compare.answers import NO_ANSWER, AnswerReader, spelled
from edgeproof.compare.class_counts import ClassCounts
from edgeproof.compare.detections import THRESHOLD
from edgeproof.compare.measures import Metric, Notes

_CASES_LOOKED_AT = 64  # to learn what an output's answers are like
_FEWEST_NEIGHBOURS = 8


class Scorer:
    """Where a sample has no label, PyTorch's own answer stands in for it."""

    def __init__(self, reader: AnswerReader, metric: Metric, labelled: bool = False) -> None:
        self.reader, self.metric, self.labelled = reader, metric, labelled
        self.class_names: Sequence[str] = reader.judge.reference.about_labels.get("names") or []
        self._theirs: list[Any] = []
        self._ours: list[Any] = []
        self._kept = ClassCounts()  # of PyTorch's answers, by the graph
        self._learned = ClassCounts()  # of the labels, by PyTorch

    def add(self, label: Any, theirs: Any, ours: Any) -> None:
        """`label` is None, unless the scorer is `labelled`."""
        self._note(theirs if label is None else label, theirs, ours)

    def add_as_one_sample(self, theirs: Sequence[Any], ours: Sequence[Any]) -> None:
        """Rows that are no batch, such as the frames of one sound, are not independent."""
        first = len(self._theirs)
        for their_row, our_row in zip(theirs, ours, strict=True):
            self.add(None, their_row, our_row)
        if isinstance(self.metric, measures.SummedMetric):
            for notes in (self._theirs, self._ours):
                notes[first:] = [np.sum(notes[first:], 0)]

    def _note(self, truth: Any, theirs: Any, ours: Any) -> None:
        self._theirs.append(self.metric.note(truth, theirs))
        self._ours.append(self.metric.note(truth, ours))

    def notes(self) -> tuple[Notes, Notes]:
        """Of PyTorch and of the graph."""
        return self._theirs, self._ours

    def scores(self) -> budget.Scores | None:
        theirs, ours = self.notes()
        if not len(theirs):
            return None
        scores = budget.paired(self.metric, theirs, ours, self.reader.judge.limits, self.labelled)
        scores["output"] = self.reader.name
        lost_classes = self._kept.lost(self.class_names)
        scores["lost_classes"] = [] if self.reader.may_repeat_inputs else lost_classes
        if self.labelled:
            scores["at_chance"] |= self._learned.is_at_chance(len(self.class_names))
        return scores


class LabelScorer(Scorer):
    """For one label for each sample, or for each of its tokens, frames or pixels."""

    def add(self, label: Any, theirs: Any, ours: Any) -> None:
        truth = theirs if label is None else label
        truth, theirs, ours = (np.ravel(labels) for labels in (truth, theirs, ours))
        if self.reader.meaning.kind != "ids":  # whose own values may be negative
            known = truth != NO_ANSWER
            truth, theirs, ours = truth[known], theirs[known], ours[known]
        self._count(self._kept, theirs, ours)
        self._count(self._learned, truth, theirs)
        self._note(truth, theirs, ours)

    def _count(self, counts: ClassCounts, wanted: np.ndarray, given: np.ndarray) -> None:
        counts.add_labels(wanted, given)


class MultiLabelScorer(LabelScorer):
    def _count(self, counts: ClassCounts, wanted: np.ndarray, given: np.ndarray) -> None:
        counts.add_marks(wanted, given)


class EntityScorer(LabelScorer):
    def _note(self, truth: Any, theirs: Any, ours: Any) -> None:
        tags = ([self.class_names[n] for n in side] for side in (truth, theirs, ours))
        super()._note(*tags)


class TranscriptScorer(Scorer):
    def add(self, label: Any, theirs: Any, ours: Any) -> None:
        blank = self.reader.meaning.blank or 0
        theirs, ours = (spelled(frames, blank, self.class_names) for frames in (theirs, ours))
        self._note(theirs if label is None else str(label), theirs, ours)


class SegmentationScorer(Scorer):
    def add(self, label: Any, theirs: Any, ours: Any) -> None:
        their_classes = tasks.top_classes(theirs)
        self._kept.add_labels(their_classes, tasks.top_classes(ours))
        self._note(their_classes if label is None else label, theirs, ours)
        if label is not None:
            answers = measures.classes_at_size(theirs, label.shape)
            self._learned.add_labels(label[label >= 0], answers[label >= 0])


class DetectionScorer(Scorer):
    def add(self, label: Any, theirs: Any, ours: Any) -> None:
        classes = (side.detections(THRESHOLD)[:, 0].astype(int) for side in (theirs, ours))
        self._kept.add_detections(*classes)
        if label is None:
            label = theirs.sure()
            label[:, 1] = 0  # in a label, this column says whether the box holds a crowd
        self._note(label, theirs, ours)


class NeighbourScorer(Scorer):
    """Embeddings may share so large a part that their cosine stays near 1, whatever is lost."""

    def add(self, label: Any, theirs: Any, ours: Any) -> None:
        for embeddings, tokens in ((self._theirs, theirs), (self._ours, ours)):
            embeddings.append(
                tokens.reshape(-1, tokens.shape[-1]).sum(0) if tokens.ndim else [tokens]
            )

    def notes(self) -> tuple[Notes, Notes]:
        widths = {len(embedding) for embedding in self._theirs}
        if len(self._theirs) < _FEWEST_NEIGHBOURS or len(widths) > 1:
            return [], []
        kept = measures.kept_neighbours(np.stack(self._theirs), np.stack(self._ours))
        return [(1, 1)] * len(kept), [(int(one), 1) for one in kept]


def with_labels(reader: AnswerReader, kind_of_label: str) -> Scorer | None:
    """None if that output cannot be scored on such labels."""
    match reader.meaning.kind, kind_of_label:
        case "logits" | "probabilities", "class":
            return LabelScorer(reader, measures.ACCURACY, True)
        case "logits" | "probabilities", "classes":
            return MultiLabelScorer(reader, measures.MICRO_F1, True)
        case "logits" | "probabilities", "tags":
            return LabelScorer(reader, _without_a_background(reader) or measures.ACCURACY, True)
        case "logits" | "probabilities", "entities":
            return EntityScorer(reader, measures.ENTITY_F1, True)
        case "logits" | "probabilities", "transcript":
            return TranscriptScorer(reader, measures.WORD_ERRORS, True)
        case "values" | "scores", "number":
            return Scorer(reader, measures.CORRELATION, True)
        case "segmentation", "mask":
            return SegmentationScorer(reader, measures.MEAN_IOU, True)
        case "detections", "boxes":
            return DetectionScorer(reader, measures.MEAN_AP, True)
    return None


def against_pytorch(reader: AnswerReader) -> list[Scorer]:
    """Empty for an output whose cost cannot be judged by itself."""
    match reader.meaning.kind:
        case "logits" | "probabilities" if reader.meaning.blank is not None:
            return [TranscriptScorer(reader, measures.WORD_ERRORS)]
        case "logits" | "probabilities" if _is_multi_label(reader):
            return [MultiLabelScorer(reader, _without_a_background(reader) or measures.AGREEMENT)]
        case "ids" if _is_handed_through(reader):
            return []
        case "logits" | "probabilities" | "ids":
            return [LabelScorer(reader, _without_a_background(reader) or measures.AGREEMENT)]
        case "values" | "scores":
            return [Scorer(reader, _relative_error(reader))]
        case "embedding":
            return [Scorer(reader, measures.COSINE), NeighbourScorer(reader, measures.NEIGHBOURS)]
        case "segmentation":
            return [SegmentationScorer(reader, measures.MEAN_IOU)]
        case "detections":
            return [DetectionScorer(reader, measures.MEAN_AP)]
        case "depth":
            return [Scorer(reader, measures.DEPTH_ERROR)]
    return []


def _some_cases(reader: AnswerReader) -> list[str]:
    cases = reader.judge.reference.cases
    return cases[:: -(-len(cases) // _CASES_LOOKED_AT)]


def _some_answers(reader: AnswerReader) -> Iterator[Any]:
    for case in _some_cases(reader):
        outputs = reader.judge.expected(case)
        if outputs[reader.name].size:
            yield from reader.read(case, outputs)


def _sample_shapes(reader: AnswerReader) -> set[tuple[int, ...]]:
    reference = reader.judge.reference
    return {reference.output(case, reader.name).shape[1:] for case in reference.cases}


def _relative_error(reader: AnswerReader) -> Metric:
    shapes = _sample_shapes(reader)
    total, count = np.zeros(()), 0
    for answer in _some_answers(reader) if len(shapes) == 1 else ():
        total, count = total + np.where(np.isfinite(answer), answer, 0), count + 1
    return measures.relative_error(shapes, total / count if count > 1 else 0.0)


def _is_multi_label(reader: AnswerReader) -> bool:
    shapes = _sample_shapes(reader)
    is_one_vector = len(shapes) == 1 and len(min(shapes)) == 1 and min(shapes)[0] > 1
    return reader.meaning.axis is None and is_one_vector


def _without_a_background(reader: AnswerReader) -> Metric | None:
    """Where a sample has many labels, and most of all of them are the same one."""
    counts: Counter[Any] = Counter()
    most_in_a_sample = 0
    for labels in _some_answers(reader):
        if reader.meaning.kind != "ids":
            labels = np.extract(labels != NO_ANSWER, labels)
        classes, numbers = np.unique(labels, return_counts=True)
        counts.update(dict(zip(classes.tolist(), numbers.tolist(), strict=True)))
        most_in_a_sample = max(most_in_a_sample, np.size(labels))
    if most_in_a_sample < 2 or len(counts) < 2:
        return None
    ((commonest, count),) = counts.most_common(1)
    return measures.micro_f1_without(commonest) if 2 * count > counts.total() else None


def _is_handed_through(reader: AnswerReader) -> bool:
    """Whether it only repeats an input, or says where the padding is."""
    reference, name = reader.judge.reference, reader.name

    def repeats_an_input(case: str) -> bool:
        output = reference.output(case, name)
        return any(np.array_equal(output, values) for values in reference.inputs(case).values())

    return name.endswith("attention_mask") or all(map(repeats_an_input, _some_cases(reader)))
