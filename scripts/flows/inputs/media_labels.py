"""The labels in a folder of pictures or sounds, as arrays that the outputs are scored on."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import StepError, first_line, require
from edgeproof.storage import strict_json
from flows.inputs.classes import Classes, as_number, as_text
from flows.inputs.media import EXTRA, MediaFolder

_IGNORED_PIXEL = 255
_MASK_FOLDERS = ("mask", "masks", "annotation", "annotations", "label", "labels")
_MASK_ENDING = re.compile(r"[._-](mask|seg|labels?)$", re.IGNORECASE)
_DATED = re.compile(r"(19|20)\d\d([-_. ]\d\d?)*|\d\d?")
_ORIENTATION = 0x0112  # EXIF's tag
# A line of LibriSpeech's or Kaldi's lists, and one of Sphinx's.
_LISTED = (r"(?P<id>\S+)\s+(?P<words>.*)", r"(<s>)?(?P<words>.*?)(</s>)?\s*\((?P<id>\S+)\)")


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
    parents = sorted(set(within.values()))
    if not any(classes.knows(parent.name) for parent in parents):
        folder.remark("In folders that name no label of the model, so not scored", within)
        return None
    if _are_dates_or_batches(parents, classes):
        folder.remark("In folders whose numbers may be dates or batches, so not scored", within)
        return None
    _whole(folder, within, "folder that names its class")
    class_of = classes.read((parent.name, parent) for parent in parents)
    return lambda path: np.array(class_of(within[path].name))


def _are_dates_or_batches(parents: list[Path], classes: Classes) -> bool:
    """Classes are numbered from 0, and do not lie in a folder for a year or a month."""
    numbers = [as_number(as_text(parent.name)) for parent in parents]
    if None in numbers:
        return False
    if any(_DATED.fullmatch(parent.absolute().parent.name) for parent in parents):
        return True
    are_names = all(classes.by_name(as_text(parent.name)) is not None for parent in parents)
    return not are_names and 0 not in numbers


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

    # Where no mask holds anything else, 255 is the white of a drawing, and is not ignored.
    is_a_drawing = count <= 2 and all(
        np.isin(_pixels(mask), (0, 255)).all() for mask in found.values()
    )

    def read(path: Path) -> np.ndarray:
        pixels = _pixels(found[path])
        classes = pixels[..., 0]
        _refuse_other_proportions(found[path], classes.shape[::-1], path)
        if is_a_drawing:
            return (classes > 0).astype(np.int16)
        classes = np.where(classes == _IGNORED_PIXEL, -1, classes - reduced)
        if np.ptp(pixels, axis=2).any() or classes.max() >= max(count, 2):
            raise StepError(
                f"{found[path]} holds colours, or a class that the model lacks. Give each pixel "
                f"its class's number, from 0 to {count - 1}, or {_IGNORED_PIXEL} for none."
            )
        return classes.astype(np.int16)

    return read


def _pixels(mask: Path) -> np.ndarray:
    try:
        with require("PIL.Image", EXTRA).open(mask) as stored:
            return np.atleast_3d(np.asarray(stored)).astype(np.int32)[..., :3]
    except OSError as error:
        raise StepError(f"{mask} is no picture ({first_line(error)}).") from None


def _refuse_other_proportions(label: Path, size: Sequence[float], picture: Path) -> None:
    """A label that was drawn on another view of the picture would be scored in the wrong places."""
    with require("PIL.Image", EXTRA).open(picture) as stored:
        is_on_its_side = stored.getexif().get(_ORIENTATION, 1) > 4
        width, height = stored.size[::-1] if is_on_its_side else stored.size
    if abs(size[0] / width - size[1] / height) > 1 / min(width, height) + 0.02 * size[0] / width:
        turned = ", once it is turned as its EXIF says" if is_on_its_side else ""
        raise StepError(
            f"{label} labels a picture of {size[0]:g} x {size[1]:g}, but {picture} is {width} x "
            f"{height}{turned}. Label the picture as it is shown."
        )


def _boxes(folder: MediaFolder, classes: Classes) -> Reader | None:
    """COCO's annotations. Each box is its class, whether it is a crowd, and corners from 0 to 1."""
    boxes: dict[Path, list[list[float]]] = {}
    for path in [path for path in folder.others if path.suffix.lower() == ".json"]:
        coco = strict_json.read(path)
        if not (isinstance(coco, dict) and {"images", "annotations"} <= coco.keys()):
            continue
        folder.take([path])
        try:
            _add_boxes(boxes, coco, path, folder, classes)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise StepError(f"{path} is not in COCO's format ({cause}). Fix it.") from None
    if not _whole(folder, boxes, "entry among the annotations' images"):
        return None
    return lambda path: np.array(boxes[path], np.float64).reshape(-1, 6)


def _add_boxes(
    boxes: dict[Path, list[list[float]]],
    coco: dict[str, Any],
    path: Path,
    folder: MediaFolder,
    classes: Classes,
) -> None:
    pictures = _coco_pictures(coco, path, folder)
    annotations = [box for box in coco["annotations"] if box["image_id"] in pictures]
    names = {kind["id"]: kind["name"] for kind in coco.get("categories", ())}
    kinds = [names.get(box["category_id"], box["category_id"]) for box in annotations]
    class_of = classes.read((kind, path) for kind in kinds)
    for file, stated_size in pictures.values():
        boxes.setdefault(file, [])
        if stated_size and file.is_file():
            _refuse_other_proportions(path, stated_size, file)
    for box, kind in zip(annotations, kinds, strict=True):
        file, stated_size = pictures[box["image_id"]]
        width, height = stated_size or folder.read(file).size
        left, top, across, down = map(float, box["bbox"])
        corners = left / width, top / height, (left + across) / width, (top + down) / height
        boxes[file].append([class_of(kind), bool(box.get("iscrowd")), *corners])


def _coco_pictures(
    coco: dict[str, Any], path: Path, folder: MediaFolder
) -> dict[Any, tuple[Path, tuple[int, int] | None]]:
    """By its id, each picture's file and stated size. A file is found by its name alone, unless
    several have that name."""
    by_name = defaultdict(list)
    for file in folder.files:
        by_name[file.name].append(file)
    pictures = {}
    for entry in coco["images"]:
        name = entry["file_name"].replace("\\", "/")
        if namesakes := by_name.get(name.rpartition("/")[2]):
            file = namesakes[0] if len(namesakes) == 1 else path.parent / name
            size = entry.get("width"), entry.get("height")
            pictures[entry["id"]] = file, size if all(size) else None
    return pictures
