"""Check any graph against its reference: the loop, the judge and the placement, put together."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.backends.protocol import OnCpu, SessionFacts
from edgeproof.backends.registry import backend_of
from edgeproof.check import placement
from edgeproof.check.cost import judge_cost
from edgeproof.check.fp16_check import check_in_fp16
from edgeproof.check.next_command import locate_command, on_the_same_processor
from edgeproof.check.pictures import worst_picture
from edgeproof.check.reporting import conclude
from edgeproof.check.result import CheckResult
from edgeproof.check.sizes import compare_other_cases
from edgeproof.check.stream import check_stream, with_state_as_intermediate
from edgeproof.compare import scores
from edgeproof.compare.cases import Cases, OutputOptions
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import Limits
from edgeproof.compare.reference import Reference
from edgeproof.errors import Incomplete
from edgeproof.graphs import Graph
from edgeproof.graphs.precision import PRECISIONS
from edgeproof.graphs.sizes import parse_bounds
from edgeproof.proof.proving import prove
from edgeproof.running.controls import run_wrong
from edgeproof.running.examination import Examination
from edgeproof.running.examine import examine
from edgeproof.running.example import describe_example
from edgeproof.running.loop import CheckLoop
from edgeproof.running.workers import Run, Schedule
from edgeproof.running.workload import Workload
from edgeproof.steps.gates import Check
from edgeproof.steps.report import CaseCount
from edgeproof.steps.step import Step
from edgeproof.storage.folders import Origin
from edgeproof.storage.keys import content_key, digest_of, named
from edgeproof.storage.recipes import RecipeRecord
from edgeproof.storage.store import CaseKey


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
    options = backend_of(graph).fit(options)
    judge = Judge(graph.outputs, reference, limits, with_state_as_intermediate(graph, outputs))
    work = Workload(graph, reference)
    begin_plain(step, judge, work, outputs)
    with CheckLoop(step, graph, options, schedule) as loop:
        result = run_and_judge(step, loop, judge, work, fp16_on_cpu)
    sessions = finish_plain(step, loop, result, lambda: placement.profile_on_cpu(step, loop, work))
    return Checked(case_fields(result.examined), sessions)


def begin_plain(step: Step, judge: Judge, work: Workload, outputs: OutputOptions | None) -> None:
    """For a graph that takes each case in one call, unlike a decoder."""
    graph, precision = work.graph, judge.limits.precision
    begin(step, judge, work)
    parse_bounds(judge.options.sizes, graph)  # so that a slip is refused before any run
    scores.refuse_unmeasurable_budget(judge)
    step.unchecked += [f"signature {name}" for name in graph.other_signatures]
    if not step.next_on_failure:
        step.next_on_failure = locate_command(graph, work.reference.path, precision, outputs)


def finish_plain(
    step: Step, loop: CheckLoop, result: CheckResult, on_cpu: OnCpu
) -> list[SessionFacts]:
    """As `finish`, with the warnings and the picture of such a graph."""
    judge = result.judge
    step.notes += _left_open(loop.graph, judge, loop.options)
    if picture := worst_picture(judge, result.examined):
        step.fields["worst_picture"] = picture
    if judge.limits.integer_only:
        left = backend_of(loop.graph).left_in_float(loop.graph)
        step.checks.append(Check("operators_left_in_float", len(left), "==", 0, ", ".join(left)))
    unmatched = judge.reference.unmatched
    detail = f"{', '.join(unmatched[:8])}; --exclude leaves one out" if unmatched else ""
    step.checks.append(Check("reference_tensors_not_in_graph", len(unmatched), "==", 0, detail))
    return finish(step, loop, result, on_cpu)


def _recall_recipe(step: Step, graph: Graph, reference: Cases) -> None:
    """Of a graph that we quantized, leave the samples that chose it out of every score."""
    if reference.searched is not None:  # the search itself is asking
        return
    hashes = [step.input(file).sha256 for file in graph.files]
    if record := RecipeRecord.read(step.root, hashes):
        reference.searched = None if record.searched is None else frozenset(record.searched)
        step.fields.update(recipe=record.recipe, float_layers=record.float_layers)


def begin(step: Step, judge: Judge, work: Workload) -> None:
    """What a report holds, however early its step stops."""
    step.subject.setdefault("model", work.graph.path.name)
    step.subject["precision"] = judge.limits.precision
    step.fields.update(graph=work.graph.describe(), gates=judge.describe([]), cases=[])
    step.count = CaseCount(len(work.cases), 0)
    _name_source(step, work.graph, work.reference.about)
    _recall_recipe(step, work.graph, work.reference)


def run_and_judge(
    step: Step, loop: CheckLoop, judge: Judge, work: Workload, fp16_on_cpu: bool
) -> CheckResult:
    """The graph as it ships, its example for a bundle, its proof, and the copy that rounds to
    fp16."""
    options = loop.options
    examined = examine(
        loop, judge, work, while_loaded=lambda: _add_example(step, loop, judge, work)
    )
    examined.add_scores(judge)
    target = backend_of(loop.graph).target(options.provider)
    result = CheckResult(loop.graph, judge, examined, target)
    loop.make_room()
    result.proof = prove(step, judge, work, examined, options, loop.schedule)
    judge_cost(step, loop, work, result)
    if isinstance(work.reference, Reference) and not examined.unfinished:
        _add_what_the_samples_lack(step, loop, work, result)
    if options.is_this_cpu:  # Arm computes in fp16 itself
        result.in_fp16 = check_in_fp16(step, loop, judge, work, examined, fp16_on_cpu)
        loop.unload()
    return result


def _add_what_the_samples_lack(
    step: Step, loop: CheckLoop, work: Workload, result: CheckResult
) -> None:
    judge, examined, threads = result.judge, result.examined, loop.options.threads
    proof = None if examined.whole.unexplained else result.proof
    try:
        result.other_cases = compare_other_cases(step, judge, work, proof, threads, loop.schedule)
        if examined.whole.passed and not (result.other_cases.wrong or (proof and proof.fault)):
            result.stream = check_stream(step, loop, judge, work)
    except Incomplete as stop:
        examined.unfinished = str(stop)


def _add_example(step: Step, loop: CheckLoop, judge: Judge, work: Workload) -> None:
    """The first made-up input that the graph takes; or else the last, with no outputs."""
    config = loop.options.session_config if loop.options.on_cpu else {}
    for feed, about in work.examples():
        key = CaseKey(f"example {content_key(of=feed)[:8]}", content_key(feed=feed), control=True)
        outputs = run_wrong(loop, Run([key], feed.copy))
        sample = describe_example(outputs or {}, judge.limits.min_row_snr_db, config)
        step.fields["example"] = {"case": "example", **sample, **about}
        if outputs is not None:
            return
        step.fields["example"]["runs"] = False


def finish(step: Step, loop: CheckLoop, result: CheckResult, on_cpu: OnCpu) -> list[SessionFacts]:
    """Conclude, and gate the placement. Returns the facts of each load that gave a case."""
    judge, examined = result.judge, result.examined
    step.fields.update(gates=judge.describe(examined.whole.checks), cases=case_fields(examined))
    step.count = CaseCount(len(judge.reference.cases), len(examined.entries))
    if step.next_on_failure.startswith("make locate") and not loop.options.decoder:
        step.next_on_failure += on_the_same_processor(loop.options)
    conclude(step, result)
    numbers = sorted({entry["session"] for entry in examined.entries.values()})
    sessions = [loop.store.session(number) for number in numbers]
    placement.judge(step, loop.graph, loop.options, sessions, on_cpu)
    return sessions


def _name_source(step: Step, graph: Graph, recorded: Mapping[str, Any]) -> None:
    """The model that the reference names; or else the graph, which is then all that is known."""
    origin = Origin.of_graph(graph.path, step.root)
    step.subject.setdefault("source", origin.id)
    if not isinstance(source := recorded.get("source"), dict):
        files = named(map(step.input, graph.files), graph.path.parent)
        source = {"model": origin.shown, "revision": None, "weights_sha256": digest_of(files)}
    step.fields["source"] = source


def case_fields(examined: Examination) -> list[dict[str, Any]]:
    return [
        {
            "id": case,
            "passed": comparison.passed,
            "seconds": examined.entries[case]["seconds"],
            "nudged_copies": examined.copies.get(case, 0),
            "outputs": comparison.outputs,
        }
        for case, comparison in examined.cases.items()
    ]


def _left_open(graph: Graph, judge: Judge, options: RunOptions) -> list[str]:
    precision, reference, notes = judge.limits.precision, judge.reference, []
    if graph.precision != precision:
        notes.append(f"The gates are {precision}'s, but the file's weights are {graph.precision}.")
    if options.on_cpu and PRECISIONS[graph.precision].quantizes and not options.emulate:
        notes.append(
            "int8 kernels differ between processors: check on the one that you ship to, or on an "
            "Arm one with EMULATE=cortex-a76."
        )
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
