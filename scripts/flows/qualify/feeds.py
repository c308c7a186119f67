"""Turn inputs into a search set, a held-out set, and an example of a shape that neither needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import StepError
from edgeproof.storage.keys import content_key
from flows.models import tasks
from flows.models.batches import Sample, batches, split
from flows.models.pretrained import Pretrained
from flows.models.texts import read_texts
from flows.qualify import samples

Feed = dict[str, Any]  # of torch tensors
_FIXED_CLIP_S = 5
_LONGEST_FOR_LARGE_OUTPUTS = 64  # where each token has a whole vocabulary of logits


@dataclass(frozen=True)
class Feeds:
    search: dict[str, Feed]
    held_out: dict[str, Feed]
    example: Feed
    samples: int  # that are held out


def feeds_for(
    model: Pretrained, inputs: Path | None, fixed_length: int | None, column: str | None
) -> Feeds:
    """With `fixed_length`, every case has the example's shapes."""
    if model.medium:
        return _of_media(model, inputs, fixed_length)
    if not model.takes_text:
        raise StepError(
            f"{model.source.name} takes neither text, images nor audio. Record it with "
            "record_reference, and give its graph to `make check`."
        )
    return _of_texts(model, inputs, fixed_length, column)


def _groups(items: Sequence[Any], sizes: Sequence[int], full: bool) -> Iterator[list[Any]]:
    """With `full`, the last group is filled up from the start."""
    start, size_of = 0, cycle(sizes)
    while start < len(items):
        size = next(size_of)
        yield [items[n % len(items)] for n in range(start, start + size) if full or n < len(items)]
        start += size


def _of_texts(
    model: Pretrained, inputs: Path | None, fixed_length: int | None, column: str | None
) -> Feeds:
    task, tokenizer = model.task, model.tokenizer
    texts = (
        read_texts(inputs, pairs=True, column=column)
        if inputs
        else samples.built_in_texts(task, tokenizer.mask_token)
    )
    paired = {text.second is not None for text in texts}
    if len(paired) > 1 or (task.texts == "questions" and False in paired):
        raise StepError(
            f"{inputs}: each record needs two texts here, and some have one. "
            "Name them text and text_pair, query and passage, or question and context."
        )
    longest = min(model.longest, fixed_length or model.longest)
    if task.texts in ("masked", "requests") and not inputs:
        longest = min(longest, _LONGEST_FOR_LARGE_OUTPUTS)
    encoded = (
        tokenizer(t.text, t.second, truncation=True, max_length=longest).input_ids for t in texts
    )
    sets = split(
        [Sample(t, tuple(ids)) for t, ids in zip(texts, encoded, strict=True)],
        inputs or samples.SENTENCES,
    )

    def feed(group: Sequence[Sample], length: int) -> Feed:
        seconds = [s.text.second or "" for s in group] if True in paired else None
        return model.tokenized([s.text.text for s in group], seconds, length)

    def cases(part: list[Sample], prefix: str) -> dict[str, Feed]:
        if fixed_length:
            groups = _groups(part, [task.fixed_batch], full=True)
            return {f"{prefix}{n:03d}": feed(group, longest) for n, group in enumerate(groups)}
        return {case.id: feed(case.samples, case.length) for case in batches(part, prefix, longest)}

    search, held_out = cases(sets[0], "search"), cases(sets[1], "case")
    # Padded, and with no size of 1, so that the trace takes no short cut for either.
    shortest = min(sets[0], key=lambda sample: len(sample.tokens))
    example = feed([shortest] * 7, min(len(shortest.tokens) + 3, longest - 1))
    return Feeds(
        search, held_out, next(iter(search.values())) if fixed_length else example, len(sets[1])
    )


def _of_media(model: Pretrained, inputs: Path | None, fixed_length: int | None) -> Feeds:
    medium, processor = model.medium or "", model.processor
    rate = getattr(processor, "sampling_rate", 16000)
    if inputs:
        loaded = [
            samples.read_medium(path, medium, rate) for path in samples.media_files(inputs, medium)
        ]
    else:
        loaded = list(samples.built_in_media(medium, rate))
    distinct = {content_key(values=np.asarray(item)): item for item in loaded}
    items = [distinct[key] for key in sorted(distinct)]
    if len(items) < 2:
        raise StepError(f"{inputs} holds one {medium} only, several times. Add others.")
    captions = cycle(samples.built_in_texts(tasks.VALUES, None)) if model.takes_text else None

    def feed(group: list[Any]) -> Feed:
        if medium == "image":
            group = [image.resize(items[0].size) for image in group] if fixed_length else group
            given = processor(images=group, return_tensors="pt")
        else:  # Whisper's pads to its own 30 s
            own = hasattr(processor, "chunk_length") or hasattr(processor, "max_length")
            if fixed_length and not own:
                size = _FIXED_CLIP_S * rate
                group = [np.pad(clip[:size], (0, max(size - len(clip), 0))) for clip in group]
            padding = {} if own else {"padding": True}
            given = processor(group, sampling_rate=rate, return_tensors="pt", **padding)
        found = {name: x for name, x in given.items() if name in model.parameters}
        if captions:
            length = min(model.longest, fixed_length or 16 + len(group))
            found |= model.tokenized([next(captions).text for _ in group], None, length)
        return found

    # A decoder graph takes no mask of the audio, so no clip may be padded beside another.
    alone = fixed_length or (medium == "audio" and model.task is tasks.GENERATION)

    def cases(part: list[Any], prefix: str) -> dict[str, Feed]:
        groups = _groups(part, [1] if alone else [1, 2], full=False)
        return {f"{prefix}{n:03d}": feed(group) for n, group in enumerate(groups)}

    cut = max(len(items) // 3, 1)
    # Of another size, so that each size that the processor lets vary is seen to.
    first = items[0]
    other = (
        first[: len(first) * 7 // 8]
        if medium == "audio"
        else first.crop((0, 0, first.width, max(first.height * 2 // 3, 1)))
    )
    example = feed([first] if fixed_length else [other] * 3)
    return Feeds(
        cases(items[:cut], "search"), cases(items[cut:], "case"), example, len(items) - cut
    )
