"""A network of two layers as an ONNX graph at any precision, and its reference."""

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from support.graphs import random_values, save_graph, value

FIRST, SECOND = random_values(32, 64, seed=1) / 6, random_values(64, 24, seed=2) / 8
_INTEGERS = {"int8": (np.int8, 127), "int4": (ml_dtypes.int4, 7)}
_HALVES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}


def _stored(name, weight, precision):
    """The stored tensors of a weight, and the nodes that make float32 of them."""
    weight = weight.astype("f4")
    if precision in _INTEGERS:
        dtype, top = _INTEGERS[precision]
        scale = np.abs(weight).max(0) / top
        tensors = {f"{name}.q": np.rint(weight / scale).astype(dtype), f"{name}.scale": scale}
        cast = helper.make_node("Cast", [f"{name}.q"], [f"{name}.steps"], to=TensorProto.FLOAT)
        return tensors, [cast, helper.make_node("Mul", [cast.output[0], f"{name}.scale"], [name])]
    if precision in _HALVES:
        cast = helper.make_node("Cast", [f"{name}.half"], [name], to=TensorProto.FLOAT)
        return {f"{name}.half": weight.astype(_HALVES[precision])}, [cast]
    if precision == "tf32":  # as a device rounds it
        weight = ((weight.view("u4") + (1 << 12)) >> 13 << 13).view("f4")
    return {name: weight}, []


def network(path, precision="fp32", second=SECOND, then=(), external=False):
    """`x` -> `y`. The nodes of `then` make `y` of the tensor `plain`."""
    weights, nodes = {}, []
    for name, weight in (("first", FIRST), ("second", second)):
        tensors, decoding = _stored(name, weight, precision)
        weights, nodes = weights | tensors, nodes + decoding
    nodes += [
        helper.make_node("MatMul", ["x", "first"], ["sums"], "up"),
        helper.make_node("Tanh", ["sums"], ["hidden"], "tanh"),
        helper.make_node("MatMul", ["hidden", "second"], ["plain" if then else "y"], "down"),
        *then,
    ]
    ends = [value("x", "f4", ["n", 32])], [value("y", "f4")]
    return save_graph(path, nodes, *ends, weights, external)


def network_cases(spread=1.0):
    """Six cases, whose inputs lie within about `spread` of one point."""
    arrays = {}
    for number, x in enumerate(random_values(32, seed=3) + spread * random_values(6, 8, 32)):
        x = x.astype("f4")
        y = np.tanh(x.astype("f8") @ FIRST) @ SECOND
        arrays |= {f"c{number}_x": x, f"c{number}_y": y.astype("f4")}
    return arrays


def network_reference(path, spread=1.0):
    np.savez(path, **network_cases(spread))
