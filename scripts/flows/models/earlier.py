"""Keep a model's folder to one model: what older weights left there moves into `earlier`."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from edgeproof.console import say
from edgeproof.errors import StepError
from edgeproof.graphs import SUFFIXES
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


def put_older_aside(step: Step, model: str, hashes: set[str]) -> None:
    """`hashes` are those of the files that make the model what it is."""
    places = step.report.absolute().parents if step.report else ()
    if not (folder := next((place for place in places if (place / MARK).is_file()), None)):
        return
    with exclusive(folder / "source"):
        mark = read_mark(folder)
        if mark.get("source") != Origin.of_model(model, folder.parent.parent).id:
            return
        if not hashes <= set(mark.get("files", ())) and (older := list(_made_in(folder))):
            aside = free_place(folder)
            for path in older:
                os.renames(path, aside / path.relative_to(folder))
            say(f"{model} has changed, so what was made of it before is now in {aside}")
        strict_json.write(folder / MARK, {**mark, "files": sorted(hashes)})


def _made_in(folder: Path) -> Iterator[Path]:
    """Bundles with their signatures, reports, and the graphs that those name."""
    for bundle in filter(is_bundle, [*folder.glob("*"), *folder.glob("*/*")]):
        if bundle.parent.name != "earlier":
            yield from filter(Path.exists, (bundle, bundle.with_name(f"{bundle.name}.sig")))
    graphs = set()
    for report, block in report_blocks(folder):
        if not is_bundle(report.parent):
            yield report
            named = (report.parent / file["path"] for file in block["inputs"] + block["outputs"])
            graphs |= {Path(os.path.normpath(path)) for path in named}
    for path in sorted(graphs):
        if path.suffix in (*SUFFIXES, ".data") and path.is_relative_to(folder) and path.is_file():
            yield path
