"""After a failed row check: the first decoder layer that departs from PyTorch."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof import machine, metrics
from edgeproof.console import chatter_to
from edgeproof.errors import StepError
from edgeproof.files import relative
from edgeproof.gates import Check
from edgeproof.graphs import read_graph
from edgeproof.graphs.tflite_taps import tap_residual_stream
from edgeproof.runner import Runner, RunOptions
from edgeproof.step import Step
from flows.row import gates, reports
from flows.row.records import Record
from flows.row.subject import Subject

_HEALTHY_ABOVE_LIMIT_DB = 30  # about where a sound first layer lies


def locate_layer(step: Step, graph: Path | None, model: str | None, precision: str | None) -> None:
    checked = _checked(step, graph)
    path = step.root / checked["tflite"]
    subject = Subject.open(step, path, model, precision or checked["precision"])
    limit = gates.LIMITS[subject.precision].worst_token_snr_db
    by_id = {record.id: record for record in subject.records.fitting}
    rows = sorted((row for row in checked["rows"] if row["id"] in by_id), key=_agreement)
    hashes = [file["sha256"] for file in checked["edgeproof"]["inputs"]]
    if not rows or step.input(path).sha256 not in hashes:
        raise StepError(f"{path} or its records changed since the check. Run the check again.")
    step.fields.update(record=rows[0]["id"], position=rows[0].get("worst_token"), culprits=[])
    failing = [by_id[row["id"]] for row in rows if _agreement(row) < limit]
    if not failing:
        step.checks.append(Check("worst_token_snr_db", _agreement(rows[0]), ">=", limit))
        step.message_on_pass = "no record's hidden states depart from PyTorch's"
        return

    # Stored layers spare this host PyTorch; otherwise the worst record's are computed now.
    record = next((record for record in failing if record.layers() is not None), failing[0])
    expected = record.layers()
    expected = _torch_layers(step, subject, record) if expected is None else expected
    got, hidden = _graph_layers(step, subject, record, len(expected) - 1)
    pairs = [*zip(expected[1:], got, strict=True), (record.hidden(), hidden)]
    snr = [float(metrics.row_snr_db(*pair).min()) for pair in pairs]
    step.fields["layers"] = [
        {"layer": n, "worst_token_snr_db": db} for n, db in enumerate(snr[:-1])
    ]
    step.fields["layers_of_record"] = record.id
    departs = next((place for place, db in enumerate(snr) if db < limit), None)
    detail = f"record {record.id}, run alone; if only packed rows fail, check with PACK=0"
    step.checks.append(Check("failure_reproduced", snr[-1] < limit, "==", True, detail))
    if departs is None or snr[-1] >= limit:
        return
    # A slight fault crosses the limit only some layers later, so look for the fall before that.
    healthy = limit + _HEALTHY_ABOVE_LIMIT_DB
    levels = np.clip([healthy, *snr[: departs + 1]], -200, healthy)
    place = int(np.argmax(levels[:-1] - levels[1:]))
    name = "final norm" if place == len(got) else f"layer {place}"
    step.fields.update(culprits=[name], layer=place if place < len(got) else None)
    step.message_on_pass = (
        f"{name} is the first to depart from PyTorch (counted from 0): its worst token has "
        f"{snr[place]:.1f} dB, after {levels[place]:.0f} dB or more. The worst record is "
        f"{rows[0]['id']}, at token {rows[0].get('worst_token')}"
    )


def _agreement(row: dict[str, Any]) -> float:
    """JSON has null for both infinities: an exact row has no difference, a broken one has null."""
    if row.get("worst_token_snr_db") is not None:
        return row["worst_token_snr_db"]
    return np.inf if row.get("hidden_max_abs_vs_reference") == 0 else -np.inf


def _checked(step: Step, graph: Path | None) -> dict[str, Any]:
    """The newest merged report of this graph; with none named, the newest that failed."""
    merged = [report for report in reports.row_reports(step.root) if "parts" in report]
    if graph:
        merged = [report for report in merged if report["tflite"] == relative(graph, step.root)]
    if not merged:
        raise StepError(
            f"{step.root / 'results'} holds no finished row check of {graph or 'any graph'}. Run "
            "`make cpu-check` first; for an ONNX graph, give GRAPH=, BASELINE= and REFERENCE=."
        )
    return next((r for r in merged if r["edgeproof"]["verdict"] == "fail"), merged[0])


def _torch_layers(step: Step, subject: Subject, record: Record) -> np.ndarray:
    with chatter_to(step.log()):
        from flows.row import torch_model

        model = torch_model.load_model(subject.source.folder)
        layers = torch_model.compute(model, record.ids, with_layers=True).layers
    assert layers is not None
    return layers


def _graph_layers(
    step: Step, subject: Subject, record: Record, count: int
) -> tuple[list[np.ndarray], np.ndarray]:
    cache = step.root / "cache"
    cache.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        tapped = Path(folder, "layers.tflite")
        names = tap_residual_stream(subject.graph, "embeds", tapped)
        if len(names) != 2 * count:
            raise StepError(
                f"{subject.graph.path} has {len(names)} residual additions where {count} layers "
                "need two each, so its layers cannot be told apart. Check that it is this model."
            )
        options = RunOptions(machine.default_threads(8))
        with Runner(read_graph(tapped), options, step.log("locate_fault.runtime.log")) as runner:
            outputs = runner.run(subject.host.feed(subject.shape, [record.ids])).outputs
    real = {name: values[0, : len(record.ids)] for name, values in outputs.items()}
    return [real[name] for name in names[1::2]], real["hidden"]
