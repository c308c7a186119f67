"""`make quantize`: read the job, split the cases, and search for a graph to publish."""

from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path

from edgeproof import machine
from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import traits_of
from edgeproof.backends.registry import backend_of
from edgeproof.check.next_command import locate_command
from edgeproof.check.stream import with_state_as_intermediate
from edgeproof.compare import samples, scores
from edgeproof.compare.cases import OutputOptions
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import Limits
from edgeproof.compare.reference import Reference
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.graphs.state import state_of
from edgeproof.proof.restoring import Weights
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
from flows.figures.cost import Cost
from flows.figures.variants import precision_of
from flows.quantize.choice import Choice
from flows.quantize.job import Job
from flows.quantize.overlap import refuse_overlap
from flows.quantize.search import Search
from flows.quantize.trials import Trials
from flows.references import recorded
from flows.toolchains.registry import NO_INTEGER_ONLY, toolchain_of, unknown_recipe

# The worst of many unseen samples lies well past the worst of a few seen ones.
HEADROOM = 2.0
_CASES_IN_FLOAT = 4
_QUANTIZERS = ("onnx", "ai-edge-quantizer", "nncf")


def place_of(flags: Namespace, name: str) -> Path:
    """In the graph's own folder under results/."""
    return Origin.of_graph(flags.graph, flags.root).folder(flags.root, flags.name) / name


def quantize(step: Step, flags: Namespace) -> None:
    graph = open_graph(step, flags.graph)
    job = _job(flags, graph)
    step.subject = {"model": _model_name(job.output), "precision": job.limits.precision}
    step.subject["source"] = Origin.of_graph(job.output, step.root).id
    _refuse_bad_files(job, graph)
    if job.limits.integer_only and not toolchain_of(graph).makes_integer_only:
        raise StepError(NO_INTEGER_ONLY)
    if mistyped := unknown_recipe(job.recipes, job.variant, backend_of(graph).name):
        raise StepError(mistyped)

    search_cases, held_out, outputs = _references(step, graph, flags, job.outputs)
    held_out.searched = samples.all_keys(search_cases)
    held_out_judge = Judge(graph.outputs, held_out, job.limits, outputs)
    scores.refuse_unmeasurable_budget(held_out_judge, is_a_search=not flags.held_out)
    refuse_overlap(graph, search_cases, held_out)
    weights = Weights.of(held_out.path, held_out.about, held_out.weight_files)
    held_out.weight_files = list(weights.files) or [graph.path]  # the originals, for the proof
    if not flags.fp32_report:
        _refuse_a_fault_in_float(step, graph, held_out, outputs, job)

    # A recipe holds in the search only if the held-out samples are enough to show that too.
    limits = replace(job.limits.tightened(HEADROOM), planned_samples=held_out_judge.sample_count)
    judge = Judge(graph.outputs, search_cases, limits, outputs)
    # A quantizer may hide the last operators, from which the meanings were inferred.
    outputs = replace(outputs, meanings=_settled_meanings(judge))
    job = replace(job, outputs=outputs, timed_on=held_out)
    search = _start_search(step, graph, judge, job)
    try:
        Choice(step, search, graph, held_out, job).publish_first_that_holds()
    finally:
        step.fields["trials"] = [trial.as_json() for trial in search.trials.made]


def _start_search(step: Step, graph: Graph, judge: Judge, job: Job) -> Search:
    key = content_key(
        files=[step.input(path) for path in (*graph.files, judge.reference.path)],
        gates=[asdict(judge.limits), job.outputs.meanings, dict(job.outputs.rename)],
        state=dict(job.outputs.state),
        compared=list(judge.meanings),
        runtime=[runtime_identity(backend_of(graph), job.options), job.options.describe()],
        wanted=[job.output.name, job.variant, *map(machine.package_version, _QUANTIZERS)],
    )
    step.hold(exclusive(step.root / "cache" / "quantize" / key[:20]))
    trials = Trials(step, graph, judge, job, key)
    step.fields.update(search_gates=asdict(judge.limits), goal=job.goal)
    step.fields["fp32"] = asdict(trials.fp32_cost)
    return Search(trials, job)


