"""Convert a PyTorch module to LiteRT, and store a LiteRT graph's weights in fewer bits."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError, first_line, require
from edgeproof.storage.files import atomic_path, write_bytes

EXTRA = "litert-export"
# Those of ai-edge-quantizer, for each precision. Layers may stay in float beside the last.
RECIPES = {
    "int8": ("weight_only_wi8_afp32", "dynamic_wi8_afp32"),
    "int4": ("dynamic_wi4_afp32", "dynamic_wi4b32_afp32"),
}
Ranges = dict[str, dict[str, Any]]  # of each tensor: its min and its max


def export(module: Any, example: Mapping[str, Any], path: Path) -> None:
    """At the example's shapes. The module's keywords and its dict name the tensors."""
    litert_torch = require("litert_torch", EXTRA)
    try:
        converted = litert_torch.convert(module.eval(), sample_kwargs=dict(example))
    except Exception as error:  # torch's and the converter's errors share no base class
        raise StepError(
            f"litert-torch cannot convert this model ({first_line(error)}). Try RUNTIME=onnx."
        ) from error
    with atomic_path(path) as partial:
        converted.export(str(partial))


def quantize(
    recipe: str,
    source: Path,
    target: Path,
    in_float: Iterable[str] = (),
    ranges: Ranges | None = None,
) -> None:
    """`recipe` is ai-edge-quantizer's, or fp16. `in_float` names layers by their outputs."""
    quantizer = require("ai_edge_quantizer.quantizer", EXTRA)
    try:
        job = quantizer.Quantizer(source.read_bytes())
        if recipe == "fp16":
            every = quantizer.qtyping.TFLOperationName.ALL_SUPPORTED
            job.add_weight_only_config(".*", every, num_bits=16, algorithm_key="float_casting")
        else:
            job.load_quantization_recipe(
                getattr(require("ai_edge_quantizer.recipe", EXTRA), recipe)()
            )
        for name in in_float:
            job.update_quantization_recipe(
                f"^{re.escape(name)};?$", "FULLY_CONNECTED", None, "no_quantize"
            )
        content = job.quantize(ranges).quantized_model
    except (ValueError, RuntimeError, LookupError) as error:
        raise StepError(f"ai-edge-quantizer stopped on {source}: {first_line(error)}") from error
    write_bytes(target, content)


def calibrate(recipe: str, source: Path, feeds: Mapping[str | None, Any]) -> Ranges:
    """ai-edge-quantizer's own ranges. `feeds` are by signature."""
    scheme = getattr(require("ai_edge_quantizer.recipe", EXTRA), recipe)()
    try:
        job = require("ai_edge_quantizer.quantizer", EXTRA).Quantizer(source.read_bytes(), scheme)
        return dict(job.calibrate(feeds, num_threads=1))
    except (ValueError, RuntimeError, LookupError) as error:
        raise StepError(f"ai-edge-quantizer cannot calibrate it: {first_line(error)}") from error
