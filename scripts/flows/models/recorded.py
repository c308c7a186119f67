"""The reference of a graph: the user's own, or one that is recorded here from its model."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare.reference import OutputOptions, Reference, Tail, about
from edgeproof.errors import StepError, require
from edgeproof.graphs import Graph
from edgeproof.running.references import open_reference
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import ArrayFile, Arrays
from edgeproof.storage.files import exclusive
from edgeproof.storage.folders import Origin
from edgeproof.storage.keys import content_key
from flows.models import exporting, fitting, sentences


def record_for(step: Step, graph: Graph, flags: Namespace) -> Path:
    if not flags.model:
        raise StepError(
            f"nothing says what {graph.path} should compute. Give its model, as MODEL= (--model), "
            "or recorded outputs, as REFERENCE= (--reference)."
        )
    model, options = exporting.open_model(step, flags.model), OutputOptions.from_flags(flags)
    wanted = fitting.wanted_by(graph, flags.inputs, flags.text_column)
    # Tensors may be paired by their values, so the graph is part of the key.
    made_for = [[step.input(file) for file in graph.files], options.exclude, options.rename]
    key = exporting.key_of(step, model, wanted, made_for, graph.signature)
    folder = Origin.of_graph(graph.path, step.root).folder(step.root, flags.name)
    path = folder / "recorded_reference.npz"

    def build() -> tuple[list[Path], None]:
        with exporting.running(model):
            fitted = fitting.fit(step, model, graph, wanted, options)
            part = fitted.part
            facts = {**exporting.about(step, model, path), "fitted": fitted.about}
            exporting.record(part, fitted.cases, path, facts, meanings=part.meanings or {})
        return [path], None

    step.hold(exclusive(path))
    step.cached(content_key(of=key, to=str(path)), build, quietly=True)
    return path


def open_for(
    step: Step, graph: Graph, flags: Namespace, options: OutputOptions
) -> tuple[Reference, OutputOptions]:
    if flags.reference and flags.inputs:
        raise StepError("a reference holds its own inputs. Give REFERENCE= or INPUTS=, not both.")
    path = flags.reference or record_for(step, graph, flags)
    fitted = None
    with suppress(StepError), ArrayFile(path) as arrays:
        fitted = about(arrays).get("fitted")
    if not isinstance(fitted, dict):
        return open_reference(step, path, graph, options), options
    reference = open_reference(step, path, graph, options := replace(options, rename={}))
    reference.unmatched = []  # the model's own inputs, and what follows the graph's end
    step.notes += map(str, fitted.get("notes", ()))
    if not (tail := fitted.get("tail")):
        return reference, options
    if not flags.model:
        step.notes.append("The model's pooling is not at hand here, so each token is judged.")
        return reference, options
    reference.add_tail(_pooling(step, flags.model, reference, **tail))
    step.notes.append("The graph ends before the model's pooling, so its cost is judged after it.")
    return reference, replace(
        options, meanings={tail["tokens"]: "intermediate", **options.meanings}
    )


def _pooling(step: Step, given: str, reference: Reference, tokens: str, mask: str | None) -> Tail:
    model: Any = cache(lambda: exporting.open_model(step, given))

    def run(feed: Arrays, outputs: Arrays) -> Arrays:
        torch = require("torch", "torch")
        hidden = torch.tensor(outputs[tokens]).float()
        real = torch.tensor(feed[mask]) if mask else torch.ones(hidden.shape[:2])
        with suppress(RuntimeError, IndexError), torch.no_grad():
            return {sentences.OUTPUT: model().pooled(hidden, real.long()).numpy()}
        return {sentences.OUTPUT: np.zeros(0, np.float32)}  # of a wrong shape, which fails

    return Tail(sentences.OUTPUT, content_key(of=step.input(reference.path)), run)
