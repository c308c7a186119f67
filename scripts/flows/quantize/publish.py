"""Judge the search's candidates in turn on the held-out cases, and publish the first that holds."""

import shutil
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgeproof import machine
from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import traits_of
from edgeproof.check import graph_check
from edgeproof.compare import budget, samples, scores
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import Limits
from edgeproof.compare.reference import OutputOptions, Reference
from edgeproof.errors import GateFailure, StepError, require
from edgeproof.graphs import Graph, read_graph
from edgeproof.proof.restoring import Weights, note_tuned
from edgeproof.running.examine import examine
from edgeproof.running.identity import runtime_identity
from edgeproof.running.loop import CheckLoop, open_graph
from edgeproof.running.references import open_reference
from edgeproof.running.workload import Workload
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.files import exclusive
from edgeproof.storage.folders import Origin
from edgeproof.storage.keys import content_key
from edgeproof.storage.recipes import RecipeRecord
from edgeproof.storage.sealed import seal
from flows.figures import variants
from flows.figures.cost import GOALS
from flows.quantize.job import Job
from flows.quantize.names import unknown_recipe
from flows.quantize.overlap import refuse_overlap
from flows.references import recorded
from flows.toolchains.onnx import files

if TYPE_CHECKING:
    from flows.quantize.search import Search

# The worst of many unseen samples lies well past the worst of a few seen ones.
HEADROOM = 2.0
_CASES_IN_FLOAT = 4


def place_of(flags: Namespace, name: str) -> Path:
    """In the graph's own folder under results/."""
    return Origin.of_graph(flags.graph, flags.root).folder(flags.root, flags.name) / name


def quantize(step: Step, flags: Namespace) -> None:
    graph = open_graph(step, flags.graph)
    job = _job(flags, graph)
    step.subject = {"model": _model_name(job.output), "precision": job.limits.precision}
    step.subject["source"] = Origin.of_graph(job.output, step.root).id
    _refuse_bad_files(job, graph)
    runtime = "onnx" if graph.format == "onnx" else "litert"
    if mistyped := unknown_recipe(job.recipes, job.variant, runtime):
        raise StepError(mistyped)
    search_cases, held_out, outputs = _references(step, graph, flags, job.outputs)
    held_out.searched = samples.all_keys(search_cases)
    final_judge = Judge(graph.outputs, held_out, job.limits, outputs)
    scores.refuse_unmeasurable_budget(final_judge, is_a_search=not flags.held_out)
    refuse_overlap(graph, search_cases, held_out)
    weights = Weights.of(held_out.path, held_out.about, held_out.weight_files)
    held_out.weight_files = list(weights.files) or [graph.path]
    if not flags.fp32_report:
        _refuse_a_fault_in_float(step, graph, held_out, outputs, job)
    # A recipe holds in the search only if the held-out samples are enough to show that too.
    planned = replace(job.limits.tightened(HEADROOM), planned_samples=final_judge.sample_count)
    judge = Judge(graph.outputs, search_cases, planned, outputs)
    # A quantizer may hide the last operators, from which the meanings were inferred.
    outputs = replace(outputs, meanings=_settled_meanings(judge))
    job = replace(job, outputs=outputs, timed_on=held_out)
    key = content_key(
        files=[step.input(path) for path in (*graph.files, search_cases.path)],
        gates=[asdict(judge.limits), outputs.meanings, dict(outputs.rename)],
        runtime=[runtime_identity(graph.format, job.options), job.options.describe()],
        wanted=[job.output.name, job.variant, machine.package_version("onnx")],
    )
    step.hold(exclusive(step.root / "cache" / "quantize" / key[:20]))
    require("onnx_ir", "onnx-tools")
    from flows.quantize.search import Search

    search = Search(step, graph, judge, job, key)
    step.fields.update(search_gates=asdict(judge.limits), goal=job.goal, fp32=search.baseline)
    step.fields["trials"] = search.trials
    _try_candidates(step, search, graph, held_out, job)


def _settled_meanings(judge: Judge) -> dict[str, str]:
    """A guess from the reference's values is left to be made again, so that it stays a guess."""
    return {
        name: str(meaning)
        for name, meaning in judge.meanings.items()
        if not meaning.may_be_values or judge.tensors[name].made_by == "LogSoftmax"
    }


