"""The readers of .onnx and .tflite files."""

import tempfile
from pathlib import Path

import numpy as np

from edgeproof.graphs import onnx_file, read_graph, tflite_file  # noqa: F401 - to be instrumented
from edgeproof.storage import strict_json
from support.graphs import table_graph
from support.row_rig import write_graph

with tempfile.TemporaryDirectory() as _folder:
    _TABLE = np.ones((2, 2), np.float32)
    SEEDS = [
        table_graph(Path(_folder, "g.onnx"), y=_TABLE).read_bytes(),
        table_graph(Path(_folder, "g.onnx"), external=True, y=_TABLE).read_bytes(),
        write_graph(Path(_folder, "g.tflite")).read_bytes(),
    ]


def one_input(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "g.tflite" if data[4:8] == b"TFL3" else "g.onnx")
        path.write_bytes(data)
        graph = read_graph(path)
        strict_json.encode(graph.describe())
        assert all(file.resolve().is_relative_to(path.resolve().parent) for file in graph.files)
