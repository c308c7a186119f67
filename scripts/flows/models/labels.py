"""Users' labels, as they store them, turned into arrays that the model's outputs are scored on."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.console import excerpt
from edgeproof.errors import StepError, first_line, nearest, require
from edgeproof.storage import strict_json
from flows.models.media import EXTRA, MediaFolder
from flows.models.tables import folded
from flows.models.texts import Text

_IGNORED_PIXEL = 255
_MASK_FOLDERS = ("mask", "masks", "annotation", "annotations", "label", "labels")
_MASK_ENDING = re.compile(r"[._-](mask|seg|labels?)$", re.IGNORECASE)
# A line of LibriSpeech's or Kaldi's lists, and one of Sphinx's.
_LISTED = (r"(?P<id>\S+)\s+(?P<words>.*)", r"(<s>)?(?P<words>.*?)(</s>)?\s*\((?P<id>\S+)\)")


class Classes:
    """A model's labels, found by name, in any letter case, or by number."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        # ImageNet's are lists of synonyms. A whole name comes before a part of another.
        numbered = list(enumerate(names))[::-1]
        self._numbers = {folded(part): n for n, name in numbered for part in name.split(",")}
        self._numbers |= {folded(name): number for number, name in numbered}

    def find(self, label: Any) -> int | None:
        is_negative = str(label).strip().startswith("-")  # folding would drop its sign
        if (known := self._numbers.get(folded(str(label)))) is not None and not is_negative:
            return known
        with suppress(ValueError, TypeError, OverflowError):
            if float(label) == int(float(label)) and 0 <= float(label) < len(self.names):
                return int(float(label))
        return None

    def number(self, label: Any, where: object) -> int:
        if (found := self.find(label)) is None:
            listed = ", ".join(self.names[:8]) + ", ..." * (len(self.names) > 8)
            raise StepError(
                f"{where}: the model has no label {label!r}.{nearest(str(label), self.names)} "
                f"Give one of {listed}, or its number from 0 to {len(self.names) - 1}."
            )
        return found

    def several(self, labels: Any, where: object) -> np.ndarray:
        """Names or numbers; or a 0 or 1 for each of the model's labels."""
        if not isinstance(labels, list):
            whole = self.find(labels) is not None
            labels = (
                [labels] if whole else re.findall(r"[^\s,;|'\"\[\]][^,;|'\"\[\]]*", str(labels))
            )
        marks = [str(label).strip().lower().removesuffix(".0") for label in labels]
        is_marked = len(marks) == len(self.names) and {*marks} <= {"0", "1", "true", "false"}
        if is_marked:
            return np.isin(marks, ("1", "true"))
        return np.isin(range(len(self.names)), [self.number(label, where) for label in labels])


def of_text(kind: str, text: Text, classes: Classes, path: object) -> np.ndarray:
    """Of tags, one for each word."""
    where, label = f"{path}, {excerpt(text.text)!r}", text.label
    if kind == "classes" and label is not None:
        return classes.several(label, where)
    if label is None or label == "":
        raise StepError(f"{where} has no label, and other texts have one. Add it, or remove it.")
    if kind == "class" and len(classes.names) == 1:  # a lone logit is a yes or no
        return np.array(Classes(["false", "true"]).number(label, where))
    if kind == "class":
        return np.array(classes.number(label, where))
    if kind == "number":
        with suppress(ValueError, TypeError):
            if np.isfinite(number := float(str(label).replace(",", "."))):
                return np.array(number)
        raise StepError(f"{where}: the label {label!r} is no number. Fix it.")
    if kind == "transcript":
        return np.array(str(label))
    tags = label if isinstance(label, list) else str(label).split()
    if len(tags) != len(text.text.split()):
        raise StepError(f"{where} has {len(tags)} tags. Give one for each word.")
    return np.array([classes.number(tag, where) for tag in tags])


def on_tokens(tags: np.ndarray, text: Text, encoding: Any) -> np.ndarray:
    """Each word's tag at its first token, and -1 at all others."""
    placed = np.full(len(encoding.ids), -1)
    for tag, word in zip(tags, re.finditer(r"\S+", text.text), strict=True):
        if (token := encoding.char_to_token(word.start())) is not None:
            placed[token] = tag
    return placed


Reader = Callable[[Path], np.ndarray]


def in_folder(kind: str | None, folder: MediaFolder, classes: Classes, reduced: bool) -> Any:
    """A `Reader` of each file's label, or None if the folder holds none. With `reduced`, the masks
    count from a background that the model does not have."""
    if kind == "class":
        return _by_folder(folder, classes)
    if kind == "transcript":
        return transcripts(folder)
    if kind == "mask":
        return _masks(folder, len(classes.names), reduced)
    return _boxes(folder, classes) if kind == "boxes" else None


def _whole(folder: MediaFolder, found: Any, what: str) -> bool:
    lacking = [path for path in folder.files if path not in found]
    if found and lacking:
        raise StepError(f"{lacking[0]} has no {what}, and other files have. Add it, or remove it.")
    return bool(found)


