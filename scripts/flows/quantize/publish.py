"""Search on one set of cases, judge the choice once on another, and publish only what held."""

import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from edgeproof import machine
from edgeproof.compare.judge import Judge
from edgeproof.compare.precision import Limits
from edgeproof.compare.reference import OutputOptions
from edgeproof.errors import GateFailure, StepError, require
from edgeproof.graphs import Graph, read_graph
from edgeproof.proof.restoring import Weights, note_tuned
from edgeproof.running import graph_check
from edgeproof.running.loop import open_graph
from edgeproof.running.references import open_reference
from edgeproof.runtimes.identity import runtime_identity
from edgeproof.runtimes.options import RunOptions
from edgeproof.steps.step import Step
from edgeproof.storage.files import exclusive
from edgeproof.storage.folders import Origin
from edgeproof.storage.keys import content_key
from flows.models.cost import GOALS
from flows.onnx_tools import files
from flows.quantize.overlap import refuse_overlap

# The worst of many unseen samples lies well past the worst of a few seen ones.
HEADROOM = 2.0


@dataclass(frozen=True)
class Job:
    graph: Path
    output: Path
    search: Path
    held_out: Path
    limits: Limits
    options: RunOptions
    outputs: OutputOptions = OutputOptions()
    goal: str = "size"
    recipes: tuple[str, ...] = ()  # to try, in place of the goal's own


def quantize(step: Step, job: Job) -> None:
    graph = open_graph(step, job.graph)
    step.subject = {"model": _model_name(job.output), "precision": job.limits.precision}
    step.subject["source"] = Origin.of_graph(job.output, step.root).id
    _refuse_bad_names(job, graph)
    search = open_reference(step, job.search, graph, job.outputs)
    held_out = open_reference(step, job.held_out, graph, job.outputs)
    refuse_overlap(graph, search, held_out)
    if not Weights.of(job.held_out, held_out.about).files:
        held_out.weight_files = [job.graph]
    judge = Judge(graph.outputs, search, job.limits.tightened(HEADROOM), job.outputs)
    step.fields["search_gates"] = asdict(judge.limits)
    key = content_key(
        files=[step.input(path) for path in (*graph.files, job.search)],
        gates=[
            asdict(judge.limits),
            {name: str(m) for name, m in judge.meanings.items()},
            dict(job.outputs.rename),
        ],
        runtime=[
            runtime_identity(graph.format),
            machine.package_version("onnx"),
            job.options.describe(),
        ],
        name=job.output.name,
        wanted=[job.goal, job.recipes],
    )
    candidate = step.root / "cache" / "quantize" / key[:20] / job.output.name
    step.hold(exclusive(candidate.parent))
    found = step.cached(key, lambda: _search(step, graph, judge, job, candidate))
    step.fields.update(trials=found["trials"], goal=job.goal, fp32=found["fp32"])
    if not found["chosen"]:
        lean = " in the memory of fp32" if any(trial["passed"] for trial in found["trials"]) else ""
        raise GateFailure(
            f"none of {len(found['trials'])} trials held on {job.search}{lean}, so nothing is "
            "published. See `trials` in the report; keep this graph in fp16 or fp32."
        )

    quantized = open_graph(step, candidate)
    chosen = {name: found["chosen"][name] for name in ("recipe", "float_layers", *GOALS.values())}
    ratio = chosen["bytes"] / sum(step.input(path).bytes for path in graph.files)
    step.fields.update(chosen, size_ratio=ratio)
    step.notes.append(
        f"Recipe {chosen['recipe']}, {len(chosen['float_layers'])} layers kept in float: "
        f"{chosen['bytes'] / 1e6:.1f} MB, {ratio:.1%} of the float graph, and "
        f"{found['fp32']['latency_ms'] / chosen['latency_ms']:.2f} times as fast."
    )
    if not (chosen[GOALS[job.goal]] or 0) < (found["fp32"][GOALS[job.goal]] or 0):
        step.notes.append(f"No recipe that holds beats the float graph in {job.goal}.")
    # A quantizer may hide the last operators, from which the meanings were inferred.
    outputs = replace(job.outputs, meanings={name: str(m) for name, m in judge.meanings.items()})
    graph_check.check_graph(step, quantized, held_out, job.limits, job.options, outputs=outputs)
    if all(check.passed for check in step.checks) and all(c.rejected for c in step.controls):
        _publish(step, quantized, job.output)
    else:
        step.notes.append("Nothing is published. Add more, and harder, cases to the search set.")
        if graph.format == "onnx":
            step.next_on_failure = graph_check.locate_command(
                quantized, job.held_out, job.limits.precision, job.outputs, job.graph
            )


def _model_name(graph: Path) -> str:
    """A graph in a classifier's folder is known by that folder's name."""
    folder = graph.resolve().parent
    return folder.parent.name if folder.name == "onnx" else graph.name


def _refuse_bad_names(job: Job, graph: Graph) -> None:
    if {path.suffix.lower() for path in (job.graph, job.output)} != {f".{graph.format}"}:
        raise StepError(f"{job.graph} and {job.output} must both be .onnx files, or both .tflite.")
    written = [job.output, job.output.with_name(f"{job.output.name}.data")]
    if any(path.exists() and path.samefile(file) for path in written for file in graph.files):
        raise StepError(f"{job.output} would replace the float graph. Give --output another name.")


def _search(
    step: Step, graph: Graph, judge: Judge, job: Job, candidate: Path
) -> tuple[list[Path], dict[str, Any]]:
    require("onnx_ir", "onnx-tools")
    from flows.quantize.search import Search

    search = Search(step, graph, judge, job.options, candidate, job.goal)
    if (chosen := search.run(job.recipes)) is None:
        shutil.rmtree(candidate.parent, ignore_errors=True)
    elif graph.format == "onnx":
        note_tuned(read_graph(candidate), graph)
        chosen["bytes"] = sum(file.stat().st_size for file in read_graph(candidate).files)
    found = {"chosen": chosen, "trials": search.trials, "fp32": search.baseline}
    return sorted(candidate.parent.glob("*")), found


def _publish(step: Step, graph: Graph, output: Path) -> None:
    with files.staged(output) as partial:
        for file in graph.files:
            shutil.copyfile(file, partial.with_name(file.name))
    for file in graph.files:
        step.output(output.with_name(file.name))
