"""Run litert-torch's converter on a decoder, with placeholders for its weights or with its own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import require
from flows.row import structure
from flows.sources import checkpoints


def as_tensors(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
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
        module.eval(), sample_kwargs=as_tensors(sample), lightweight_conversion=True
    )
    converted.export(str(path))
