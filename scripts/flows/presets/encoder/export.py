"""`encoder-check` as a preset of the one exporter: one shape, and two fixed pictures."""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.console import chatter_to
from edgeproof.errors import GateFailure, StepError, first_line, require
from edgeproof.storage.arrays import ArrayFile
from edgeproof.storage.files import atomic_path
from flows.models.parts import Case, Feeds, Part, as_module
from flows.presets.encoder.models import Encoder, Shape
from flows.references import recording
from flows.toolchains.onnx.onnx_export import EXTRA
from flows.toolchains.registry import write_graph

_SQUARES = ((0.75, 64, 192), (-0.5, 32, 96))  # value, first row and column, end; one a channel


def pictures(shape: Shape) -> dict[str, np.ndarray]:
    pattern = np.zeros(shape, np.float32)
    side = min(shape[2:])
    shrink = 1 if side >= 192 else side / 256  # so that a small picture still holds the squares
    for channel, (value, start, end) in enumerate(_SQUARES[: shape[1]]):
        square = slice(int(start * shrink), math.ceil(end * shrink))
        pattern[:, channel, square, square] = value
    ramp = np.linspace(-1, 1, math.prod(shape), dtype=np.float32).reshape(shape)
    return {"ramp": ramp, "pattern": pattern}


def build(
    encoder: Encoder, output: Path, fixtures: Path, optimize: bool, log: Path
) -> tuple[list[Path], dict[str, Any]]:
    with chatter_to(log):
        (model, shape), torch = encoder.load(), require("torch", EXTRA)

    def part(name: str) -> Part:
        """The fixtures and the graph have each their own name for the output."""

        def forward(pixels: Any) -> dict[str, Any]:
            result = model(pixels)
            return {name: result if torch.is_tensor(result) else result[0]}

        return Part("", as_module(forward, model), Feeds({}, cases, cases["ramp"].feed, 2), None)

    cases = {name: Case({"pixels": torch.tensor(x)}) for name, x in pictures(shape).items()}
    with atomic_path(fixtures) as recorded, chatter_to(log):  # it appears only with the graph
        recording.record(part("reference"), cases, recorded, {})
        with ArrayFile(recorded) as arrays:
            latents = [arrays[f"{name}_reference"] for name in cases]
        if not np.isfinite(latents).all():
            raise StepError(f"{encoder.name} gives NaN or infinity in PyTorch. Check its weights.")
        started = time.perf_counter()
        settings = {"optimize": optimize, "weights_apart": True}
        written = write_graph(part("latent"), output, log, **settings)
        seconds = time.perf_counter() - started
        _refuse_invalid(output)
    facts = {"input_shape": shape, "output_shape": latents[0].shape, "export_s": seconds}
    return [*written, fixtures], facts


def _refuse_invalid(output: Path) -> None:
    onnx = require("onnx", EXTRA)
    try:
        onnx.checker.check_model(output)
    except onnx.checker.ValidationError as error:
        raise GateFailure(
            f"the ONNX checker rejects the export ({first_line(error)}). "
            "Try it with, or without, --optimize."
        ) from error
