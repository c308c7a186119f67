"""`make check`: find or record the reference, then run the one check."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from edgeproof import machine
from edgeproof.backends.options import RunOptions, processor_name
from edgeproof.backends.registry import backend_of, read_decoder, read_graph
from edgeproof.check.graph_check import check_graph
from edgeproof.check.next_command import locate_command
from edgeproof.check.reporting import name_precision
from edgeproof.compare.cases import OutputOptions
from edgeproof.compare.limits import Limits
from edgeproof.errors import StepError
from edgeproof.graphs.kv_cache import has_cache
from edgeproof.running.loop import open_graph
from edgeproof.running.workers import Schedule
from edgeproof.steps.files import Files
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import ArrayFile
from edgeproof.storage.folders import Origin, report_in
from flows.figures.cost import measure_cost
from flows.references import recorded


def is_decoder(graph: Path, reference: Path | None, signature: str | None) -> bool:
    """Whether it is for decode-check. With a reference of tensors, one call of it is checked."""
    with suppress(StepError, OSError):
        if reference:
            with ArrayFile(reference) as arrays:
                return "about" in arrays.names and "long_text" in arrays.names
        if backend_of(graph).is_a_package(graph):
            return True
        return not signature and has_cache(read_decoder(graph).graph)
    with suppress(StepError, OSError):  # a layout that decode-check will refuse by name
        return not (reference or signature) and has_cache(read_graph(graph))
    return False


def report_path(flags: Namespace) -> Path:
    if flags.report:
        return Path(flags.report)
    precision = flags.precision or "fp32"
    if not (flags.precision or flags.reference):
        with suppress(StepError, OSError):  # the step itself will say so
            precision = read_graph(flags.graph, flags.signature).inferred_precision
    folder = Origin.of_graph(flags.graph, flags.root).folder(flags.root, flags.name)
    return report_in(folder, f"check_{precision}", processor_name(flags))


def declare(flags: Namespace, declared: Files) -> None:
    """A host gets the graph and its reference, and nothing of the model."""
    declared.report = declared.flags["--report"] = report_path(flags)
    reference = flags.reference
    if flags.prepare and not reference:
        with Step("record_reference", None, flags.root).as_helper() as step:
            graph = open_graph(step, flags.graph, flags.signature)
            reference = declared.flags["--reference"] = recorded.record_for(step, graph, flags)
    declared.reads = [flags.graph, *filter(None, [reference])]
    declared.subject = {"source": Origin.of_graph(flags.graph, flags.root).id}
    declared.leave_out("--model", "--inputs")
    if reference:
        recorded.send_proof(flags, declared, flags.graph, reference, flags.model)


def check(step: Step, flags: Namespace) -> None:
    graph = open_graph(step, flags.graph, flags.signature)
    stated = OutputOptions.from_flags(flags)
    reference, outputs = recorded.open_for(step, graph, flags, stated)
    is_fitted = "fitted" in reference.about
    precision = name_precision(step, graph, flags.precision or (None if is_fitted else "fp32"))
    given = {"MODEL": flags.model, "INPUTS": flags.inputs, "NAME": flags.name}
    given["TEXT_COLUMN"] = flags.text_column
    step.next_on_failure = locate_command(graph, flags.reference, precision, stated, **given)
    options = RunOptions.from_flags(flags, flags.threads or machine.default_threads(4))
    limits = replace(Limits.from_flags(precision, flags), tuned=flags.tuned)
    schedule = Schedule.from_flags(flags)
    check_graph(step, graph, reference, limits, options, schedule, outputs, flags.fp16_on_cpu)
    if flags.measure_cost:
        options, log = backend_of(graph).fit(options), step.log("cost.runtime.log")
        step.fields["cost"] = asdict(measure_cost(graph, reference, options, log))
