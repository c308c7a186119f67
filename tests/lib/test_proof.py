"""Quantized graphs are proven against the weights that `record_reference` keeps."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from edgeproof import record_reference
from edgeproof.proof.result import Proof
from support.proving import (
    FORMS,
    NAMES,
    after_a_convolution,
    blocks,
    check,
    convert,
    convolutions,
    four_bits,
    locate,
)
from support.steps import read_report, run_make, run_script

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("form", FORMS)
def test_a_sound_graph_is_proven(form):
    _, finding, report = check(convert(form))
    assert finding == "same" and report["weights_at_fault"] == []
    assert report["proof"]["proven"] and report["proof"]["snr_db"] > 110


@pytest.mark.parametrize(
    ("form", "name"), [("dynamic", "1.up"), ("int4", "2.down"), ("qdq", "3"), ("operators", "6")]
)
def test_a_matrix_that_is_five_percent_too_large_is_named(form, name):
    precision = convert(form, lambda model: model.get_submodule(name).weight.mul_(1.05))
    code, finding, report = check(precision)
    assert (code, finding, report["weights_at_fault"]) == (1, "bug", [f"{name}.weight"])
    assert locate(precision)["modules"][0] == name


def wide_range(activation):
    """The activation's dip below 0 is under half a step."""

    def layers():
        model = nn.Sequential(nn.Conv2d(16, 16, 1), activation(), nn.Conv2d(16, 8, 1))
        model[0].bias.data[0] = 200
        return model

    return layers


