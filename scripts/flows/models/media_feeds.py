"""The cases of a model that takes pictures or sounds. Each file is read as its case is made."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare.cases import UNLABELLED
from edgeproof.errors import StepError, require
from edgeproof.storage.keys import content_key
from flows.inputs import media, media_labels
from flows.inputs.batches import filled, groups
from flows.inputs.classes import Classes
from flows.inputs.framing import Frame
from flows.inputs.texts import Text
from flows.models import tasks
from flows.models.parts import Case, Feed, Feeds, Lazy, Wanted
from flows.models.pretrained import Pretrained

FIXED_CLIP_S = 5
_MOST_SEARCHED = 128


class MediaFeeds:
    """`captions` go beside the pictures, into a model that takes both."""

    def __init__(self, model: Pretrained, wanted: Wanted, captions: Sequence[Text] = ()) -> None:
        self._model, self._wanted, self._captions = model, wanted, captions
        self._medium = medium = model.medium or ""
        self.folder, self.label_of = None, None
        self._classes = Classes(model.label_names)
        if not wanted.inputs:
            made = enumerate(media.built_in_media(medium, model.sampling_rate))
            self._built_in = {Path(f"built-in {medium} {number}"): item for number, item in made}
            return
        self.folder = media.MediaFolder(wanted.inputs, medium, model.sampling_rate)
        if wanted.labelled:
            # Older checkpoints have the second key, which transformers no longer renames.
            reduced = any(map(model.processor_settings.get, ("do_reduce_labels", "reduce_labels")))
            self.label_of = media_labels.in_folder(
                model.task.labels, self.folder, self._classes, reduced
            )

    def _read(self, path: Path) -> Any:
        return self.folder.read(path) if self.folder else self._built_in[path]

    @cached_property
    def _paths(self) -> list[Path]:
        """In an order that follows from their content, whatever their names."""
        paths = self.folder.files if self.folder else self._built_in
        distinct = {content_key(values=np.asarray(self._read(path))): path for path in paths}
        if len(distinct) < 2:
            where = self._wanted.inputs
            raise StepError(f"{where} holds one {self._medium} only, several times. Add others.")
        return [distinct[key] for key in sorted(distinct)]

    def feeds(self) -> Feeds:
        paths, wanted, first = self._paths, self._wanted, self._read(self._paths[0])
        if self.folder and self.label_of and self._model.task.labels == "transcript":
            cut_short = filter(self._is_cut, paths)
            self.folder.remark("Not heard whole, so not scored on their transcripts", cut_short)
        notes = [*self.folder.notes, *self._classes.notes] if self.folder else []
        if self.folder and (repeats := len(self.folder.files) - len(paths)):
            notes.append(f"{repeats} files are the same as another, and count once.")
        # Of another size, so that each size that the processor lets vary is seen to.
        if self._medium == "audio":
            other = first[: len(first) * 7 // 8]
        else:
            other = first.crop((0, 0, first.width, max(first.height * 2 // 3, 1)))
        example = self.feed(filled([first], wanted.batch) if wanted.fixed else [other] * 3)
        cut = min(max(len(paths) // 3, 1), _MOST_SEARCHED)
        sets = self._cases(paths[:cut], "search"), self._cases(paths[cut:], "case")
        about = self._model.about_labels(self._model.task.labels if self.label_of else None)
        return Feeds(*sets, example, len(paths) - cut, notes, about)

    def _cases(self, paths: list[Path], prefix: str) -> Lazy[Case]:
        model, size = self._model, self._wanted.batch or int(self._wanted.fixed)
        # Padding would change these answers, so a batch is one sample beside its mirror image.
        by_place = model.task in tasks.BY_PLACE and "pixel_mask" not in model.parameters
        spoken = self._medium == "audio" and (self.label_of or model.task is tasks.GENERATION)
        alone = (by_place or spoken) and not size
        made = groups(paths, [size] if size else [1] if alone else [1, 2], prefix)
        mirrored = set(list(made)[1::16]) if alone else ()

        def case(name: str) -> Case:
            items = filled(list(map(self._read, made[name])), size)
            if name in mirrored:
                items.append(items[0][::-1].copy() if spoken else items[0].transpose(0))
            names = list(map(self.folder.name if self.folder else str, made[name]))
            known = list(map(self._label, made[name], items)) if self.label_of else []
            return Case(self.feed(items), names, labels=known)

        return Lazy(made, case)

    def _label(self, path: Path, item: Any) -> np.ndarray:
        """Of as much of the file as the model is given."""
        assert self.label_of
        kind, label = self._model.task.labels, self.label_of(path)
        if kind == "transcript" and self._is_cut(path):
            return UNLABELLED
        if kind not in ("mask", "boxes"):
            return label
        frame = Frame.of(self._model.processor, item.resize(self.fixed_size or item.size))
        return frame.mask(label) if kind == "mask" else frame.boxes(label)

    def _is_cut(self, path: Path) -> bool:
        if self._medium != "audio":
            return False
        seconds, rate = media.seconds_of(path), self._model.sampling_rate
        most = getattr(self._model.processor, "n_samples", None) or self._fixed_samples
        return seconds > media.LONGEST_CLIP_S or bool(most and round(seconds * rate) > most)

    @property
    def _fixed_samples(self) -> int:
        """0 if the graph takes sounds of any length."""
        return self._wanted.sound or self._wanted.fixed * FIXED_CLIP_S * self._model.sampling_rate

    def feed(self, items: list[Any]) -> Feed:
        model = self._model
        given = self._pictures(items) if self._medium == "image" else self._sounds(items)
        feed = {name: x for name, x in given.items() if name in model.parameters}
        if model.task is tasks.GENERATION and self._wanted.together:
            # Each sound is decoded alone, and a mask's length would be fixed by the exporter.
            feed.pop("attention_mask", None)
        if self._captions:
            length = min(model.longest, self._wanted.length or 16 + len(items))
            start = int(np.asarray(items[0]).sum()) % (len(self._captions) - len(items))
            feed |= model.tokenized(self._captions[start : start + len(items)], length)
        return feed

    @cached_property
    def fixed_size(self) -> tuple[int, int] | None:
        """To which pictures are brought first, where the processor would keep their proportions
        and the graph has one shape."""
        if not self._wanted.fixed or self._medium != "image":
            return None
        first = self._read(self._paths[0])
        other = first.resize((first.width * 2, first.height))
        shapes = {self._processed([picture])["pixel_values"].shape for picture in (first, other)}
        return first.size if len(shapes) > 1 else None

    def _processed(self, pictures: list[Any]) -> Feed:
        return dict(self._model.processor(images=pictures, return_tensors="pt"))

    def _pictures(self, group: list[Any]) -> Feed:
        """A processor may keep each picture's proportions, so those of a batch get the same."""
        size = self.fixed_size
        if self._wanted.picture and self._model.task in tasks.BY_PLACE and group[1:]:
            size = group[0].size  # the padding of a batch would be resized as if it were picture
        try:
            given = self._processed([image.resize(size) for image in group] if size else group)
        except (ValueError, RuntimeError):
            given = self._processed([image.resize(group[0].size) for image in group])
        wanted = self._wanted.picture
        if wanted and tuple(given["pixel_values"].shape[-2:]) != wanted:
            resize = require("torch", "torch").nn.functional.interpolate
            given["pixel_values"] = resize(given["pixel_values"], wanted, mode="bilinear")
            given.pop("pixel_mask", None)
        return given

    def _sounds(self, group: list[Any]) -> Feed:
        processor, rate = self._model.processor, self._model.sampling_rate
        if hasattr(processor, "chunk_length") or hasattr(processor, "max_length"):  # it pads itself
            return dict(processor(group, sampling_rate=rate, return_tensors="pt"))
        if size := self._fixed_samples:
            group = [np.pad(clip[:size], (0, max(size - len(clip), 0))) for clip in group]
        return dict(processor(group, sampling_rate=rate, return_tensors="pt", padding=True))
