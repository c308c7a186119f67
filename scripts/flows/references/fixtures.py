"""An encoder's fixtures as a reference: their arrays are `<name>_pixels` and `<name>_reference`."""

from dataclasses import replace
from pathlib import Path

from edgeproof.backends.array_formats import open_arrays
from edgeproof.compare.cases import OutputOptions
from edgeproof.compare.reference import Reference
from edgeproof.graphs import Graph
from edgeproof.running.references import open_reference
from edgeproof.steps.step import Step


def is_fixtures(path: Path, graph: Graph) -> bool:
    with open_arrays(path, list(graph.inputs), list(graph.outputs)) as arrays:
        tensors = {name.rpartition("_")[2] for name in arrays.names}
    return tensors == {"pixels", "reference"} and len(graph.inputs) == len(graph.outputs) == 1


def open_cases(step: Step, path: Path, graph: Graph, options: OutputOptions) -> Reference:
    """Such fixtures, or any other reference."""
    if is_fixtures(path, graph):
        names = dict.fromkeys(graph.inputs, "pixels") | dict.fromkeys(graph.outputs, "reference")
        options = replace(options, rename=names)
    return open_reference(step, path, graph, options)
