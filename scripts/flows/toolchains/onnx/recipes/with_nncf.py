"""NNCF's post-training quantization, for convolutional nets on which plain ranges fail.

It corrects biases, gives the input of a depthwise layer a range for each channel, and rounds no
tensor between a convolution and its activation.
"""

import sys
from collections.abc import Collection
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from edgeproof.errors import first_line, require
from edgeproof.storage.temporary import temporary_folder
from flows.toolchains.onnx import files
from flows.toolchains.onnx.recipes import by_size, layers
from flows.toolchains.onnx.recipes.by_size import Moments, Unsuited
from flows.toolchains.onnx.recipes.layers import Layer
from flows.toolchains.protocol import Calibration

_CALIBRATED_CASES = 128


def nncf_without_telemetry() -> ModuleType:
    """Its own switch still starts the client, which keeps an id in the user's home. With that
    package out of reach, NNCF uses a stub."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return require("nncf", "quantize")


def with_unsigned_activations(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same values, in place. On x86 onnxruntime makes this change as it loads, and from opset
    21 on it then refuses its own result wherever a signed tensor is reshaped."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    quantizers = [node for node in model.graph.node if node.op_type == "QuantizeLinear"]
    for zero in (stored[node.input[2]] for node in quantizers):
        if zero.data_type == onnx.TensorProto.INT8:
            shifted = numpy_helper.to_array(zero).astype(np.int16) + 128
            zero.CopyFrom(numpy_helper.from_array(np.asarray(shifted, np.uint8), zero.name))
    del model.graph.value_info[:]
    return model


def write(
    calibration: Calibration,
    source: Path,
    target: Path,
    in_float: Collection[Layer],
    moments: Moments,
) -> None:
    nncf, feeds = nncf_without_telemetry(), list(calibration.feeds(_CALIBRATED_CASES))
    excluded = [node for layer in in_float for node in layer.nodes]
    try:
        quantized = nncf.quantize(
            ir.to_proto(layers.load(source)),
            nncf.Dataset(feeds),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(feeds),
            ignored_scope=nncf.IgnoredScope(names=excluded, validate=False),
            # Weights keep to 7 bits, or sums saturate on x86 without VNNI.
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                overflow_fix=nncf.OverflowFix.ENABLE
            ),
        )
    except OSError:
        raise
    except Exception as error:  # its own errors, onnx's and the runtime's share no base class
        raise Unsuited(f"NNCF stopped: {first_line(error)}") from error
    # It leaves squeeze-and-excitation blocks in float, and those can be a third of the weights.
    with temporary_folder(target.parent) as folder:
        files.save(with_unsigned_activations(quantized), partly := folder / target.name)
        by_size.RECIPES["per-channel"](partly, target, in_float, moments)