def _job(flags: Namespace, graph: Graph) -> Job:
    options = RunOptions.from_flags(flags, flags.threads or machine.default_threads(4))
    options = options.fitted_to(graph.format)
    name = f"{graph.path.stem}_{flags.precision}{graph.path.suffix}"
    limits = Limits.from_flags(variants.precision_of(flags.precision), flags)
    first_candidate = flags.candidate or 1
    return Job(
        flags.output or place_of(flags, name),
        flags.precision,
        limits.for_candidate(first_candidate),
        options,
        OutputOptions.from_flags(flags),
        flags.goal,
        tuple(flags.recipe),
        flags.for_npu or traits_of(options.target(graph.format)).takes_qdq,
        flags.fp32_report and strict_json.read(flags.fp32_report).get("cost"),
        first_candidate=first_candidate,
    )


def _references(
    step: Step, graph: Graph, flags: Namespace, outputs: OutputOptions
) -> tuple[Reference, Reference, OutputOptions]:
    """The cases to search on, and those that are held out."""
    if flags.search or flags.held_out:
        if not (flags.search and flags.held_out) or flags.reference or flags.inputs:
            raise StepError("give --search with --held-out, or else --model or --reference.")
        search, held_out = (
            open_reference(step, path, graph, outputs) for path in (flags.search, flags.held_out)
        )
        held_out.weight_files = recorded.weight_files(step, flags.model)
        return search, held_out, outputs
    whole, outputs = recorded.open_for(step, graph, flags, outputs)
    if len(cases := whole.cases) < 2:
        raise StepError(f"{whole.path} holds one case. Record some to search on, and others too.")
    searched = [case for case in cases if case.startswith("search") and "fitted" in whole.about]
    searched = searched or list(cases[1::3])
    others = sorted(set(cases) - set(searched), key=cases.index)
    return whole.only(searched), whole.only(others), outputs


def _refuse_a_fault_in_float(
    step: Step, graph: Graph, cases: Reference, outputs: OutputOptions, job: Job
) -> None:
    """What we tune counts as rounded, so the weights that we start from must be the model's."""
    few, limits = cases.only(cases.cases[:_CASES_IN_FLOAT]), Limits.of(graph.inferred_precision)
    judge = Judge(graph.outputs, few, limits, outputs)
    with CheckLoop(step, graph, RunOptions(job.options.threads), None) as loop:
        found = examine(loop, judge, Workload(graph, few), with_controls=False)
    if failed := found.whole.unexplained:
        locate = graph_check.locate_command(graph, cases.path, limits.precision, outputs)
        raise StepError(
            f"{graph.path} itself misses its reference, before it is quantized: {failed[0]}. "
            f"Fix the export first; next: {locate}"
        )


