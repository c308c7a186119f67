"""Record an encoder on two fixed pictures, then write its graph."""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import GateFailure, StepError, first_line, require
from edgeproof.graphs import read_graph
from edgeproof.recording import Recorder
from edgeproof.storage.arrays import ArrayFile
from edgeproof.storage.files import atomic_path
from flows.encoder.models import Encoder, Shape
from flows.models import onnx_export
from flows.models.onnx_export import EXTRA
from flows.onnx_tools import files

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
    encoder: Encoder, output: Path, fixtures: Path, optimize: bool
) -> tuple[list[Path], dict[str, Any]]:
    model, shape = encoder.load()
    torch = require("torch", EXTRA)

    class Latent(torch.nn.Module):  # type: ignore[name-defined]
        def forward(self, pixels: Any) -> Any:
            result = self.model(pixels)
            return result if isinstance(result, torch.Tensor) else result[0]

    module = Latent()
    module.model = model
    # The reference comes first, from a model that no exporter has touched.
    cases = {name: torch.tensor(pixels) for name, pixels in pictures(shape).items()}
    recorder = Recorder(module, ["pixels"], ["reference"])
    with atomic_path(fixtures) as recorded:  # it appears only with the graph
        recorder.write(cases, recorded, compress=True)
        with ArrayFile(recorded) as arrays:
            latents = [arrays[f"{name}_reference"] for name in cases]
        if not np.isfinite(latents).all():
            raise StepError(f"{encoder.name} gives NaN or infinity in PyTorch. Check its weights.")
        seconds = _export(module, cases["ramp"], output, optimize)
    facts = {"input_shape": shape, "output_shape": latents[0].shape, "export_s": seconds}
    return [*read_graph(output).files, fixtures], facts


def _export(module: Any, example: Any, output: Path, optimize: bool) -> float:
    """Returns the seconds that it took."""
    onnx = require("onnx", EXTRA)
    started = time.perf_counter()
    program = onnx_export.export(module, {"pixels": example}, ["latent"], optimize=optimize)
    with files.staged(output) as partial:
        program.save(partial, external_data=True)
        seconds = time.perf_counter() - started
        try:
            onnx.checker.check_model(partial)
        except onnx.checker.ValidationError as error:
            raise GateFailure(
                f"the ONNX checker rejects the export ({first_line(error)}). "
                "Try it with, or without, --optimize."
            ) from error
    return seconds
