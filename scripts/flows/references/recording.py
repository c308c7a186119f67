"""The one path from any model to its references and its fp32 graphs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from edgeproof import machine
from edgeproof.console import chatter_to, progress, say
from edgeproof.errors import StepError, first_line
from edgeproof.graphs import read_graph
from edgeproof.proof.restoring import pointers
from edgeproof.recording.recorder import FLOAT64_CASES, Recorder
from edgeproof.steps.step import Step
from edgeproof.storage.keys import content_key, named
from flows.inputs import media
from flows.models import detectors, tasks, towers
from flows.models.feeds import SENTENCES, feeds_for
from flows.models.generation import Generation
from flows.models.own_module import OwnModule, is_own
from flows.models.parts import Case, Feeds, Lazy, Part, Wanted
from flows.models.pretrained import Pretrained
from flows.models.sentences import SentenceModel
from flows.sources import checkpoints
from flows.toolchains.litert import litert_export
from flows.toolchains.onnx import onnx_export

Model = Pretrained | OwnModule
_CASES_FOR_SHAPES = 256
_LIBRARIES = (
    "torch", "transformers", "tokenizers", "sentence-transformers", "onnx", "onnxscript", "onnx-ir",
    "litert-torch",
)  # fmt: skip


def open_model(step: Step, given: str) -> Model:
    if is_own(given):
        return OwnModule(given, step.log(), step.root)
    source = checkpoints.resolve(given, step.root)
    kind = SentenceModel if tasks.task_of(source) is tasks.EMBEDDING else Pretrained
    return kind(source, step.log())


def libraries() -> dict[str, str | None]:
    return {name: machine.package_version(name) for name in _LIBRARIES}


def key_of(step: Step, model: Model, wanted: Wanted, *settings: Any) -> str:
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


def about(step: Step, model: Model, reference: Path) -> dict[str, Any]:
    """What a reference says of its model."""
    weights = pointers(model.source.weight_files, reference)
    return {"source": model.source.identity(step), "weights": weights}


@contextmanager
def running(model: Any) -> Iterator[None]:
    try:
        with chatter_to(model.log):
            yield
    except (TypeError, ValueError, RuntimeError, IndexError, AttributeError) as error:
        raise StepError(
            f"{model.name} does not run on these inputs ({first_line(error)}). Fix them, or give "
            "the model with cases that it takes, as MODEL=<file>.py:<function>."
        ) from error


def parts_of(model: Model, wanted: Wanted) -> list[Part]:
    if isinstance(model, OwnModule):
        return [model.part(wanted)]
    if model.task is tasks.TWO_TOWERS:
        return towers.parts(model, wanted)
    feeds = feeds_for(model, wanted)
    if model.task is tasks.GENERATION:
        return Generation(model, wanted).parts(feeds)
    if model.task is tasks.DETECTION:
        return [Part("", model.module, feeds, detectors.meanings(model, feeds.example))]
    return [Part("", model.module, feeds, model.meanings, model.library)]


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
) -> None:
    """Before any export, so that the reference is of a model that no exporter has touched."""
    with progress(f"recording {path.name}", len(cases)) as advance:
        Recorder(part.module, meanings=meanings_of(part) if meanings is None else meanings).write(
            Lazy(cases, lambda name: cases[name].feed),
            path,
            float64,
            about=about,
            samples=lambda name: cases[name].names,
            labels=lambda name: cases[name].labels,
            about_labels=part.feeds.about_labels,
            library=lambda name: part.library(cases[name]),
            advance=advance,
        )


def write_graph(part: Part, path: Path, log: Path, **settings: bool) -> list[Path]:
    """In the format of the path's suffix. `settings` are those of `onnx_export.export`."""
    from unittest.mock import patch  # which takes long to import, for a check that exports nothing

    say(f"exporting {path.name}")
    # A model's checks of its own inputs have run on each case, and are no part of a graph.
    with chatter_to(log), patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"):
        if path.suffix.lower() == ".tflite":
            litert_export.export(part.module, part.feeds.example, path)
        else:
            names = list(Recorder(part.module).run(part.feeds.example)[1])
            axes = _dynamic_axes(part.feeds)
            onnx_export.export(part.module, part.feeds.example, names, axes, path, **settings)
    return list(read_graph(path).files)


def _dynamic_axes(feeds: Feeds) -> dict[str, dict[int, str]]:
    """Each axis whose size varies. Those that vary together share a name."""
    recorded = chain(feeds.search.values(), feeds.held_out.values())
    seen = chain([feeds.example], (case.feed for case in islice(recorded, _CASES_FOR_SHAPES)))
    cases = [{name: x.shape for name, x in feed.items()} for feed in seen]
    names: dict[tuple[int, ...], str] = {}
    axes: dict[str, dict[int, str]] = {name: {} for name in feeds.example}
    for name in axes:
        for axis, sizes in enumerate(zip(*(case[name] for case in cases), strict=True)):
            if len(set(sizes)) > 1:
                fresh = "length" if axis else "batch"
                fresh += f"_{len(names)}" if fresh in names.values() else ""
                axes[name][axis] = names.setdefault(sizes, fresh)
    return axes
