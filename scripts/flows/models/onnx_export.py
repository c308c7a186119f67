"""Trace a PyTorch module into an ONNX graph that can be shared."""

import math
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edgeproof import machine
from edgeproof.errors import StepError, first_line, require

OPSET = 21
EXTRA = "onnx-export"


def exporter_identity() -> dict[str, Any]:
    """The part of an export's key that the exporter decides."""
    packages = ("torch", "transformers", "tokenizers", "onnx", "onnxscript", "onnx-ir")
    return {name: machine.package_version(name) for name in packages}


def export(
    module: Any,
    example: Mapping[str, Any],
    output_name: str,
    *,
    optimize: bool,
    dynamic_axes: Mapping[int, str] | None = None,
) -> Any:
    """Trace `module` into an `ONNXProgram` that holds no path of this machine."""
    torch = require("torch", EXTRA)
    require("onnxscript", EXTRA)
    try:
        program = torch.onnx.export(
            module.eval(),
            tuple(example.values()),
            input_names=list(example),
            output_names=[output_name],
            dynamic_shapes=tuple(dict(dynamic_axes) for _ in example) if dynamic_axes else None,
            opset_version=OPSET,
            dynamo=True,
            optimize=optimize,
        )
    except torch.onnx.OnnxExporterError as error:
        raise StepError(
            f"torch cannot export this model ({first_line(error.__cause__ or error)}). "
            "Export it by other means, and give the graph to `make check`."
        ) from error
    # The exporter notes on every node the stack trace that made it.
    require("onnx_ir.passes.common", EXTRA).ClearMetadataAndDocStringPass()(program.model)
    return program


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A stand-in for `path`, under the same name, since a graph names its weight file.

    If the block succeeds, all that was written there moves beside `path`, the graph last.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        yield Path(folder, path.name)
        for file in sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name):
            file.replace(path.with_name(file.name))


def needs_weight_file(model: Any) -> bool:
    """Whether a `ModelProto` comes near the 2 GiB that one protobuf file can hold."""
    size_of = require("onnx", "onnx-tools").helper.tensor_dtype_to_np_dtype
    sizes = [math.prod(t.dims) * size_of(t.data_type).itemsize for t in model.graph.initializer]
    return sum(sizes) > 1800 << 20


def save(model: Any, path: Path) -> None:
    """Write a `ModelProto` as one file if it fits, and else with `<name>.data`."""
    onnx, large = require("onnx", "onnx-tools"), needs_weight_file(model)
    with staged(path) as partial:
        onnx.save(model, partial, save_as_external_data=large, location=f"{path.name}.data")
