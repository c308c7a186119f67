"""Read the reports under results/, and decide afresh how each one stands today."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from edgeproof.errors import StepError
from edgeproof.steps import unreal
from edgeproof.steps.gates import Check, Control
from edgeproof.steps.report import JUDGING_STEPS, ListedFile, Report
from edgeproof.storage import strict_json
from edgeproof.storage.files import sha256_file
from flows.sources.earlier import is_bundle

Hasher = Callable[[Path], str] | None
_PART = "check_row_part"
_EARLIER = "earlier"
_EXPORTS = ("export_model", "export_decode", "export_row", "export_head", "export_classifier")
# Worst first. `located` is a proven fault; `done`, a step that went well and judges no graph.
STATES = ("fail", "located", "error", "unreadable", "stale", "incomplete", "pass", "done")


@dataclass(frozen=True)
class File(ListedFile):
    problem: str  # what is wrong with it, in words that follow "is"; or empty


@dataclass
class Run:
    name: str  # the report's path below results/
    state: str
    message: str
    step: str = "unknown step"
    model: str = "unknown model"
    precision: str = "none"
    host: str = "local"
    checks: list[Check] = field(default_factory=list)
    controls: list[Control] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    document: dict[str, Any] = field(default_factory=dict)
    superseded: bool = False
    folder: Path = Path()  # from which its files' paths count

    @property
    def block(self) -> dict[str, Any]:
        return mapping(self.document.get("edgeproof"))

    @property
    def source(self) -> str:
        return str(mapping(self.block.get("subject")).get("source") or "")

    @property
    def keys(self) -> list[str]:
        """Of the stored results that it was judged from."""
        return [
            str(key) for key in (self.block.get("key"), *listing(self.block.get("stores"))) if key
        ]

    @property
    def counts(self) -> bool:
        """Whether it bears on a verdict. An export or a search, done or outdated, does not."""
        judges = self.step in (*JUDGING_STEPS, _PART)
        return not self.superseded and (judges or self.state not in ("done", "stale"))

    @property
    def conclusion(self) -> str:
        """The report's sentence on the graph, for as long as its verdict stands."""
        stands = self.state == self.block.get("verdict")
        return str(self.block.get("conclusion") or "") if stands else ""

    @property
    def label(self) -> str:
        """What tells it from the other runs of one model, precision and host."""
        length = mapping(self.block.get("subject")).get("length")
        target = str(mapping(self.block.get("placement")).get("target") or "")
        on = target.removesuffix("ExecutionProvider")
        return self.step + (f" L={length}" if length else "") + (f" on {on}" if on else "")


def mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def listing(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def printable(text: str) -> str:
    """XML refuses control characters, and UTF-8 a lone surrogate: show their escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def read_runs(results: Path, by_size: bool = False) -> list[Run]:
    """Worst first. `by_size` takes a file of the right size for unchanged: no verdict may."""
    hashed = None if by_size else cache(sha256_file)  # many reports name one large graph
    newest_first = sorted(_json_files(results), key=lambda path: -path.lstat().st_mtime_ns)
    runs = [run for path in newest_first if (run := _read_run(path, results, hashed))]
    _tell_namesakes_apart(runs)
    _mark_superseded(runs)
    _mark_outdated_exports(runs)
    runs = [run if run.state == "unreadable" else _judged(run) for run in runs]
    merged = {
        (run.host, str(run.block.get("key")))
        for run in runs
        if run.step in JUDGING_STEPS and not run.superseded
    }
    runs = [r for r in runs if r.step != _PART or (r.host, str(r.block.get("key"))) not in merged]
    # A step that was given only files knows no model, but a check of those files does.
    models = {f.sha256: r.model for r in runs if r.step in JUDGING_STEPS for f in r.files[:1]}
    for run in runs:
        if run.step not in (*JUDGING_STEPS, "quantize_graph", "qualify_model") and run.files:
            run.model = models.get(run.files[0].sha256, run.model)
    return sorted(runs, key=lambda run: (not run.counts, STATES.index(run.state), run.name))


def _tell_namesakes_apart(runs: list[Run]) -> None:
    """Where several sources have one name, each is shown by its whole path."""
    sources: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        sources[run.model] |= {run.source} if run.source else set()
    for run in runs:
        if run.source and len(sources[run.model]) > 1:
            run.model = run.source


def _mark_superseded(runs: list[Run]) -> None:
    """Prefill checks of one length share a report's name. One in earlier/ still stands if it is
    the newest of its model and precision, and a check of another has taken its place."""
    by_name, seen = {run.name: run for run in runs}, set()
    for run in runs:
        path = PurePosixPath(run.name)
        moved = _EARLIER in path.parts[:-1]
        place = path.parent.parent / f"{path.name.partition('.')[0]}.json" if moved else path
        in_place = by_name.get(str(place), run)
        others = (in_place.model, in_place.precision) != (run.model, run.precision)
        gave_way = others and in_place.model != Run.model
        newest = (subject := (str(place), run.model, run.precision)) not in seen
        run.superseded = moved and not (gave_way and newest and run.step in JUDGING_STEPS)
        seen.add(subject)


def _mark_outdated_exports(runs: list[Run]) -> None:
    """A check reads a graph and a reference, and only their export knows of the model's files."""
    outdated: dict[str, str] = {}
    for run in runs:
        read = run.files[: len(listing(run.block.get("inputs")))]
        changed = [file.path for file in read if file.problem == "changed"]
        if changed and run.step in _EXPORTS and not run.superseded:
            written = (file["sha256"] for file in run.block["outputs"])
            outdated |= dict.fromkeys(written, f"made from {changed[0]}, which has changed")
    for run in runs:
        run.files = [replace(f, problem=f.problem or outdated.get(f.sha256, "")) for f in run.files]


def _json_files(results: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(results):
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith(".") and name != "cache" and not is_bundle(Path(folder, name))
        ]
        yield from (Path(folder, n) for n in names if n.lower().endswith(".json") and n[0] != ".")


def _read_run(path: Path, results: Path, hashed: Hasher) -> Run | None:
    name = path.relative_to(results).as_posix()
    try:
        document = strict_json.read(path)
        if "edgeproof" not in mapping(document):
            return None
        return _parsed(name, path, document, hashed)
    except (StepError, OSError) as error:
        return Run(name, "unreadable", str(error))


def _parsed(name: str, path: Path, document: dict[str, Any], hashed: Hasher) -> Run:
    report = Report(document, path)
    block, run = report.block, Run(name, *report.judged_again(), report.step)
    run.document = document
    subject = mapping(block.get("subject"))
    run.model = str(subject.get("model") or run.model)
    run.precision = str(subject.get("precision") or run.precision)
    env = mapping(block.get("env"))
    run.host = (
        ": ".join(filter(None, (str(env.get("host") or ""), unreal.in_words(env)))) or run.host
    )
    run.checks, run.controls = report.checks, report.controls
    run.folder = path.parent.parent if path.parent.name == _EARLIER else path.parent
    run.files = [File(**vars(f), problem=_problem(run.folder, f, hashed)) for f in report.files]
    return run


def _problem(folder: Path, file: ListedFile, hashed: Hasher) -> str:
    path = folder / file.path
    try:
        if not path.is_file():
            return "missing"
        same = path.stat().st_size == file.bytes
        same = same and (not hashed or hashed(path.resolve()) == file.sha256)
        return "" if same else "changed"
    except (OSError, ValueError):
        return "missing"


def _judged(run: Run) -> Run:
    if run.state == "pass" and run.step not in JUDGING_STEPS:
        run.state, run.message = _without_a_verdict(run)
    stale = next((file for file in run.files if file.problem), None)
    if run.superseded or stale:
        why = f"{stale.path} is {stale.problem}" if stale else ""
        why = "a later run replaced it" if run.superseded else f"{why}. Run the step again"
        was = "" if run.state in ("pass", "done") else f" It had said: {run.message}"
        run.state, run.message = "stale", f"{why}.{was}"
    return run


def _without_a_verdict(run: Run) -> tuple[str, str]:
    if run.step == _PART:
        return "incomplete", "a part holds only some of the cases"
    if culprits := listing(run.document.get("modules") or run.document.get("culprits")):
        return "located", f"the graph is at fault in {', '.join(map(str, culprits))}"
    return "done", f"{run.message}. This step gives no verdict on a graph."
