"""With no baseline: name the first PyTorch module whose result the graph does not have."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import backend_of
from edgeproof.check.reporting import name_precision
from edgeproof.compare.cases import OutputOptions
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import Limits
from edgeproof.compare.reference import Reference
from edgeproof.errors import StepError, require
from edgeproof.graphs import Graph
from edgeproof.proof.proving import Prover
from edgeproof.proof.restoring import Weights
from edgeproof.proof.result import Proof
from edgeproof.recording.model_file import model_file, read_traces
from edgeproof.recording.recorder import Recorder
from edgeproof.running.loop import open_graph
from edgeproof.running.runner import Runner
from edgeproof.running.workers import Schedule
from edgeproof.running.workload import Workload
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from flows.locate import matching
from flows.locate.matching import Tap
from flows.models.opening import open_model, running
from flows.references import fitting, recorded
from flows.toolchains.registry import toolchain_of

_NAMED_NODES = 6


def locate_module(step: Step, flags: Namespace, threads: int) -> None:
    graph = open_graph(step, flags.graph, flags.signature)
    step.subject["model"] = graph.path.name
    step.fields.update(modules=[], culprits=[])
    reference, outputs = recorded.open_for(step, graph, flags, OutputOptions.from_flags(flags))
    cases, trace_of = _tracer(step, graph, reference, flags.model)
    limits = Limits.from_flags(name_precision(step, graph, flags.precision), flags)
    judge, work = Judge(graph.outputs, reference, limits, outputs), Workload(graph, reference)
    proof = Prover(step, judge, work, RunOptions(threads), Schedule()).prove()
    step.fields.update(proof=proof.describe(), weights_at_fault=list(proof.at_fault))
    if proof.computation == "open" and not proof.at_fault:
        raise StepError(f"the rounding of {graph.path} cannot be taken out: {proof.open}.")
    told: list[str] = []
    if proof.computation == "differs":
        case = min(cases, key=lambda case: (case not in proof.failing, work.size(case)))
        exact = proof.restored.graph(graph) if proof.restored else graph
        given = work.on(exact).feed(case), trace_of(case), reference.outputs(case)
        if proof.weights == "open":  # a tensor with no original keeps its rounding
            told = compare_modules(step, exact, *given, graph.inferred_precision, threads)
        told = told or compare_modules(step, exact, *given, exact.inferred_precision, threads)
        step.fields["case"] = case
    told += name_weights(step, proof)
    step.checks.append(Check("cases_compared", len(work.cases), ">", 0))
    if proof.fault:
        detail = f"no module differs in a traced case; try other cases{_or_a_baseline(graph)}"
        step.checks.append(Check("fault_placed", bool(told), "==", True, "" if told else detail))
    step.message_on_pass = "; ".join(told) or _nothing_diverges(graph, proof)


def _nothing_diverges(graph: Graph, proof: Proof) -> str:
    if proof.has_other_weights:
        return f"the computation is the model's, but {proof.open}"
    sentence = "nothing diverges: the weights and the computation are the model's"
    if not toolchain_of(graph).compares_with_a_baseline or graph.inferred_precision == "fp32":
        return sentence
    return (
        f"{sentence}. For the layers whose rounding costs most, give the float graph as BASELINE="
    )


def _or_a_baseline(graph: Graph) -> str:
    if toolchain_of(graph).compares_with_a_baseline:
        return "; or give an ONNX graph that passes, as BASELINE="
    return ""


def compare_modules(
    step: Step,
    graph: Graph,
    feed: Arrays,
    taps: Sequence[Tap],
    outputs: Arrays,
    precision: str,
    threads: int,
) -> list[str]:
    """`outputs` are PyTorch's. Returns a sentence for each place."""
    exposed = backend_of(graph).expose(graph, step.scratch())
    nodes, options = exposed.operations, RunOptions(threads, optimize=False)
    with Runner(exposed.graph, options, step.log(), profiled_runs=0) as runner:
        tensors = runner.run(feed).outputs
    least = Limits.of(precision).min_rounding_snr_db
    found = matching.partners(taps, {**feed, **tensors})
    ends = {n for n, p in enumerate(matching.partners(taps, outputs)) if p.snr_db >= least}
    first = matching.first_to_differ(taps, found, ends, least)
    step.fields["least_snr_db"] = least
    step.fields["along_modules"] = [
        {"module": tap["module"], "side": tap["side"], "snr_db": max(partner.snr_db, 0)}
        for tap, partner in zip(taps, found, strict=True)
        if partner.tensor
    ]
    floats = {name for name, values in tensors.items() if values.dtype.kind == "f"}
    computing = {node.name for node in nodes if floats.intersection(node.outputs)}
    told = []
    for number in first:
        if taps[number]["module"] in step.fields["modules"]:
            continue
        modules, culprits = matching.place_of(taps, found, number, nodes, least)
        culprits = [name for name in culprits if name in computing]  # and not sizes or masks
        _blame(step, modules, culprits)
        more = f" and {len(culprits) - _NAMED_NODES} more" if culprits[_NAMED_NODES:] else ""
        told.append(
            f"{' or '.join(dict.fromkeys(modules))} is the first to differ from PyTorch, at the "
            f"{taps[number]['side']} (nodes {', '.join(culprits[:_NAMED_NODES])}{more})"
        )
    return told[:3]


def _blame(step: Step, modules: list[str], culprits: list[str]) -> None:
    for key, names in (("modules", modules), ("culprits", culprits)):
        step.fields[key] = list(dict.fromkeys([*step.fields[key], *names]))


def name_weights(step: Step, proof: Proof) -> list[str]:
    for name in proof.at_fault:
        assert proof.restored
        stored = (found.weight for found in proof.restored.measured if found.name == name)
        nodes = [node for weight in stored for node in proof.restored.facts["nodes"][weight]]
        _blame(step, [name.rpartition(".")[0] or name], nodes)
    return [f"{name} is not the checkpoint's: {why}" for name, why in proof.at_fault.items()][:3]


def _tracer(
    step: Step, graph: Graph, reference: Reference, given: str | None
) -> tuple[list[str], Callable[[str], Any]]:
    """The cases that can be traced, and how: as they were stored, or by running the model."""
    files = list(Weights.of(reference.path, reference.about).files)
    if files == [model_file(reference.path)]:
        traces = {case: taps for case, taps in read_traces(files[0]).items() if taps}
        if traces:
            return list(traces), traces.__getitem__
    if not given and files and (files[0].parent / "config.json").is_file():
        given = str(files[0].parent)
    if not given or Path(given).is_file():
        raise StepError(
            f"{reference.path} says nothing of its model's modules. Give the model's folder or "
            f"function as MODEL=, or record it with record_reference{_or_a_baseline(graph)}."
        )
    model = open_model(step, given)

    def trace(case: str) -> Any:
        torch = require("torch", "torch")
        with running(model):
            inputs = fitting.own_inputs(reference, case)
            feed = {name: torch.tensor(values) for name, values in inputs.items()}
            recorder = Recorder(fitting.module_for(model, graph))
            recorder.run(feed)  # which says why, if it does not run
            return recorder.trace(feed)

    return reference.cases, trace
