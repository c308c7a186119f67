"""Sound graphs whose rounding a plain nudge would miss."""

import numpy as np
import pytest
from onnx import helper

from support.graphs import random_values, save_graph, value
from support.steps import read_report, run_script


def check(*flags):
    files = "--graph", "g.onnx", "--reference", "r.npz", "--report", "r.json"
    return run_script("check_graph.py", *files, *flags).returncode


@pytest.mark.parametrize(("fault", "code"), [(0, 0), (8e-5, 1)])
def test_a_long_sum_over_a_flat_picture_is_rounding_but_a_fault_of_that_size_is_not(fault, code):
    gain = np.full(16, 1.3, np.float32) + random_values(16) / 10
    nodes = [
        helper.make_node("CumSum", ["x", "axis"], ["sums"]),
        helper.make_node("Gather", ["sums", "last"], ["total"], axis=0),
        helper.make_node("Mul", ["total", "gain"], ["y"]),
    ]
    weights = {"axis": np.int64(0), "last": np.int64(-1), "gain": gain * np.float32(1 + fault)}
    save_graph("g.onnx", nodes, [value("x", "f4")], [value("y", "f4")], weights)
    x = np.full((2000, 16), 0.3, np.float32) + np.arange(16, dtype=np.float32) / 70
    np.savez("r.npz", x=x, y=(x.sum(0, np.float64) * gain).astype(np.float32))

    assert check() == code
    assert 80 < read_report("r.json")["rounding"]["outputs"]["y"]["snr_db"] < 105


def test_weights_that_index_a_table_stay_within_it_when_they_are_nudged():
    table = np.linspace(-3, 3, 200, dtype=np.float32)
    weight, x = random_values(64, 64).clip(-3, 3), random_values(8, 64, seed=1)
    steps = np.rint((weight + 3) / 6 * 199).astype(np.uint8)
    steps[0] = 199
    weight[0] = 3
    nodes = [
        helper.make_node("Cast", ["steps"], ["places"], to=6),
        helper.make_node("Gather", ["table", "places"], ["weight"]),
        helper.make_node("MatMul", ["x", "weight"], ["y"]),
    ]
    weights = {"steps": steps, "table": table}
    save_graph("g.onnx", nodes, [value("x", "f4")], [value("y", "f4")], weights)
    np.savez("r.npz", x=x, y=x @ weight)

    assert check("--precision", "int8") == 0
    assert 0.5 < read_report("r.json")["rounding"]["outputs"]["y"]["excess"] < 2
