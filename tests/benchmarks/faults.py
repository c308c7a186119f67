"""Plant a fault in a copy of a graph, in either format and at any precision."""

import math
import shutil

import numpy as np

from edgeproof.backends.registry import read_graph


def scaled(factor):
    def change(values):
        if values.dtype.kind == "f":
            return values * values.dtype.type(factor)
        middle = 128 * (values.dtype.kind == "u")
        return np.rint((values.astype(np.float32) - middle) / factor + middle)

    return change


def one_channel_lost(values):
    values = values.copy()
    values[..., values.shape[-1] // 3] = 0
    return values


# Each changes one matrix, at that share of the way through the graph's weights.
IN_WEIGHTS = {
    "transposed": (0.3, lambda values: values.reshape(len(values), -1).T.reshape(values.shape)),
    "rows one off": (0.7, lambda values: np.roll(values, 1, 0)),
    "one channel lost": (0.5, one_channel_lost),
    "scaled by 1.001": (0.4, scaled(1.001)),
    "scaled by 1.05": (0.6, scaled(1.05)),
    "scaled by 2": (0.8, scaled(2)),
}


def in_weights(kind, source, target):
    """False if the fault changes nothing at this precision."""
    place, change = IN_WEIGHTS[kind]
    graph = read_graph(source)
    stored = max(
        graph.weights, key=lambda t: graph.weights[t] * (t != "float32") + (t == "float32")
    )
    stored = "float32" if graph.precision == "fp32" else stored
    packed = stored.endswith("4")
    if packed and kind.startswith("scaled"):
        return in_scales(place, change, source, target)
    matrices = [
        constant
        for constant in graph.constants
        if constant.dtype == stored and len(constant.shape) > 1 and 1 not in constant.shape[:1]
        and 30_000 < math.prod(constant.shape) < 5_000_000
    ]  # fmt: skip
    matrix = matrices[int(place * len(matrices))]
    shutil.copyfile(source, target)
    values = np.memmap(target, "uint8" if packed else stored, "r+", matrix.span.start, matrix.shape)
    before = np.array(values)
    values[...] = change(before)
    values.flush()
    return not np.array_equal(values, before)


def in_scales(place, change, source, target):
    import onnx

    model = onnx.load(source)
    products = [node for node in model.graph.node if node.op_type == "MatMulNBits"]
    name = products[int(place * len(products))].input[2]
    scales = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    changed = change(onnx.numpy_helper.to_array(scales))
    scales.CopyFrom(onnx.numpy_helper.from_array(changed, name))
    onnx.save(model, target)
    return True


def tanh_gelu(model):
    for node in model.graph.node:
        if node.op_type == "Gelu" and all(a.s != b"tanh" for a in node.attribute):
            return set_attribute(node, "approximate", "tanh")
    return False


def wrong_epsilon(model):
    norms = [node for node in model.graph.node if node.op_type == "LayerNormalization"]
    return bool(norms) and set_attribute(norms[0], "epsilon", 1e-3)


def set_attribute(node, name, value):
    from onnx import helper

    kept = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*kept, helper.make_attribute(name, value)])
    return True


IN_OPERATORS = {"tanh GELU": tanh_gelu, "wrong epsilon": wrong_epsilon}
KINDS = [*IN_WEIGHTS, *IN_OPERATORS]


def plant(kind, source, target):
    """Whether that kind of fault applies to this graph."""
    if kind in IN_WEIGHTS:
        return in_weights(kind, source, target)
    if source.suffix != ".onnx":
        return False
    import onnx

    if applies := IN_OPERATORS[kind](model := onnx.load(source)):
        onnx.save(model, target)
    return applies
