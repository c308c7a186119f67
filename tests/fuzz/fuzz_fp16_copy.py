"""Any ONNX file gives the copy that rounds to fp16, or one of our errors."""

import tempfile
from pathlib import Path

from onnx.helper import make_node

from edgeproof.backends.onnx.fp16_copy import RoundedCopy
from edgeproof.backends.registry import read_graph
from edgeproof.graphs.copies import RANGES
from support.graphs import save_graph, value

with tempfile.TemporaryDirectory() as _folder:
    _nodes = [make_node("Softmax", ["s"], ["y"]), make_node("Mul", ["x", "x"], ["s"])]
    _ends = ([value(name, "e", [2, 2])] for name in "xy")
    SEEDS = [save_graph(Path(_folder, "g.onnx"), _nodes, *_ends).read_bytes()]


def one_input(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "g.onnx")).write_bytes(data)
        assert (
            RANGES in RoundedCopy(read_graph(path), Path(folder)).write(Path(folder, "c")).outputs
        )
