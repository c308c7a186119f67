"""With no baseline: name the first PyTorch module whose result the graph does not have."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import backend_of
from edgeproof.check.reporting import name_precision
from edgeproof.check.sizes import compare_other_cases, in_words
from edgeproof.compare.cases import OutputOptions
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import Limits
from edgeproof.compare.reference import Reference
from edgeproof.errors import StepError, require
from edgeproof.graphs import Graph
from edgeproof.graphs.copies import Operation
from edgeproof.proof.costs import Cost, costliest
from edgeproof.proof.proving import Prover
from edgeproof.proof.restoring import Weights
from edgeproof.proof.result import Proof
from edgeproof.recording.model_file import model_file, read_traces
from edgeproof.recording.recorder import Recorder
from edgeproof.running.examine import examine
from edgeproof.running.loop import CheckLoop, open_graph
from edgeproof.running.runner import Runner
from edgeproof.running.runtime_process import SpareProcess
from edgeproof.running.workers import Schedule
from edgeproof.running.workload import Workload
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from flows.locate import matching
from flows.locate.matching import Tap
from flows.locate.processor import locate_on_processor
from flows.models.opening import open_model, running
from flows.references import fitting, recorded
from flows.toolchains.registry import toolchain_of

_LIMITS_OF_FP32_DB = [80.0, 95.0, 110.0]  # the finer ones place a fault that is known to be there
_NAMED_NODES = 6


def locate_module(step: Step, flags: Namespace, options: RunOptions) -> None:
    graph = open_graph(step, flags.graph, flags.signature)
    step.subject["model"] = graph.path.name
    step.fields.update(modules=[], culprits=[])
    reference, outputs = recorded.open_for(step, graph, flags, OutputOptions.from_flags(flags))
    limits = Limits.from_flags(name_precision(step, graph, flags.precision), flags)
    judge, work = Judge(graph.outputs, reference, limits, outputs), Workload(graph, reference)
    step.checks.append(Check("cases_compared", len(work.cases), ">", 0))
    options = backend_of(graph).fit(options)
    if not options.is_this_cpu and locate_on_processor(step, judge, work, options):
        return

    on_cpu, shipped = RunOptions(options.threads), None
    if graph.quantizes_activations:
        with CheckLoop(step, graph, on_cpu) as loop:
            shipped = examine(loop, judge, work, noise=False, with_controls=False)
    prover = Prover(step, judge, work, on_cpu, Schedule(), excuses_approximations=False)
    proof = prover.prove(shipped)
    step.fields.update(proof=proof.describe(), weights_at_fault=list(proof.at_fault))
    if proof.computation == "open" and not proof.at_fault:
        raise StepError(f"the rounding of {graph.path} cannot be taken out: {proof.open}.")
    if not proof.fault:
        work, proof = _beyond_the_samples(step, judge, work, proof, options.threads)
    told = _place_computation(step, work, proof, flags) if proof.computation == "differs" else []
    told += name_weights(step, proof) + _name_operators(step, proof)
    if proof.fault:
        detail = f"no module differs in a traced case; try other cases{_or_a_baseline(graph)}"
        step.checks.append(Check("fault_placed", bool(told), "==", True, "" if told else detail))
    elif shipped and proof.proven:
        costs = costliest(step, judge, work, shipped.worst_case(), options.threads, proof)
        told += _name_costs(step, costs)
    step.message_on_pass = "; ".join(told) or _nothing_diverges(graph, proof)


def _beyond_the_samples(
    step: Step, judge: Judge, work: Workload, proof: Proof, threads: int
) -> tuple[Workload, Proof]:
    """The other cases and their failure, if the computation differs only there."""
    found = compare_other_cases(step, judge, work, proof, threads, Schedule())
    if not (found.wrong and found.reference and found.computed):
        return work, proof
    failure = replace(proof, computation="differs", failing=list(found.wrong))
    failure.checks, failure.snr_db = list(found.checks()), found.computed.snr_db
    step.notes += [f"It differs at {in_words(sizes)}." for sizes in found.wrong.values() if sizes][
        :1
    ]
    return Workload(work.graph, found.reference), failure


def _place_computation(step: Step, work: Workload, proof: Proof, flags: Namespace) -> list[str]:
    graph, reference = work.graph, work.reference
    assert isinstance(reference, Reference)
    cases, trace_of = _tracer(step, graph, reference, flags.model)
    case = step.fields["case"] = min(cases, key=lambda c: (c not in proof.failing, work.size(c)))
    exact = proof.restored.graph(graph) if proof.restored else graph
    limits_db = _LIMITS_OF_FP32_DB
    if proof.weights == "open":  # a tensor with no original keeps its rounding
        limits_db = [Limits.of(graph.inferred_precision).min_rounding_snr_db, *limits_db]
    options = RunOptions(flags.threads or 1, settings=proof.settings)
    given = work.on(exact).feed(case), trace_of(case), reference.outputs(case)
    return compare_modules(step, exact, *given, limits_db, options)


def _name_operators(step: Step, proof: Proof) -> list[str]:
    told = []
    for tensor in [*proof.replay.differing, *proof.replay.saturated][:3]:
        _blame(step, [], [tensor.operator.partition(" ")[2]])
        how = f"is not as the proof reads it: {tensor.fault}" if tensor.fault else "saturates here"
        told.append(f"{tensor.operator} {how}")
    return told


def _name_costs(step: Step, costs: Sequence[Cost]) -> list[str]:
    if not costs:
        return []
    step.fields["costliest"] = list(map(asdict, costs))
    step.told += map(str, costs)
    return [f"the graph is the model, and its ranges cost most here: {costs[0]}: {costs[0].remedy}"]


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
    limits_db: Sequence[float],
    options: RunOptions,
) -> list[str]:
    """`outputs` are PyTorch's. Returns a sentence for each place that misses the first of the
    limits that any misses."""
    exposed = backend_of(graph).expose(graph, step.scratch())
    nodes, options = exposed.operations, replace(options, optimize=False)
    spare = step.shared(SpareProcess)
    with Runner(exposed.graph, options, step.log(), profiled_runs=0, spare=spare) as runner:
        tensors = runner.run(feed).outputs
    found, of_outputs = (
        matching.partners(taps, {**feed, **tensors}),
        matching.partners(taps, outputs),
    )
    for least in limits_db:
        ends = {number for number, partner in enumerate(of_outputs) if partner.snr_db >= least}
        if first := matching.first_to_differ(taps, found, ends, least):
            break
    step.fields["least_snr_db"] = least
    step.fields["along_modules"] = [
        {"module": tap["module"], "side": tap["side"], "snr_db": max(partner.snr_db, 0)}
        for tap, partner in zip(taps, found, strict=True)
        if partner.tensor
    ]
    return _places(step, taps, found, first, nodes, tensors)[:3]


def _places(
    step: Step,
    taps: Sequence[Tap],
    found: Sequence[matching.Partner],
    first: Sequence[int],
    nodes: Sequence[Operation],
    tensors: Arrays,
) -> list[str]:
    """A sentence for each tap of `first`, whose modules and nodes go into the report."""
    least = step.fields["least_snr_db"]
    floats = {name for name, values in tensors.items() if values.dtype.kind == "f"}
    computing = {node.name for node in nodes if floats.intersection(node.outputs)}
    told = []
    for number in first:
        if taps[number]["module"] in step.fields["modules"]:
            continue
        modules, culprits = matching.place_of(taps, found, number, nodes, least)
        culprits = [name for name in culprits if name in computing]  # and not sizes or masks
        made = (name for node in nodes if node.name in culprits for name in node.outputs)
        suspects = {name: tensors[name] for name in made if name in tensors}
        swapped = matching.with_swapped_axes(taps, number, suspects, least)
        _blame(step, [*swapped, *modules], culprits)
        told += [f"two axes of what {module} gives are swapped" for module in swapped]
        more = f" and {len(culprits) - _NAMED_NODES} more" if culprits[_NAMED_NODES:] else ""
        told.append(
            f"{' or '.join(dict.fromkeys(modules))} is the first to differ from PyTorch, at the "
            f"{taps[number]['side']} (nodes {', '.join(culprits[:_NAMED_NODES])}{more})"
        )
    return told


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