class JoinedSilus(nn.Module):
    """Three quantizers in a row start at 0, and none stands for a ReLU."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (wide_range(nn.SiLU)()[:2] for _ in range(2))
        self.last = nn.Conv2d(32, 8, 1)

    def forward(self, x):
        return self.last(torch.cat([self.first(x), self.second(x)], 1))


ENDINGS = {
    "clamped output": [lambda: nn.Hardtanh(0, 1)],
    "clip at 4": [lambda: nn.Hardtanh(0, 4), lambda: nn.Conv2d(16, 8, 1)],
    "clip on both sides": [lambda: nn.Hardtanh(-2, 2), lambda: nn.Conv2d(16, 8, 1)],
    "clip at odd bounds": [lambda: nn.Hardtanh(-0.8, 0.8), lambda: nn.Conv2d(16, 8, 1)],
    "pooled": [lambda: nn.AdaptiveAvgPool2d(1), nn.ReLU, lambda: nn.Conv2d(16, 8, 1)],
    "padded": [nn.ReLU, lambda: nn.ConstantPad2d(1, 0.0), lambda: nn.Conv2d(16, 8, 1)],
    "two classes": [nn.ReLU, nn.Flatten, lambda: nn.Linear(1600, 2)],
    "one number": [nn.ReLU, nn.Flatten, lambda: nn.Linear(1600, 1)],
    "joined silus": [JoinedSilus],
    "gelu": [wide_range(nn.GELU)],
    "silu": [wide_range(nn.SiLU)],
}


@pytest.mark.parametrize(
    ("form", "ending"),
    [
        *(("qdq", ending) for ending in ENDINGS),
        *(("operators", ending) for ending in ("clip at 4", "padded", "two classes", "silu")),
    ],
)
def test_what_a_static_quantizer_makes_of_common_layers_is_proven(form, ending):
    *_, report = check(convert(form, build=after_a_convolution(*ENDINGS[ending])))
    assert report["proof"]["proven"]


def test_a_weight_that_a_spectral_norm_computes_is_proven():
    def folded(model):
        model[1] = nn.Conv2d(16, 8, 3)
        model[1].weight.copy_(normed.weight)
        model[1].bias.copy_(normed.bias)

    normed = nn.utils.parametrizations.spectral_norm(nn.Conv2d(16, 8, 3))
    *_, report = check(convert("qdq", folded, after_a_convolution(lambda: normed)))
    assert report["proof"]["proven"]


def test_a_matrix_whose_large_values_are_cut_off_is_named():
    precision = convert("dynamic", lambda model: model[1].up.weight.clamp_(-0.11, 0.11))
    _, finding, report = check(precision)
    assert (finding, report["weights_at_fault"]) == ("bug", ["1.up.weight"])


def test_a_graph_that_mixes_fp16_with_integers_is_proven():
    from onnxruntime.transformers.float16 import convert_float_to_float16

    def finding(fault):
        convert("int4", fault)
        halved = convert_float_to_float16(onnx.load("fp32.onnx"), keep_io_types=True)
        onnx.save(halved, "fp32.onnx")
        four_bits(None)
        return check("int4")[1]

    assert finding(None) == "same"
    assert finding(lambda model: model[1].down.bias.mul_(0.98)) == "bug"


def test_a_float_graph_with_a_wrong_weight_is_not_quantized():
    convert("int4", off_their_grid(0, 1, 2))
    given = "--graph=fp32.onnx", "--reference=ref.npz", "--output=out.onnx", "--report=r.json"
    refused = run_script("quantize_graph.py", *given)
    assert refused.returncode == 2 and "next: make locate GRAPH=fp32.onnx" in refused.stderr
    assert not Path("out.onnx").exists()


def test_a_proof_by_a_float_graph_follows_its_external_data():
    convert("int4", keep_model=False)
    onnx.save(onnx.load("fp32.onnx"), "m.onnx", save_as_external_data=True, location="m.data")
    assert check("int4", "--model=m.onnx")[1] == "same"
    (np.fromfile("m.data", np.float32) * np.float32(1.1)).tofile("m.data")
    assert check("int4", "--model=m.onnx")[1] != "same"


def test_integers_that_are_read_with_another_zero_point_are_not_proven():
    convert("dynamic")
    model = onnx.load("q.onnx")
    first, second, *_ = (n for n in model.graph.node if n.op_type == "MatMulInteger")
    second.input[2] = first.input[2]
    onnx.save(model, "q.onnx")
    assert "another zero point" in check("int8")[2]["proof"]["open"]


def leaky(model):
    model[5] = nn.LeakyReLU(0.02)


@pytest.mark.parametrize(
    ("form", "fault", "module"),
    [
        ("int4", lambda model: model[1].down.bias.mul_(0.9), "1.down"),
        ("dynamic", lambda model: setattr(model[2].norm, "eps", 1e-2), "2.norm"),
        ("qdq", leaky, "5"),
    ],
)
def test_a_fault_under_the_noise_is_a_bug_and_its_module_is_named(form, fault, module):
    code, finding, report = check(precision := convert(form, fault))
    assert (code, finding, report["proof"]["computation"]) == (1, "bug", "differs")
    assert report["rounding"]["outputs"]["y"]["excess"] < 3
    assert report["edgeproof"]["conclusion"].endswith(f"REFERENCE=ref.npz PRECISION={precision}")
    located = locate(precision)
    assert located["modules"][0] == module and located["culprits"]


def test_a_float_graph_is_located_too_and_the_page_shows_it():
    convert("int4", lambda model: model[0].up.bias.zero_())
    assert locate("fp32", graph="fp32.onnx")["modules"] == ["0.up"]
    Path("results").mkdir(exist_ok=True)
    Path("r.json").rename("results/r.json")
    assert run_script("render_report.py").returncode == 0
    assert "Error along the modules" in Path("results/report.html").read_text("utf-8")


def test_nothing_is_located_in_a_sound_graph():
    assert locate(convert("qdq"))["modules"] == []


def test_with_no_weights_a_pass_is_only_close_and_its_bundle_says_so():
    code, finding, report = check(convert("int4", keep_model=False))
    assert (code, finding) == (0, "close") and "as --model" in report["edgeproof"]["conclusion"]
    assert run_make("bundle", "GRAPH=q.onnx", "REFERENCE=ref.npz", "TARGET=cpu").returncode == 0
    metadata = read_report("results/q/bundle/manifest.json")["metadata"]
    assert metadata["claims"]["proven"] is False and "not proven" in metadata["validation"]
    assert check("int4", "--model=fp32.onnx")[1] == "same"


def test_weights_that_changed_since_the_recording_prove_nothing():
    precision = convert("int4")
    with Path("ref.model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(bytes(4))
    _, finding, report = check(precision)
    assert finding == "close" and "gone or changed" in report["proof"]["open"]


def test_with_no_weights_float_activations_still_lower_the_noise():
    assert check(convert("dynamic", keep_model=False))[1] == "close"
    convert("dynamic", lambda model: model[0].down.bias.zero_(), keep_model=False)
    assert check("int8")[1] == "bug"


def off_their_grid(*layers, by=0.05):
    def move(model):
        for n in layers:
            for weight in (model[n].up.weight, model[n].down.weight):
                weight.add_(torch.randn_like(weight) * weight.std() * by)

    return move


def test_other_weights_are_close_only_if_claimed_as_tuned_and_one_tuned_layer_is_a_bug():
    assert check(convert("int4", off_their_grid(0, 1, 2)))[:2] == (1, "other_weights")
    code, finding, report = check("int4", "--tuned")
    assert (code, finding) == (0, "close")
    assert (report["proof"]["weights"], report["proof"]["computation"]) == ("tuned", "same")
    _, finding, report = check(convert("int4", off_their_grid(1)), "--tuned")
    assert (finding, sorted(report["weights_at_fault"])) == (
        "bug",
        ["1.down.weight", "1.up.weight"],
    )


def test_tuned_weights_stay_other_weights_where_the_computation_is_left_open():
    proof = Proof("tuned", open="2 matrices lie off their grid")
    proof.leave_open("a table has no original")
    assert proof.fails_on_other_weights(is_claimed_tuned=True)


def test_tuned_weights_may_move_the_outputs_past_the_noise_but_not_past_the_tasks_gates():
    assert check(convert("dynamic", off_their_grid(0, 1, 2, by=0.15)))[1] == "other_weights"
    assert check("int8", "--tuned")[:2] == (0, "close")
    assert check("int8", "--tuned", "--min-variation-snr-db=60")[0] == 1


def test_a_softmax_of_an_older_opset_joins_its_axes():
    def build():
        class Joined(nn.Sequential):
            def forward(self, x):
                return super().forward(x).flatten(1).softmax(1).reshape(2, 4, 3, 3)

        torch.manual_seed(0)
        return Joined(nn.Conv2d(8, 4, 1)).eval(), [torch.randn(2, 8, 3, 3) for _ in range(6)]

    convert("operators", build=build)
    plain = nn.Sequential(build()[0][0], nn.Softmax(1))
    torch.onnx.export(plain, (build()[1][0],), "fp32.onnx", dynamo=False, **NAMES)
    FORMS["operators"][1](build()[1])
    model = onnx.load("q.onnx")
    (softmax,) = (node for node in model.graph.node if node.op_type == "QLinearSoftmax")
    next(a for a in softmax.attribute if a.name == "opset").i = 12
    onnx.save(model, "q.onnx")
    assert check("int8")[2]["proof"]["proven"]


def test_a_dequantizer_with_another_scale_than_its_quantizer_is_a_bug():
    convert("qdq")
    model = onnx.load("q.onnx")
    made = {node.output[0] for node in model.graph.node if node.op_type == "QuantizeLinear"}
    node = [n for n in model.graph.node if n.input[0] in made][1]
    scale = next(t for t in model.graph.initializer if t.name == node.input[1])
    other = onnx.numpy_helper.to_array(scale) * np.float32(1.01)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(other), "other"))
    node.input[1] = "other"
    onnx.save(model, "q.onnx")
    assert check("int8")[1] == "bug"


def test_the_proof_is_stored_and_a_host_gets_it_in_place_of_the_weights():
    convert("int4")
    flags = "--graph=q.onnx", "--reference=ref.npz", "--list-files", "--prepare"
    assert "--restored" in run_script("check_graph.py", *flags).stdout
    (restored,) = (path for path in Path("cache/proofs").iterdir() if path.is_dir())
    Path("ref.model.safetensors").unlink()
    assert check("int4", f"--restored={restored}")[1] == "same"
    convert("dynamic")
    assert check("int8", f"--restored={restored}")[0] == 2


@pytest.mark.parametrize(
    ("build", "recipe", "name"),
    [
        (blocks, "dynamic_wi8_afp32", "1.up"),
        (blocks, "dynamic_wi4_afp32", "1.up"),
        # LiteRT's quantizer really loses the bias of a dead channel.
        (lambda: convolutions(dead=0), "static_wi8_ai8", "0"),
    ],
)
def test_a_litert_graph_is_proven_and_its_fault_located(build, recipe, name):
    import litert_torch
    from ai_edge_quantizer import quantizer
    from ai_edge_quantizer import recipe as recipes

    model, cases = build()
    record_reference(model, cases, "ref.npz", meanings={"output_0": "values"})

    def export():
        litert_torch.convert(model, (cases[0],)).export("fp32.tflite")
        job = quantizer.Quantizer("fp32.tflite", getattr(recipes, recipe)())
        feeds = {"serving_default": [{"args_0": case.numpy()} for case in cases]}
        ranges = job.calibrate(feeds) if job.need_calibration else None
        Path("q.tflite").write_bytes(job.quantize(ranges).quantized_model)
        return "int4" if "wi4" in recipe else "int8"

    _, finding, report = check(export(), graph="q.tflite")
    assert finding in ("same", "too_coarse") and report["proof"]["proven"]
    with torch.no_grad():
        model.get_submodule(name).bias.mul_(0.8)
    assert check(precision := export(), graph="q.tflite")[1] == "bug"
    assert locate(precision, graph="q.tflite")["modules"][0] == name
