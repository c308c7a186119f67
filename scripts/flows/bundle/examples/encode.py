"""Run an encoder once, and load its decoder."""

from flows.bundle.examples.sample_text import feed
from flows.toolchains.onnx.examples.load import load

ENCODER = "encoder.onnx"
DECODER = "decoder.onnx"

state, decoder = load(ENCODER)(feed), load(DECODER)
