"""Load a graph as a function from named inputs to named outputs."""

import onnxruntime


def load(file):
    session = onnxruntime.InferenceSession(file)
    inputs = [tensor.name for tensor in session.get_inputs()]
    outputs = [tensor.name for tensor in session.get_outputs()]

    def run(feed):
        results = session.run(outputs, {name: feed[name] for name in inputs})
        return dict(zip(outputs, results, strict=True))

    return run
