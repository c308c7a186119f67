"""Read the reports under results/, and decide afresh how each one stands today."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, get_args

from edgeproof.bundle import MANIFEST
from edgeproof.compare.gates import Check, Comparison, Control
from edgeproof.errors import StepError
from edgeproof.steps.step import EXIT_CODES, SCHEMA
from edgeproof.storage import strict_json
from edgeproof.storage.files import sha256_file

# Only these compare a graph with its reference. An export that went well is no pass of a model.
JUDGING_STEPS = {
    "check_graph", "check_row", "check_variant", "export_encoder", "merge_parts",
    "probe_placement", "score_row",
}  # fmt: skip
_PART = "check_row_part"
_EARLIER = "earlier"
# Worst first. `located` is a proven fault; `done`, a step that went well and judges no graph.
STATES = ("fail", "located", "error", "unreadable", "stale", "incomplete", "pass", "done")


@dataclass(frozen=True)
class File:
    path: str
    sha256: str
    bytes: int
    problem: str  # "missing", "changed", or empty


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

    @property
    def block(self) -> dict[str, Any]:
        return mapping(self.document.get("edgeproof"))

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


def number(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and abs(value) < 1e300 else None


def printable(text: str) -> str:
    """XML refuses control characters, and UTF-8 a lone surrogate: show their escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def read_runs(results: Path) -> list[Run]:
    """Worst first."""
    hashed = cache(sha256_file)  # many reports name one large graph
    newest_first = sorted(_json_files(results), key=lambda path: -path.lstat().st_mtime_ns)
    runs = [run for path in newest_first if (run := _read_run(path, results, hashed))]
    _mark_superseded(runs)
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
        if run.step not in JUDGING_STEPS and run.files:
            run.model = models.get(run.files[0].sha256, run.model)
    return sorted(runs, key=lambda run: (not run.counts, STATES.index(run.state), run.name))


def _mark_superseded(runs: list[Run]) -> None:
    """Row checks of one length share a report's name. One that was moved to earlier/ still stands
    if it is the newest of its precision, and a check at another precision has taken its place."""
    by_name, seen = {run.name: run for run in runs}, set()
    for run in runs:
        path = PurePosixPath(run.name)
        moved = _EARLIER in path.parts[:-1]
        place = path.parent.parent / f"{path.name.partition('.')[0]}.json" if moved else path
        in_place = by_name.get(str(place), run)
        gave_way = in_place.model == run.model and in_place.precision != run.precision
        newest = (subject := (str(place), run.precision)) not in seen
        run.superseded = moved and not (gave_way and newest and run.step in JUDGING_STEPS)
        seen.add(subject)


def _json_files(results: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(results):
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith(".") and name != "cache" and not _is_bundle(Path(folder, name))
        ]
        yield from (Path(folder, n) for n in names if n.lower().endswith(".json") and n[0] != ".")


def _is_bundle(folder: Path) -> bool:
    with suppress(StepError, OSError):
        return "component" in mapping(strict_json.read(folder / MANIFEST))
    return False


def _read_run(path: Path, results: Path, hashed: Callable[[Path], str]) -> Run | None:
    name = path.relative_to(results).as_posix()
    try:
        document = strict_json.read(path)
        if "edgeproof" not in mapping(document):
            return None
        return _parsed(name, path, document, hashed)
    except (StepError, OSError) as error:
        return Run(name, "unreadable", str(error))


def _parsed(name: str, path: Path, document: dict[str, Any], hashed: Callable[[Path], str]) -> Run:
    def get(holder: Any, key: str, kind: type) -> Any:
        return strict_json.field(holder, key, kind, path)

    block = get(document, "edgeproof", dict)
    if get(block, "schema", int) != SCHEMA or get(block, "verdict", str) not in EXIT_CODES:
        raise StepError(f"{path} has an unknown schema or verdict. Run its step again.")
    run = Run(name, block["verdict"], str(block.get("message", "")), get(block, "step", str))
    run.document = document
    subject = mapping(block.get("subject"))
    run.model = str(subject.get("model") or run.model)
    run.precision = str(subject.get("precision") or run.precision)
    run.host = str(mapping(block.get("env")).get("host") or run.host)
    run.checks = [_check(entry, get(entry, "passed", bool)) for entry in get(block, "checks", list)]
    run.controls = [
        Control(get(entry, "name", str), get(entry, "rejected", bool), str(entry.get("detail", "")))
        for entry in listing(block.get("controls"))
    ]
    written_in = path.parent.parent if path.parent.name == _EARLIER else path.parent
    for entry in get(block, "inputs", list) + get(block, "outputs", list):
        listed = get(entry, "path", str), get(entry, "sha256", str), get(entry, "bytes", int)
        run.files.append(File(*listed, _problem(written_in / listed[0], *listed[1:], hashed)))
    return run


def _check(entry: dict[str, Any], passed: bool) -> Check:
    """The check as it was made. One whose figures do not bear out its `passed` holds nothing."""
    name, detail = str(entry.get("name")), str(entry.get("detail", ""))
    observed, comparison, limit = (entry.get(key) for key in ("observed", "comparison", "limit"))
    if observed is None and entry.get("reason") in (
        "observed inf",
        "observed -inf",
        "observed nan",
    ):
        observed = float(entry["reason"].split()[1])
    numeric = number(limit) is not None and (
        type(observed) is float or number(observed) is not None
    )
    if comparison in get_args(Comparison) and (numeric or comparison == "=="):
        check = Check(name, observed, entry["comparison"], limit, detail)
        if passed or not check.passed:
            return check
    return Check(name, None, "==", f"{comparison} {limit}", detail)


def _problem(path: Path, sha256: str, size: int, hashed: Callable[[Path], str]) -> str:
    try:
        if not path.is_file():
            return "missing"
        return "" if path.stat().st_size == size and hashed(path.resolve()) == sha256 else "changed"
    except (OSError, ValueError):
        return "missing"


def _judged(run: Run) -> Run:
    said = run.state
    if said == "pass":
        run.state, run.message = _earned(run)
    stale = next((file for file in run.files if file.problem), None)
    if run.superseded or stale:
        why = f"{stale.path} is {stale.problem}" if stale else ""
        why = "a later run replaced it" if run.superseded else f"{why}. Run the step again"
        was = "" if run.state in ("pass", "done") else f" It had said: {run.message}"
        run.state, run.message = "stale", f"{why}.{was}"
    return run


def _earned(run: Run) -> tuple[str, str]:
    """What a report that says `pass` really shows."""
    if failed := [check for check in run.checks if not check.passed]:
        return "fail", f"the report says pass, but a gate failed: {failed[0]}"
    if missed := [control for control in run.controls if not control.rejected]:
        return "fail", f"the report says pass, but the control {missed[0].name} was accepted"
    rows = mapping(run.block.get("rows"))
    if run.step == _PART or rows.get("done") != rows.get("expected"):
        return "incomplete", "the report says pass, but not all of its rows are done"
    if run.step in JUDGING_STEPS:
        if not (run.checks and run.files and rows.get("done")):
            return "error", "the report says pass, but it lists no gate, no row or no file"
        return "pass", run.message
    if culprits := listing(run.document.get("culprits")):
        return "located", f"the graph is at fault in {', '.join(map(str, culprits))}"
    return "done", f"{run.message}. This step gives no verdict on a graph."
