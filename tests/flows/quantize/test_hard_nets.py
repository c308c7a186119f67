"""Static recipes for a net whose channels differ a hundredfold before a depthwise layer."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from edgeproof import record_reference
from edgeproof.backends.litert.editing import TfliteEditor
from edgeproof.backends.registry import read_graph
from flows.toolchains.litert import litert_export
from flows.toolchains.rounding.ranges import Seen
from support.proving import NAMES, check, check_with
from support.steps import read_report, run_script

TRUSTS_THE_BIAS = """
from edgeproof.backends.litert.in_float import TfliteInFloat
TfliteInFloat._scale_bias_as_the_kernel_does = lambda *given: None
"""


class Uneven(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.wide, self.last = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 8, 1)
        self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        sizes = torch.tensor([0.3, 30]).repeat(8).view(16, 1, 1, 1)
        self.wide.weight.data *= sizes
        self.depthwise.weight.data /= sizes
        self.last.weight.data[0] *= 1e-12  # only its bias is left

    def forward(self, x):
        return {"y": self.last(self.depthwise(nn.functional.hardswish(self.wide(x))))}


def recorded():
    model, cases = Uneven().eval(), list(torch.randn(60, 1, 3, 12, 12))
    record_reference(model, cases, "ref.npz", meanings={"y": "values"})
    return model, cases


def quantized(graph, *recipes):
    flags = f"--graph={graph}", "--reference=ref.npz", f"--output=q{Path(graph).suffix}"
    run_script("quantize_graph.py", *flags, "--report=r.json", "--max-drop=6", "--recipe", *recipes)
    report = read_report("r.json")
    return report, {trial["recipe"]: trial.get("snr_db") for trial in report["trials"]}


def test_the_range_of_least_error_leaves_out_what_is_rare_but_not_what_is_usual():
    random = np.random.default_rng(0)
    values = random.standard_normal((96, 64, 64)).astype(np.float32)
    values[0, 0, 0] = 40
    seen = Seen.joined([Seen.of(case, random) for case in values])
    assert seen.extremes.high == 40 and 20 < seen.least_error_range().high < 38
    assert seen.least_error_range().low < -3


@pytest.mark.slow
def test_nncf_holds_where_one_range_fails_and_leaves_no_trace_of_telemetry(monkeypatch):
    model, cases = recorded()
    torch.onnx.export(model, (cases[0],), "g.onnx", dynamo=False, **NAMES)
    (home := Path("home").resolve()).mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("CI", raising=False)
    report, snr_db = quantized("g.onnx", "static", "nncf")
    assert (report["recipe"], report["proof"]["proven"]) == ("nncf", True)
    assert snr_db["nncf"] > snr_db["static"] + 6 and not list(home.glob("intel*"))


@pytest.mark.slow
def test_nncfs_graph_loads_where_a_signed_tensor_is_reshaped_at_opset_21():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Hardswish(), nn.Flatten(), nn.Linear(32, 16))
    cases = list(torch.randn(60, 1, 3, 4, 4))
    record_reference(model.eval(), cases, "ref.npz", meanings={"y": "values"}, **NAMES)
    torch.onnx.export(model, (cases[0],), "g.onnx", opset_version=21, **NAMES)
    assert quantized("g.onnx", "nncf")[0]["proof"]["proven"]


@pytest.mark.slow
def test_a_second_range_holds_where_one_fails_and_a_bias_with_another_scale_is_named():
    model, cases = recorded()
    litert_export.export(model, {"x": cases[0]}, Path("g.tflite"))
    report, snr_db = quantized("g.tflite", "static", "static-two-ranges")
    assert (report["recipe"], report["proof"]["proven"]) == ("static-two-ranges", True)
    assert snr_db["static-two-ranges"] > snr_db["static"] + 6
    assert not report["proof"]["explained"]  # no bias overflowed
    assert check("int8", "--integer-only", "--max-drop=6", graph="q.tflite")[:2] == (0, "same")

    # Read by its own scale, the bias is the same. But the kernel ignores that scale.
    editor = TfliteEditor(read_graph(Path("q.tflite")))
    last = [op for op in editor.subgraph.operators if editor.name_of(op) == "CONV_2D"][-1]
    bias = editor.subgraph.tensors[last.inputs[2]]
    bias.quantization.scale = 2 * bias.quantization.scale
    levels = np.rint(model.last.bias.detach().numpy() / bias.quantization.scale).astype(np.int32)
    bias.buffer = editor.add_buffer(levels.view(np.uint8))
    Path("edited").mkdir()
    edited = editor.save(Path("edited"), {})[0]
    assert check("int8", "--max-drop=50", graph=edited)[1] == "bug"
    _, finding, report = check_with(TRUSTS_THE_BIAS, "--max-drop=50", graph=edited)
    assert finding == "operator_differs" and "CONV_2D" in report["edgeproof"]["conclusion"]
