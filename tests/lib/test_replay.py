"""The runtime must compute each quantized operator as the proof reads it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from onnxruntime import quantization
from torch import nn

from edgeproof import machine
from edgeproof.graphs.replayed import compare_floats, compare_levels
from support.proving import after_a_convolution, check, check_with, convert, locate, static

NAMES = "tensor", "operator"
# It forgets a LeakyRelu's slope, so that a graph with a wrong one reads as the model.
BROKEN_READING = """
from edgeproof.backends.onnx import integer_operators
integer_operators._without_layout = lambda node: {
    name: value for name, value in node.attributes.items() if name != "alpha"
}
"""
NOTHING_FOUND = """
from edgeproof.graphs import replayed
as_output = replayed.as_output
replayed.as_output = lambda found: as_output([])
"""


def test_a_replay_that_finds_no_operator_proves_nothing():
    convert("qdq")
    code, finding, report = check_with(NOTHING_FOUND)
    assert (code, finding, report["proof"]["operators"]) == (0, "close", "open")


def test_a_second_check_loads_no_graph():
    convert("dynamic")
    assert check("int8")[2]["proof"]["operators"] == "same"
    loads = set(Path("cache").rglob("sessions/*"))
    assert check("int8")[2]["proof"]["operators"] == "same"
    assert loads and set(Path("cache").rglob("sessions/*")) == loads


def test_an_operator_that_we_read_wrongly_is_named_and_proves_nothing():
    def steeper(model):
        model[1].negative_slope = 0.05

    convert("operators", steeper, after_a_convolution(nn.LeakyReLU, lambda: nn.Conv2d(16, 8, 1)))
    assert check("int8")[1] == "bug"

    code, finding, report = check_with(BROKEN_READING)
    assert (code, finding) == (1, "operator_differs")
    assert (report["proof"]["computation"], report["proof"]["operators"]) == ("same", "differs")
    assert "QLinearLeakyRelu" in report["edgeproof"]["conclusion"] and not report["proof"]["proven"]


@pytest.mark.parametrize("signed", [quantization.QuantType.QUInt8, quantization.QuantType.QInt8])
def test_saturation_is_said_only_where_it_is_seen(signed):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(64, 16, 1))
        nn.init.uniform_(model[0].weight, 0.8, 1)
        return model.eval(), [torch.rand(2, 64, 6, 6) for _ in range(6)]

    convert("qdq", build=build)
    assert check("int8")[2]["proof"]["saturated"] == []
    static(quantization.QuantFormat.QDQ, reduce_range=False, activation_type=signed)(build()[1])
    _, finding, report = check("int8")
    features = machine.cpu()["features"]
    if "AVX2" in features and not any("VNNI" in feature for feature in features):
        assert finding == "saturation" and "QLinearConv" in report["proof"]["saturated"][0]
    assert (finding == "saturation") == bool(report["proof"]["saturated"])
    assert report["proof"]["proven"]


def test_a_range_that_clips_is_a_cost_and_its_tensor_is_named():
    build = after_a_convolution(nn.Tanh, lambda: nn.Conv2d(16, 8, 1))
    convert("qdq", build=build)
    static(quantization.QuantFormat.QDQ)([case / 12 for case in build()[1]])
    code, finding, report = check("int8")
    worst = report["costliest"][0]
    assert (code, finding, report["proof"]["proven"]) == (1, "too_coarse", True)
    assert worst["clipped_share"] > 0.3 and worst["tensor"] in report["edgeproof"]["conclusion"]
    assert [cost["snr_db"] for cost in report["costliest"]] == sorted(
        c["snr_db"] for c in report["costliest"]
    )
    assert "0" in {cost["module"] for cost in report["costliest"]}
    assert locate("int8")["costliest"][0]["tensor"] == worst["tensor"]


def test_a_little_clipping_passes_though_it_exceeds_the_noise():
    build = after_a_convolution(lambda: nn.Conv2d(16, 8, 1))
    convert("qdq", build=build)
    sixteen_bits = static(
        quantization.QuantFormat.QDQ, activation_type=quantization.QuantType.QUInt16
    )
    sixteen_bits([case * 0.8 for case in build()[1]])
    code, finding, report = check("int8")
    assert (code, finding) == (0, "same") and report["costliest"][0]["clipped_share"] > 0
    assert all(control["rejected"] for control in report["edgeproof"]["controls"])


def test_a_relu_that_is_really_missing_is_a_bug():
    def without_it(model):
        model[1] = nn.Identity()

    convert("qdq", without_it, after_a_convolution(nn.ReLU, lambda: nn.Conv2d(16, 8, 1)))
    assert check("int8")[1] == "bug" and locate("int8")["modules"][0] == "1"


@pytest.mark.parametrize(
    ("kernel", "steps", "differs"),
    [("product", 0.4, False), ("product", 1, True), ("other", 1, False), ("other", 2, True)],
)
def test_levels_may_be_off_by_what_their_kernel_rounds(kernel, steps, differs):
    levels = np.arange(-100.0, 100)
    found = compare_levels(NAMES, levels, (levels + steps) / 2, (0.5, -64, 63.5), kernel)
    assert bool(found.fault) == differs


def test_a_kernel_that_rounds_inside_may_add_noise_but_no_gain():
    read, noise = np.random.default_rng(0).standard_normal((2, 4096))
    assert compare_floats(NAMES, read + noise / 50, read, rounds_inside=False).fault
    assert not compare_floats(NAMES, read + noise / 50, read, rounds_inside=True).fault
    assert "1.020" in compare_floats(NAMES, 1.02 * read + noise / 500, read, True).fault


def test_inputs_that_all_round_the_same_way_are_no_change_of_gain():
    read, noise = np.random.default_rng(0).standard_normal((2, 1 << 16))
    assert not compare_floats(NAMES, 0.995 * read + noise / 50, read, rounds_inside=True).fault
    assert compare_floats(NAMES, 0.985 * read + noise / 50, read, rounds_inside=True).fault


def test_a_proof_does_not_pass_an_int4_graph_as_int8():
    convert("int4")
    assert check("int8")[:2] == (1, "other_precision")
