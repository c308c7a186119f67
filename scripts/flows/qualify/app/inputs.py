"""The README's code that turns a text, a picture or a sound into a graph's inputs.

Each candidate is run on samples, and the first that gives what the model's own processor gives is
taken. Where none does, the README calls that processor, which transformers runs without torch.
"""

import runpy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import chdir, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import require
from edgeproof.storage import strict_json
from edgeproof.storage.temporary import temporary_folder
from flows.bundle.app import example
from flows.inputs import media
from flows.inputs.texts import Text
from flows.models.media_feeds import FIXED_CLIP_S, MediaFeeds
from flows.models.parts import Feed, Part, Wanted
from flows.models.pretrained import Pretrained
from flows.toolchains.example_code import joined

SAMPLE_TEXT = "The film is slow at first, but its ending makes up for that."
_ODD_TEXTS = (SAMPLE_TEXT, "  Ünï Côde, TABS\tand 42 SPACES  ", SAMPLE_TEXT * 200)
_ALIKE = 0.02  # the mean difference of two libraries' resizing, against the values' spread


@dataclass(frozen=True)
class Prepared:
    code: list[str]  # it defines `read_text`, `read_picture` or `read_sound`
    longest: str = ""


def _first_that_agrees(
    app: Path, candidates: Iterable[list[str]], function: str, samples: list[tuple[Any, Feed]]
) -> list[str] | None:
    """Each candidate is run as a user would run it: as a file, in the application's folder."""

    def agrees(read: Callable[[Any], Mapping[str, Any]], sample: Any, expected: Feed) -> bool:
        got = read(sample)
        return all(_alike(values.numpy(), got[name]) for name, values in expected.items())

    with temporary_folder() as folder, chdir(app):
        for parts in candidates:
            (script := folder / "candidate.py").write_text(joined(parts), "utf-8")
            with suppress(Exception):  # it is for another kind of processor
                read = runpy.run_path(str(script))[function]
                if all(agrees(read, *sample) for sample in samples):
                    return parts
    return None


def _alike(right: np.ndarray, found: np.ndarray) -> bool:
    if right.shape != found.shape or right.dtype != found.dtype:
        return False
    return bool(np.abs(right - found).mean() <= _ALIKE * right.std() * (right.dtype.kind == "f"))


def for_texts(app: Path, model: Pretrained, part: Part, wanted: Wanted) -> Prepared:
    tokenizer, feed = model.tokenizer, part.feeds.example
    is_padded = wanted.fixed or "attention_mask" not in feed
    batch, width = feed["input_ids"].shape
    longest = width if is_padded else model.longest
    rows = batch if wanted.fixed else 1
    if model.prompts:
        strict_json.write(app / "prompts.json", model.prompts)

    def by_the_model(text: str) -> Feed:
        length = longest if is_padded else len(model.token_ids(Text("", text), longest))
        tensors = model.tokenized([Text("", text)] * rows, length)
        return {name: tensors[name] for name in feed}

    padding = None
    if is_padded:
        side = "left" if tokenizer.padding_side == "left" else "right"
        padding = {"direction": side, "pad_id": tokenizer.pad_token_id, "length": width}
    prepare = partial(example, "prepare_text", HAS_A_PROMPT=bool(model.prompts.get("default")))
    read = example("read_text", LONGEST=longest, ROWS=rows, PADDING=padding)
    changes = prepare(), prepare(STRIPS=True), prepare(STRIPS=True, LOWERS=True)
    candidates = ([change, read] for change in changes)
    samples = [(text, by_the_model(text)) for text in _ODD_TEXTS]

    to_the_length = "max_length" if is_padded else False
    by_library = example("read_text_by_library", LONGEST=longest, ROWS=rows, PADDING=to_the_length)
    code = _first_that_agrees(app, candidates, "read_text", samples) or [prepare(), by_library]
    return Prepared(code, f"{longest} tokens")


