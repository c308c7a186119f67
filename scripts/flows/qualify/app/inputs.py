"""The README's code that turns a text, a picture or a sound into a graph's inputs.

Each candidate is run on samples, and the first that gives what the model's own processor gives is
taken. Where none does, the README calls that processor, which transformers runs without torch.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import require
from edgeproof.storage import strict_json
from flows.inputs import media
from flows.inputs.texts import Text
from flows.models.media_feeds import FIXED_CLIP_S, MediaFeeds
from flows.models.parts import Feed, Part, Wanted
from flows.models.pretrained import Pretrained

SAMPLE_TEXT = "The film is slow at first, but its ending makes up for that."
_ODD_TEXTS = (SAMPLE_TEXT, "  Ünï Côde, TABS\tand 42 SPACES  ", SAMPLE_TEXT * 200)
_ALIKE = 0.02  # the mean difference of two libraries' resizing, against the values' spread


@dataclass(frozen=True)
class Prepared:
    code: str  # it defines `read_text`, `read_picture` or `read_sound`
    longest: str = ""


def _first_that_agrees(
    app: Path, codes: Iterable[str], function: str, samples: list[tuple[Any, Feed]]
) -> str | None:
    def agrees(read: Callable[..., Mapping[str, Any]], given: Any, right: Feed) -> bool:
        found = read(*given)
        return all(_alike(x.numpy(), found[name]) for name, x in right.items())

    before = Path.cwd()
    os.chdir(app)
    try:
        for code in codes:
            with suppress(Exception):  # it is for another kind of processor
                exec(code, names := {"np": np})
                if all(agrees(names[function], *sample) for sample in samples):  # type: ignore[arg-type]
                    return code
    finally:
        os.chdir(before)
    return None


def _alike(right: np.ndarray, found: np.ndarray) -> bool:
    if right.shape != found.shape or right.dtype != found.dtype:
        return False
    return bool(np.abs(right - found).mean() <= _ALIKE * right.std() * (right.dtype.kind == "f"))


_TEXT = """import json
from tokenizers import Tokenizer

tokenizer = Tokenizer.from_file("tokenizer.json")
tokenizer.enable_truncation({longest})
{padding}
{prompt}

def read_text(text, second=None):
    tokens = tokenizer.encode({text}, second)
    ids = dict(input_ids=tokens.ids, attention_mask=tokens.attention_mask)
    ids["token_type_ids"] = tokens.type_ids
    return {{name: np.array([values] * {rows}, np.int64) for name, values in ids.items()}}
"""
_TEXT_BY_LIBRARY = """import json
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
{prompt}

def read_text(text, second=None):
    cut = dict(truncation=True, max_length={longest}, padding={padding}, return_attention_mask=True)
    tokens = tokenizer({text}, second, **cut)
    return {{name: np.array([values] * {rows}, np.int64) for name, values in tokens.items()}}
"""
_PROMPT = 'prompt = json.load(open("prompts.json", encoding="utf-8"))["default"]\n'


def for_texts(app: Path, model: Pretrained, part: Part, wanted: Wanted) -> Prepared:
    tokenizer, example = model.tokenizer, part.feeds.example
    is_padded = wanted.fixed or "attention_mask" not in example
    rows, width = example["input_ids"].shape
    longest, rows = width if is_padded else model.longest, rows if wanted.fixed else 1
    if model.prompts:
        strict_json.write(app / "prompts.json", model.prompts)
    prompted = bool(model.prompts.get("default"))
    same = {"longest": longest, "rows": rows, "prompt": _PROMPT * prompted}
    padding = "tokenizer.no_padding()"
    if is_padded:
        side = f'direction="{"left" if tokenizer.padding_side == "left" else "right"}"'
        padding = (
            f"tokenizer.enable_padding({side}, pad_id={tokenizer.pad_token_id}, length={width})"
        )
    forms = [
        f"{'prompt + ' * prompted}text{ending}" for ending in ("", ".strip()", ".strip().lower()")
    ]

    def right(text: str) -> Feed:
        length = longest if is_padded else len(model.token_ids(Text("", text), longest))
        feed = model.tokenized([Text("", text)] * rows, length)
        return {name: feed[name] for name in example}

    codes = (_TEXT.format(**same, padding=padding, text=form) for form in forms)
    code = _first_that_agrees(app, codes, "read_text", [((t,), right(t)) for t in _ODD_TEXTS])
    padding = '"max_length"' if is_padded else "False"
    code = code or _TEXT_BY_LIBRARY.format(**same, padding=padding, text=forms[0])
    return Prepared(code, f"{longest} tokens")


def for_media(app: Path, model: Pretrained, wanted: Wanted) -> Prepared:
    feeds = MediaFeeds(model, wanted)
    samples = list(islice(media.built_in_media(model.medium or "", model.sampling_rate), 3))
    if model.medium == "audio":
        soundfile = require("soundfile", media.EXTRA)
        soundfile.write(app / "sample.wav", samples[0], model.sampling_rate)
        return _for_sounds(app, model, wanted, [((x,), feeds.feed([x])) for x in samples])
    samples[0].save(app / "sample.png")
    samples += [samples[1].resize(size) for size in ((640, 427), (301, 900))]
    size = f"    picture = picture.resize({feeds.fixed_size})\n" if feeds.fixed_size else ""
    codes = (code.replace("FIXED_SIZE", size) for code in _picture_codes(model.processor))
    code = _first_that_agrees(
        app, codes, "read_picture", [((x,), feeds.feed([x])) for x in samples]
    )
    return Prepared(code or _PICTURE_BY_LIBRARY.replace("FIXED_SIZE", size))


_PICTURE = """from PIL import Image


