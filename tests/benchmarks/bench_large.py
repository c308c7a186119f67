"""Prove and replay an int8 graph, in less memory than its model's weights take."""

import json

import numpy as np
import onnx
from measure import Result, cost
from onnx import TensorProto, helper, numpy_helper

from support.graphs import value
from support.steps import command, read_report

LAYERS, WIDTH = 48, 4096
MATRIX_BYTES = 4 * WIDTH**2


def checkpoint_header():
    def stored(layer):
        ends = [layer * MATRIX_BYTES, (layer + 1) * MATRIX_BYTES]
        return {"dtype": "F32", "shape": [WIDTH, WIDTH], "data_offsets": ends}

    header = json.dumps({f"layers.{n}.weight": stored(n) for n in range(LAYERS)}).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header


def in_the_weight_file(name, layer):
    tensor = TensorProto(name=name, data_type=TensorProto.INT8, dims=[WIDTH, WIDTH])
    tensor.data_location = TensorProto.EXTERNAL
    place = {"location": "int8.onnx.data", "offset": layer * WIDTH**2, "length": WIDTH**2}
    for key, text in place.items():
        tensor.external_data.add(key=key, value=str(text))
    return tensor


def write_model(folder):
    """Its checkpoint, its graph and its reference, a layer at a time."""
    random, nodes, tensors = np.random.default_rng(0), [], []
    x = y = random.standard_normal((4, WIDTH), np.float32)
    with (folder / "model.safetensors").open("wb") as floats:
        floats.write(checkpoint_header())
        for n in range(LAYERS):
            weight = (random.random((WIDTH, WIDTH), np.float32) - 0.5) / WIDTH**0.5
            weight.tofile(floats)
            y = y + y @ weight.T
            steps = np.abs(weight).max(1) / 63
            with (folder / "int8.onnx.data").open("ab") as integers:
                np.rint(weight.T / steps).astype(np.int8, order="C").tofile(integers)
            tensors += [in_the_weight_file(f"w{n}", n), numpy_helper.from_array(steps, f"s{n}")]
            product = [f"x{n}", f"w{n}", f"s{n}"], [f"p{n}"]
            nodes.append(
                helper.make_node("DynamicQuantizeMatMul", *product, domain="com.microsoft")
            )
            nodes.append(helper.make_node("Add", [f"x{n}", f"p{n}"], [f"x{n + 1}"]))
    ends = ([value(f"x{n}", "f4", [4, WIDTH])] for n in (0, LAYERS))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "large", *ends, tensors)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), folder / "int8.onnx")
    np.savez(folder / "reference.npz", x0=x, **{f"x{LAYERS}": y})


def run(folder):
    write_model(folder)
    files = "--graph=int8.onnx", "--reference=reference.npz", "--model=model.safetensors"
    flags = "--precision=int8", f"--meaning=x{LAYERS}=values", "--report=r.json"
    spent = cost(command("check_graph.py", *files, *flags), folder)
    proof = read_report(folder / "r.json")["proof"]
    assert proof["proven"] and proof["matrices"] == LAYERS
    name = "Proving and replaying int8, anonymous memory / fp32 weights"
    yield Result(name, spent.anonymous_mb, LAYERS * MATRIX_BYTES / 1e6, "MB", "<", 0.5)
