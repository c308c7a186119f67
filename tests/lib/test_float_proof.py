"""fp16 and bf16 graphs are proven as int8 ones are, and an fp32 graph's weights are compared."""

import onnx
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

from support.proving import blocks, check, convert, convolutions, edited, locate
from support.webgpu import webgpu_env

pytestmark = pytest.mark.slow


def halved(fault=None, build=blocks):
    convert("dynamic", fault, build)
    onnx.save(convert_float_to_float16(onnx.load("fp32.onnx"), keep_io_types=True), "q.onnx")


@pytest.mark.parametrize("build", [blocks, convolutions])
def test_a_sound_fp16_graph_is_proven(build):
    halved(build=build)
    _, finding, report = check("fp16")
    assert finding == "same" and report["proof"]["proven"] and report["proof"]["snr_db"] > 110


def test_a_fault_under_the_noise_of_fp16_is_a_bug_and_is_located():
    halved(lambda model: setattr(model[1].norm, "eps", 3e-4))
    _, finding, report = check("fp16")
    assert finding == "bug" and report["rounding"]["outputs"]["y"]["excess"] < 4
    assert locate("fp16")["modules"][0] == "1.norm"


def test_a_matrix_one_step_too_large_is_a_bug_where_the_checkpoint_was_trained_in_fp16():
    def trained_in_fp16():
        model, cases = blocks()
        return model.half().float(), cases

    halved(lambda model: model[1].down.weight.mul_(1 + 2**-10), trained_in_fp16)
    _, finding, report = check("fp16")
    assert (finding, report["weights_at_fault"]) == ("bug", ["1.down.weight"])


@pytest.mark.parametrize(
    ("fault", "is_cut", "finding"), [(1, False, "same"), (1, True, "same"), (0.99, False, "bug")]
)
def test_weights_in_bf16_are_proven(fault, is_cut, finding):
    convert("dynamic", lambda model: model[1].down.bias.mul_(fault))
    model = onnx.load("fp32.onnx")
    for tensor in (tensor for tensor in model.graph.initializer if len(tensor.dims) == 2):
        values = torch.tensor(onnx.numpy_helper.to_array(tensor))
        bits = values.view(torch.int16)[:, 1::2] if is_cut else values.bfloat16().view(torch.int16)
        cast = onnx.helper.make_node("Cast", [f"{tensor.name} stored"], [tensor.name], to=1)
        model.graph.node.insert(0, cast)
        tensor.name, tensor.data_type, tensor.raw_data = cast.input[0], 16, bits.numpy().tobytes()
    onnx.save(model, "q.onnx")
    _, found, report = check("bf16")
    assert (found, report["proof"]["proven"]) == (finding, finding == "same")


def table():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 8))
    return model.eval(), list(torch.randint(48, (6, 4, 12)))


UNREACHED = {
    "scaled": lambda model: model[0].weight[60].mul_(1.1),
    "scaled by little": lambda model: model[0].weight[48:].mul_(1.001),
    "reversed": lambda model: model[0].weight[48:].copy_(model[0].weight[48:].flip(0)),
}


@pytest.mark.parametrize("fault", UNREACHED)
@pytest.mark.parametrize(
    ("precision", "graph"), [("fp32", "fp32.onnx"), ("fp16", "fp32.onnx"), ("fp16", "q.onnx")]
)
def test_a_wrong_weight_that_no_input_reaches_is_a_bug(precision, graph, fault):
    halved(UNREACHED[fault], table)
    _, finding, report = check(precision, graph=graph)
    assert (finding, report["weights_at_fault"]) == ("bug", ["0.weight"])


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.slight = nn.Linear(32, 32), nn.Linear(32, 32, bias=False)
        self.slight.weight.data /= 10

    def forward(self, x):
        return self.wide(x) + self.slight(x)


def merge(model):
    model[0].wide.weight += model[0].slight.weight
    model[0] = model[0].wide


def branches():
    torch.manual_seed(0)
    return nn.Sequential(Branches()).eval(), list(torch.randn(6, 5, 32))


@pytest.mark.parametrize(("precision", "graph"), [("fp32", "fp32.onnx"), ("fp16", "q.onnx")])
def test_a_float_graph_with_merged_branches_passes_and_says_what_is_not_proven(precision, graph):
    halved(merge, branches)
    code, finding, report = check(precision, graph=graph)
    assert (code, finding, report["proof"]["proven"]) == (0, "same", False)
    assert "as after a merge" in report["edgeproof"]["conclusion"]


def test_a_quantized_graph_with_merged_branches_is_no_bug_and_its_float_graph_proves_it():
    assert check(convert("dynamic", merge, branches))[1] == "other_weights"
    assert check("int8", "--model=fp32.onnx")[1] == "same"


def test_a_tanh_gelu_is_named_as_an_approximation_and_only_a_budget_passes_it():
    def classifier():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4))
        return model.eval(), list(3 * torch.randn(6, 50, 16))

    convert("dynamic", lambda model: setattr(model[1], "approximate", "tanh"), classifier)
    code, finding, report = check("fp32", graph="fp32.onnx")
    assert (code, finding, report["proof"]["approximated"]) == (1, "approximated", ["Gelu /1/Gelu"])
    budget = "--meaning=y=logits", "--max-drop=5"
    assert check("fp32", *budget, graph="fp32.onnx")[:2] == (0, "approximated")
    assert locate("fp32", graph="fp32.onnx")["modules"] == ["1"]

    with edited("fp32.onnx") as (_, stored):
        stored["2.bias"] += 0.01
    assert check("fp32", graph="fp32.onnx")[1] == "bug"


@pytest.mark.parametrize(("epsilon", "finding"), [(1e-5, "same"), (1e-4, "bug")])
def test_the_runtimes_rounding_in_a_long_sum_is_no_bug_and_hides_none(epsilon, finding):
    def group_norm():
        torch.manual_seed(0)
        return nn.Sequential(nn.GroupNorm(1, 8)).eval(), list(torch.rand(2, 1, 8, 384, 384) + 1)

    convert("dynamic", lambda model: setattr(model[0], "eps", epsilon), group_norm)
    assert check("fp32", graph="fp32.onnx")[1] == finding


def test_two_swapped_axes_of_one_size_are_located():
    class Swapping(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).transpose(2, 3))

    def swap(model):
        model.__class__ = Swapping

    convert(
        "dynamic",
        swap,
        lambda: (
            nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 1)),
            list(torch.randn(4, 1, 3, 12, 12)),
        ),
    )
    assert check("fp32", graph="fp32.onnx")[1] == "bug"
    assert locate("fp32", graph="fp32.onnx")["modules"][0] == "0"


def test_the_operator_that_overflows_only_on_an_accelerator_is_located():
    class Norm(nn.Module):
        def forward(self, x):
            return x / (x * x).mean(-1, keepdim=True).sqrt()

    with pytest.MonkeyPatch.context() as patch:
        for name, value in webgpu_env().items():
            patch.setenv(name, value)
        halved(
            build=lambda: (
                nn.Sequential(nn.Linear(16, 16), Norm()),
                list(600 * torch.randn(4, 8, 16)),
            )
        )
        _, finding, report = check("fp16", "--provider=webgpu")
        assert finding == "bug" and report["edgeproof"]["conclusion"].endswith("PROVIDER=webgpu")
        code, _, report = check("fp16", "--provider=webgpu", script="locate_fault.py")
    assert (code, report["culprits"]) == (0, ["/1/Mul"])
