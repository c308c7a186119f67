"""Pictures and sounds to run a model on: the user's, or built-in ones."""

import mimetypes
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import StepError, first_line, require

EXTRA = "qualify"
LONGEST_CLIP_S = 30
_NAMED = 5  # files in a note
# Of which the system's table of types may know nothing.
_ALSO = {"image": (".heic", ".dcm", ".jxl"), "audio": (".aif", ".m4a", ".aac", ".oga", ".opus")}


def files_under(folder: Path) -> tuple[list[Path], list[Path]]:
    """Its files, those behind links too; and what is hidden, and so is not read."""
    found, hidden, seen = list[Path](), list[Path](), set[str]()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        hidden += [Path(parent, name) for name in folders + names if name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
        unseen = (name for name in folders if os.path.realpath(Path(parent, name)) not in seen)
        folders[:] = sorted(name for name in unseen if not name.startswith("."))
    return sorted(found), sorted(hidden)


class MediaFolder:
    """Every file is read, or is named in `notes`."""

    def __init__(self, folder: Path, medium: str, rate: int) -> None:
        self.path, self._medium, self._rate = folder, medium, rate
        self._remarks: dict[str, list[Path]] = defaultdict(list)
        files, self._remarks["Hidden, and not read"] = files_under(folder)
        self.files = [path for path in files if self._is_medium(path)]
        self.others = sorted({*files} - {*self.files})
        if len(self.files) < 2:
            raise StepError(
                f"{folder} must hold two or more {medium} files: some to choose a recipe on, and "
                "others to judge it."
            )

    def _is_medium(self, path: Path) -> bool:
        if self._medium == "image":
            pillow = require("PIL.Image", EXTRA)
            opened = pillow.registered_extensions().get(path.suffix.lower()) in pillow.OPEN
            known = opened and path.suffix.lower() not in (".h5", ".hdf", ".mpg", ".mpeg")
        else:
            known = path.suffix[1:].upper() in require("soundfile", EXTRA).available_formats()
        typed = (mimetypes.guess_type(path.name)[0] or "").startswith(f"{self._medium}/")
        return known or typed or path.suffix.lower() in _ALSO[self._medium]

    def take(self, paths: Iterable[Path]) -> None:
        """These hold labels."""
        taken = set(paths)
        self.files = [path for path in self.files if path not in taken]
        self.others = [path for path in self.others if path not in taken]

    def remark(self, what: str, paths: Iterable[Path]) -> None:
        self._remarks[what] += paths

    def name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    @property
    def notes(self) -> list[str]:
        def listed(paths: list[Path]) -> str:
            more = f" and {len(paths) - _NAMED} more" if paths[_NAMED:] else ""
            return ", ".join(map(self.name, paths[:_NAMED])) + more

        remarks = {f"Not read, as they are no {self._medium} files": self.others, **self._remarks}
        return [f"{what}: {listed(sorted({*paths}))}." for what, paths in remarks.items() if paths]

    def read(self, path: Path) -> Any:
        try:
            return self._picture(path) if self._medium == "image" else self._sound(path)
        except StepError:
            raise
        except Exception as error:  # Pillow's and libsndfile's errors share no base class
            usual = "PNG" if self._medium == "image" else "WAV"
            raise StepError(
                f"{path} is no {self._medium} that can be read ({first_line(error)}). "
                f"Convert it to {usual}, or remove it."
            ) from None

    def _picture(self, path: Path) -> Any:
        pillow = require("PIL.Image", EXTRA)
        with pillow.open(path) as stored:
            if getattr(stored, "n_frames", 1) > 1:
                self._remarks["Only their first frame is read"].append(path)
            image = require("PIL.ImageOps", EXTRA).exif_transpose(stored)
        if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
            self._remarks["Stretched from 16 or 32 bits over the range of 8"].append(path)
            levels = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
            levels = (levels - levels.min()) * 255 / (np.ptp(levels) or 1)
            image = pillow.fromarray(np.rint(levels).astype(np.uint8))
        if image.has_transparency_data:
            pixels = np.asarray(image := image.convert("RGBA"))
            if pixels[..., 3].min() < 255:
                self._remarks["Transparent, and laid on a plain ground"].append(path)
            white_ink = pixels[pixels[..., 3] > 127, :3].min(initial=255) > 200
            ground = pillow.new("RGBA", image.size, "black" if white_ink else "white")
            image = pillow.alpha_composite(ground, image)
        return image.convert("RGB")

    def _sound(self, path: Path) -> np.ndarray:
        with require("soundfile", EXTRA).SoundFile(path) as clip:
            channels = clip.read(LONGEST_CLIP_S * clip.samplerate, "float32", always_2d=True)
            if clip.frames > len(channels):
                self._remarks[f"Cut at {LONGEST_CLIP_S} s"].append(path)
        if len(channels) < clip.samplerate // 10:
            raise ValueError("it lasts under 0.1 s")
        resample = require("scipy.signal", EXTRA).resample_poly
        return np.asarray(resample(channels.mean(1), self._rate, clip.samplerate))


def seconds_of(sound: Path) -> float:
    return float(require("soundfile", EXTRA).info(sound).duration)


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
