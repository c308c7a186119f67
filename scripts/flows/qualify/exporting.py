"""Record any model, and write its fp32 graphs into the folder of `make qualify`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgeproof.backends.registry import BACKENDS, read_graph
from edgeproof.graphs import Graph
from edgeproof.graphs.sizes import fits
from edgeproof.recording.recorder import Recorder
from edgeproof.recording.unseen import Unseen
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import ArrayFile
from edgeproof.storage.unseen_file import SIZE, unseen_file
from flows.models import tasks
from flows.models.feeds import feeds_for
from flows.models.generation import Generation
from flows.models.opening import AnyModel, open_model, parts_of, running
from flows.models.parts import Lazy, Part, Wanted
from flows.models.pretrained import Pretrained
from flows.qualify.app.files import write_app
from flows.qualify.folder import Folder
from flows.references import recording
from flows.toolchains.onnx.onnx_export import varying_axes
from flows.toolchains.protocol import NotExported
from flows.toolchains.registry import write_graph

_FLOAT64_CASES = 6
Built = tuple[list[Path], dict[str, Any]]


def export_model(step: Step, given: str, wanted: Wanted, folder: Folder) -> None:
    model = open_model(step, given)
    step.subject = model.source.subject(step, precision="fp32")
    if isinstance(model, Pretrained):
        tasks.refuse_without_a_path(model.source)
        if model.task is tasks.CAUSAL:
            raise tasks.qualify_instead(model.source, "model of one pass")
    model.source.take_folder(step)

    def build() -> Built:
        try:
            return _build(step, model, wanted, folder)
        except NotExported:
            if wanted.fixed or getattr(model, "medium", None) != "image":
                raise
        # Many models of pictures can be traced at one size only.
        return _build(step, open_model(step, given), replace(wanted, fixed=True), folder)

    facts = step.cached(recording.key_of(step, model, wanted, str(folder.own)), build)
    step.notes.append(f"The task is {model.task.name}; {facts['samples']} samples are held out.")
    step.fields.update(
        facts, revision=model.source.revision, task=model.task.name, runtime=folder.runtime
    )
    step.checks.append(Check("held_out_samples", facts["samples"], ">", 0))
    if not wanted.inputs and isinstance(model, Pretrained):
        kind = f"synthetic {facts['medium']}" if facts["medium"] else "made-up film reviews"
        step.notes.append(
            f"The inputs are built in ({kind}). They show that a conversion is sound, but little "
            "of what rounding costs on your data: give INPUTS=."
        )
    if facts["fixed"]:
        shapes = [
            f"{n} {list(t.shape or ())}"
            for part in facts["parts"]
            for n, t in read_graph(folder.graph(part, "fp32")).inputs.items()
        ]
        step.notes.append(f"The shapes are fixed: {', '.join(shapes)}.")
    for part in facts["parts"]:
        graph = read_graph(folder.graph(part, "fp32"))
        if axes := _axes_that_the_export_fixed(folder.reference(part), graph):
            step.notes.append(
                f"The export fixes {', '.join(axes)}, though the model takes other sizes there. "
                "Cases of two sizes keep an axis free."
            )
    step.fields["public_notes"] = list(step.notes)  # those that follow may name the user's files
    step.notes += facts["input_notes"]


def _build(step: Step, model: AnyModel, wanted: Wanted, folder: Folder) -> Built:
    written, about, rules = [], recording.about(step, model, folder.reference("")), {}
    with running(model):
        if isinstance(model, Pretrained) and model.task is tasks.GENERATION:
            generation = Generation(model, wanted)
            parts = generation.parts(feeds_for(model, wanted))
            generation.record_whole(folder.whole)
            written, rules = [folder.whole], generation.rules_for_an_app
        else:
            parts = parts_of(model, wanted)
        for part in parts:
            search, reference = folder.search(part.name), folder.reference(part.name)
            cases, unseen = part.feeds.held_out, _unseen(part, wanted)
            written += recording.record(part, part.feeds.search, search, about, float64=1)
            written += recording.record(
                part, cases, reference, about, _FLOAT64_CASES, unseen=unseen
            )
        suffix = BACKENDS[folder.runtime].suffixes[0]
        written += write_app(folder.app, model, parts, wanted, rules, suffix)
    for part in parts:
        path = folder.graph(part.name, "fp32")
        files = _with_a_free_batch(model, part, wanted, path)
        written += files or write_graph(part, path, model.log)
        _refuse_fixed_axes(part, path)
    return written, {
        "parts": [part.name for part in parts],
        "samples": parts[0].feeds.samples,
        "medium": getattr(model, "medium", None),
        "fixed": wanted.fixed,
        "input_notes": parts[0].feeds.notes,
    }


def _with_a_free_batch(model: AnyModel, part: Part, wanted: Wanted, path: Path) -> list[Path]:
    """For a user's own cases that all have one shape. Empty if the model or the exporter does not
    allow it."""
    if wanted.fixed or isinstance(model, Pretrained) or any(varying_axes(part.feeds).values()):
        return []
    with running(model):
        example = _unseen(part, wanted).of_another_batch(Recorder(part.module))
    with suppress(NotExported):
        if example:
            freed = replace(part, feeds=replace(part.feeds, example=example))
            files = write_graph(freed, path, model.log)
            _refuse_fixed_axes(part, path)
            return files
    return []


def _unseen(part: Part, wanted: Wanted) -> Unseen:
    """The sizes of a decoder's inputs follow from its encoder, and are not its own to vary."""
    cases, state = part.feeds.held_out, recording.state_of_a_part(part, wanted.state)
    has_free_axes = not wanted.fixed and part.name != "decoder"
    return Unseen(
        Lazy(cases, lambda name: cases[name].feed), state=state, has_free_axes=has_free_axes
    )


def _axes_that_the_export_fixed(reference: Path, graph: Graph) -> list[str]:
    """Though the model takes other sizes there."""
    if not unseen_file(reference).exists():
        return []
    with ArrayFile(unseen_file(reference)) as arrays:
        stored = ((name.partition("_")[2], name) for name in arrays.names if name.startswith(SIZE))
        shapes = [(tensor, arrays[name].shape) for tensor, name in stored if tensor in graph.inputs]
    fixed = (
        f"axis {axis} of {tensor}"
        for tensor, shape in shapes
        for axis, (size, own) in enumerate(
            zip(shape, graph.inputs[tensor].shape or (), strict=False)
        )
        if isinstance(own, int) and size != own
    )
    return list(dict.fromkeys(fixed))


def _refuse_fixed_axes(part: Part, path: Path) -> None:
    """The exporter fixes an axis, with no word, where the model's code depends on its size."""
    graph, feed = read_graph(path), next(iter(part.feeds.held_out.values())).feed
    inputs, outputs = Recorder(part.module).run(feed)
    tensors = {**graph.inputs, **graph.outputs}
    for name, values in {**inputs, **outputs}.items():
        if name in tensors and not fits(values.shape, tensors[name]):
            raise NotExported(
                f"torch exported {name} only as {list(tensors[name].shape or ())}, and the cases "
                "have other sizes. Give cases of one shape, or use RUNTIME=litert."
            )