def for_media(app: Path, model: Pretrained, wanted: Wanted) -> Prepared:
    feeds = MediaFeeds(model, wanted)
    samples = list(islice(media.built_in_media(model.medium or "", model.sampling_rate), 3))
    if model.medium == "audio":
        soundfile = require("soundfile", media.EXTRA)
        soundfile.write(app / "sample.wav", samples[0], model.sampling_rate)
        return _for_sounds(app, model, wanted, [(x, feeds.feed([x])) for x in samples])

    samples[0].save(app / "sample.png")
    samples += [samples[1].resize(size) for size in ((640, 427), (301, 900))]
    candidates = _PictureSettings(model.processor).candidates(feeds.fixed_size)
    fed = [(picture, feeds.feed([picture])) for picture in samples]
    by_library = example("read_picture_by_library", FIRST_SIZE=feeds.fixed_size)
    return Prepared(_first_that_agrees(app, candidates, "read_picture", fed) or [by_library])


class _PictureSettings:
    """Processors of one name differ in what they make of their settings, so each reading of them
    is a candidate."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._size, self._crop = self._sides("size"), self._sides("crop_size")

    def candidates(self, first_size: tuple[int, int] | None) -> Iterator[list[str]]:
        filters = require("PIL.Image", media.EXTRA).Resampling
        names = (kind.name for kind in filters if kind == self._setting("resample", 2))
        read = partial(
            example,
            "read_picture",
            FIRST_SIZE=first_size,
            FILTER=next(names, "BILINEAR"),
            SCALE=float(self._setting("rescale_factor", 1, switch="do_rescale")),
            MEAN=self._per_channel("image_mean", 0),
            STD=self._per_channel("image_std", 1),
        )
        for size_rule in self._size_rules():
            for crop in self._crops():
                yield [size_rule, read(CROP=crop)]

    def _size_rules(self) -> Iterator[str]:
        if "width" in self._size:
            size = self._size["width"], self._size["height"]
            step = int(self._setting("ensure_multiple_of", 1))
            yield example("size_fixed", SIZE=size)
            yield example("size_by_nearest_scale", SIZE=size, STEP=step)
        if short := self._size.get("shortest_edge"):
            longest = self._size.get("longest_edge")
            for step in (1, 16):
                yield example(
                    "size_by_short_side", SHORT_SIDE=short, LONGEST_SIDE=longest, STEP=step
                )
            yield example(
                "size_by_short_side", SHORT_SIDE=int(short / self._setting("crop_pct", 1))
            )
            yield example("size_fixed", SIZE=(short, short))

    def _crops(self) -> Iterator[tuple[int, int] | None]:
        yield None
        if "width" in self._crop:
            yield self._crop["width"], self._crop["height"]
        if short := self._size.get("shortest_edge"):
            yield short, short

    def _setting(self, name: str, otherwise: Any, switch: str = "") -> Any:
        value = getattr(self._processor, name, None)
        if value is None or not getattr(self._processor, switch, True):
            return otherwise
        return value

    def _per_channel(self, name: str, otherwise: float) -> list[float]:
        return list(np.ravel(self._setting(name, otherwise, "do_normalize")).astype(float).tolist())

    def _sides(self, name: str) -> dict[str, int]:
        stated = self._setting(name, {})
        if not hasattr(stated, "get"):
            return {}
        keys = "width", "height", "shortest_edge", "longest_edge"
        return {key: int(stated.get(key)) for key in keys if stated.get(key)}


def _for_sounds(
    app: Path, model: Pretrained, wanted: Wanted, samples: list[tuple[Any, Feed]]
) -> Prepared:
    processor, rate = model.processor, model.sampling_rate
    length = getattr(processor, "n_samples", None)
    if not length and wanted.fixed:
        length = FIXED_CLIP_S * rate
    fit = example("fit_sound", RATE=rate, SAMPLES=length)
    readers = [example("read_sound_as_wave", NORMALIZES=choice) for choice in (False, True)]
    if all(hasattr(processor, name) for name in ("mel_filters", "n_fft", "hop_length")):
        np.save(app / "mel_filters.npy", processor.mel_filters)
        readers = [
            example("read_sound_as_log_mel", FRAME=processor.n_fft, HOP=processor.hop_length)
        ]
    code = _first_that_agrees(app, ([fit, read] for read in readers), "read_sound", samples)
    longest = f"{length / rate:g} s" if length else ""
    return Prepared(code or [fit, example("read_sound_by_library")], longest)
