"""Keep a source's folder current: what no longer holds moves into `earlier`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from edgeproof.backends.registry import SUFFIXES
from edgeproof.console import say
from edgeproof.errors import StepError
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.files import exclusive
from edgeproof.storage.folders import MARK, Origin, read_mark, report_blocks

MANIFEST = "manifest.json"


def is_bundle(folder: Path) -> bool:
    with suppress(StepError, OSError, TypeError):
        return {"component", "files", "metadata"} <= {*strict_json.read(folder / MANIFEST)}
    return False


def free_place(folder: Path) -> Path:
    """A new numbered folder under `earlier`."""
    return next(path for n in count(1) if not (path := folder / "earlier" / str(n)).exists())


def put_older_aside(
    step: Step,
    model: str,
    hashes: set[str],
    has_changed: Callable[[Mapping[str, Any]], bool] = lambda mark: False,
    identity: Mapping[str, Any] | None = None,
) -> None:
    """`hashes` are those of the files that make the model what it is. Where they do not tell all,
    `has_changed` is asked about the folder's mark, which keeps the model's `identity` for that."""
    if not (folder := step.report and marked_folder_of(step.report)):
        return
    with exclusive(folder / "source"):
        mark = read_mark(folder)
        if mark.get("source") != Origin.of_model(model, folder.parent.parent).id:
            return
        is_another = not hashes <= set(mark.get("files", ())) or has_changed(mark)
        if is_another and (older := list(_made_in(folder))):
            aside = free_place(folder)
            for path in older:
                os.renames(path, aside / path.relative_to(folder))
            say(f"{model} has changed, so what was made of it before is now in {aside}")
        strict_json.write(folder / MARK, {**mark, "files": sorted(hashes), "identity": identity})


def marked_folder_of(path: Path) -> Path | None:
    """The folder of a source, under results/, in which `path` lies."""
    return next((place for place in path.absolute().parents if (place / MARK).is_file()), None)


def bundles_in(folder: Path) -> list[Path]:
    """The current ones of a source's folder."""
    found = filter(is_bundle, [*folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*")])
    return sorted(bundle for bundle in found if bundle.parent.name != "earlier")


def withdraw(bundle: Path, why: str) -> None:
    """Move a bundle that must not be shipped, with its signature, to `earlier` beside it."""
    aside = free_place(bundle.parent)
    for path in _with_its_signature(bundle):
        os.renames(path, aside / path.name)
    say(f"note: {why}, so {bundle} is now in {aside}")


def _with_its_signature(bundle: Path) -> list[Path]:
    return [path for path in (bundle, bundle.with_name(f"{bundle.name}.sig")) if path.exists()]


def _made_in(folder: Path) -> Iterator[Path]:
    """Bundles with their signatures, reports, and the graphs that those name."""
    for bundle in bundles_in(folder):
        yield from _with_its_signature(bundle)
    yield from folder.glob("qualify*.md")
    graphs = set()
    for report, block in report_blocks(folder):
        if not is_bundle(report.parent):
            yield report
            named = (report.parent / file["path"] for file in block["inputs"] + block["outputs"])
            graphs |= {Path(os.path.normpath(path)) for path in named}
    for path in sorted(graphs):
        if path.suffix in (*SUFFIXES, ".data") and path.is_relative_to(folder) and path.is_file():
            yield path