def read_picture(picture):
    picture = picture.convert("RGB")
FIXED_SIZE{size}
    picture = picture.resize((width, height), Image.Resampling.{filter})
{crop}    pixels = (np.asarray(picture) * {scale!r} - {mean}) / {std}
    pixels = pixels.transpose(2, 0, 1)[None].astype(np.float32)
    return dict(pixel_values=pixels, pixel_mask=np.ones(pixels[:, 0].shape, np.int64))
"""
_PICTURE_BY_LIBRARY = """from PIL import Image
from transformers import AutoImageProcessor

processor = AutoImageProcessor.from_pretrained(".")


def read_picture(picture):
    picture = picture.convert("RGB")
FIXED_SIZE    return dict(processor(images=picture, return_tensors="np"))
"""
_BY_SHORT_SIDE = """    short, long = sorted(picture.size)
    side = {side}
    sides = round(side){cut}, int(side * long / short){cut}
    width, height = sides if picture.width <= picture.height else sides[::-1]"""
_NEAREST_SCALE = """    scales = {width} / picture.width, {height} / picture.height
    scale = min(scales[::-1], key=lambda factor: abs(1 - factor))
    width, height = (round(scale * side / {step}) * {step} for side in picture.size)"""
_CROP = """    left, top = (width - {0}) // 2, (height - {1}) // 2
    picture = picture.crop((left, top, left + {0}, top + {1}))
"""


def _picture_codes(processor: Any) -> Iterator[str]:
    def setting(name: str, otherwise: Any, switch: str = "") -> Any:
        value = getattr(processor, name, None)
        return otherwise if value is None or not getattr(processor, switch, True) else value

    def sides(name: str) -> dict[str, int]:
        stated = setting(name, {})
        keys = "width", "height", "shortest_edge", "longest_edge"
        return {
            key: int(stated.get(key)) for key in keys if hasattr(stated, "get") and stated.get(key)
        }

    size, crop = sides("size"), sides("crop_size")
    sizes, crops = (
        [],
        ["", *([_CROP.format(crop["width"], crop["height"])] if "width" in crop else [])],
    )
    if "width" in size:
        sizes.append(f"    width, height = {size['width']}, {size['height']}")
        sizes.append(_NEAREST_SCALE.format(**size, step=int(setting("ensure_multiple_of", 1))))
    if short := size.get("shortest_edge"):
        side = (
            f"min({short}, {size['longest_edge']} * short / long)"
            if size.get("longest_edge")
            else short
        )
        sizes += [_BY_SHORT_SIDE.format(side=side, cut=cut) for cut in ("", " // 16 * 16")]
        sizes.append(_BY_SHORT_SIDE.format(side=int(short / setting("crop_pct", 1)), cut=""))
        sizes.append(f"    width, height = {short}, {short}")
        crops.append(_CROP.format(short, short))
    mean, std = (
        np.ravel(setting(name, plain, "do_normalize")).astype(float).tolist()
        for name, plain in (("image_mean", 0), ("image_std", 1))
    )
    scale = float(setting("rescale_factor", 1, "do_rescale"))
    filters = require("PIL.Image", media.EXTRA).Resampling
    name = next((kind.name for kind in filters if kind == setting("resample", 2)), "BILINEAR")
    for rule in sizes:
        for cut in crops:
            yield _PICTURE.format(size=rule, crop=cut, filter=name, scale=scale, mean=mean, std=std)


_SOUND = """import soundfile
{setup}

def read_sound(sound):
    \"\"\"One channel at {rate} Hz.\"\"\"
{length}{body}
"""
_WAVE = """    sound = sound[None].astype(np.float32)
    return dict(input_values=sound, attention_mask=np.ones(sound.shape, np.int32))"""
_NORMALIZED = "    sound = (sound - sound.mean()) / np.sqrt(sound.var() + 1e-7)\n"
_LOG_MEL = """    padded = np.pad(sound, {frame} // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, {frame})[::{hop}][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning({frame} + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(power @ np.load("mel_filters.npy"), 1e-10)).T
    levels = (np.maximum(levels, levels.max() - 8) + 4) / 4
    return dict(input_features=levels[None].astype(np.float32))"""
_SOUND_BY_LIBRARY = """from transformers import AutoFeatureExtractor

processor = AutoFeatureExtractor.from_pretrained(".")
"""


def _for_sounds(
    app: Path, model: Pretrained, wanted: Wanted, samples: list[tuple[Any, Feed]]
) -> Prepared:
    processor, rate = model.processor, model.sampling_rate
    count = getattr(processor, "n_samples", None) or wanted.fixed * FIXED_CLIP_S * rate
    length = f"    sound = np.pad(sound, (0, {count}))[:{count}]\n" if count else ""
    bodies = [_WAVE, _NORMALIZED + _WAVE]
    if all(hasattr(processor, name) for name in ("mel_filters", "n_fft", "hop_length")):
        np.save(app / "mel_filters.npy", processor.mel_filters)
        bodies = [_LOG_MEL.format(frame=processor.n_fft, hop=processor.hop_length)]
    codes = (_SOUND.format(setup="", rate=rate, length=length, body=body) for body in bodies)
    call = f'    return dict(processor(sound, sampling_rate={rate}, return_tensors="np"))'
    by_library = _SOUND.format(setup=_SOUND_BY_LIBRARY, rate=rate, length=length, body=call)
    code = _first_that_agrees(app, codes, "read_sound", samples) or by_library
    return Prepared(code, f"{count / rate:g} s" if count else "")
