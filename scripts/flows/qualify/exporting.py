"""Record any transformers model, and write its fp32 graphs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeproof import machine
from edgeproof.compare.gates import Check
from edgeproof.console import chatter_to, say
from edgeproof.errors import StepError, first_line
from edgeproof.graphs import read_graph
from edgeproof.recording import Recorder
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.keys import content_key
from flows.models import hub, litert_export, onnx_export, tasks
from flows.models.pretrained import Pretrained
from flows.onnx_tools import files
from flows.qualify import samples
from flows.qualify.feeds import Feeds, feeds_for
from flows.qualify.folder import Folder
from flows.qualify.generation import Generation

_FLOAT64_CASES = 6


@dataclass(frozen=True)
class Part:
    name: str
    module: Any
    feeds: Feeds
    meanings: dict[str, str]


def export_model(
    step: Step, model: str, inputs: Path | None, length: int, folder: Folder, column: str | None
) -> None:
    source = hub.resolve(model, modules=True)
    step.subject = {"model": source.name, "precision": "fp32"}
    pretrained = Pretrained(source, step.log())
    if pretrained.task is tasks.CAUSAL:
        raise tasks.qualify_instead(source, "model of one pass")
    given = inputs or samples.SENTENCES
    input_files = sorted(filter(Path.is_file, given.rglob("[!.]*"))) if given.is_dir() else [given]
    fixed_length = length if folder.runtime == "litert" else None
    key = content_key(
        model=[step.input(path) for path in source.files([*hub.MODEL_FILES, *hub.MODULE_FILES])],
        inputs=[bool(inputs), *(step.input(path) for path in input_files)],
        exporter=[onnx_export.exporter_identity(), machine.package_version("litert-torch")],
        settings=[column, fixed_length, str(folder.own)],
    )
    facts = step.cached(key, lambda: _build(pretrained, inputs, column, fixed_length, folder))
    step.fields.update(
        facts, revision=source.revision, task=pretrained.task.name, runtime=folder.runtime
    )
    step.checks.append(Check("held_out_samples", facts["samples"], ">", 0))
    step.notes.append(
        f"The task is {pretrained.task.name}; {facts['samples']} samples are held out."
    )
    if not inputs:
        kind = f"synthetic {facts['medium']}" if facts["medium"] else "made-up film reviews"
        step.notes.append(
            f"The inputs are built in ({kind}). They show that a conversion is sound, but little "
            "of what rounding costs on your data: give INPUTS=."
        )
    if fixed_length:
        shapes = [
            f"{n} {list(t.shape or ())}"
            for part in facts["parts"]
            for n, t in read_graph(folder.graph(part, "fp32")).inputs.items()
        ]
        step.notes.append(f"The shapes are fixed: {', '.join(shapes)}.")


def _build(
    pretrained: Pretrained,
    inputs: Path | None,
    column: str | None,
    fixed_length: int | None,
    folder: Folder,
) -> tuple[list[Path], dict[str, Any]]:
    say(f"recording {pretrained.source.name}")
    feeds, written = feeds_for(pretrained, inputs, fixed_length, column), []
    with chatter_to(pretrained.log):
        try:
            parts = _parts(pretrained, feeds, bool(fixed_length), folder)
            # The references come first, from a model that no exporter has touched.
            outputs = [_record(part, folder) for part in parts]
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise StepError(
                f"{pretrained.source.name} does not run on these inputs ({first_line(error)}). "
                "Record it with record_reference, and give its graph to `make check`."
            ) from error
    for part, names in zip(parts, outputs, strict=True):
        say(f"exporting {(path := folder.graph(part.name, 'fp32')).name}")
        with chatter_to(pretrained.log):
            if fixed_length:
                litert_export.export(part.module, part.feeds.example, path)
            else:
                axes = _dynamic_axes(part.feeds)
                files.save(
                    onnx_export.export(
                        part.module, part.feeds.example, names, optimize=True, dynamic_axes=axes
                    ).model_proto,
                    path,
                )
        written += [*read_graph(path).files, folder.search(part.name), folder.reference(part.name)]
    written += [folder.transcripts] if pretrained.task is tasks.GENERATION else []
    blank = pretrained.model.config.pad_token_id if pretrained.task is tasks.CTC else None
    return written, {
        "parts": [part.name for part in parts],
        "samples": feeds.samples,
        "medium": pretrained.medium,
        "ctc_blank": blank,
    }


def _parts(pretrained: Pretrained, feeds: Feeds, fixed: bool, folder: Folder) -> list[Part]:
    if pretrained.task is not tasks.GENERATION:
        return [Part("", pretrained.module, feeds, dict(pretrained.task.meanings))]
    generation = Generation(pretrained, fixed)
    decoder = Part(
        "decoder",
        generation.decoder,
        generation.decoder_feeds(feeds),
        {"logits": "logits,valid=none"},
    )
    strict_json.write(folder.transcripts, generation.transcripts)
    return [Part("encoder", generation.encoder, feeds, {"last_hidden_state": "values"}), decoder]


def _record(part: Part, folder: Folder) -> list[str]:
    """Returns the names of the outputs."""
    inputs, outputs = Recorder(part.module).run(next(iter(part.feeds.search.values())))
    meanings = {}
    for name, values in outputs.items():
        meaning = part.meanings.get(name, "values" if values.dtype.kind == "f" else "ids")
        # A feature map has its channels first, so its rows are no embeddings.
        meanings[name] = "values" if meaning == "embedding" and values.ndim > 3 else meaning
        mask = inputs.get("attention_mask")
        by_token = (
            mask is not None
            and values.shape[:2] == mask.shape
            and (values.ndim > 2 or "_logits" in name)
        )
        if "valid=" not in meaning and "decoder_input_ids" not in inputs:
            meanings[name] += ",valid=" + ("attention_mask" if by_token else "none")
    recorder = Recorder(part.module, meanings=meanings)
    recorder.write(part.feeds.search, folder.search(part.name), 1)
    recorder.write(part.feeds.held_out, folder.reference(part.name), _FLOAT64_CASES)
    return list(outputs)


def _dynamic_axes(feeds: Feeds) -> dict[str, dict[int, str]]:
    """Each axis whose size varies. Those that vary together share a name."""
    cases = [feeds.example, *feeds.search.values(), *feeds.held_out.values()]
    names: dict[tuple[int, ...], str] = {}
    axes: dict[str, dict[int, str]] = {name: {} for name in feeds.example}
    for name in axes:
        for axis, sizes in enumerate(zip(*(case[name].shape for case in cases), strict=True)):
            if len(set(sizes)) > 1:
                fresh = (
                    ("batch", "length")[len(names)] if len(names) < 2 else f"length_{len(names)}"
                )
                axes[name][axis] = names.setdefault(sizes, fresh)
    return axes
