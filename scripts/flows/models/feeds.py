"""Turn inputs into a search set, a held-out set, and an example of a shape that neither needs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from edgeproof.compare.reference import UNLABELLED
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
    return _of_texts(model, wanted)


def built_in_texts(task: tasks.Task, mask: str | None, most: int | None = None) -> list[Text]:
    all_of_them, count = read_texts(SENTENCES), min(task.samples, most or task.samples)
    texts = all_of_them[:: max(len(all_of_them) // count, 1)][:count]
    drafts = (tasks.Draft(n, t.text, texts[n - 1].text, mask or "") for n, t in enumerate(texts))
    made = zip(texts, map(task.texts, drafts), strict=True)
    return [replace(text, text=first, second=second) for text, (first, second) in made]


def _of_texts(model: Pretrained, wanted: Wanted) -> Feeds:
    task, inputs = model.task, wanted.inputs
    if wanted.fixed:
        model.use_a_fixed_length()
    longest = min(model.longest, wanted.length or model.longest)
    if inputs:
        texts = read_texts(inputs, pairs=True, column=wanted.column)
    else:
        texts = built_in_texts(task, model.tokenizer.mask_token, wanted.most)
        longest = min(longest, task.longest or longest)
        if wanted.most and not (wanted.fixed or wanted.length):
            longest = min(longest, FEW_TOKENS)
    paired = {text.second is not None for text in texts}
    if len(paired) > 1 or (task.needs_pairs and False in paired):
        raise StepError(
            f"{inputs}: each record needs two texts here, and some have one. "
            "Name them text and text_pair, query and passage, or question and context."
        )
    has_labels = wanted.labelled and any(text.label not in (None, "") for text in texts)
    classes = Classes(model.label_names)
    if kind := task.labels if has_labels else None:
        arrays = text_labels.labels_of(kind, texts, classes, inputs)
        texts = [replace(text, label=label) for text, label in zip(texts, arrays, strict=True)]
    samples = [Sample(text, tuple(model.token_ids(text, longest))) for text in texts]
    sets = split(samples, inputs or SENTENCES)
    repeats = len(texts) - sum(map(len, sets))
    for part in sets if wanted.fixed and not inputs else ():
        # The built-in texts are short, and a range that is calibrated on them would clip a sum.
        filling = replace(part[0].text, text=" ".join(s.text.text for s in filled(part, longest)))
        part.append(Sample(filling, tuple(model.token_ids(filling, longest))))
    length = longest if wanted.fixed else wanted.length
    batch = wanted.batch or (task.fixed_batch if wanted.fixed else None)

    def case(group: Sequence[Sample], length: int, rows: int | None = batch) -> Case:
        chosen = [sample.text for sample in filled(group, rows)]
        own = chosen[: len(group)]
        known: list[Any] = [text.label for text in own] if kind else []
        if kind == "transcript":  # the model has not read all that its target tells of
            are_cut = (len(sample.tokens) >= longest for sample in group)
            known = [UNLABELLED if cut else x for x, cut in zip(known, are_cut, strict=True)]
        if kind == "tags":
            encodings = model.encoded(own, length).encodings
            known = list(map(text_labels.on_tokens, known, own, encodings))
        return Case(model.tokenized(chosen, length), [excerpt(t.text) for t in own], chosen, known)

    def cases(part: list[Sample], prefix: str) -> Lazy[Case]:
        if not batch:
            made = {one.id: one for one in batches(part, prefix, longest)}
            return Lazy(made, lambda name: case(made[name].samples, length or made[name].length))
        even = groups(part, [batch], prefix)
        return Lazy(even, lambda n: case(even[n], length or max(len(s.tokens) for s in even[n])))

    search, held_out = cases(sets[0], "search"), cases(sets[1], "case")
    example = next(iter(search.values()))
    if not wanted.fixed:  # padded, and with no size of 1, so that the trace takes no short cut
        shortest = min(sets[0], key=lambda sample: len(sample.tokens))
        example = case([shortest], min(len(shortest.tokens) + 3, longest - 1), 7)
    counts = {
        "have the same tokens as another, and count once": repeats,
        f"reach the limit of {longest} tokens, and were cut there": sum(
            len(sample.tokens) == longest for sample in samples
        ),
    }
    notes = [f"{count} texts {what}." for what, count in counts.items() if count and inputs]
    notes += classes.notes
    if wanted.labelled and task.labels and not has_labels and texts[0].unread:
        notes.append(
            f"No labels are scored, and these columns are not read: {', '.join(texts[0].unread)}. "
            "If one of them holds the labels, rename it to label."
        )
    if has_labels and not kind:
        notes.append(f"The labels are not used: {task.name} is scored against PyTorch alone.")
    return Feeds(search, held_out, example.feed, len(sets[1]), notes, model.about_labels(kind))
