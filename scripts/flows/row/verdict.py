"""The one function that gives a row graph its verdict, afresh, from the stored rows."""

import shlex
from typing import Any

import numpy as np

from edgeproof import placement
from edgeproof.errors import Incomplete
from edgeproof.files import relative
from edgeproof.gates import Check, Control
from edgeproof.loop import describe_runtime
from edgeproof.step import Step
from edgeproof.store import Store
from flows.row import gates, parts
from flows.row.records import Record
from flows.row.scoring import score_records
from flows.row.subject import Subject


def judge_store(step: Step, subject: Subject, store: Store) -> None:
    """Also rewrites the part reports, so that a run which was killed gets its own."""
    describe_runtime(step, store)
    entries = {r.id: store.entry(subject.row(r)) for r in subject.records.fitting}

    def hidden_of(record: Record) -> np.ndarray | None:
        entry = entries[record.id]
        return store.outputs(subject.row(record), entry)["hidden"] if entry else None

    scored = score_records(step, subject.records, subject.host, subject.precision, hidden_of)
    rows = [{**row, **_how_it_ran(entries[name] or {})} for name, row in scored.items()]
    written = parts.write_parts(step, subject, store, rows)
    step.fields.update(parts.merged_fields(step, subject, store, written, rows))

    wronged, control = subject.control()
    wrong = store.read(control.rows[0])
    if len(rows) < len(entries) or wrong is None:
        left = f"{len(rows)} of {len(entries)} rows are done" + (
            "" if wrong else ", and no control"
        )
        raise Incomplete(f"{left}. Run check_row.py again to go on.")
    limits = gates.LIMITS[subject.precision]
    checks, _ = gates.hidden_checks(wronged.hidden(), wrong["hidden"], limits, wronged.id)
    step.controls.append(Control.judged(control.rows[0].id, checks))
    step.checks += [
        Check("rows_run_singly", sum(not row["packed"] for row in rows), ">=", 1),
        gates.weights_check(subject.graph, subject.precision),
    ]
    placement.judge_litert(step, [store.session(n) for n in sorted({row["part"] for row in rows})])

    step.notes.append(f"The hidden states are in {relative(store.rows_folder)}.")
    if any(row["nonfinite_all"] and not row["nonfinite_real"] for row in rows):
        step.notes.append("The padding's outputs are not finite: a host must not read them.")
    step.notes += _unsteady_records(rows, subject.precision)
    if subject.precision == "fp16":
        step.notes.append("XNNPACK widens fp16 weights: arithmetic in fp16 is still open.")
    step.next_on_failure = (
        f"make locate GRAPH={shlex.quote(relative(subject.graph.path, step.root))}"
    )
    if not subject.records.model:
        step.next_on_failure += f" MODEL={shlex.quote(relative(subject.source.folder, step.root))}"


def _unsteady_records(rows: list[dict[str, Any]], precision: str) -> list[str]:
    """A hint, never an excuse: the gate has failed all the same."""
    limit = gates.LIMITS["fp32"].worst_token_snr_db
    low = {row["id"]: db for row in rows if (db := row.get("worst_token_snr_db", 0)) < limit}
    if precision != "fp32" or not 0 < len(low) <= len(rows) / 20 or min(low.values()) < 55:
        return []
    return [
        f"Only {', '.join(list(low)[:5])} missed the gate, narrowly. Some texts, such as one word "
        "repeated, magnify rounding in PyTorch too: see docs/row-check.md."
    ]


def _how_it_ran(entry: dict[str, Any]) -> dict[str, Any]:
    """A packed row has no time of its own."""
    packed = entry["rows_in_run"] > 1
    return {
        "part": entry["session"],
        "packed": packed,
        "ms_run": None if packed else 1000 * entry["seconds"],
        "ms_write_run_read": None if packed else 1000 * entry["seconds_with_copies"],
        "nonfinite_all": entry["nonfinite_all"],
    }
