"""Trace a PyTorch module into an ONNX graph that can be shared."""

from collections.abc import Mapping, Sequence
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
    output_names: Sequence[str],
    *,
    optimize: bool,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
) -> Any:
    """Trace `module`, which takes keywords, into an `ONNXProgram` that holds no path of ours."""
    torch = require("torch", EXTRA)
    require("onnxscript", EXTRA)

    class InOrder(torch.nn.Module):  # type: ignore[name-defined]
        def forward(self, tensors: Any) -> Any:
            return self.module(**dict(zip(example, tensors, strict=True)))

    (traced := InOrder()).module = module
    axes = dynamic_axes and ([dict(dynamic_axes[name]) or None for name in example],)
    try:
        program = torch.onnx.export(
            traced.eval(),
            (list(example.values()),),
            input_names=list(example),
            output_names=list(output_names),
            dynamic_shapes=axes or None,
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


def halved(model: Any) -> Any:
    """A `ModelProto` of ours in fp16, with float32 inputs and outputs."""
    converter = require("onnxruntime.transformers.float16", EXTRA)
    # The exporter has typed every value already, and inference fails past 2 GiB.
    model = converter.convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True)
    # The converter appends its casts, out of order.
    require("onnxruntime.transformers.onnx_model", EXTRA).OnnxModel(model).topological_sort()
    return model
