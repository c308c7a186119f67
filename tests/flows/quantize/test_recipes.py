from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import read_graph
from edgeproof.compare.reference import Reference
from edgeproof.errors import StepError
from edgeproof.storage.arrays import ArrayFile
from flows.quantize.overlap import refuse_overlap
from flows.toolchains.onnx.recipes import layers
from flows.toolchains.onnx.recipes.by_size import RECIPES
from flows.toolchains.onnx.recipes.moments import input_moments
from support.graphs import random_values, save_graph, value

LEVELS = {"per-channel": 1, "blocks": 1, "blocks-6": 6, "blocks-16": 16}


def run(path, **feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options).run(None, feed)[0]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    recipe=st.sampled_from(list(LEVELS)),
    rows=st.integers(4, 100),
    columns=st.integers(4, 30),
    size=st.sampled_from([0, 1e-12, 1e-5, 1, 1e9]),
)
def test_the_runtime_rebuilds_each_weight_within_half_a_step(recipe, rows, columns, size):
    weight = random_values(rows, columns) * np.float32(size)
    weight[:, : columns // 2] = 0
    x, y = value("x", np.float32, [rows, rows]), value("y", np.float32, [rows, columns])
    source = save_graph("a.onnx", [helper.make_node("MatMul", "xw", "y")], [x], [y], {"w": weight})
    RECIPES[recipe](source, Path("b.onnx"), (), dict)

    onnx.checker.check_model("b.onnx", full_check=True)
    error = np.abs(run("b.onnx", x=np.eye(rows, dtype=np.float32)) - weight).max()
    step = np.abs(weight).max() / 127 / LEVELS[recipe]
    # Tiny scales are subnormal in fp16, and may be up to twice too large.
    assert error <= step * (1.01 if size == 1e-5 else 0.51)
    assert read_graph(Path("b.onnx")).weights["int8"] >= weight.size


@pytest.mark.parametrize("transposed", [0, 1])
def test_feedback_cuts_the_error_on_inputs_that_it_has_not_seen(transposed):
    weight, mixing = random_values(100, 30), random_values(6, 100, seed=1)
    seen, unseen = (random_values(200, 6, seed=seed) @ mixing for seed in (2, 3))
    source = save_graph(
        "a.onnx",
        [helper.make_node("Gemm", "xw", "y", transB=transposed)],
        [value("x", np.float32, [200, 100])],
        [value("y", np.float32, [200, 30])],
        {"w": weight.T if transposed else weight},
    )
    moments = input_moments(source, [{"x": seen}], RunOptions(), Path(), Path("log"))

    def error(known):
        RECIPES["blocks-6"](source, Path("b.onnx"), (), lambda: known)
        return np.linalg.norm(run("b.onnx", x=unseen) - unseen @ weight)

    assert error(moments) < error({}) / 2


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_old_style_graph_has_its_weights_found_and_its_mask_spared(recipe):
    kernel = numpy_helper.from_array(random_values(8, 3, 3, 3))
    weights = {"head": random_values(20, 32, seed=1), "mask": np.tri(2, 20, dtype=np.float32) * -9}
    nodes = [
        helper.make_node("Constant", [], ["kernel"], value=kernel),
        helper.make_node("Conv", ["x", "kernel"], ["maps"]),
        helper.make_node("Flatten", ["maps"], ["flat"]),
        helper.make_node("Transpose", ["head"], ["turned"]),
        helper.make_node("MatMul", ["flat", "turned"], ["scores"]),
        helper.make_node("Add", ["scores", "mask"], ["y"]),
    ]
    inputs = [value("x", np.float32, [2, 3, 4, 4]), value("head", np.float32, [20, 32])]
    source = save_graph("a.onnx", nodes, inputs, [value("y", np.float32, [2, 20])], weights)
    model = onnx.load(source)
    model.opset_import[0].version = 11
    onnx.save(model, source)

    found = layers.find_layers(layers.load(source))
    assert {layer.weight: layer.channel_axis for layer in found} == {"head": 0, "kernel": 0}
    RECIPES[recipe](source, Path("b.onnx"), (), dict)
    x = random_values(2, 3, 4, 4, seed=2)
    expected, got = run("a.onnx", x=x), run("b.onnx", x=x)
    assert 0 < np.abs(got - expected).max() < 0.05 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("tokens", "mask", "shared"),
    [
        ([[9, 9, 9, 9], [5, 6, 1, 1]], [[1, 1, 1, 1], [1, 1, 0, 0]], True),
        ([[1, 1, 5, 6]], [[0, 0, 1, 1]], True),
        ([[5, 6, 1]], [[1, 1, 1]], False),
    ],
    ids=["another batch", "padded on the left", "another text"],
)
def test_a_sentence_is_recognised_under_any_padding(tokens, mask, shared):
    names = ["ids", "attention_mask"]
    tensors = [value(name, np.int64, ["batch", "length"]) for name in [*names, "y"]]
    path = save_graph("a.onnx", [helper.make_node("Mul", names, "y")], tensors[:2], tensors[2:])
    np.savez("search", ids=[[5, 6, 1]], attention_mask=[[1, 1, 0]])
    np.savez("held_out", ids=np.int32(tokens), attention_mask=mask)

    with ArrayFile(Path("search.npz")) as first, ArrayFile(Path("held_out.npz")) as second:
        try:
            refuse_overlap(
                read_graph(path),
                *(Reference(f, {n: n for n in names}, {}) for f in (first, second)),
            )
        except StepError as error:
            assert shared and "overlap" in str(error)
        else:
            assert not shared
