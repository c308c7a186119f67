"""Load a graph as a function from named inputs to named outputs."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter

SIGNATURE = None


def as_stored(values, tensor):
    """Floats are quantized for an input that takes integers, and integers go in as they are."""
    scale, zero_point = tensor["quantization"]
    if scale and values.dtype.kind == "f":
        ends = np.iinfo(tensor["dtype"])
        values = np.clip(np.round(values / scale) + zero_point, ends.min, ends.max)
    return values.astype(tensor["dtype"])


def as_floats(values, tensor):
    scale, zero_point = tensor["quantization"]
    return (values.astype(np.float32) - zero_point) * scale if scale else values


def load(file):
    runner = Interpreter(file).get_signature_runner(SIGNATURE)
    inputs, outputs = runner.get_input_details(), runner.get_output_details()

    def run(feed):
        results = runner(**{name: as_stored(feed[name], inputs[name]) for name in inputs})
        return {name: as_floats(results[name], outputs[name]) for name in outputs}

    return run
