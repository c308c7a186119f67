"""Give a prefill graph its verdict, afresh, from the stored results."""

import shlex
from typing import Any

import numpy as np

from edgeproof.backends.litert.placement import judge_xnnpack
from edgeproof.backends.options import RunOptions
from edgeproof.check.reporting import conclude
from edgeproof.check.result import CheckResult
from edgeproof.compare.judge import Judge
from edgeproof.errors import Incomplete
from edgeproof.proof.proving import prove
from edgeproof.running.examination import Examination
from edgeproof.running.examine import examine
from edgeproof.running.loop import StoredCases, describe_runtime
from edgeproof.running.workers import Schedule
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.files import relative
from edgeproof.storage.store import Store
from flows.row import gates, parts
from flows.row.cases import RecordCases
from flows.row.records import Record
from flows.row.running import PrefillWork
from flows.row.scoring import score_records
from flows.row.subject import Subject


def examine_records(
    step: Step, subject: Subject, loop: StoredCases, runs_torch: bool = True
) -> tuple[Judge, Examination]:
    cases = RecordCases(step, subject.records, subject.source, runs_torch)
    judge = cases.judge(subject.precision)
    # A check that stored no noise runs gets the fixed limits that it was made under.
    noise = bool(loop.store.header().get("opened_with", {}).get("noise"))
    if not noise:
        step.notes.append(
            "There are no noise runs, so fixed limits decided. check_row.py adds those runs."
        )
    return judge, examine(loop, judge, PrefillWork(subject, cases, loop.store), noise=noise)


def judge_store(
    step: Step,
    subject: Subject,
    store: Store,
    schedule: Schedule | None,
    examined: tuple[Judge, Examination] | None = None,
) -> None:
    """Also rewrites the part reports, so that a run which was killed gets its own. With no
    `schedule`, a quantized graph is not proven."""
    describe_runtime(step, store)
    step.key = store.header()["key"]
    judge, found = examined or examine_records(step, subject, StoredCases(subject.graph, store))

    def hidden_of(record: Record) -> np.ndarray | None:
        entry = found.entries.get(record.id)
        return store.outputs(subject.key(record), entry)["hidden"] if entry else None

    scored = score_records(step, subject.records, subject.io, judge, found, hidden_of)
    results = [{**result, **_how_it_ran(found.entries[name])} for name, result in scored.items()]
    written = parts.write_parts(step, subject, store, results)
    step.fields.update(parts.merged_fields(step, subject, store, written, results))
    result = CheckResult(subject.graph, judge, found)
    if schedule and judge.limits.precision != "fp32":  # we copy fp32 weights as they are
        assert isinstance(cases := judge.reference, RecordCases)
        cases.weight_files = subject.source.weight_files
        options = RunOptions(store.header()["options"]["threads"])
        work = PrefillWork(subject, cases, store)
        result.proof = prove(step, judge, work, found, options, schedule)
    if found.unfinished:
        raise Incomplete(f"{found.unfinished} Run check_row.py again to go on.")

    conclude(step, result)
    step.checks += [
        Check("rows_run_singly", sum(not result["packed"] for result in results), ">=", 1),
        gates.weights_check(subject.graph, subject.precision),
    ]
    judge_xnnpack(step, [store.session(n) for n in sorted({result["part"] for result in results})])

    step.notes.append(f"The hidden states are in {relative(store.outputs_folder)}.")
    if any(result["nonfinite_all"] and not result["nonfinite_real"] for result in results):
        step.notes.append(
            "The padding's outputs are not finite: an application must not read them."
        )
    if subject.precision == "fp16":
        step.notes.append("XNNPACK widens fp16 weights: arithmetic in fp16 is still open.")
    step.next_on_failure = (
        f"make locate GRAPH={shlex.quote(relative(subject.graph.path, step.root))}"
    )
    if not subject.records.model:
        step.next_on_failure += f" MODEL={shlex.quote(relative(subject.source.folder, step.root))}"


def _how_it_ran(entry: dict[str, Any]) -> dict[str, Any]:
    """A packed record has no time of its own."""
    packed = entry["rows_in_run"] > 1
    return {
        "part": entry["session"],
        "packed": packed,
        "ms_run": None if packed else 1000 * entry["seconds"],
        "ms_write_run_read": None if packed else 1000 * entry["seconds_with_copies"],
        "nonfinite_all": entry["nonfinite_all"],
    }