def _by_folder(folder: MediaFolder, classes: Classes) -> Reader | None:
    within = {path: path.parent for path in folder.files if path.parent != folder.path}
    # A number counts only among numbers: "2024/03" is a date.
    if all(classes.find(parent.name) is None for parent in within.values()):
        if within:
            folder.remark("In folders that name no label of the model, so not scored", [*within])
        return None
    _whole(folder, within, "folder that names its class")
    numbers = {path: classes.number(parent.name, parent) for path, parent in within.items()}
    return lambda path: np.array(numbers[path])


def transcripts(folder: MediaFolder) -> Reader | None:
    """In a .txt of the file's own name, or in lists with a line for each file."""
    found: dict[Path, str] = {}
    by_stem = defaultdict(list)
    for path in folder.files:
        by_stem[path.stem].append(path)
    for path in [p for p in folder.others if p.suffix.lower() == ".txt" or "transcri" in p.name]:
        try:
            content = path.read_text(encoding="utf-8-sig")
        except UnicodeError:
            raise StepError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        own = {file: content for file in by_stem.get(path.stem, ()) if file.parent == path.parent}
        for line in () if own else content.splitlines():
            for entry in filter(None, (re.fullmatch(form, line.strip()) for form in _LISTED)):
                own |= dict.fromkeys(by_stem.get(Path(entry["id"]).stem, ()), entry["words"])
        folder.take([path] if own else [])
        found |= own
    if not _whole(folder, found, "transcript"):
        return None
    return lambda path: np.array(" ".join(found[path].split()))


def _masks(folder: MediaFolder, count: int, reduced: bool) -> Reader | None:
    photos = {path.with_suffix("") for path in folder.files if path.suffix.lower() != ".png"}

    def is_mask(path: Path) -> bool:
        folders = {part.lower() for part in path.relative_to(folder.path).parts[:-1]}
        named = _MASK_ENDING.search(path.stem) or not folders.isdisjoint(_MASK_FOLDERS)
        return bool(named) or (path.suffix.lower() == ".png" and path.with_suffix("") in photos)

    masks: dict[str, Path] = {}
    for path in filter(is_mask, folder.files):
        if (other := masks.setdefault(_MASK_ENDING.sub("", path.stem), path)) != path:
            raise StepError(f"{other} and {path} are masks of one name. Rename a pair.")
    folder.take(masks.values())
    found = {path: masks[path.stem] for path in folder.files if path.stem in masks}
    if not _whole(folder, found, "mask"):
        return None

    def read(path: Path) -> np.ndarray:
        try:
            with require("PIL.Image", EXTRA).open(found[path]) as stored:
                pixels = np.atleast_3d(np.asarray(stored)).astype(np.int32)[..., :3]
        except OSError as error:
            raise StepError(f"{found[path]} is no picture ({first_line(error)}).") from None
        classes = pixels[..., 0]
        if count <= 2 and set(np.unique(classes)) <= {0, 255}:  # a drawing in black and white
            return (classes > 0).astype(np.int16)
        classes = np.where(classes == _IGNORED_PIXEL, -1, classes - reduced)
        if np.ptp(pixels, axis=2).any() or classes.max() >= max(count, 2):
            raise StepError(
                f"{found[path]} holds colours, or a class that the model lacks. Give each pixel "
                f"its class's number, from 0 to {count - 1}, or {_IGNORED_PIXEL} for none."
            )
        return classes.astype(np.int16)

    return read


def _boxes(folder: MediaFolder, classes: Classes) -> Reader | None:
    """COCO's annotations. Each box is its class, whether it is a crowd, and corners from 0 to 1."""
    found: dict[Path, list[list[float]]] = {}
    by_name = defaultdict(list)
    for path in folder.files:
        by_name[path.name].append(path)
    for path in [path for path in folder.others if path.suffix.lower() == ".json"]:
        coco = strict_json.read(path)
        if not (isinstance(coco, dict) and {"images", "annotations"} <= coco.keys()):
            continue
        folder.take([path])
        try:
            names = {kind["id"]: kind["name"] for kind in coco.get("categories", ())}
            pictures = {}
            for entry in coco["images"]:
                name = entry["file_name"].replace("\\", "/")
                alike = by_name.get(name.rpartition("/")[2], [])
                for file in alike if len(alike) < 2 else [path.parent / name]:
                    pictures[entry["id"]] = found.setdefault(file, []), entry, file
            for box in (box for box in coco["annotations"] if box["image_id"] in pictures):
                boxes, entry, file = pictures[box["image_id"]]
                width, height = entry.get("width"), entry.get("height")
                width, height = (width, height) if width and height else folder.read(file).size
                left, top, across, down = map(float, box["bbox"])
                kind = classes.number(names.get(box["category_id"], box["category_id"]), path)
                corners = left / width, top / height, (left + across) / width, (top + down) / height
                boxes.append([kind, bool(box.get("iscrowd")), *corners])
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise StepError(f"{path} is not in COCO's format ({cause}). Fix it.") from None
    if not _whole(folder, found, "entry among the annotations' images"):
        return None
    return lambda path: np.array(found[path], np.float64).reshape(-1, 6)
