"""Open a reference for a graph: hash it, and match its arrays to the graph's tensors."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from edgeproof.backends.array_formats import files_of, open_arrays
from edgeproof.backends.registry import backend_of
from edgeproof.compare.cases import OutputOptions
from edgeproof.compare.reference import AS_OUTPUT, Reference, about
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.graphs.graph import NO_TENSOR
from edgeproof.graphs.sizes import free_sizes
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import NamedArrays
from edgeproof.storage.store import refuse_repeated_ids
from edgeproof.storage.unseen_file import unseen_file

# What converters call the tensors of a module that takes and gives them by position.
_BY_POSITION = {"inputs": re.compile(r"args_(\d+)"), "outputs": re.compile(r"output_(\d+)")}


def open_reference(
    step: Step, path: Path, graph: Graph, options: OutputOptions | None = None
) -> Reference:
    """The outputs that `options` excludes are neither needed nor compared."""
    options = options or OutputOptions()
    if unknown := options.rename.keys() - {*graph.inputs, *graph.outputs}:
        raise StepError(f"{graph.path} has no tensor {min(unknown)!r}. Give --rename GRAPH=STORED.")
    for file in files_of(path):
        step.input(file)
    sequences = [name for name, tensor in graph.outputs.items() if tensor.dtype == NO_TENSOR]
    needed = sorted(graph.inputs, key=lambda name: graph.inputs[name].optional)
    arrays = step.hold(open_arrays(path, needed, list(graph.outputs), sequences))

    if by_position := _by_position(graph, arrays, options):
        pairs = ", ".join(map(" = ".join, by_position.items()))
        step.notes.append(f"Matched by position: {pairs}.")
        options = replace(options, rename={**by_position, **options.rename})
    if options.rename:
        step.fields["stored_names"] = options.rename
    inputs = _stored_inputs(graph, arrays, options)
    outputs = _stored_outputs(graph, arrays, options, inputs)
    reference = Reference(arrays, inputs, outputs, [name for name in sequences if name in outputs])
    refuse_repeated_ids(reference.cases, path)
    _drop_excluded(reference, graph, options)
    return reference


def open_unseen(
    step: Step, reference: Reference, graph: Graph, options: OutputOptions
) -> Reference | None:
    """The cases beside a reference that its samples do not hold, as far as they fit the graph."""
    path, about_them = unseen_file(reference.path), reference.about.get("unseen")
    if graph.stateful or not (isinstance(about_them, dict) and about_them.get("sha256")):
        return None
    if not path.is_file() or step.input(path).sha256 != about_them["sha256"]:
        step.notes.append(f"{path.name} is gone or changed, so only the samples were compared.")
        return None
    notes = list(step.notes)
    unseen = open_reference(step, path, graph, options)
    step.notes = notes  # they were said of the reference itself
    return unseen.only([case for case in unseen.cases if sizes_in(graph, unseen, case) is not None])


def sizes_in(graph: Graph, reference: Reference, case: str) -> dict[str, int] | None:
    return free_sizes(graph, {name: x.shape for name, x in reference.inputs(case).items()})


def _stored_inputs(graph: Graph, arrays: NamedArrays, options: OutputOptions) -> dict[str, str]:
    inputs = {}
    for name, tensor in graph.inputs.items():
        stored = options.rename.get(name, name)
        if not tensor.optional or _holds(arrays, stored):
            # A name that both sides have is renamed as an output: the input is what has to run.
            inputs[name] = name if name in graph.outputs else stored
    return inputs


def _stored_outputs(
    graph: Graph, arrays: NamedArrays, options: OutputOptions, inputs: Mapping[str, str]
) -> dict[str, str]:
    left_out = {name for names in options.excluded(graph.outputs).values() for name in names}
    outputs = {n: options.rename.get(n, n) for n in graph.outputs if n not in left_out}
    for name, stored in outputs.items():
        if stored not in inputs.values():
            continue
        if _holds(arrays, stored + AS_OUTPUT):
            outputs[name] += AS_OUTPUT
        elif not (backend_of(graph).names_are_unique and name in inputs):
            raise StepError(
                f"{name!r} is an input and an output of {graph.path}, and {arrays.path} has one "
                f"array for both. Store the output as <case>_{stored}{AS_OUTPUT}, as "
                f"record_reference does, or give its array's name with --rename {name}=STORED."
            )
    return outputs


def _drop_excluded(reference: Reference, graph: Graph, options: OutputOptions) -> None:
    """From the arrays that the graph has no tensor for."""
    excluded = options.excluded({*graph.outputs, *reference.unmatched})
    if idle := [entry for entry, names in excluded.items() if not names]:
        raise StepError(
            f"{graph.path} and {reference.path} have no output {idle[0]!r}. Fix --exclude."
        )
    dropped = {options.rename.get(name, name) for names in excluded.values() for name in names}
    reference.unmatched = [name for name in reference.unmatched if name not in dropped]


def _holds(arrays: NamedArrays, tensor: str) -> bool:
    return any(f"_{name}".endswith(f"_{tensor}") for name in arrays.names)


def _by_position(graph: Graph, arrays: NamedArrays, options: OutputOptions) -> dict[str, str]:
    """The stored names of tensors that the graph only numbers, from the order of recording."""
    order = about(arrays)
    found = {}
    for side, pattern in _BY_POSITION.items():
        names: Collection[str] = getattr(graph, side)
        recorded = order.get(side)
        if not isinstance(recorded, list) or len(recorded) != len(names):
            continue
        for name in names:
            number = pattern.fullmatch(name)
            if number and name not in (*recorded, *options.rename) and int(number[1]) < len(names):
                found[name] = str(recorded[int(number[1])])
    return found
