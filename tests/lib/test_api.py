from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import helper

import edgeproof
from support.graphs import random_values, save_graph, value

WEIGHT = random_values(4, 20)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = torch.nn.Dropout(0.5)

    def forward(self, x):
        return {"y": self.dropout(x.mul_(2).float() @ torch.from_numpy(WEIGHT))}


def export(weight):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    inputs, outputs = [value("x", "f4", ["n", 4])], [value("y", "f4")]
    return save_graph("net.onnx", nodes, inputs, outputs, {"w": weight})


def test_a_recorded_module_is_checked_from_a_test():
    net, x = Net(), lambda rows: torch.from_numpy(random_values(rows, 4))
    edgeproof.record_reference(net, {"a": {"x": x(1)}, "b": (x(2),), "c": x(3)}, "net.npz")
    assert net.dropout.training
    report = edgeproof.assert_graph_matches(export(2 * WEIGHT), "net.npz")
    assert [case["id"] for case in report["cases"]] == ["a", "b", "c"]
    with pytest.raises(AssertionError, match="fail: worst_row_snr_db"):
        edgeproof.assert_graph_matches(export(2.001 * WEIGHT), "net.npz")
    edgeproof.assert_graph_matches("net.onnx", "net.npz", min_row_snr_db=60)


def test_bfloat16_is_stored_as_float32_with_its_type_on_record():
    edgeproof.record_reference(Net(), [torch.ones(1, 4, dtype=torch.bfloat16)], "net.npz")
    assert np.load("net.npz")["0_x"].dtype == np.float32
    assert np.load("net.npz").zip.getinfo("0_x.npy").comment == b"bfloat16"


def test_no_cases_or_too_few_names_write_nothing():
    for cases, names in (([], None), ([torch.ones(1, 4)], ["a", "b"])):
        with pytest.raises(ValueError):
            edgeproof.record_reference(Net(), cases, "net.npz", output_names=names)
    assert not list(Path().iterdir())
