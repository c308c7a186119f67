"""The loader that leaves an ONNX graph's weights on disk."""

import tempfile
from pathlib import Path

import numpy as np

from flows.toolchains.onnx.ranking.network import load_networks
from support.graphs import table_graph


def _seed(values: int) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        return table_graph(Path(folder, "g.onnx"), out=np.ones(values, np.float32)).read_bytes()


SEEDS = [_seed(4), _seed(260)]  # weights that stay in the graph, and weights that move out


def one_input(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        graph = Path(folder, "g.onnx")
        graph.write_bytes(data)
        load_networks(graph, graph, Path(folder))
