"""After a failed prefill check: the first decoder layer that departs from PyTorch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof import machine
from edgeproof.backends.options import RunOptions
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import PREFILL, Limits
from edgeproof.compare.reference import Cases
from edgeproof.errors import StepError
from edgeproof.graphs import Graph, read_graph
from edgeproof.running.examine import examine
from edgeproof.running.loop import CheckLoop
from edgeproof.running.workers import Run
from edgeproof.running.workload import Workload
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.files import relative
from flows.row import reports
from flows.row.cases import HIDDEN
from flows.row.records import Record, reference_in
from flows.row.subject import Subject
from flows.row.taps import tap_residual_stream
from flows.row.torch_model import TorchModel, Wanted

_FINAL_NORM = "final norm"


class _Layers(Cases):
    """One record, with the state after each layer as an output of its own."""

    def __init__(self, record: Record, layers: np.ndarray) -> None:
        self._states = {f"layer {n}": state for n, state in enumerate(layers[1:])}
        self._states[_FINAL_NORM] = record.hidden()
        self.path, self.cases, self.output_names = record.path, [record.id], list(self._states)

    def output(self, case: str, name: str) -> np.ndarray:
        return self._states[name]

    def stated_meaning(self, name: str) -> dict[str, Any]:
        return {"kind": "embedding"}


class _TappedWork(Workload):
    inputs_reach_every_sum = True

    def __init__(
        self, graph: Graph, layers: _Layers, taps: list[str], feed: Arrays, tokens: int
    ) -> None:
        super().__init__(graph, layers)
        self._taps = dict(zip(layers.output_names, [*taps, "hidden"], strict=True))
        self._feed, self._tokens = feed, tokens

    def feed(self, case: str) -> Arrays:
        return self._feed

    def runs(self, cases: Sequence[str]) -> list[Run]:
        def split(outputs: Arrays) -> list[Arrays]:
            return [{name: outputs[tap][0, : self._tokens] for name, tap in self._taps.items()}]

        return [replace(run, split=split) for run in super().runs(cases)]


def locate_layer(step: Step, graph: Path | None, model: str | None, precision: str | None) -> None:
    checked = _checked(step, graph)
    path = step.root / checked["tflite"]
    subject = Subject.open(
        step, path, model, precision or checked["precision"], reference_in(step.root, checked)
    )
    limits = PREFILL[subject.precision]
    by_id = {record.id: record for record in subject.records.fitting}
    results = [result for result in checked["rows"] if result["id"] in by_id]
    results.sort(key=lambda result: (not _fails(result, checked, limits), _agreement(result)))
    hashes = [file["sha256"] for file in checked["edgeproof"]["inputs"]]
    if not results or step.input(path).sha256 not in hashes:
        raise StepError(f"{path} or its records changed since the check. Run the check again.")
    step.fields.update(record=results[0]["id"], position=results[0].get("worst_token"), culprits=[])
    failing = [by_id[result["id"]] for result in results if _fails(result, checked, limits)]
    step.checks.append(Check("records_compared", len(results), ">", 0))
    if not failing:
        step.message_on_pass = "no record's hidden states depart from PyTorch's"
        return

    # Stored layers spare this host PyTorch; otherwise the worst record's are computed now.
    record = next((record for record in failing if record.layers() is not None), failing[0])
    expected = record.layers()
    expected = _torch_layers(step, subject, record) if expected is None else expected
    measured = _measure_layers(step, subject, record, expected)
    names = list(measured)
    snr = [measures.get("worst_row_snr_db", -np.inf) for measures in measured.values()]
    excess = [_excess(measures, limits) for measures in measured.values()]
    step.fields["layers"] = [
        {"layer": n, "worst_token_snr_db": snr[n], "excess": excess[n]}
        for n in range(len(names) - 1)
    ]
    step.fields["layers_of_record"] = record.id
    departs = next((n for n, times in enumerate(excess) if times > (limits.max_excess or 0)), None)
    if departs is None and checked["edgeproof"].get("finding") == "too_coarse":
        step.message_on_pass = (
            "no layer departs by more than its rounding: it is sound, but too coarse"
        )
        return
    detail = f"record {record.id}, run alone; if only packed records fail, check with PACK=0"
    step.checks.append(Check("failure_reproduced", departs is not None, "==", True, detail))
    if departs is None:
        return
    # A slight fault crosses the limit only some layers later, so look for the rise before that.
    levels = np.log(np.clip([1, *excess[: departs + 1]], 1, 1e30))
    place = int(np.argmax(np.diff(levels)))
    step.fields.update(
        culprits=[names[place]], layer=None if names[place] == _FINAL_NORM else place
    )
    step.message_on_pass = (
        f"{names[place]} is the first to depart from PyTorch (counted from 0): its error is "
        f"{excess[place]:.3g} times its rounding noise, at {snr[place]:.1f} dB. "
        f"The worst record is {results[0]['id']}, at token {results[0].get('worst_token')}"
    )


def _fails(result: dict[str, Any], checked: dict[str, Any], limits: Limits) -> bool:
    if "passed" not in result:  # a report of format 1, judged by the fixed limit
        return _agreement(result) < limits.min_row_snr_db
    stands_out = (result["excess"] or 0) > (limits.max_excess or 0)
    return not result["passed"] or (stands_out and checked["edgeproof"]["finding"] == "bug")


def _excess(measures: dict[str, Any], limits: Limits) -> float:
    """A NaN in a later layer leaves the noise unmeasured: the fixed limit then stands in."""
    below_limit = limits.min_row_snr_db - measures.get("worst_row_snr_db", -np.inf)
    return measures.get("excess", (limits.max_excess or 0) * 10 ** min(below_limit / 20, 30))


def _agreement(result: dict[str, Any]) -> float:
    """JSON has null for both infinities: an exact record differs by 0, a broken one by null."""
    if result.get("worst_token_snr_db") is not None:
        return result["worst_token_snr_db"]
    return np.inf if result.get("hidden_max_abs_vs_reference") == 0 else -np.inf


def _checked(step: Step, graph: Path | None) -> dict[str, Any]:
    """The newest merged report of this graph; with none named, the newest that failed."""
    merged = [report for report in reports.prefill_reports(step.root) if "parts" in report]
    if graph:
        merged = [report for report in merged if report["tflite"] == relative(graph, step.root)]
    if not merged:
        raise StepError(
            f"{step.root / 'results'} holds no prefill check of {graph or 'any graph'}. Run "
            "`make cpu-check` first; for any other graph, give GRAPH= and MODEL=."
        )
    return next((r for r in merged if r["edgeproof"]["verdict"] == "fail"), merged[0])


def _torch_layers(step: Step, subject: Subject, record: Record) -> np.ndarray:
    return TorchModel(step, subject.source)[Wanted(tuple(record.ids), frozenset(["layers"]))][
        "layers"
    ]


def _measure_layers(
    step: Step, subject: Subject, record: Record, expected: np.ndarray
) -> dict[str, dict[str, Any]]:
    path, taps = step.hold(tap_residual_stream(subject.graph, "embeds", step.scratch()))
    count = len(expected) - 1
    if len(taps) != 2 * count:
        raise StepError(
            f"{subject.graph.path} has {len(taps)} residual additions where {count} layers "
            "need two each, so its layers cannot be told apart. Check that it is this model."
        )
    graph, layers = read_graph(path), _Layers(record, expected)
    judge = Judge(
        dict.fromkeys(layers.output_names, HIDDEN["hidden"]), layers, PREFILL[subject.precision]
    )
    feed = subject.io.feed(subject.shape, [record.ids])
    work = _TappedWork(graph, layers, taps[1::2], feed, len(record.ids))
    with CheckLoop(step, graph, RunOptions(machine.default_threads(8)), keep=False) as loop:
        return examine(loop, judge, work, with_controls=False).cases[record.id].outputs
