"""CLIP and its like as two graphs: one for pictures, and one for texts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgeproof.console import excerpt
from flows.inputs import media_labels
from flows.inputs.batches import filled, groups
from flows.inputs.texts import Text
from flows.models import tasks
from flows.models.feeds import built_in_texts
from flows.models.media_feeds import MediaFeeds
from flows.models.parts import Case, Feed, Feeds, Lazy, Part, Wanted, as_module
from flows.models.pretrained import Pretrained

IMAGES, TEXTS = "image_embeds", "text_embeds"


def parts(model: Pretrained, wanted: Wanted) -> list[Part]:
    pictures = MediaFeeds(model, wanted)
    own_texts = _texts_of(pictures)
    seen, read = pictures.feeds(), _text_feeds(model, wanted, own_texts)
    scale = getattr(model.model, "logit_scale", None)
    about = {"scale": 100.0 if scale is None else float(scale.exp())}
    seen = replace(seen, about_labels=about | ({"kind": "text"} if own_texts else {}))

    def tower(output: str, other: Feed) -> Any:
        """The model's own `forward`. The exporter drops the tower whose output is not used."""
        first = {name: x[:1] for name, x in other.items()}
        return as_module(lambda **own: {output: model.model(**own, **first)[output]}, model.model)

    return [
        Part("image", tower(IMAGES, read.example), seen, {IMAGES: "embedding"}),
        Part("text", tower(TEXTS, seen.example), read, {TEXTS: "embedding"}),
    ]


def _texts_of(pictures: MediaFeeds) -> list[str]:
    """The pictures' captions, or the names of their folders. Each picture's label is its own."""
    if not (folder := pictures.folder):
        return []
    text_of: Callable[[Any], Any] | None = media_labels.transcripts(folder)
    if not text_of and all(path.parent != folder.path for path in folder.files):
        text_of = lambda path: f"a photo of a {path.parent.name.replace('_', ' ')}"  # noqa: E731
    own = {path: str(text_of(path)) for path in folder.files} if text_of else {}
    numbers = {text: number for number, text in enumerate(sorted({*own.values()}))}
    if len(numbers) < 2:
        return []
    pictures.label_of = lambda path: np.array(numbers[own[path]])
    return list(numbers)


def takes_a_mask(model: Pretrained) -> bool:
    """One that takes none, as SigLIP, was trained on texts that are padded to the end."""
    return "attention_mask" in model.tokenizer.model_input_names


def _text_feeds(model: Pretrained, wanted: Wanted, own: Sequence[str]) -> Feeds:
    built_in = built_in_texts(tasks.TWO_TOWERS, None)
    cut, masked = len(built_in) // 3, takes_a_mask(model)
    longest = min(model.longest, wanted.length or model.longest) if masked else model.longest
    size = wanted.batch or int(wanted.fixed)
    held_out = [Text("", text) for text in own] or built_in[cut:]

    def case(texts: Sequence[Text], rows: int = size, padding: int = 0) -> Case:
        needed = max(len(model.token_ids(text, longest)) for text in texts) + padding
        is_fixed = wanted.fixed or wanted.length or not masked
        feed = model.tokenized(filled(texts, rows), longest if is_fixed else min(needed, longest))
        feed = {name: x for name, x in feed.items() if masked or name != "attention_mask"}
        return Case(feed, [excerpt(text.text) for text in texts])

    def cases(texts: Sequence[Text], prefix: str) -> Lazy[Case]:
        made = groups(texts, [size] if size else [1, 4], prefix)
        return Lazy(made, lambda name: case(made[name]))

    example = case([Text("", "a photo")], size if wanted.fixed else 3, padding=3).feed
    return Feeds(cases(built_in[:cut], "search"), cases(held_out, "case"), example, len(held_out))