def _try_candidates(step: Step, search: "Search", graph: Graph, cases: Reference, job: Job) -> None:
    notes, tried, chosen, limits = list(step.notes), 0, None, job.limits
    judge = Judge(graph.outputs, cases, limits, job.outputs)
    checked: dict[Path, Graph] = {}

    def is_the_last(path: Path) -> bool:
        """The whole check, with the proof. A bug is not cured by a more exact recipe."""
        if graph.format == "onnx":
            note_tuned(step.root, read_graph(path), cases.weight_files)
            seal(path.parent)
        step.checks, step.controls, step.told, step.notes = [], [], [], list(notes)
        step.next_on_failure, step.unchecked = "", []
        checked[path] = own = open_graph(step, path)
        graph_check.check_graph(step, own, cases, limits, job.options, None, job.outputs)
        return step.judge()[0] == "pass" or step.fields["proof"]["computation"] == "differs"

    needed_for_another = 0
    for chosen in search.candidates():
        limits = job.limits.for_candidate(job.first_candidate + tried)
        tried, path = tried + 1, search.built(chosen)
        may_hold = not search.costs_too_much(path, judge.for_graph(graph.outputs, limits))
        if may_hold and is_the_last(path):
            break
        needed_for_another = _samples_lacking(judge, job.first_candidate + tried)
        if needed_for_another:
            break
    if chosen and (path := search.built(chosen)) not in checked:
        is_the_last(path)
    search.remove_all_but(checked)
    if not chosen:
        raise GateFailure(_why_none(step, search.trials))
    step.fields.update({key: chosen[key] for key in ("recipe", "float_layers", *GOALS.values())})
    quantized = checked[path]
    size, whole = (sum(step.input(file).bytes for file in g.files) for g in (quantized, graph))
    later = search.order[search.order.index(chosen["recipe"]) + 1 :]
    step.fields.update(bytes=size, size_ratio=size / whole, tried=tried)
    can_go_on = not (chosen["float_layers"] or _samples_lacking(judge, job.first_candidate + tried))
    step.fields["later_recipes"] = later if can_go_on else []
    step.notes += _what_it_gains(step.fields, job.goal)
    if step.judge()[0] == "pass":
        _publish(step, quantized, job.output)
        record = RecipeRecord(
            chosen["recipe"], chosen["float_layers"], sorted(cases.searched or ())
        )
        record.write(step.root, [step.input(file).sha256 for file in quantized.files])
    elif needed_for_another:
        step.notes.append(
            "Nothing is published. Each further candidate must pass with more confidence, and the "
            f"next would need {needed_for_another} held-out samples. Give more inputs."
        )
    else:
        step.notes.append(f"Nothing is published. {variants.what_to_try(job.limits.max_drop)}.")


def _samples_lacking(judge: Judge, candidate: int) -> int:
    """The number of samples that this candidate would need, if there are fewer; or else 0."""
    if not judge.limits.max_drop or judge.limits.one_of_a_pair:
        return 0
    needed = budget.fewest_samples(judge.limits.for_candidate(candidate))
    return needed if needed > judge.sample_count else 0


def _why_none(step: Step, trials: list[dict[str, Any]]) -> str:
    if any(trial["passed"] for trial in trials):
        step.finding = "no_gain"
        return "each recipe that holds needs more memory than fp32. GOAL=size takes one anyway."
    step.finding = "no_recipe"
    return f"no recipe suits this graph, so nothing is published: {trials[-1]['error']}"


def _what_it_gains(chosen: dict[str, Any], goal: str) -> list[str]:
    fp32, key = chosen["fp32"], GOALS[goal]
    told = (
        f"Recipe {chosen['recipe']}, {len(chosen['float_layers'])} layers kept in float: "
        f"{chosen['bytes'] / 1e6:.1f} MB, {chosen['size_ratio']:.1%} of the float graph"
    )
    if fp32["latency_ms"] and chosen["latency_ms"]:
        told += f", and {fp32['latency_ms'] / chosen['latency_ms']:.2f} times as fast"
    notes = [f"{told}. Candidates judged on the held-out cases: {chosen['tried']}."]
    if chosen[key] and fp32[key] and chosen[key] >= fp32[key]:
        notes.append(f"It does not beat the float graph in {goal}.")
    return notes


def _model_name(graph: Path) -> str:
    """A graph in a classifier's folder is known by that folder's name."""
    folder = graph.resolve().parent
    return folder.parent.name if folder.name == "onnx" else graph.name


def _refuse_bad_files(job: Job, graph: Graph) -> None:
    if {path.suffix.lower() for path in (graph.path, job.output)} != {f".{graph.format}"}:
        raise StepError(f"{graph.path} and {job.output} must both be .onnx files, or both .tflite.")
    written = [job.output, job.output.with_name(f"{job.output.name}.data")]
    if any(path.exists() and path.samefile(file) for path in written for file in graph.files):
        raise StepError(f"{job.output} would replace the float graph. Give --output another name.")
    if not any(c.dtype == "float32" and len(c.shape) > 1 for c in graph.constants):
        raise StepError(
            f"{graph.path} has no float32 weight of a matrix product, convolution or table. "
            "Give the fp32 graph."
        )


def _publish(step: Step, graph: Graph, output: Path) -> None:
    with files.staged(output) as partial:
        for file in graph.files:
            shutil.copyfile(file, partial.with_name(file.name))
    for file in graph.files:
        step.output(output.with_name(file.name))
    step.message_on_pass = f"{output} is written"
