"""Give each source its own folder under results/. A source is a hub id, or a whole path.

The first source of a name keeps that name. A mark in the folder says whose it is.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from edgeproof.storage.files import exclusive, relative
from edgeproof.storage.keys import content_key

MARK = ".source.json"
_RESERVED = ("earlier", "frontier", "verified")


@dataclass(frozen=True)
class Origin:
    """Where a model or a graph comes from."""

    id: str  # a hub id; or a path, from the root if it lies there, so that the root can move
    name: str  # its folder's, unless that is taken
    path: Path | None  # None for a hub id

    @classmethod
    def of_graph(cls, graph: Path, root: Path) -> "Origin":
        return cls(_path_id(graph, root), Path(os.path.abspath(graph)).stem, graph)

    @classmethod
    def of_model(cls, model: str, root: Path) -> "Origin":
        file, _, function = model.rpartition(".py:")
        if file and function.isidentifier():
            path = Path(f"{file}.py").expanduser()
            return cls(f"{_path_id(path, root)}:{function}", path.stem, path)
        path = Path(model).expanduser()
        name = Path(os.path.abspath(path)).name
        return cls(_path_id(path, root), name, path) if path.exists() else cls(model, name, None)

    @property
    def shown(self) -> str:
        """For a bundle, which must not tell where on this machine the user works."""
        return "/".join(Path(self.id).parts[-2:]) if os.path.isabs(self.id) else self.id

    def folder(self, root: Path, chosen: str | None = None, claim: bool = True) -> Path:
        """With `claim`, the folder is made and marked as this source's."""
        results = root / "results"
        if not claim:
            return results / self._name_in(results, chosen, any_own=True)
        with exclusive(results / "sources"):
            folder = results / self._name_in(results, chosen, any_own=False)
            if not (folder / MARK).exists():
                # What its reports were made from tells whether the model has changed since.
                files = {f["sha256"] for _, block in report_blocks(folder) for f in block["inputs"]}
                mark = {"source": self.id, "chosen": bool(chosen), "files": sorted(files)}
                strict_json.write(folder / MARK, mark)
        return folder

    def _name_in(self, results: Path, chosen: str | None, any_own: bool) -> str:
        if chosen:
            is_ours_already = chosen in (path.parent.name for path in results.glob(f"*/{MARK}"))
            if chosen != _as_a_folder_name(chosen) and not is_ours_already:
                raise StepError(f"{chosen!r} is no name for a folder. Give NAME= a plain word.")
            if not self._may_use(results / chosen):
                owner = read_mark(results / chosen).get("source", "another source")
                raise StepError(f"{results / chosen} belongs to {owner}. Give another NAME=.")
            return chosen
        marks = {path.parent.name: read_mark(path.parent) for path in results.glob(f"*/{MARK}")}
        own = sorted(name for name, mark in marks.items() if mark.get("source") == self.id)
        for name in own:
            if name == self.name or not marks[name].get("chosen"):
                return name
        if own and any_own:
            return own[0]
        names = map(_as_a_folder_name, self._names())
        return next(name for name in names if self._may_use(results / name))

    def _names(self) -> Iterator[str]:
        yield self.name
        if parent := Path(self.id).parent.name.lstrip("."):
            yield f"{parent}-{self.name}"
        for attempt in range(100):
            yield f"{self.name[:80]}-{content_key(source=self.id, attempt=attempt)[:8]}"

    def _may_use(self, folder: Path) -> bool:
        if folder.name.lower() in _RESERVED or folder.is_file():
            return False
        if mark := read_mark(folder):
            return bool(mark.get("source") == self.id)
        # A folder with no mark is known by what its reports were made from.
        blocks = list(report_blocks(folder))
        return not blocks or any(self._made(block, report.parent) for report, block in blocks)

    def _made(self, block: dict[str, Any], base: Path) -> bool:
        if not self.path:
            return bool(block["subject"].get("model") == self.id.partition("@")[0])
        own = self.path.resolve()
        read = (base / file["path"] for file in block["inputs"])
        return any(own in (path.resolve(), path.parent.resolve()) for path in read)


def _as_a_folder_name(name: str) -> str:
    """One that every system accepts."""
    return re.sub(r'^\.|[/\\:*?"<>|\x00-\x1f]', "-", name)[:100] or "-"


def _path_id(path: Path, root: Path) -> str:
    # A file is not followed: those of the hub's cache are links to blobs that have no name.
    whole = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    return relative(whole, root) if whole.is_relative_to(root.resolve()) else whole.as_posix()


def read_mark(folder: Path) -> dict[str, Any]:
    with suppress(StepError, OSError):
        if isinstance(mark := strict_json.read(folder / MARK), dict):
            return mark
    return {}


def report_blocks(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each report in a source's folder, with its block."""
    for path in [*folder.glob("[!.]*.json"), *folder.glob("*/*.json")]:
        with suppress(StepError, OSError, LookupError, TypeError):
            block = strict_json.read(path)["edgeproof"]
            listed = all(f["path"] and f["sha256"] for f in block["inputs"] + block["outputs"])
            if listed and isinstance(block["subject"], dict) and path.parent.name != "earlier":
                yield path, block


def report_in(folder: Path, stem: str, target: str) -> Path:
    """Each processor has its own report, so that no pass erases a failure on another."""
    on = "" if target == "cpu" else "_" + re.sub(r"\W+", "_", target)
    return folder / f"{stem}{on}.json"
