"""After a failed prefill check: the first decoder layer that departs from PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare.comparison import Measures
from edgeproof.compare.limits import PREFILL, Limits
from edgeproof.errors import StepError
from edgeproof.steps.findings import Finding
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.files import relative
from flows.row import reports
from flows.row.layer_states import FINAL_NORM, measure_layers
from flows.row.records import Record, reference_in
from flows.row.subject import Subject

CheckReport = dict[str, Any]  # of a prefill check
RecordResult = dict[str, Any]  # its entry for one record

_MOST_SHORTFALL_DB = 600  # so that its power of ten stays finite


def locate_layer(step: Step, graph: Path | None, model: str | None, precision: str | None) -> None:
    report = _report_to_explain(step, graph)
    subject = Subject.open(
        step,
        step.root / report["tflite"],
        model,
        precision or report["precision"],
        reference_in(step.root, report),
    )
    limits = PREFILL[subject.precision]
    results = _results_worst_first(step, subject, report, limits)
    worst = results[0]
    step.fields.update(record=worst["id"], position=worst.get("worst_token"), culprits=[])
    step.checks.append(Check("records_compared", len(results), ">", 0))
    failing_ids = [result["id"] for result in results if _fails(result, report, limits)]
    if not failing_ids:
        step.message_on_pass = "no record's hidden states depart from PyTorch's"
        return

    record = _record_to_trace(subject, failing_ids)
    layers = [_Layer.of(*item, limits) for item in measure_layers(step, subject, record).items()]
    step.fields["layers_of_record"] = record.id
    step.fields["layers"] = [
        {"layer": number, "worst_token_snr_db": layer.snr_db, "excess": layer.excess}
        for number, layer in enumerate(layers[:-1])
    ]
    number = _first_to_depart(layers, limits)
    if number is None and report["edgeproof"].get("finding") == Finding.TOO_COARSE:
        step.message_on_pass = (
            "no layer departs by more than its rounding: it is sound, but too coarse"
        )
        return
    detail = f"record {record.id}, run alone; if only packed records fail, check with PACK=0"
    step.checks.append(Check("failure_reproduced", number is not None, "==", True, detail))
    if number is not None:
        _blame(step, layers[number], number, worst)


@dataclass(frozen=True)
class _Layer:
    name: str
    snr_db: float  # of its worst token
    excess: float  # its error, as a multiple of its rounding noise

    @classmethod
    def of(cls, name: str, measures: Measures, limits: Limits) -> "_Layer":
        snr_db = measures.get("worst_row_snr_db", -np.inf)
        if "excess" in measures:
            return cls(name, snr_db, measures["excess"])
        # A NaN in a later layer has left the noise unmeasured, so the fixed limit stands in.
        shortfall_db = min(limits.min_row_snr_db - snr_db, _MOST_SHORTFALL_DB)
        return cls(name, snr_db, (limits.max_excess or 0) * 10 ** (shortfall_db / 20))


def _first_to_depart(layers: Sequence[_Layer], limits: Limits) -> int | None:
    """A slight fault crosses the limit only some layers later, so this is the layer with the
    steepest rise of the excess, up to the first that crosses it."""
    excesses = [1.0]  # of the embeddings, which are right
    for layer in layers:
        excesses.append(layer.excess)
        if layer.excess > (limits.max_excess or 0):
            rises = np.diff(np.log(np.clip(excesses, 1, 1e30)))
            return int(rises.argmax())
    return None


def _blame(step: Step, layer: _Layer, number: int, worst: RecordResult) -> None:
    step.fields.update(culprits=[layer.name], layer=None if layer.name == FINAL_NORM else number)
    step.message_on_pass = (
        f"{layer.name} is the first to depart from PyTorch (counted from 0): its error is "
        f"{layer.excess:.3g} times its rounding noise, at {layer.snr_db:.1f} dB. "
        f"The worst record is {worst['id']}, at token {worst.get('worst_token')}"
    )


def _report_to_explain(step: Step, graph: Path | None) -> CheckReport:
    """The newest that failed, or else the newest; of that graph, if one is named."""
    merged = [report for report in reports.prefill_reports(step.root) if "parts" in report]
    if graph:
        merged = [report for report in merged if report["tflite"] == relative(graph, step.root)]
    if not merged:
        raise StepError(
            f"{step.root / 'results'} holds no prefill check of {graph or 'any graph'}. Run "
            "`make cpu-check` first; for any other graph, give GRAPH= and MODEL=."
        )
    failed = [report for report in merged if report["edgeproof"]["verdict"] == "fail"]
    return (failed or merged)[0]


def _results_worst_first(
    step: Step, subject: Subject, report: CheckReport, limits: Limits
) -> list[RecordResult]:
    current_ids = {record.id for record in subject.records.fitting}
    results = [result for result in report["rows"] if result["id"] in current_ids]
    checked_files = [file["sha256"] for file in report["edgeproof"]["inputs"]]
    path = step.root / report["tflite"]
    if not results or step.input(path).sha256 not in checked_files:
        raise StepError(f"{path} or its records changed since the check. Run the check again.")
    return sorted(results, key=lambda result: (not _fails(result, report, limits), _snr_db(result)))


def _record_to_trace(subject: Subject, failing_ids: Sequence[str]) -> Record:
    """The worst whose layers are stored, as that spares this host PyTorch; or else the worst."""
    by_id = {record.id: record for record in subject.records.fitting}
    failing = [by_id[name] for name in failing_ids]
    return next((record for record in failing if record.layers() is not None), failing[0])


def _fails(result: RecordResult, report: CheckReport, limits: Limits) -> bool:
    if "passed" not in result:  # a report of format 1, judged by the fixed limit
        return _snr_db(result) < limits.min_row_snr_db
    if not result["passed"]:
        return True
    # Where only all records together fail, those count that stand out among them.
    stands_out = (result["excess"] or 0) > (limits.max_excess or 0)
    return stands_out and report["edgeproof"]["finding"] == Finding.BUG


def _snr_db(result: RecordResult) -> float:
    """Of its worst token."""
    if result.get("worst_token_snr_db") is not None:
        return result["worst_token_snr_db"]
    # JSON holds null for both infinities, so the difference must tell which it was.
    is_exact = result.get("hidden_max_abs_vs_reference") == 0
    return np.inf if is_exact else -np.inf
