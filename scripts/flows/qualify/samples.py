"""The inputs on which a model is recorded: the user's, or built-in ones."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import StepError, first_line, require
from flows.models.tasks import Task
from flows.models.texts import Text, read_texts

SENTENCES = Path(__file__).resolve().parents[2] / "samples" / "sentences.txt"
EXTRA = "qualify"
_SUFFIXES = {
    "image": (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".gif", ".tif", ".tiff"),
    "audio": (".wav", ".flac", ".ogg", ".mp3", ".opus", ".aiff"),
}
_LONGEST_CLIP_S = 30
_PLACES = (
    "in Lisbon",
    "said the BBC",
    "at the Venice Film Festival",
    "wrote Le Monde in Paris",
    "in New South Wales",
)
_REQUESTS = (
    "Translate English to German: ",
    "Summarize: ",
    "Is this review positive or negative? ",
)


def built_in_texts(task: Task, mask: str | None) -> list[Text]:
    all_of_them = read_texts(SENTENCES)
    texts = all_of_them[:: max(len(all_of_them) // task.samples, 1)][: task.samples]

    def made(number: int, text: Text) -> Text:
        words, other = text.text.split(), texts[number - 1].text
        middle = len(words) // 2
        first, second = {
            "sentences": (text.text, None),
            "places": (f"{text.text.rstrip('.')}, {_PLACES[number % len(_PLACES)]}.", None),
            "masked": (" ".join([*words[:middle], mask or "", *words[middle + 1 :]]), None),
            "requests": (_REQUESTS[number % len(_REQUESTS)] + text.text, None),
            "queries": (
                " ".join(words[: middle + 2]),
                other if number % 2 else f"{other} {text.text}",
            ),
            "pairs": (text.text, other if number % 2 else " ".join(words[: middle + 2])),
            "questions": (f"What is said of {' '.join(words[:3])}?", f"{other} {text.text}"),
        }[task.texts]
        return replace(text, text=first, second=second)

    return [made(number, text) for number, text in enumerate(texts)]


def media_files(folder: Path, medium: str) -> list[Path]:
    found = sorted(
        p for p in folder.rglob("[!.]*") if p.suffix.lower() in _SUFFIXES[medium] and p.is_file()
    )
    if len(found) < 2:
        raise StepError(
            f"{folder} must hold two or more {medium} files ({', '.join(_SUFFIXES[medium])}): "
            "some to choose a recipe on, and others to judge it."
        )
    return found


def read_medium(path: Path, medium: str, rate: int) -> Any:
    try:
        if medium == "image":
            with require("PIL.Image", EXTRA).open(path) as image:
                return require("PIL.ImageOps", EXTRA).exif_transpose(image).convert("RGB")
        with require("soundfile", EXTRA).SoundFile(path) as clip:
            samples = clip.read(_LONGEST_CLIP_S * clip.samplerate, "float32", always_2d=True).mean(
                1
            )
        if len(samples) < clip.samplerate // 10:
            raise ValueError("it lasts under 0.1 s")
        return require("scipy.signal", EXTRA).resample_poly(samples, rate, clip.samplerate)
    except StepError:
        raise
    except Exception as error:  # Pillow's and libsndfile's errors share no base class
        raise StepError(
            f"{path} is no {medium} that can be read ({first_line(error)}). Remove it."
        ) from None


def built_in_media(medium: str, rate: int) -> Iterator[Any]:
    """Seeded: clouds with a few shapes in them, or vowels of a gliding pitch."""
    for seed in range(12 if medium == "image" else 6):
        random = np.random.default_rng(seed)
        yield _picture(random) if medium == "image" else _voice(random, rate)


def _picture(random: np.random.Generator) -> Any:
    pillow, (width, height) = require("PIL.Image", EXTRA), random.integers(260, 400, 2).tolist()

    def clouds(side: int) -> Any:
        coarse = pillow.fromarray(random.integers(0, 256, (side, side, 3), np.uint8))
        return coarse.resize((width, height), pillow.Resampling.BICUBIC)

    image = pillow.blend(clouds(4), clouds(40), 0.25)
    pen = require("PIL.ImageDraw", EXTRA).Draw(image)
    for draw in (pen.ellipse, pen.rectangle) * 3:
        box = np.sort(random.integers(0, 260, (2, 2)), 0).ravel().tolist()
        draw(box, tuple(random.integers(0, 256, 3).tolist()))
    return image


def _voice(random: np.random.Generator, rate: int) -> np.ndarray:
    seconds = np.arange(int(rate * random.uniform(1.5, 3))) / rate

    def gliding(low: float, high: float) -> np.ndarray:
        return np.interp(seconds, np.arange(15) / 5, random.uniform(low, high, 15))

    pitch, formants = gliding(100, 180), (gliding(300, 800), gliding(900, 2300))
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    voice = sum(
        np.sin(n * phase) / (1 + ((n * pitch - formant) / 90) ** 2)
        for n in range(1, 25)
        for formant in formants
    )
    loudness = gliding(-0.05, 0.2).clip(0)
    return (voice * loudness + 0.003 * random.standard_normal(len(seconds))).astype(np.float32)
