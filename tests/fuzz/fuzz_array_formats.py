"""References that are no .npz: a safetensors file, and a tensor of ONNX's test data."""

import tempfile
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save

from edgeproof.backends.array_formats import open_arrays

_VALUES = np.ones((2, 3), "f4")
SEEDS = [
    save({"a_x": _VALUES}),
    numpy_helper.from_array(_VALUES, "x").SerializeToString(),
    helper.make_tensor("x", TensorProto.INT32, [2], [1, -300]).SerializeToString(),
]


def one_input(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "r.safetensors" if data[8:9] == b"{" else "input_0.pb")
        path.write_bytes(data)
        with open_arrays(path.parent if path.suffix == ".pb" else path, ["x"], []) as arrays:
            assert all(isinstance(arrays[name], np.ndarray) for name in arrays.names)
