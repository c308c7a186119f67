"""Write ONNX files so that a graph and its weight file appear whole or not at all."""

import math
from pathlib import Path
from typing import Any

from edgeproof.errors import require
from flows.toolchains.staging import staged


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
