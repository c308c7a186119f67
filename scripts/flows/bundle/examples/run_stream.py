"""Run a graph step by step, with each state that it gives fed back in."""

import numpy as np

from flows.toolchains.onnx.examples.load import load

GRAPH = "graph.onnx"
STATE = {"h_out": "h"}

run = load(GRAPH)
example = dict(np.load("inputs.npz"))


def stream(frames):
    """Each frame holds the inputs that are no state. The state starts as zeros."""
    state = {name: np.zeros_like(example[name]) for name in STATE.values()}
    for frame in frames:
        outputs = run({**frame, **state})
        state = {name: outputs.pop(output) for output, name in STATE.items()}
        yield outputs


made_up_frame = {name: values for name, values in example.items() if name not in STATE.values()}
answer = list(stream([made_up_frame] * 3))
