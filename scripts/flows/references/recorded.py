"""The reference of a graph: the user's own, or one that is recorded here from its model."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.processors import is_simulated
from edgeproof.backends.registry import SUFFIXES, read_graph
from edgeproof.compare.cases import Cases, OutputOptions, Tail
from edgeproof.compare.reference import Reference, about_file
from edgeproof.errors import StepError, require
from edgeproof.graphs import Graph
from edgeproof.proof.proving import send_restored
from edgeproof.proof.restoring import Weights
from edgeproof.recording.writing import FLOAT64_CASES
from edgeproof.running.references import open_reference
from edgeproof.steps.files import Files
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.files import exclusive, existing_file
from edgeproof.storage.folders import Origin
from edgeproof.storage.keys import content_key
from edgeproof.storage.recipes import RecipeRecord
from edgeproof.storage.unseen_file import unseen_file
from flows.models import sentences
from flows.models.opening import open_model, running
from flows.models.own_module import OwnModule
from flows.models.parts import FEW_SAMPLES
from flows.references import fitting, recording
from flows.sources.checkpoints import Source


def record_for(step: Step, graph: Graph, flags: Namespace) -> Path:
    return _recorded(step, graph, flags)[0]


def _recorded(step: Step, graph: Graph, flags: Namespace) -> tuple[Path, list[Path]]:
    """With the files of the model's weights, so that it need not be built again for those."""
    if not flags.model:
        raise StepError(
            f"nothing says what {graph.path} should compute. Give its model, as MODEL=, "
            "or recorded outputs, as REFERENCE=."
        )
    model, options = open_model(step, flags.model), OutputOptions.from_flags(flags)
    wanted = fitting.wanted_by(graph, flags.inputs, flags.text_column)
    # The cases have the graph's names and shapes, so it is part of the key.
    made_for = [[step.input(file) for file in graph.files], options.exclude, options.rename]
    made_for += [options.sizes, options.state]
    if flags.emulate or is_simulated(flags.provider, dict(flags.provider_option)):
        wanted = replace(wanted, most=FEW_SAMPLES)
    key = recording.key_of(step, model, wanted, made_for, graph.signature)
    folder = Origin.of_graph(graph.path, step.root).folder(step.root, flags.name)
    path = folder / f"recorded_reference{'_few' * bool(wanted.most)}.npz"

    def build() -> tuple[list[Path], None]:
        with running(model):
            fitted = fitting.fit(step, model, graph, wanted, options)
            part = fitted.part
            facts = {**recording.about(step, model, path), "fitted": fitted.about}
            meanings, unseen = part.meanings or {}, fitted.unseen
            files = recording.record(
                part, fitted.cases, path, facts, FLOAT64_CASES, meanings, unseen
            )
        return files, None

    step.hold(exclusive(path))
    step.cached(content_key(of=key, to=str(path)), build, quietly=True)
    return path, model.source.weight_files


def weight_files(step: Step, model: str | None, beside: Cases | None = None) -> list[Path]:
    """Beside a reference, MODEL= gives only these, and may be a .safetensors file or a graph."""
    if not model:
        return []
    path = Path(model).expanduser()
    if path.suffix.lower() in (".safetensors", *SUFFIXES) and not path.is_dir():
        return [existing_file(path)]
    source = open_model(step, model).source
    if beside and (change := _change_since(step, source, beside)):
        raise StepError(
            f"{beside.path} is not of {model} as it is now, which has {change}. "
            "Leave REFERENCE= out, or record it again."
        )
    return source.weight_files


def _change_since(step: Step, source: Source | OwnModule, reference: Cases) -> str:
    recorded = reference.about.get("source")
    is_named_alike = isinstance(recorded, dict) and (
        recorded.get("model") == source.identity(step)["model"]
    )
    if is_named_alike and (change := source.differs_from(step, reference.about["source"])):
        return change
    if isinstance(source, OwnModule) and isinstance(reference, Reference):
        return source.differs_on(reference)
    return ""


def send_proof(
    flags: Namespace, declared: Files, graph: Path, reference: Path, model: str | None = None
) -> None:
    if unseen_file(reference).is_file():
        declared.reads.append(unseen_file(reference))
    if flags.prepare:
        with Step("restore", None, flags.root).as_helper() as step:
            recorded, given = about_file(reference), weight_files(step, model)
            opened = read_graph(graph, getattr(flags, "signature", None))
            send_restored(declared, opened, Weights.of(reference, recorded, given))
            send_recipe(step, declared, opened)


def send_recipe(step: Step, declared: Files, graph: Graph) -> None:
    hashes = [step.input(file).sha256 for file in graph.files]
    if (record := RecipeRecord.path(step.root, hashes)).exists():
        declared.reads.append(record)


def open_for(
    step: Step, graph: Graph, flags: Namespace, options: OutputOptions
) -> tuple[Reference, OutputOptions]:
    if flags.reference and flags.inputs:
        raise StepError("a reference holds its own inputs. Give REFERENCE= or INPUTS=, not both.")
    path, weights = (flags.reference, []) if flags.reference else _recorded(step, graph, flags)
    reference, options = _open(step, graph, path, flags.model, options)
    reference.weight_files = weights or weight_files(step, flags.model, reference)
    return reference, options


def _open(
    step: Step, graph: Graph, path: Path, model: str | None, options: OutputOptions
) -> tuple[Reference, OutputOptions]:
    if options.rename and isinstance(about_file(path).get("fitted"), dict):
        options = replace(options, rename={})  # it is stored under the graph's names
    reference = open_reference(step, path, graph, options)
    if not isinstance(fitted := reference.about.get("fitted"), dict):
        return reference, options
    reference.unmatched = []  # the model's own inputs, and what follows the graph's end
    step.notes += map(str, fitted.get("notes", ()))
    if not (tail := fitted.get("tail")):
        return reference, options
    if not model or Path(model).is_file():
        step.notes.append("The model's pooling is not at hand here, so each token is judged.")
        return reference, options
    reference.add_tail(_pooling(step, model, reference, **tail))
    step.notes.append("The graph ends before the model's pooling, so its cost is judged after it.")
    return reference, replace(
        options, meanings={tail["tokens"]: "intermediate", **options.meanings}
    )


def _pooling(step: Step, given: str, reference: Reference, tokens: str, mask: str | None) -> Tail:
    model: Any = cache(lambda: open_model(step, given))

    def run(feed: Arrays, outputs: Arrays) -> Arrays:
        torch = require("torch", "torch")
        hidden = torch.tensor(outputs[tokens]).float()
        real = torch.tensor(feed[mask]) if mask else torch.ones(hidden.shape[:2])
        with suppress(RuntimeError, IndexError), torch.no_grad():
            return {sentences.OUTPUT: model().pooled(hidden, real.long()).numpy()}
        return {sentences.OUTPUT: np.zeros(0, np.float32)}  # of a wrong shape, which fails

    return Tail(sentences.OUTPUT, content_key(of=step.input(reference.path)), run)
