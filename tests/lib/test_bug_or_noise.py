"""The verdict and its sentence, on real runtimes with real nudged copies."""

from pathlib import Path

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from onnx import helper

import edgeproof
from support.graphs import random_values, save_graph, value
from support.networks import FIRST, SECOND, network, network_reference
from support.row_rig import LAYERS, Rig, Tflite, write_graph
from support.steps import failed_checks, read_report, run_script

FLAGS = "--graph=model.onnx", "--reference=reference.npz", "--report=report.json"


@pytest.fixture(autouse=True)
def reference():
    network_reference("reference.npz")


def check(*more):
    result = run_script("check_graph.py", *FLAGS, *more)
    block = read_report("report.json")["edgeproof"]
    assert block["conclusion"] in result.stderr
    return result.returncode, block["finding"], block["conclusion"]


def noise_rows():
    return {path: path.stat().st_mtime_ns for path in Path().glob("cache/rows/*/noise/*/rows/*")}


@pytest.mark.parametrize(
    "precision, fault",
    [("fp32", 1.0001), ("tf32", 1.02), ("fp16", 1.02), ("bf16", 1.1), ("int8", 1.2), ("int4", -1)],
)
def test_rounding_is_the_same_model_and_a_scaled_matrix_is_a_bug(precision, fault):
    network("model.onnx", precision)
    code, finding, sentence = check(f"--precision={precision}", "--meaning=y=values")
    unproven = "close" if precision.startswith("int") else "same"
    assert (code, finding) == (0, unproven) and "dB below the signal" in sentence
    assert 0.3 < read_report("report.json")["rounding"]["outputs"]["y"]["excess"] < 2.5

    network("model.onnx", precision, second=fault * SECOND)
    code, finding, sentence = check(f"--precision={precision}")
    assert (code, finding) == (1, "bug") and "make locate GRAPH=model.onnx" in sentence


def test_a_summary_is_short():
    network("model.onnx")
    assert len(run_script("check_graph.py", *FLAGS).stderr.splitlines()) < 15


def test_rounding_that_drowns_the_outputs_variation_is_too_coarse():
    network("model.onnx", "int4")
    network_reference("reference.npz", spread=0.01)
    code, finding, sentence = check("--precision=int4")
    assert (code, finding) == (1, "too_coarse") and "use int8" in sentence


@pytest.mark.parametrize("stored, claimed", [("fp16", "fp32"), ("int8", "fp16"), ("int4", "int8")])
def test_a_pass_is_only_for_the_claimed_precision(stored, claimed):
    network("model.onnx", stored)
    code, finding, sentence = check(f"--precision={claimed}")
    assert (code, finding) == (1, "other_precision") and f"--precision {stored}" in sentence


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_random_numbers_do_not_pass_for_noise(precision):
    jitter = helper.make_node("RandomNormalLike", ["plain"], ["jitter"], scale=0.003)
    network(
        "model.onnx", precision, then=[jitter, helper.make_node("Add", ["plain", "jitter"], ["y"])]
    )
    code, finding, sentence = check(f"--precision={precision}")
    assert (code, finding) == (1, "bug") and "random numbers" in sentence


def test_a_quantizer_among_float_weights_does_not_pass_for_fp32_noise():
    round_trip = [
        helper.make_node("DynamicQuantizeLinear", ["plain"], ["steps", "scale", "zero"]),
        helper.make_node("DequantizeLinear", ["steps", "scale", "zero"], ["y"]),
    ]
    network("model.onnx", then=round_trip)
    assert check()[:2] == (1, "other_precision") and check("--precision=int8")[0] == 0


def test_a_long_sum_in_fp32_is_sound():
    x, weight = np.abs(random_values(4, 16384)), np.abs(random_values(16384, 32, seed=1))
    ends = [value("x", "f4", [4, 16384])], [value("y", "f4")]
    save_graph("model.onnx", [helper.make_node("MatMul", ["x", "w"], ["y"])], *ends, {"w": weight})
    np.savez("reference.npz", x=x, y=x.astype("f8") @ weight)
    assert check()[:2] == (0, "same")


