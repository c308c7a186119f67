"""The three ways into a prefill verdict: run the check, merge its parts, or score a folder."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.options import RunOptions
from edgeproof.check.reporting import conclude
from edgeproof.check.result import CheckResult
from edgeproof.errors import GateFailure, Incomplete, StepError
from edgeproof.running.examination import Examination
from edgeproof.running.loop import CheckLoop, StoredCases
from edgeproof.running.workers import Schedule
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import read_npy
from edgeproof.storage.files import exclusive, relative
from edgeproof.storage.store import Store, file_stem
from edgeproof.storage.strict_json import field
from flows.row import parts, reports
from flows.row.cases import RecordCases
from flows.row.records import Folder, Record, read_records, reference_in
from flows.row.running import run_records
from flows.row.scoring import score_records
from flows.row.subject import Subject, open_model
from flows.row.verdict import examine_records, judge_store


def check_row(
    step: Step, subject: Subject, options: RunOptions, schedule: Schedule, pack: bool
) -> None:
    length = subject.shape.length

    def log_name(part: int) -> str:
        return Path(
            options.emulate or "", f"{parts.stem(length)}_part{part}.runtime.log"
        ).as_posix()

    loop = CheckLoop(step, subject.graph, options, schedule, log_name, file_for_each_case=True)
    store = None
    try:
        with loop:
            store = loop.store
            store.write_header({**store.header(), "opened_with": _opened_with(step, subject)})
            reports.move_other_parts_aside(step.root, length, store)
            run_records(loop, subject, pack)
            examined = examine_records(step, subject, loop)
    except (Exception, KeyboardInterrupt):
        if store:  # the part that failed, or was interrupted, gets its report too
            with suppress(Incomplete, StepError, OSError):
                stored = StoredCases(subject.graph, store)
                judge_store(
                    step,
                    subject,
                    store,
                    None,
                    examine_records(step, subject, stored, runs_torch=False),
                )
        raise
    step.hold(exclusive(loop.store.folder))
    judge_store(step, subject, loop.store, schedule, examined)


def _opened_with(step: Step, subject: Subject) -> dict[str, Any]:
    """What `merge_parts` and `score_row` need to find the same graph and model again."""
    source = subject.source
    hub_id = f"{source.name}@{source.revision}"
    return {
        "tflite": relative(subject.graph.path, step.root),
        "model": hub_id if source.revision else relative(source.folder, step.root),
        "precision": subject.precision,
        "reference": relative(subject.records.folder.listing, step.root),
        "noise": True,
    }


def reopen(
    step: Step, store: Store, model: str | None, precision: str | None, reference: Path | None
) -> Subject:
    """The subject of an earlier check, whose graph must still be the one that gave the results."""
    header = store.header()
    opened = field(header, "opened_with", dict, store.folder / "store.json")
    recorded = step.root / opened["model"]
    # Results fetched from a lab host name that host's copy of the model; the reference names ours.
    model = model or (str(recorded) if recorded.is_dir() else None)
    model = model or (opened["model"] if "@" in opened["model"] else None)
    path = step.root / opened["tflite"]
    subject = Subject.open(
        step,
        path,
        model,
        precision or opened["precision"],
        reference or reference_in(step.root, opened),
    )
    if [step.input(path).sha256] != header["graph_sha256"]:
        raise GateFailure(
            f"{path} is not the graph that gave these results. Run check_row.py again."
        )
    return subject


def store_of(root: Path, found: list[dict[str, Any]]) -> Store:
    """The store behind the newest of `reports.row_reports`."""
    if not found:
        raise StepError(f"{root / 'results'} holds no prefill check. Run check_row.py first.")
    return Store((root / found[0]["hidden_dir"]).parent)


def judge_again(
    step: Step,
    store: Store,
    model: str | None,
    precision: str | None,
    reference: Path | None = None,
) -> None:
    subject = reopen(step, store, model, precision, reference)
    step.hold(exclusive(store.folder))
    reports.move_other_parts_aside(step.root, subject.shape.length, store)
    judge_store(step, subject, store, Schedule())


def score_folder(
    step: Step,
    folder: Path,
    model: str | None,
    precision: str | None,
    length: int | None,
    reference: Path | None,
) -> None:
    """Hidden states that check_row stored get its whole verdict; any others, that on numbers."""
    if folder.name == "rows" and (folder.parent / "store.json").exists():
        judge_again(step, Store(folder.parent), model, precision, reference)
        return
    records = read_records(step, length or sys.maxsize, Folder.of(step.root, reference))
    source, io = open_model(step, model, records)
    step.subject = {"model": source.name, "precision": precision or "fp32", "length": length}

    def hidden_of(record: Record) -> np.ndarray:
        remedy = f"If the graph could not take its {len(record.ids)} tokens, give --length."
        return read_npy(step.input(folder / f"{file_stem(record.name)}.npy", remedy).path)

    judge = RecordCases(step, records, source).judge(precision or "fp32")
    compared = ((r.id, judge.compare(r.id, {"hidden": hidden_of(r)})) for r in records.fitting)
    found = Examination().take(judge, compared)
    results = score_records(step, records, io, judge, found, hidden_of)
    conclude(step, CheckResult(None, judge, found))
    step.fields["rows"] = list(results.values())
    step.checks.append(Check("red_arms", len(records.red_arms), ">=", 1))
    step.notes.append(
        "Only numbers were judged, by fixed limits: nothing shows which graph gave them, or where."
    )
