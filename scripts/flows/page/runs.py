"""Read the reports under results/, and decide afresh how each one stands today."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from edgeproof.errors import StepError
from edgeproof.steps import unreal
from edgeproof.steps.report import ListedFile, Report
from edgeproof.storage import strict_json
from edgeproof.storage.files import sha256_file
from flows.page.run import PART, STATES, UNKNOWN_MODEL, File, Run, listing, mapping
from flows.sources.earlier import is_bundle

Hasher = Callable[[Path], str] | None  # None goes by the size of a file alone
_EARLIER = "earlier"
_EXPORTS = ("export_model", "export_decode", "export_row", "export_head", "export_classifier")


def read_runs(results: Path, by_size: bool = False) -> list[Run]:
    """Worst first. With `by_size`, a file of the right size counts as unchanged, which is quick
    but must never decide a verdict."""
    hashed = None if by_size else cache(sha256_file)  # many reports name one large graph
    newest_first = sorted(_json_files(results), key=lambda path: -path.lstat().st_mtime_ns)
    runs = [run for path in newest_first if (run := _read_run(path, results, hashed))]
    _tell_namesakes_apart(runs)
    _mark_superseded(runs)
    _mark_outdated_exports(runs)
    for run in runs:
        _update_state(run)
    runs = _without_merged_parts(runs)
    _name_models_by_their_checks(runs)
    return sorted(runs, key=lambda run: (not run.counts, STATES.index(run.state), run.name))


def _without_merged_parts(runs: list[Run]) -> list[Run]:
    """A part says nothing new once a current report covers all cases of its graph."""

    def results_of(run: Run) -> tuple[str, str]:
        return run.host, str(run.block.get("key"))

    merged = {results_of(run) for run in runs if run.judges and not run.superseded}
    return [run for run in runs if run.step != PART or results_of(run) not in merged]


def _name_models_by_their_checks(runs: list[Run]) -> None:
    """A step that was given only a graph knows no model, but a check of that graph does. The
    graph is the first of a report's files."""
    with_a_graph = [run for run in runs if run.files]
    models = {run.files[0].sha256: run.model for run in with_a_graph if run.judges}
    for run in with_a_graph:
        if not run.judges and run.step not in ("quantize_graph", "qualify_model"):
            run.model = models.get(run.files[0].sha256, run.model)


def _tell_namesakes_apart(runs: list[Run]) -> None:
    """Where several sources have one name, each is shown by its whole path."""
    sources: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        if run.source:
            sources[run.model].add(run.source)
    for run in runs:
        if run.source and len(sources[run.model]) > 1:
            run.model = run.source


def _mark_superseded(newest_first: list[Run]) -> None:
    """A report that was moved to earlier/ is superseded, with one exception.

    Prefill checks of one length share a report's name, so a check of one model pushes that of
    another aside. The newest such report of each model and precision still stands.
    """
    by_name = {run.name: run for run in newest_first}
    seen = set()
    for run in newest_first:
        first_name = _name_before_it_moved(run)
        subject = first_name, run.model, run.precision
        is_newest = subject not in seen
        seen.add(subject)
        if _EARLIER in PurePosixPath(run.name).parent.parts:
            successor = by_name.get(first_name)
            still_stands = run.judges and is_newest and _is_of_another(successor, run)
            run.superseded = not still_stands


def _name_before_it_moved(run: Run) -> str:
    """`a/earlier/check.1.json` was `a/check.json`."""
    path = PurePosixPath(run.name)
    if _EARLIER not in path.parent.parts:
        return run.name
    return str(path.parent.parent / f"{path.name.partition('.')[0]}.json")


def _is_of_another(successor: Run | None, run: Run) -> bool:
    """Of another model or precision. One that stopped before it knew its model is not."""
    if not successor or successor.model == UNKNOWN_MODEL:
        return False
    return (successor.model, successor.precision) != (run.model, run.precision)


def _mark_outdated_exports(runs: list[Run]) -> None:
    """A check reads a graph and a reference, and only their export knows of the model's files."""
    problems: dict[str, str] = {}  # by the hash of an exported file
    for export in runs:
        if export.step not in _EXPORTS or export.superseded:
            continue
        inputs = export.files[: len(export.block["inputs"])]
        if changed := [file.path for file in inputs if file.problem == "changed"]:
            for output in export.block["outputs"]:
                problems[output["sha256"]] = f"made from {changed[0]}, which has changed"
    for run in runs:
        run.files = [replace(f, problem=f.problem or problems.get(f.sha256, "")) for f in run.files]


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
    state, message = report.judged_again()
    subject, env = (mapping(report.block.get(key)) for key in ("subject", "env"))
    host = ": ".join(filter(None, (str(env.get("host") or ""), unreal.in_words(env))))
    folder = path.parent.parent if path.parent.name == _EARLIER else path.parent
    return Run(
        name,
        state,
        message,
        report.step,
        model=str(subject.get("model") or UNKNOWN_MODEL),
        precision=str(subject.get("precision") or "none"),
        host=host or "local",
        checks=report.checks,
        controls=report.controls,
        files=[File(**vars(file), problem=_problem(folder, file, hashed)) for file in report.files],
        document=document,
        folder=folder,
    )


def _problem(folder: Path, file: ListedFile, hashed: Hasher) -> str:
    path = folder / file.path
    try:
        if not path.is_file():
            return "missing"
        if path.stat().st_size != file.bytes:
            return "changed"
        if hashed and hashed(path.resolve()) != file.sha256:
            return "changed"
    except (OSError, ValueError):
        return "missing"
    return ""


def _update_state(run: Run) -> None:
    """From what its report said then, to how it stands now."""
    if run.state == "pass" and not run.judges:
        run.state, run.message = _without_a_verdict(run)
    if run.state == "unreadable" or not (reason := _why_stale(run)):
        return
    if run.state not in ("pass", "done"):
        reason += f" It had said: {run.message}"
    run.state, run.message = "stale", reason


def _why_stale(run: Run) -> str:
    if run.superseded:
        return "a later run replaced it."
    for file in run.files:
        if file.problem:
            return f"{file.path} is {file.problem}. Run the step again."
    return ""


def _without_a_verdict(run: Run) -> tuple[str, str]:
    if run.step == PART:
        return "incomplete", "a part holds only some of the cases"
    if culprits := listing(run.document.get("modules") or run.document.get("culprits")):
        return "located", f"the graph is at fault in {', '.join(map(str, culprits))}"
    return "done", f"{run.message}. This step gives no verdict on a graph."