def test_noise_is_measured_on_litert():
    for gain, outcome in ((1, (0, "same")), (1.0001, (1, "bug"))):
        build, options = Tflite(), schema.FullyConnectedOptionsT()
        x = hidden = build.tensor([8, 32])
        for weight, then in ((FIRST, "TANH"), (gain * SECOND, "")):
            shape = [8, weight.shape[1]]
            inputs = [hidden, build.constant(weight.T), -1]
            hidden = build.op("FULLY_CONNECTED", inputs, build.tensor(shape), options)
            hidden = build.op(then, [hidden], build.tensor(shape)) if then else hidden
        build.save("model.tflite", {"x": x}, {"y": hidden})
        assert check("--graph=model.tflite")[:2] == outcome and noise_rows()


@pytest.mark.slow
def test_noise_runs_are_resumed_and_no_pass_comes_before_them():
    network("model.onnx")
    codes = []
    while not codes or codes[-1] == 3:
        before = noise_rows()
        codes.append(check("--deadline-s=0.001")[0])
        assert before.items() <= noise_rows().items() and len(codes) < 20
    assert codes[-1] == 0 and len(codes) > 6 and (stored := noise_rows())
    assert check()[0] == 0 and noise_rows() == stored


@pytest.mark.slow
def test_a_cluster_gives_the_noise_of_one_machine():
    network("model.onnx", "int8", external=True)
    found = []
    for flags in (["--root=here"], ["--root=there", "--cluster=local:1"]):
        assert check("--precision=int8", "--threads=1", *flags)[0] == 0
        found.append(read_report("report.json")["rounding"])
    assert found[0] == found[1] and found[0]["nudged_copies"]


def test_a_reference_that_rounds_more_than_the_graph_says_so_itself():
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return {"y": (x + 300 - 300).tanh()}

    save_graph(
        "model.onnx",
        [helper.make_node("Tanh", ["x"], ["y"])],
        [value("x", "f4")],
        [value("y", "f4")],
    )
    cases = list(torch.from_numpy(random_values(3, 8, 32)))
    for float64, outcome in ((0, (1, "bug")), (2, (0, "same"))):
        edgeproof.record_reference(Noisy(), cases, "reference.npz", float64=float64)
        assert check()[:2] == outcome


def test_a_row_check_has_noise_runs_and_fails_a_fault_that_the_fixed_limit_passes(tmp_path):
    rig = Rig(tmp_path / "rig")
    assert rig.check().stderr.count("The same model, within fp32 rounding") == 1
    write_graph(rig.graph, layers=LAYERS * 1.00001)
    assert rig.check().returncode == 1 and "excess" in failed_checks(rig.merged)
    assert min(row["worst_token_snr_db"] for row in read_report(rig.merged)["rows"]) > 90


@pytest.mark.slow
def test_an_inferred_precision_is_marked_from_the_probe_to_the_bundle():
    network("model.onnx", "int8")
    probe = "probe_placement.py", *FLAGS, "--provider=cpu"
    files = "--graph=model.onnx", "--activations=reference.npz", "--validation-report=report.json"
    bundle = "bundle_head.py", *files, "--output-dir=b", "--provider=cpu", "--checkpoint-revision=r"
    assert run_script(*probe, "--precision=fp32").returncode == 1
    assert run_script(*bundle).returncode == 1

    for flags, source in ((["--precision=int8"], "claimed"), ([], "inferred")):
        result = run_script(*probe, *flags)
        assert result.returncode == 0 and ("was inferred" in result.stderr) == (not flags)
        assert run_script(*bundle).returncode == run_script("verify_bundle.py", "b").returncode == 0
        metadata = read_report("b/manifest.json")["metadata"]
        assert (metadata["precision"], metadata["precision_source"]) == ("int8", source)

    manifest = Path("b/manifest.json")
    manifest.write_text(manifest.read_text().replace('"inferred"', '"claimed"'))
    assert run_script("verify_bundle.py", "b").returncode == 1
