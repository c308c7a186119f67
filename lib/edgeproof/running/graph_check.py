"""Check any graph against its reference: the loop, the judge and the placement, put together."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeproof.compare.gates import Check
from edgeproof.compare.judge import Judge
from edgeproof.compare.precision import PRECISIONS, Limits
from edgeproof.compare.reference import OutputOptions, Reference
from edgeproof.graphs import Graph
from edgeproof.running import placement
from edgeproof.running.conclusion import conclude
from edgeproof.running.examine import Examination, examine
from edgeproof.running.fp16_check import check_in_fp16
from edgeproof.running.loop import CheckLoop, open_graph
from edgeproof.running.references import open_reference
from edgeproof.running.replay import describe_example
from edgeproof.running.workers import Schedule
from edgeproof.running.workload import Workload
from edgeproof.runtimes.options import RunOptions
from edgeproof.steps.report import CaseCount
from edgeproof.steps.step import Step

_NO_LOCATE = (
    "`make locate` takes ONNX graphs: check an ONNX export against the same reference, to tell a "
    "fault of the converter from one of the model's wrapper"
)


@dataclass(frozen=True)
class Checked:
    cases: list[dict[str, Any]]  # each: id, passed, seconds, and the measures of its outputs
    sessions: list[dict[str, Any]]  # the facts of each load of the graph that gave a case


def check_graph(
    step: Step,
    graph: Graph,
    reference: Reference,
    limits: Limits,
    options: RunOptions,
    schedule: Schedule | None = None,
    outputs: OutputOptions | None = None,
    fp16_on_cpu: bool = False,
) -> Checked:
    """Run what is missing, then judge every case afresh. The evidence goes into `step`."""
    options = options.fitted_to(graph.format)
    judge, work = Judge(graph.outputs, reference, limits, outputs), Workload(graph, reference)
    step.subject.setdefault("model", graph.path.name)
    step.subject["precision"] = limits.precision
    step.fields.update(graph=graph.describe(), gates=judge.describe([]))
    step.count = CaseCount(len(work.keys), 0)
    step.unchecked += [f"signature {name}" for name in graph.other_signatures]

    with CheckLoop(step, graph, options, schedule) as loop:
        found = examine(loop, judge, work)
        if options.on_cpu:
            check_in_fp16(step, loop, judge, work, found, fp16_on_cpu)
        if first := loop.store.read(work.keys[case := work.cases[0]]):
            config = options.session_config if options.on_cpu else {}
            step.fields["example"] = describe_example(case, first, limits.min_row_snr_db, config)
    numbers = sorted({entry["session"] for entry in found.entries.values()})
    checked = Checked(case_fields(found), [loop.store.session(number) for number in numbers])
    step.fields.update(gates=judge.describe(found.whole.checks))
    step.count = CaseCount(len(work.keys), len(found.entries))
    step.notes += _left_open(graph, judge, options)
    unmatched = reference.unmatched
    detail = f"{', '.join(unmatched[:8])}; --exclude leaves one out" if unmatched else ""
    step.checks.append(Check("reference_tensors_not_in_graph", len(unmatched), "==", 0, detail))
    conclude(step, graph, judge, found, options.target(graph.format))
    placement.judge(step, graph, options, checked.sessions)
    if found.finding:  # locate computes as this CPU does, and would find nothing
        step.next_on_failure = ""
    return checked


def case_fields(found: Examination) -> list[dict[str, Any]]:
    return [
        {
            "id": case,
            "passed": comparison.passed,
            "seconds": found.entries[case]["seconds"],
            "nudged_copies": found.copies.get(case, 0),
            "outputs": comparison.outputs,
        }
        for case, comparison in found.cases.items()
    ]


def _left_open(graph: Graph, judge: Judge, options: RunOptions) -> list[str]:
    precision, reference, notes = judge.limits.precision, judge.reference, []
    if graph.precision != precision:
        notes.append(f"The gates are {precision}'s, but the file's weights are {graph.precision}.")
    if options.on_cpu and PRECISIONS[graph.precision].quantizes:
        notes.append("int8 kernels differ between processors: check on the one that you ship to.")
    if left_out := [name for name in graph.outputs if name not in judge.meanings]:
        notes.append(f"Left out by name, and not compared: {', '.join(left_out)}.")
    if precision != "fp32" and not judge.logits and judge.inferred:
        notes.append("No output was judged as logits, so a changed label is open: see --logits.")
    if judge.all_zero:
        notes.append(
            f"The reference is all zeros for {', '.join(sorted(judge.all_zero))}: weak evidence."
        )
    if halves := [n for n in judge.meanings if reference.mantissa_bits(reference.cases[0], n) < 23]:
        notes.append(f"The reference holds {halves[0]} in 16 bits, and shows nothing finer.")
    return notes


def run_check(
    step: Step,
    graph_path: Path,
    reference_path: Path,
    limits: Limits,
    options: RunOptions,
    schedule: Schedule | None = None,
    outputs: OutputOptions | None = None,
    signature: str | None = None,
    fp16_on_cpu: bool = False,
) -> None:
    """The whole of the `check_graph` step, from two paths."""
    graph = open_graph(step, graph_path, signature)
    reference = open_reference(step, reference_path, graph, outputs)
    step.fields["cases"] = []
    step.next_on_failure = _NO_LOCATE
    if graph.format == "onnx":
        step.next_on_failure = locate_command(graph_path, reference_path, limits.precision, outputs)
    checked = check_graph(step, graph, reference, limits, options, schedule, outputs, fp16_on_cpu)
    step.fields["cases"] = checked.cases


def locate_command(
    graph: Path,
    reference: Path,
    precision: str,
    outputs: OutputOptions | None,
    baseline: Path | None = None,
) -> str:
    """The command that finds the node at fault, ready to paste."""
    good = baseline or "<an ONNX graph that passes>"
    variables = {"GRAPH": graph, "BASELINE": good, "REFERENCE": reference, "PRECISION": precision}
    if flags := outputs.as_flags() if outputs else []:
        variables["ARGS"] = shlex.join(flags)
    return "make locate " + " ".join(f"{k}={shlex.quote(str(v))}" for k, v in variables.items())
