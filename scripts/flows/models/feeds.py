"""Turn inputs into a search set, a held-out set, and an example of a shape that neither needs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from edgeproof.compare.cases import UNLABELLED
from edgeproof.console import excerpt
from edgeproof.errors import StepError
from edgeproof.kit import SCRIPTS
from flows.inputs import text_labels
from flows.inputs.batches import Sample, batches, filled, groups, split
from flows.inputs.classes import Classes
from flows.inputs.texts import Text, read_texts
from flows.models import tasks
from flows.models.media_feeds import MediaFeeds
from flows.models.parts import FEW_TOKENS, Case, Feeds, Lazy, Wanted
from flows.models.pretrained import Pretrained

SENTENCES = SCRIPTS / "samples" / "sentences.txt"


def feeds_for(model: Pretrained, wanted: Wanted) -> Feeds:
    if model.medium:
        captions = built_in_texts(tasks.VALUES, None) if model.takes_text else []
        return MediaFeeds(model, wanted, captions).feeds()
    if not model.takes_text:
        raise StepError(
            f"{model.name} takes neither text, images nor audio. Give it with its cases, from a "
            "function of yours, as MODEL=<file>.py:<function>."
        )
    return _TextFeeds(model, wanted).feeds()


def built_in_texts(task: tasks.Task, mask: str | None, most: int | None = None) -> list[Text]:
    all_of_them, count = read_texts(SENTENCES), min(task.samples, most or task.samples)
    texts = all_of_them[:: max(len(all_of_them) // count, 1)][:count]
    drafts = (tasks.Draft(n, t.text, texts[n - 1].text, mask or "") for n, t in enumerate(texts))
    made = zip(texts, map(task.texts, drafts), strict=True)
    return [replace(text, text=first, second=second) for text, (first, second) in made]


class _TextFeeds:
    def __init__(self, model: Pretrained, wanted: Wanted) -> None:
        self._model, self._wanted, self._task = model, wanted, model.task
        if wanted.fixed:
            model.use_a_fixed_length()
        self._longest = self._longest_text()
        self._length, self._batch = wanted.length, wanted.batch  # of every case, where fixed
        if wanted.fixed:
            self._length, self._batch = self._longest, wanted.batch or self._task.fixed_batch

        self._texts = self._read_texts()
        self._classes = Classes(model.label_names)
        self._has_labels = wanted.labelled and any(t.label not in (None, "") for t in self._texts)
        self._kind_of_label = self._task.labels if self._has_labels else None

    def feeds(self) -> Feeds:
        samples = list(map(self._sample, self._labelled_texts()))
        search, held_out = split(samples, self._wanted.inputs or SENTENCES)
        notes = list(self._notes(samples, distinct=len(search) + len(held_out)))
        if self._wanted.fixed and not self._wanted.inputs:
            # The built-in texts are short, and a range that is calibrated on them would clip a sum.
            for part in (search, held_out):
                part.append(self._filling_the_length(part))

        search_cases = self._cases(search, "search")
        example = next(iter(search_cases.values())) if self._wanted.fixed else self._example(search)
        about_labels = self._model.about_labels(self._kind_of_label)
        held_out_cases = self._cases(held_out, "case")
        return Feeds(search_cases, held_out_cases, example.feed, len(held_out), notes, about_labels)

    def _longest_text(self) -> int:
        wanted = self._wanted
        limits = [self._model.longest, wanted.length]
        if not wanted.inputs:
            limits.append(self._task.longest)
            if wanted.most and not (wanted.fixed or wanted.length):
                limits.append(FEW_TOKENS)
        return min(filter(None, limits))

    def _read_texts(self) -> list[Text]:
        wanted = self._wanted
        if wanted.inputs:
            texts = read_texts(wanted.inputs, pairs=True, column=wanted.column)
        else:
            texts = built_in_texts(self._task, self._model.tokenizer.mask_token, wanted.most)
        pairs = sum(text.second is not None for text in texts)
        if pairs < len(texts) and (pairs or self._task.needs_pairs):
            raise StepError(
                f"{wanted.inputs}: each record needs two texts here, and some have one. "
                "Name them text and text_pair, query and passage, or question and context."
            )
        return texts

    def _labelled_texts(self) -> list[Text]:
        if not (kind := self._kind_of_label):
            return self._texts
        labels = text_labels.labels_of(kind, self._texts, self._classes, self._wanted.inputs)
        return [replace(text, label=label) for text, label in zip(self._texts, labels, strict=True)]

    def _sample(self, text: Text) -> Sample:
        return Sample(text, tuple(self._model.token_ids(text, self._longest)))

    def _filling_the_length(self, samples: list[Sample]) -> Sample:
        joined = " ".join(sample.text.text for sample in filled(samples, self._longest))
        return self._sample(replace(samples[0].text, text=joined))

    def _cases(self, samples: list[Sample], prefix: str) -> Lazy[Case]:
        if self._batch:
            members = dict(groups(samples, [self._batch], prefix))
            lengths = {name: max(len(s.tokens) for s in own) for name, own in members.items()}
        else:
            varied = list(batches(samples, prefix, self._longest))
            members = {batch.id: batch.samples for batch in varied}
            lengths = {batch.id: batch.length for batch in varied}

        def case(name: str) -> Case:
            return self._case(members[name], self._length or lengths[name], self._batch)

        return Lazy(members, case)

    def _example(self, samples: list[Sample]) -> Case:
        """Padded, and with no size of 1, so that the exporter's trace takes no short cut."""
        shortest = min(samples, key=lambda sample: len(sample.tokens))
        return self._case([shortest], min(len(shortest.tokens) + 3, self._longest - 1), rows=7)

    def _case(self, samples: Sequence[Sample], length: int, rows: int | None) -> Case:
        texts = [sample.text for sample in filled(samples, rows)]
        names = [excerpt(sample.text.text) for sample in samples]
        return Case(
            self._model.tokenized(texts, length), names, texts, self._labels(samples, length)
        )

    def _labels(self, samples: Sequence[Sample], length: int) -> list[Any]:
        if not self._kind_of_label:
            return []
        texts = [sample.text for sample in samples]
        labels = [text.label for text in texts]
        if self._kind_of_label == "tags":
            encodings = self._model.encoded(texts, length).encodings
            return list(map(text_labels.on_tokens, labels, texts, encodings))
        if self._kind_of_label == "transcript":
            # Of a text that was cut, the model has not read all that its target tells of.
            return [UNLABELLED if self._was_cut(s) else s.text.label for s in samples]
        return labels

    def _was_cut(self, sample: Sample) -> bool:
        return len(sample.tokens) >= self._longest

    def _notes(self, samples: Sequence[Sample], distinct: int) -> Iterator[str]:
        if self._wanted.inputs and (repeats := len(samples) - distinct):
            yield f"{repeats} texts have the same tokens as another, and count once."
        if self._wanted.inputs and (cut := sum(map(self._was_cut, samples))):
            yield f"{cut} texts reach the limit of {self._longest} tokens, and were cut there."
        yield from self._classes.notes
        could_score_labels = self._wanted.labelled and self._task.labels
        if could_score_labels and not self._has_labels and (unread := self._texts[0].unread):
            yield (
                f"No labels are scored, and these columns are not read: {', '.join(unread)}. "
                "If one of them holds the labels, rename it to label."
            )
        if self._has_labels and not self._kind_of_label:
            yield f"The labels are not used: {self._task.name} is scored against PyTorch alone."
