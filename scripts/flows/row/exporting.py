"""Export a prefill graph with litert-torch, at one precision."""

import gc
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof import machine
from edgeproof.compare import metrics
from edgeproof.compare.gates import Check, worst_of
from edgeproof.compare.precision import PREFILL
from edgeproof.console import chatter_to, say
from edgeproof.errors import StepError, missing_extra, require
from edgeproof.graphs import read_graph
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import read_npy
from edgeproof.storage.files import atomic_file, atomic_folder, atomic_path, relative
from edgeproof.storage.keys import content_key
from flows.models import hub
from flows.models.families import Config
from flows.row import gates, records
from flows.row.model_io import ModelIO, PrefillShape
from flows.row.rope import rope_parameters

EXPORTED = ("fp32", "fp16", "int8")
_CONVERTERS = ("torch", "transformers", "litert-torch", "litert-converter", "ai-edge-quantizer")
_CONVERTER_GIB = 1.5
_TORCH_CHECK_ROWS = 2


def preflight(step: Step, model: str, length: int) -> None:
    """Refuse from the config alone, before any download, recording or conversion."""
    folder = hub.resolve(model, weights=False).folder
    step.input(folder / "config.json", "Give a transformers model.")
    config = Config.read(folder)
    config.refuse_unsupported()
    rope_parameters(config)
    if missing := [name for name in _CONVERTERS if not machine.package_version(name)]:
        raise missing_extra(missing[0], "litert-export")
    # The weights are held twice, by the converter and by the runtime; scores are held thrice.
    weights = 4 * config.parameters() / 2**30
    scores = 4 * config.values.get("num_attention_heads", 1) * length**2 / 2**30
    needed = 2 * weights + 3 * scores + _CONVERTER_GIB
    memory = require("psutil", "litert-export").virtual_memory().total / 2**30
    if needed > memory:
        raise StepError(
            f"{model} ({weights:.1f} GiB of fp32 weights) needs about {needed:.0f} GiB of memory "
            f"at L={length}, and this machine has {memory:.0f} GiB. Export on a larger one."
        )
    step.checks.append(Check("memory_needed_gib", needed, "<=", memory))


def export_row(step: Step, model: str, length: int, precision: str, output: Path | None) -> None:
    preflight(step, model, length)
    source = hub.resolve(model)
    name = source.name.rpartition("/")[2]
    output = output or step.root / f"cache/graphs/{name}/row_L{length}_{precision}.tflite"
    io = ModelIO(source.folder)
    made_from = {
        "model": [step.input(path) for path in source.files(["config.json", "*.safetensors"])],
        "versions": [machine.package_version(name) for name in _CONVERTERS],
        "length": length,
        "cpu": machine.cpu(),
    }
    step.subject = {"model": source.name, "precision": precision, "length": length}

    @cache
    def module() -> Any:
        require("torch", "litert-export")
        from flows.row.wrapper import PrefillModule

        return PrefillModule(source, length, two_ropes=len(io.ropes) > 1).eval()

    def build() -> tuple[list[Path], None]:
        say(f"exporting {source.name} at L={length}; the converter's output is in {step.log()}")
        with chatter_to(step.log()), atomic_path(output) as partial:
            _convert(module(), partial)
            module.cache_clear()
            gc.collect()
            if precision != "fp32":
                _quantize(partial, precision)
        return [output], None

    if (step.root / records.RECORDS).exists():
        _torch_check(step, module, io, length, made_from)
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
    step: Step, module: Any, io: ModelIO, length: int, made_from: dict[str, Any]
) -> None:
    """Run the wrapper in PyTorch, which tells a fault of ours from one of the converter."""
    fitting = records.read_records(step, length).fitting
    chosen = sorted(fitting, key=lambda r: not 8 <= len(r.ids) <= 128)[:_TORCH_CHECK_ROWS]

    def build() -> tuple[list[Path], None]:
        with chatter_to(step.log()), atomic_folder(step.root / records.TORCH_CHECK) as folder:
            for record in chosen:
                feed = _tensors(io.feed(module().shape, [record.ids]))
                with atomic_file(folder / record.torch_check_path.name) as stream:
                    np.save(stream, module()(**feed)["hidden"][0, : len(record.ids)].numpy())
        return [record.torch_check_path for record in chosen], None

    step.cached(content_key(**made_from, rows=[(r.name, r.ids) for r in chosen]), build)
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


def _convert(module: Any, path: Path) -> None:
    litert_torch = require("litert_torch", "litert-export")
    sample = {name: np.ones(shape, np.float32) for name, shape in module.shape.inputs.items()}
    converted = litert_torch.convert(
        module, sample_kwargs=_tensors(sample), lightweight_conversion=True
    )
    converted.export(str(path))


def _quantize(path: Path, precision: str) -> None:
    """Weights only. Quantized activations cost 7 dB more, and mix the records of a packed run."""
    quantizer = require("ai_edge_quantizer.quantizer", "litert-export")
    job = quantizer.Quantizer(path.read_bytes())
    half = {"num_bits": 16, "algorithm_key": "float_casting"}
    job.add_weight_only_config(
        ".*",
        quantizer.qtyping.TFLOperationName.FULLY_CONNECTED,
        **(half if precision == "fp16" else {"num_bits": 8}),
    )
    path.write_bytes(job.quantize().quantized_model)
