"""Run a model's one graph."""

from flows.bundle.examples.sample_text import feed
from flows.toolchains.onnx.examples.load import load

GRAPH = "graph.onnx"

outputs = load(GRAPH)(feed)
