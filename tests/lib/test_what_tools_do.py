"""What quantizers do to a graph on purpose is explained, and hides no fault."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from edgeproof.proof.numbers import likeliest_number
from support.proving import after_a_convolution, check, convert, edited
from support.steps import read_report, run_make

pytestmark = pytest.mark.slow


def separable(activation=nn.ReLU):
    def build():
        torch.manual_seed(0)
        convolutions = nn.Conv2d(3, 24, 3), nn.Conv2d(24, 24, 3, groups=24), nn.Conv2d(24, 12, 1)
        layers = []
        for convolution in convolutions:
            norm = nn.BatchNorm2d(convolution.out_channels, momentum=1)
            nn.init.uniform_(norm.weight, 0.5, 2)
            nn.init.normal_(norm.bias, std=0.3)
            layers += [convolution, norm, activation()]
        model, cases = nn.Sequential(*layers[:-1]), list(torch.randn(6, 2, 3, 16, 16))
        model(torch.cat(cases))  # in training mode, for the norms' statistics
        return model.eval(), cases

    return build


def equalized(then=lambda first, depthwise, last: None):
    def change(model):
        for place in (0, 3, 6):
            model[place], model[place + 1] = (
                fuse_conv_bn_eval(*model[place : place + 2]),
                nn.Identity(),
            )
        first, depthwise, last = model[0], model[3], model[6]
        before, after = (torch.rand(24) * 2 + 0.5 for _ in range(2))
        first.weight *= before.view(-1, 1, 1, 1)
        first.bias *= before
        depthwise.weight *= (after / before).view(-1, 1, 1, 1)
        depthwise.bias *= after
        last.weight /= after.view(1, -1, 1, 1)
        then(first, depthwise, last)

    return change


def test_equalized_channels_are_proven_and_the_bundle_says_so():
    _, finding, report = check(convert("qdq", equalized(), separable()))
    assert finding == "same" and report["proof"]["snr_db"] > 110
    assert run_make("bundle", "GRAPH=q.onnx", "REFERENCE=ref.npz", "TARGET=cpu").returncode == 0
    stated = read_report("results/q/bundle/manifest.json")["metadata"]["validation"]
    assert "3 matrices had their channels equalized" in stated


@pytest.mark.parametrize(
    "fault",
    [
        lambda first, depthwise, last: last.weight.mul_(1.05),
        lambda first, depthwise, last: depthwise.weight.mul_(1.05),
        lambda first, depthwise, last: last.weight[:, 5].mul_(1.3),
        lambda first, depthwise, last: depthwise.bias.zero_(),
    ],
)
def test_factors_that_do_not_cancel_are_not_proven(fault):
    code, _, report = check(convert("qdq", equalized(fault), separable()))
    assert code == 1 and not report["proof"]["proven"]


def test_equalizing_across_an_activation_that_does_not_allow_it_is_a_bug():
    assert check(convert("qdq", equalized(), separable(nn.Hardswish)))[1] == "bug"


@pytest.mark.parametrize(("size", "finding"), [(0.003, "same"), (0.3, "bug")])
def test_a_bias_may_move_by_about_its_layers_rounding_error(size, finding):
    def move(model):
        model[7].bias += size * torch.randn(12)

    _, found, report = check(convert("qdq", move, separable()))
    assert found == finding
    assert finding == "bug" or "1 biases were corrected" in report["proof"]["explained"][0]


def test_a_bias_that_only_larger_inputs_could_excuse_is_a_bug():
    def with_small_inputs():
        model, cases = after_a_convolution()()
        for case in cases:
            case /= 40
            case[0, 0, 0, 0] = 16  # which makes the range wide
        return model, cases

    def move(model):
        model[0].bias += 0.07 * torch.randn(16)

    _, finding, report = check(convert("qdq", move, with_small_inputs))
    assert finding == "bug" and "times its layer's rounding error" in str(report["edgeproof"])


def test_a_bias_that_is_a_little_too_small_is_no_correction():
    def shrink(model):
        model[6], model[7] = fuse_conv_bn_eval(model[6], model[7]), nn.Identity()
        model[6].bias *= 0.99

    assert check(convert("qdq", shrink, separable()))[1] == "bug"


class Scaled(nn.Linear):
    factor = 0.37

    def forward(self, x):
        return super().forward(x) * self.factor


@pytest.mark.parametrize(("level", "finding"), [(95, "same"), (97, "bug")])
def test_a_constant_may_be_anything_within_its_step(level, finding):
    convert("dynamic", build=lambda: (nn.Sequential(Scaled(16, 8)), list(torch.randn(6, 9, 16))))
    with edited() as (graph, stored):
        (constant,) = (node for node in graph.node if node.op_type == "Constant")
        stored.update(level=np.int8(level), step=np.float32(2**-8))
        constant.CopyFrom(
            onnx.helper.make_node("DequantizeLinear", ["level", "step"], constant.output)
        )
    assert check("int8")[1] == finding


@pytest.mark.parametrize("number", [2**0.5, 32**-0.5, 1 / 6, 0.044715, 1e-5, -0.1])
def test_a_usual_constant_is_known_again_from_fp16(number):
    stored = np.float16(number)
    step = max(float(abs(np.spacing(stored))), 2.4e-7)
    assert likeliest_number(float(stored), step) == pytest.approx(number, rel=1e-9)


def test_the_gates_of_a_bidirectional_lstm_are_paired_though_they_are_alike():
    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    def build():
        torch.manual_seed(0)
        model = Recurrent(16, 24, bidirectional=True)
        for matrix in (weight for weight in model.parameters() if weight.dim() == 2):
            matrix.data = matrix.data / 2 + matrix.data[:24].repeat(4, 1)
        return model.eval(), list(torch.randn(6, 9, 1, 16))

    assert check(convert("dynamic", build=build))[2]["proof"]["proven"]


def test_a_graph_that_the_runtime_saved_with_its_channels_last_is_proven():
    convert("qdq", build=separable())
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "saved.onnx"
    onnxruntime.InferenceSession("q.onnx", options)
    assert b"channels_last" in onnx.load("saved.onnx").SerializeToString()
    assert check("int8", graph="saved.onnx")[2]["proof"]["proven"]
