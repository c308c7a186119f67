"""Export a prefill graph: litert-torch converts its structure, and the weights are written in."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare import metrics
from edgeproof.compare.limits import PREFILL
from edgeproof.console import chatter_to, say
from edgeproof.errors import require
from edgeproof.graphs import read_graph
from edgeproof.steps.gates import Check, worst_of
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import read_npy
from edgeproof.storage.files import atomic_file, atomic_folder, relative, temporary_sibling
from edgeproof.storage.keys import content_key
from flows.row import gates, records, structure
from flows.row.model_io import ModelIO, PrefillShape
from flows.row.preflight import refuse_unless_exportable, refuse_without_room
from flows.row.torch_model import weights_key
from flows.sources import checkpoints
from flows.sources.weights import DecoderWeights

EXPORTED = ("fp32", "fp16", "int8")
_TORCH_CHECK_ROWS = 2
_TORCH_CHECK_PADDING = 8


def default_output(root: Path, name: str, length: int, precision: str) -> Path:
    return root / "cache" / "graphs" / name / f"row_L{length}_{precision}.tflite"


def export_row(
    step: Step, model: str, length: int, precision: str, output: Path, reference: Path | None
) -> None:
    refuse_unless_exportable(step, model)
    source = checkpoints.resolve(model, step.root)
    io, folder = ModelIO(source.folder), records.Folder.of(step.root, reference)
    bare = structure.stored_at(step.root, io.config, length)
    made_from = {"structure": bare.name.partition("-")[2], "model": weights_key(step, source)}
    step.subject = source.subject(step, precision=precision, length=length)
    recorded = (
        records.read_records(step, length, folder) if reference or folder.listing.exists() else None
    )

    @cache
    def check_wrapper() -> None:
        if recorded:
            _torch_check(step, source, io, recorded, length, made_from)

    def convert_structure() -> tuple[list[Path], Any]:
        check_wrapper()
        say(f"exporting {source.name} at L={length}; the converter's output is in {step.log()}")
        with chatter_to(step.log()), temporary_sibling(output) as converted:
            given = convert_placeholders(source, length, len(io.ropes) > 1, converted)
            return [bare], list(map(asdict, structure.strip(converted, given, bare)))

    def build() -> tuple[list[Path], None]:
        refuse_without_room(step, io.config, length, precision, output)
        key = content_key(structure=made_from["structure"])
        slots = [
            structure.Slot(**slot) for slot in step.cached(key, convert_structure, quietly=True)
        ]
        say(f"writing the weights of {source.name} into the graph")
        structure.fill(bare, slots, DecoderWeights(source.folder), precision, output)
        return [output], None

    # With its structure stored, a model that the reference was recorded from needs no PyTorch.
    if recorded and (recorded.weights_key != made_from["model"] or folder.torch_check.exists()):
        check_wrapper()
    step.cached(
        content_key(**made_from, precision=precision, to=relative(output, step.root)), build
    )
    graph = read_graph(output)
    step.checks += [
        Check("length", PrefillShape.of(graph).length, "==", length),
        gates.weights_check(graph, precision),
    ]
    step.fields.update(
        tflite=relative(output, step.root),
        tflite_bytes=output.stat().st_size,
        L=length,
        precision=precision,
        revision=source.revision,
    )
    step.notes.append("The graph has not run yet; check_row.py qualifies it.")


def _torch_check(
    step: Step,
    source: checkpoints.Source,
    io: ModelIO,
    recorded: records.Records,
    length: int,
    made_from: dict[str, Any],
) -> None:
    """Run the wrapper in PyTorch, which tells a fault of ours from one of the converter."""
    chosen = sorted(recorded.fitting, key=lambda r: not 8 <= len(r.ids) <= 128)[:_TORCH_CHECK_ROWS]

    def build() -> tuple[list[Path], None]:
        with chatter_to(step.log()), atomic_folder(recorded.folder.torch_check) as folder:
            from flows.row.layerwise import Layerwise
            from flows.row.wrapper import PrefillModule, rewritten_layers

            decoder = Layerwise(source)
            for record in chosen:
                padded = min(len(record.ids) + _TORCH_CHECK_PADDING, length)
                parts = rewritten_layers(decoder), decoder.filled("norm")
                module = PrefillModule(decoder.module, *parts, padded, len(io.ropes) > 1)
                hidden = module(**_tensors(io.feed(module.shape, [record.ids])))["hidden"]
                with atomic_file(folder / record.torch_check_path.name) as stream:
                    np.save(stream, hidden[0, : len(record.ids)].numpy())
        return [record.torch_check_path for record in chosen], None

    rows = [(relative(record.torch_check_path, step.root), record.ids) for record in chosen]
    step.cached(content_key(**made_from, rows=rows), build)
    checks = []
    for record in chosen:
        expected, got = record.hidden(), read_npy(record.torch_check_path)
        worst = metrics.row_snr_db(expected, got).min() if expected.shape == got.shape else None
        limit, where = PREFILL["fp32"].min_row_snr_db, f"record {record.id}"
        if own := record.rounding():  # the wrapper sums in another order, so it rounds anew
            quietest = np.square(expected).mean(1).min()
            limit = min(limit, float(metrics.decibels(quietest, np.square(20 * own.worst_row))))
        checks.append(Check("wrapper_worst_token_snr_db", worst, ">=", limit, where))
    step.checks += worst_of(checks)


def _tensors(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    import torch

    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def convert_placeholders(
    source: checkpoints.Source, length: int, two_ropes: bool, path: Path
) -> dict[str, np.ndarray]:
    from flows.row.layerwise import Layerwise, torch

    decoder = Layerwise(source)
    weights = decoder.module.named_parameters()
    given = structure.placeholders(
        {name: tuple(x.shape) for name, x in weights if not name.startswith("embed_tokens.")}
    )
    convert(decoder, length, two_ropes, path, lambda name, _: torch.from_numpy(given[name]))
    return given


def convert(
    decoder: Any, length: int, two_ropes: bool, path: Path, read: Callable[..., Any] | None = None
) -> None:
    """With no `read`, this is the ordinary export, which holds the real weights in memory."""
    from flows.row.layerwise import torch
    from flows.row.wrapper import PrefillModule, rewritten_layers

    litert_torch = require("litert_torch", "litert-export")
    layers = torch.nn.ModuleList(rewritten_layers(decoder, read))
    module = PrefillModule(decoder.module, layers, decoder.filled("norm", read), length, two_ropes)
    sample = {name: np.ones(shape, np.float32) for name, shape in module.shape.inputs.items()}
    converted = litert_torch.convert(
        module.eval(), sample_kwargs=_tensors(sample), lightweight_conversion=True
    )
    converted.export(str(path))
