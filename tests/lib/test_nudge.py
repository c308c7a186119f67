"""A nudged copy moves one stored value in twelve by one step, and nothing else."""

from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from edgeproof.backends.registry import read_graph
from edgeproof.graphs import Tensor
from edgeproof.graphs.nudge import Nudge
from support.graphs import random_values, save_graph, table_graph, value
from support.row_rig import Tflite

WEIGHT = random_values(120, 200)


def nudged(path, precision, copy=1):
    (folder := Path(f"copy{copy}")).mkdir(exist_ok=True)
    return Nudge(read_graph(Path(path)), precision, copy).write(folder).path


def stored(path):
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def assert_one_in_twelve(before, after, step=1):
    moves = after.astype(np.int64) - before.astype(np.int64)
    assert set(np.unique(moves)) == {-step, 0, step}
    assert np.count_nonzero(moves) / moves.size == pytest.approx(1 / 12, rel=0.2)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    "dtype, precision, step",
    [
        ("f4", "fp32", 1), ("f2", "fp16", 1), (ml_dtypes.bfloat16, "bf16", 1),
        ("f4", "tf32", 1 << 13), ("f4", "bf16", 1 << 16),
    ],
)  # fmt: skip
def test_floats_move_by_the_last_bit_of_the_claimed_type(dtype, precision, step, external):
    table = WEIGHT.astype(dtype)
    graph = table_graph("model.onnx", external, y=table)
    bits = f"u{table.itemsize}"
    assert_one_in_twelve(
        table.view(bits), stored(nudged(graph, precision))["y.table"].view(bits), step
    )
    assert np.array_equal(stored(graph)["y.table"], table)


@pytest.mark.parametrize(
    "dtype, precision", [("i1", "int8"), ("u1", "int8"), (ml_dtypes.int4, "int4")]
)
def test_integers_move_by_one_and_never_wrap(dtype, precision):
    limits = ml_dtypes.iinfo(dtype)
    table = np.random.default_rng(0).integers(limits.min, limits.max + 1, WEIGHT.shape)
    nodes = [helper.make_node("DequantizeLinear", ["w", "scale"], ["y"])]
    weights = {"w": table.astype(dtype), "scale": np.float32(0.37)}
    copy = stored(nudged(save_graph("m.onnx", nodes, [], [value("y", "f4")], weights), precision))
    assert_one_in_twelve(table, copy["w"])
    assert copy["scale"] == weights["scale"]


def test_halves_stored_as_varints_keep_the_file_whole():
    model = onnx.load(table_graph("model.onnx", y=WEIGHT.astype("f2")))
    listed = helper.make_tensor("y.table", TensorProto.FLOAT16, WEIGHT.shape, WEIGHT.astype("f2"))
    model.graph.initializer[0].CopyFrom(listed)
    onnx.save(model, "model.onnx")
    after = stored(nudged("model.onnx", "fp16"))["y.table"]
    assert_one_in_twelve(WEIGHT.astype("f2").view("u2"), after.view("u2"))


def test_masks_ids_and_zeros_stay():
    table = np.tile(np.float32([0, 1, -1e4, -np.inf, 31000]), (50, 8))
    assert np.array_equal(stored(nudged(table_graph("m.onnx", y=table), "fp32"))["y.table"], table)


def test_weights_that_are_coarser_than_the_claim_are_not_nudged():
    graph = table_graph("model.onnx", y=WEIGHT.astype("f2"))
    assert nudged(graph, "fp32") == graph


def test_each_copy_is_its_own_and_always_the_same():
    graph = table_graph("model.onnx", y=WEIGHT)
    first, second, again = (nudged(graph, "fp32", copy).read_bytes() for copy in (1, 2, 1))
    assert first == again != second


def test_a_tflites_weights_are_nudged_in_place():
    build = Tflite()
    x = build.tensor(WEIGHT.shape)
    y = build.op("ADD", [x, build.constant(WEIGHT)], build.tensor(WEIGHT.shape))
    before = build.save("model.tflite", {"x": x}, {"y": y}).read_bytes()
    after = nudged("model.tflite", "fp32").read_bytes()
    start = before.index(WEIGHT.tobytes())
    assert_one_in_twelve(WEIGHT.ravel().view("u4"), np.frombuffer(after, "u4", WEIGHT.size, start))
    end = start + WEIGHT.nbytes
    assert (after[:start], after[end:]) == (before[:start], before[end:])


@pytest.mark.parametrize("step", [0.0, 0.5])
def test_an_fp32_claim_moves_inputs_by_a_last_bit_even_before_a_quantizer(step):
    graph = read_graph(table_graph("model.onnx", y=WEIGHT))
    graph = replace(graph, inputs={"x": Tensor("float32", None, step=step)})
    moves = Nudge(graph, "fp32", 1).feed({"x": WEIGHT})["x"] / WEIGHT.astype(float) - 1
    assert 0 < np.abs(moves).max() <= 2.0**-22


def test_float_weights_beside_int8_ones_move_by_their_own_last_bit():
    nodes = [helper.make_node("DequantizeLinear", ["q", "scale"], ["y"])]
    weights = {"q": (9 * WEIGHT).astype("i1"), "scale": np.float32(0.37), "w": WEIGHT}
    copy = stored(nudged(save_graph("m.onnx", nodes, [], [value("y", "f4")], weights), "int8"))
    assert_one_in_twelve(WEIGHT.view("u4"), copy["w"].view("u4"))
