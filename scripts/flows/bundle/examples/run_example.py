"""Run any graph on the made-up example of its bundle."""

import numpy as np

from flows.toolchains.onnx.examples.load import load

GRAPH = "graph.onnx"

answer = load(GRAPH)(np.load("inputs.npz"))
