"""The one path from any model to its references."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from edgeproof import machine
from edgeproof.console import progress
from edgeproof.graphs.state import NONE, State, state_by_names
from edgeproof.proof.restoring import pointers
from edgeproof.recording.recorder import Recorder
from edgeproof.recording.unseen import Unseen
from edgeproof.recording.writing import FLOAT64_CASES, Known, ReferenceWriter
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.keys import content_key, named
from edgeproof.storage.unseen_file import unseen_file
from flows.inputs import media
from flows.models.feeds import SENTENCES
from flows.models.opening import AnyModel
from flows.models.parts import Case, Lazy, Part, Wanted

_LIBRARIES = (
    "torch", "transformers", "tokenizers", "sentence-transformers", "onnx", "onnxscript", "onnx-ir",
    "litert-torch",
)  # fmt: skip


def libraries() -> dict[str, str | None]:
    return {name: machine.package_version(name) for name in _LIBRARIES}


def key_of(step: Step, model: AnyModel, wanted: Wanted, *settings: Any) -> str:
    """Of all that a reference or a graph is made from."""
    given = wanted.inputs or SENTENCES
    files, folder = media.files_under(given) if given.is_dir() else ([given], []), given.parent
    return content_key(
        model=[model.source.hashes(step), model.source.identity(step)],
        weights=list(map(str, model.source.weight_files)),  # a reference points to them
        inputs=[named(map(step.input, files[0]), folder), [path.name for path in files[1]]],
        wanted={**vars(wanted), "inputs": bool(wanted.inputs)},
        libraries=libraries(),
        settings=settings,
    )


def about(step: Step, model: AnyModel, reference: Path) -> dict[str, Any]:
    """What a reference says of its model."""
    weights = pointers(model.source.weight_files, reference)
    return {"source": model.source.identity(step), "weights": weights}


def meanings_of(part: Part) -> dict[str, str]:
    """For each output, with the mask that says which of its positions are padding."""
    if part.meanings is None:
        return {}
    inputs, outputs = Recorder(part.module).run(next(iter(part.feeds.held_out.values())).feed)
    mask, meanings = inputs.get("attention_mask"), {}
    for name, values in outputs.items():
        meaning = part.meanings.get(name, "values" if values.dtype.kind == "f" else "ids")
        if meaning == "embedding" and values.ndim > 3:  # a feature map has its channels first
            meaning = "values"
        by_token = values.ndim > 2 or "_logits" in name
        padded = mask is not None and values.shape[:2] == mask.shape and by_token
        valid = "attention_mask" if padded else "none"
        meanings[name] = meaning if "valid=" in meaning else f"{meaning},valid={valid}"
    return meanings


def record(
    part: Part,
    cases: Mapping[str, Case],
    path: Path,
    about: Mapping[str, Any],
    float64: int = FLOAT64_CASES,
    meanings: Mapping[str, str] | None = None,
    unseen: Unseen | None = None,
) -> list[Path]:
    """Before any export, so that the reference is of a model that no exporter has touched."""
    recorder = Recorder(part.module, meanings=meanings_of(part) if meanings is None else meanings)
    known = Known(
        about,
        samples=lambda name: cases[name].names,
        labels=lambda name: cases[name].labels,
        about_labels=part.feeds.about_labels,
        library=lambda name: part.library(cases[name]),
    )
    with progress(f"recording {path.name}", len(cases)) as advance:

        def on_case(name: str, outputs: Arrays) -> None:
            advance(1)
            if unseen:
                unseen.remember(name, outputs)

        feeds = Lazy(cases, lambda name: cases[name].feed)
        writer = ReferenceWriter(recorder, feeds, float64, known, on_case=on_case)
        if unseen:
            writer.last = partial(unseen.write, recorder, path)
        writer.write(path)
    return [path, *([unseen_file(path)] if unseen and unseen_file(path).exists() else [])]


def state_of_a_part(part: Part, stated: State) -> State:
    """By its own names, which a graph that we export has too."""
    if stated or part.name:
        return {} if stated == NONE or part.name else stated
    sides = Recorder(part.module).run(next(iter(part.feeds.held_out.values())).feed)
    return state_by_names(*({name: x.shape for name, x in side.items()} for side in sides))
