"""Trace a PyTorch module into an ONNX graph that can be shared."""

from collections.abc import Mapping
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
