"""The readers of .onnx, .tflite and .litertlm files."""

import io
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from litert_lm_builder import litertlm_builder

from edgeproof.backends.registry import read_decoder, read_graph
from edgeproof.errors import StepError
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
    _package = litertlm_builder.LitertLmFileBuilder()
    _package.add_tflite_model(
        str(Path(_folder, "g.tflite")), litertlm_builder.TfLiteModelType.PREFILL_DECODE
    )
    _package.build(_stream := io.BytesIO())
    SEEDS.append(_stream.getvalue())


def one_input(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        suffix = {b"TFL3": "tflite", b"RTLM": "litertlm"}.get(data[4:8], "onnx")
        path = Path(folder, f"g.{suffix}")
        path.write_bytes(data)
        graph = read_graph(path)
        strict_json.encode(graph.describe())
        assert all(file.resolve().is_relative_to(path.resolve().parent) for file in graph.files)
        with suppress(StepError):
            read_decoder(path)