def _settled_meanings(judge: Judge) -> dict[str, str]:
    """Without the outputs that are only guessed to be logits. To state such a guess would drop the
    gates of its other reading, as plain values."""
    return {
        name: str(meaning)
        for name, meaning in judge.meanings.items()
        if not meaning.may_be_values or judge.tensors[name].made_by == "LogSoftmax"
    }


def _job(flags: Namespace, graph: Graph) -> Job:
    backend, threads = backend_of(graph), flags.threads or machine.default_threads(4)
    options = backend.fit(RunOptions.from_flags(flags, threads))
    default_name = f"{graph.path.stem}_{flags.precision}{graph.path.suffix}"
    limits = Limits.from_flags(precision_of(flags.precision), flags)
    first_candidate = flags.candidate or 1
    measured = strict_json.read(flags.fp32_report).get("cost") if flags.fp32_report else None
    return Job(
        output=flags.output or place_of(flags, default_name),
        variant=flags.precision,
        limits=limits.for_candidate(first_candidate),
        options=options,
        outputs=with_state_as_intermediate(graph, OutputOptions.from_flags(flags)),
        goal=flags.goal,
        recipes=tuple(flags.recipe),
        for_npu=flags.for_npu
        or flags.integer_only
        or traits_of(backend.target(options.provider)).takes_qdq,
        fp32_cost=Cost.read(measured) if measured else None,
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
    if len(whole.cases) < 2:
        raise StepError(f"{whole.path} holds one case. Record some to search on, and others too.")
    searched = _cases_to_search_on(whole)
    if state_of(graph, outputs.state):  # a stream's first third
        searched = whole.cases[: -(-len(whole.cases) // 3)]
    taken = set(searched)
    others = [case for case in whole.cases if case not in taken]
    return whole.only(searched), whole.only(others), outputs


def _cases_to_search_on(reference: Reference) -> list[str]:
    """A reference that we recorded from a model has set some aside. Of any other, every third."""
    set_aside = [case for case in reference.cases if case.startswith("search")]
    if set_aside and "fitted" in reference.about:
        return set_aside
    return reference.cases[1::3]


def _refuse_a_fault_in_float(
    step: Step, graph: Graph, cases: Reference, outputs: OutputOptions, job: Job
) -> None:
    """What we tune counts as rounded, so the weights that we start from must be the model's."""
    few, limits = cases.only(cases.cases[:_CASES_IN_FLOAT]), Limits.of(graph.inferred_precision)
    judge = Judge(graph.outputs, few, limits, outputs)
    with CheckLoop(step, graph, RunOptions(job.options.threads), None) as loop:
        examined = examine(loop, judge, Workload(graph, few), with_controls=False)
    if failed := examined.whole.unexplained:
        locate = locate_command(graph, cases.path, limits.precision, outputs)
        raise StepError(
            f"{graph.path} itself misses its reference, before it is quantized: {failed[0]}. "
            f"Fix the export first; next: {locate}"
        )


def _model_name(graph: Path) -> str:
    """A graph in a classifier's folder is known by that folder's name."""
    folder = graph.resolve().parent
    return folder.parent.name if folder.name == "onnx" else graph.name


def _refuse_bad_files(job: Job, graph: Graph) -> None:
    suffix = backend_of(graph).suffixes[0]
    if any(path.suffix.lower() != suffix for path in (graph.path, job.output)):
        raise StepError(f"{graph.path} and {job.output} must both be .onnx files, or both .tflite.")
    written = [job.output, job.output.with_name(f"{job.output.name}.data")]
    if any(path.exists() and path.samefile(file) for path in written for file in graph.files):
        raise StepError(f"{job.output} would replace the float graph. Give --output another name.")
    if not any(c.dtype == "float32" and len(c.shape) > 1 for c in graph.constants):
        raise StepError(
            f"{graph.path} has no float32 weight of a matrix product, convolution or table. "
            "Give the fp32 graph."
        )
