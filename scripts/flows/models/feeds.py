"""Turn inputs into a search set, a held-out set, and an example of a shape that neither needs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np

from edgeproof.console import excerpt
from edgeproof.errors import StepError, require
from edgeproof.kit import SCRIPTS
from edgeproof.storage.keys import content_key
from flows.models import media, tasks
from flows.models.batches import Sample, batches, split
from flows.models.parts import Case, Feed, Feeds, Wanted
from flows.models.pretrained import Pretrained
from flows.models.texts import Text, read_texts

SENTENCES = SCRIPTS / "samples" / "sentences.txt"
_FIXED_CLIP_S = 5


def feeds_for(model: Pretrained, wanted: Wanted) -> Feeds:
    if model.medium:
        return _of_media(model, wanted)
    if not model.takes_text:
        raise StepError(
            f"{model.name} takes neither text, images nor audio. Give it with its cases, from a "
            "function of yours, as MODEL=<file>.py:<function>."
        )
    return _of_texts(model, wanted)


def built_in_texts(task: tasks.Task, mask: str | None) -> list[Text]:
    all_of_them = read_texts(SENTENCES)
    texts = all_of_them[:: max(len(all_of_them) // task.samples, 1)][: task.samples]
    drafts = (tasks.Draft(n, t.text, texts[n - 1].text, mask or "") for n, t in enumerate(texts))
    made = zip(texts, map(task.texts, drafts), strict=True)
    return [replace(text, text=first, second=second) for text, (first, second) in made]


def _groups(items: Sequence[Any], sizes: Sequence[int], full: bool) -> Iterator[list[Any]]:
    """With `full`, the last group is filled up from the start."""
    start, size_of = 0, cycle(sizes)
    while start < len(items):
        size = next(size_of)
        yield [items[n % len(items)] for n in range(start, start + size) if full or n < len(items)]
        start += size


def _of_texts(model: Pretrained, wanted: Wanted) -> Feeds:
    task, inputs = model.task, wanted.inputs
    longest = min(model.longest, wanted.length or model.longest)
    if inputs:
        texts = read_texts(inputs, pairs=True, column=wanted.column)
    else:
        texts = built_in_texts(task, model.tokenizer.mask_token)
        longest = min(longest, task.longest or longest)
    paired = {text.second is not None for text in texts}
    if len(paired) > 1 or (task.needs_pairs and False in paired):
        raise StepError(
            f"{inputs}: each record needs two texts here, and some have one. "
            "Name them text and text_pair, query and passage, or question and context."
        )
    samples = [Sample(text, tuple(model.token_ids(text, longest))) for text in texts]
    sets = split(samples, inputs or SENTENCES)
    length = longest if wanted.fixed else wanted.length
    batch = wanted.batch or (task.fixed_batch if wanted.fixed else None)

    def case(group: Sequence[Sample], length: int) -> Case:
        chosen = [sample.text for sample in group]
        return Case(model.tokenized(chosen, length), [excerpt(t.text) for t in chosen], chosen)

    def cases(part: list[Sample], prefix: str) -> dict[str, Case]:
        if not batch:
            made = batches(part, prefix, longest)
            return {one.id: case(one.samples, length or one.length) for one in made}
        return {
            f"{prefix}{n:03d}": case(group, length or max(len(s.tokens) for s in group))
            for n, group in enumerate(_groups(part, [batch], full=True))
        }

    search, held_out = cases(sets[0], "search"), cases(sets[1], "case")
    example = next(iter(search.values()))
    if not wanted.fixed:  # padded, and with no size of 1, so that the trace takes no short cut
        shortest = min(sets[0], key=lambda sample: len(sample.tokens))
        example = case([shortest] * 7, min(len(shortest.tokens) + 3, longest - 1))
    counts = {
        "have the same tokens as another, and count once": len(texts) - sum(map(len, sets)),
        f"reach the limit of {longest} tokens, and were cut there": sum(
            len(sample.tokens) == longest for sample in samples
        ),
    }
    notes = [f"{count} texts {what}." for what, count in counts.items() if count and inputs]
    return Feeds(search, held_out, example.feed, len(sets[1]), notes)


def _of_media(model: Pretrained, wanted: Wanted) -> Feeds:
    medium, notes = model.medium or "", []
    rate = getattr(model.processor, "sampling_rate", 16000)
    if wanted.inputs:
        folder = media.MediaFolder(wanted.inputs, medium, rate)
        loaded = [(folder.name(path), folder.read(path)) for path in folder.files]
        notes = folder.notes
    else:
        made = enumerate(media.built_in_media(medium, rate))
        loaded = [(f"built-in {medium} {number}", item) for number, item in made]
    distinct = {content_key(values=np.asarray(item)): (name, item) for name, item in loaded}
    items = [distinct[key] for key in sorted(distinct)]
    if len(items) < 2:
        raise StepError(f"{wanted.inputs} holds one {medium} only, several times. Add others.")
    if repeats := len(loaded) - len(items):
        notes.append(f"{repeats} files are the same as another, and count once.")
    first = items[0][1]
    captions = cycle(built_in_texts(tasks.VALUES, None)) if model.takes_text else None

    def feed(group: list[Any]) -> Feed:
        if medium == "image":
            given = _pictures(model, group, first.size, wanted)
        else:
            given = _sounds(model, group, rate, wanted)
        found = {name: x for name, x in given.items() if name in model.parameters}
        if captions:
            length = min(model.longest, wanted.length or 16 + len(group))
            found |= model.tokenized([next(captions) for _ in group], length)
        return found

    # A decoder graph takes no mask of the audio, so no clip may be padded beside another.
    alone = wanted.fixed or (medium == "audio" and model.task is tasks.GENERATION)
    sizes = [wanted.batch or 1] if alone or wanted.batch else [1, 2]

    def cases(part: list[Any], prefix: str) -> dict[str, Case]:
        return {
            f"{prefix}{n:03d}": Case(feed([item for _, item in group]), [name for name, _ in group])
            for n, group in enumerate(_groups(part, sizes, full=bool(wanted.batch)))
        }

    # Of another size, so that each size that the processor lets vary is seen to.
    if medium == "audio":
        other = first[: len(first) * 7 // 8]
    else:
        other = first.crop((0, 0, first.width, max(first.height * 2 // 3, 1)))
    example, cut = feed([first] if wanted.fixed else [other] * 3), max(len(items) // 3, 1)
    search, held_out = cases(items[:cut], "search"), cases(items[cut:], "case")
    return Feeds(search, held_out, example, len(items) - cut, notes)


def _pictures(model: Pretrained, group: list[Any], usual: Any, wanted: Wanted) -> Feed:
    """A processor may keep each picture's proportions, so those of a batch get the same ones."""
    size = usual if wanted.fixed else group[0].size
    try:
        images = [image.resize(size) for image in group] if wanted.fixed else group
        given = dict(model.processor(images=images, return_tensors="pt"))
    except (ValueError, RuntimeError):
        images = [image.resize(size) for image in group]
        given = dict(model.processor(images=images, return_tensors="pt"))
    if wanted.picture and tuple(given["pixel_values"].shape[-2:]) != wanted.picture:
        resize = require("torch", "torch").nn.functional.interpolate
        given["pixel_values"] = resize(given["pixel_values"], wanted.picture, mode="bilinear")
        given.pop("pixel_mask", None)
    return given


def _sounds(model: Pretrained, group: list[Any], rate: int, wanted: Wanted) -> Feed:
    processor = model.processor
    if hasattr(processor, "chunk_length") or hasattr(processor, "max_length"):  # it pads by itself
        return dict(processor(group, sampling_rate=rate, return_tensors="pt"))
    if size := wanted.sound or wanted.fixed * _FIXED_CLIP_S * rate:
        group = [np.pad(clip[:size], (0, max(size - len(clip), 0))) for clip in group]
    return dict(processor(group, sampling_rate=rate, return_tensors="pt", padding=True))
