"""Check any graph against its reference: the loop, the gates and the controls, put together."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof import placement
from edgeproof.errors import Incomplete, StepError
from edgeproof.feeds import feed_for, wrong_feeds
from edgeproof.gates import Check, Control, worst_of
from edgeproof.graphs import Graph
from edgeproof.judge import Judge, Limits
from edgeproof.keys import content_key
from edgeproof.loop import CheckLoop, Schedule, open_graph
from edgeproof.reference import ArrayFile, Arrays, Reference
from edgeproof.runner import CPU_PROVIDER, RunOptions
from edgeproof.step import Rows, Step
from edgeproof.store import Row, refuse_repeated_ids
from edgeproof.workers import Run

FP16_LEFT_OPEN = "A CPU computes most of fp16 in fp32: overflow on fp16 hardware is still open."
_CASES_TRIED_AS_CONTROL = 4


@dataclass(frozen=True)
class Checked:
    cases: list[dict[str, Any]]  # each: id, passed, seconds, and the measures of its outputs
    sessions: list[dict[str, Any]]  # the facts of each load of the graph that gave a row


def open_reference(
    step: Step,
    path: Path,
    graph: Graph,
    exclude: Collection[str] = (),
    aliases: Mapping[str, str] | None = None,
) -> Reference:
    """Hash and open a reference. The tensors in `exclude` are neither needed nor compared."""
    step.input(path)
    arrays = step.hold(ArrayFile(path))
    inputs = [
        name
        for name, tensor in graph.inputs.items()
        if not tensor.optional or any(f"_{stored}".endswith(f"_{name}") for stored in arrays.names)
    ]
    outputs = [name for name in graph.outputs if name not in exclude]
    if odd := [name for name in outputs if graph.outputs[name].dtype == "not a tensor"]:
        raise StepError(
            f"{graph.path}: the output {odd[0]!r} is a sequence or a map. Export it as a tensor, "
            "or leave it out with --exclude."
        )
    reference = Reference(arrays, inputs, outputs, aliases)
    refuse_repeated_ids(reference.cases, path)
    if unknown := set(exclude) - {*graph.outputs, *reference.unmatched}:
        raise StepError(f"{graph.path} and {path} have no output {min(unknown)!r}. Mend --exclude.")
    reference.unmatched = [name for name in reference.unmatched if name not in exclude]
    return reference


def check_graph(
    step: Step,
    graph: Graph,
    reference: Reference,
    limits: Limits,
    options: RunOptions,
    schedule: Schedule | None = None,
    logits: Collection[str] | None = None,
) -> Checked:
    """Run what is missing, then judge every case afresh. The evidence goes into `step`."""
    if graph.format != "onnx" and options.provider != CPU_PROVIDER:
        raise StepError(f"{graph.path} runs on XNNPACK; providers are ONNX's. Leave PROVIDER out.")
    judge = Judge(graph, reference, limits, logits)
    step.subject.setdefault("model", graph.path.name)
    step.subject["precision"] = limits.precision
    step.fields.update(graph=graph.describe(), gates={**asdict(limits), "logits": judge.logits})
    feed = partial(feed_for, graph, reference)
    rows = [Row(case, content_key(feed=feed(case))) for case in reference.cases]
    step.rows = Rows(len(rows), 0)

    with CheckLoop(step, graph, options, schedule or Schedule()) as loop:
        runs = [Run([row], partial(feed, row.id)) for row in loop.missing(rows)]
        loop.run(runs, "cases")
        checked = _judge_cases(step, judge, loop, rows)
        if len(checked.cases) == len(rows) and all(check.passed for check in step.checks):
            step.controls += _controls(judge, loop, rows)
    if checked.sessions and graph.format == "onnx":
        placement.judge_onnx(step, checked.sessions)
    elif checked.sessions:
        placement.judge_litert(step, checked.sessions, required=False)
    step.notes += _left_open(judge, options)
    return checked


def _judge_cases(step: Step, judge: Judge, loop: CheckLoop, rows: list[Row]) -> Checked:
    unmatched = judge.reference.unmatched
    detail = f"{', '.join(unmatched[:8])}; --exclude leaves one out" if unmatched else ""
    checks = [Check("reference_tensors_not_in_graph", len(unmatched), "==", 0, detail)]
    cases, sessions = [], set()
    for row in rows:
        if entry := loop.store.entry(row):
            comparison = judge.compare(row.id, loop.store.outputs(row, entry))
            checks = worst_of([*checks, *comparison.checks])
            sessions.add(entry["session"])
            summary = {"id": row.id, "passed": comparison.passed, "seconds": entry["seconds"]}
            cases.append({**summary, "outputs": comparison.outputs})
    step.checks += checks
    step.rows = Rows(len(rows), len(cases))
    return Checked(cases, [loop.store.session(number) for number in sorted(sessions)])


def _controls(judge: Judge, loop: CheckLoop, rows: list[Row]) -> list[Control]:
    """The gates must reject each output once it is spoiled, and a run on wrong inputs."""
    spoiled = [_spoiled_output(judge, name) for name in judge.reference.output_names]
    tried = None
    for case in judge.reference.cases[:: max(len(rows) // _CASES_TRIED_AS_CONTROL, 1)]:
        for name, feed in wrong_feeds(feed_for(judge.graph, judge.reference, case)):
            row = Row(f"{case} {name}", content_key(feed=feed), control=True)
            runs = [Run([row], feed.copy) for _ in loop.missing([row])]
            loop.run(runs, "control", skip_refused=True)
            if outputs := loop.store.read(row):
                comparison = judge.compare(case, outputs)
                tried = Control.judged(f"wrong inputs ({name}, case {case})", comparison.checks)
                if tried.rejected:
                    return [*spoiled, tried]
            elif loop.stopped_at_deadline:
                raise Incomplete("the deadline came before the control. Run it again to go on.")
    # An all-zero reference is noted instead; and a runtime may refuse every wrong input.
    if tried is None or judge.all_zero == sorted(judge.scales):
        return spoiled
    detail = "the reference cannot tell wrong inputs from right ones. Record more telling cases."
    return [*spoiled, Control(tried.name, False, detail)]


def _spoiled_output(judge: Judge, name: str) -> Control:
    control = Control(f"spoiled output {name}", False)
    for case in judge.reference.cases:
        outputs: Arrays = judge.reference.outputs(case)
        values = outputs[name]
        if values.size:
            with np.errstate(all="ignore"):
                outputs[name] = np.asarray(_spoiled(values))
            control = Control.judged(control.name, judge.compare(case, outputs).checks)
            if control.rejected:
                break
    return control


def _spoiled(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        return np.where(np.isinf(values), values, np.where(values == 0, 1, -values))
    return np.char.add(values, "?") if values.dtype.kind == "U" else ~values


def _left_open(judge: Judge, options: RunOptions) -> list[str]:
    graph, precision, notes = judge.graph, judge.limits.precision, []
    if graph.precision != precision:
        notes.append(f"The gates are {precision}'s, but the file's weights are {graph.precision}.")
    if options.provider == CPU_PROVIDER and "fp16" in (precision, graph.precision):
        notes.append(FP16_LEFT_OPEN)
    if options.provider == CPU_PROVIDER and graph.precision == "int8":
        notes.append("int8 kernels differ between processors: check on the one that you ship to.")
    if left_out := [name for name in graph.outputs if name not in judge.scales]:
        notes.append(f"Left out by name, and not compared: {', '.join(left_out)}.")
    if precision != "fp32" and not judge.logits:
        notes.append("No output was judged as logits, so a changed label is open: see --logits.")
    if judge.all_zero:
        notes.append(f"The reference is all zeros for {', '.join(judge.all_zero)}: weak evidence.")
    return notes


def run_check(
    step: Step,
    graph_path: Path,
    reference_path: Path,
    limits: Limits,
    options: RunOptions,
    schedule: Schedule | None = None,
    *,
    logits: Collection[str] | None = None,
    exclude: Collection[str] = (),
    signature: str | None = None,
) -> None:
    """The whole of the `check_graph` step, from two paths."""
    graph = open_graph(step, graph_path, signature)
    reference = open_reference(step, reference_path, graph, exclude)
    checked = check_graph(step, graph, reference, limits, options, schedule, logits)
    step.fields["cases"] = checked.cases
    if graph.format == "onnx":
        step.next_on_failure = locate_command(graph_path, reference_path, limits.precision)


def locate_command(
    graph: Path, reference: Path, precision: str, baseline: Path | None = None
) -> str:
    """The command that finds the node at fault, ready to paste."""
    good = baseline or "<an ONNX graph that passes>"
    variables = {"GRAPH": graph, "BASELINE": good, "REFERENCE": reference, "PRECISION": precision}
    return "make locate " + " ".join(f"{k}={shlex.quote(str(v))}" for k, v in variables.items())
