"""Overflow that a CPU hides: found, named and repaired."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node

from edgeproof.backends.onnx import fp16_copy
from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import read_graph
from edgeproof.steps.step import Step
from flows.toolchains.onnx.fp16 import write_fp16
from flows.toolchains.onnx.onnx_export import halved
from support.graphs import random_values, save_graph, value
from support.ssh_host import bare_python, ssh_lab
from support.steps import REPO, failed_checks, read_report, run_make, run_script

WEIGHT, BIAS = random_values(16, 16) / 4, 0.1 * random_values(16, seed=1)
FLAGS = "--graph=half.onnx", "--reference=reference.npz", "--report=r.json", "--precision=fp16"


def norm(size):
    """An RMS norm of values of about that size, in fp32 and in fp16."""
    nodes = [
        node("MatMul", ["x", "w"], ["h"], "project"),
        node("Mul", ["h", "h"], ["squares"], "square"),
        node("ReduceMean", ["squares", "last"], ["power"], "mean"),
        node("Sqrt", ["power"], ["rms"], "root"),
        node("Div", ["h", "rms"], ["normed"], "divide"),
        node("Add", ["normed", "b"], ["y"], "shift"),
    ]
    ends = [[value(name, np.float32, [8, 16])] for name in "xy"]
    save_graph("full.onnx", nodes, *ends, {"w": WEIGHT, "b": BIAS, "last": np.array([-1])})
    onnx.save(halved(onnx.shape_inference.infer_shapes(onnx.load("full.onnx"))), "half.onnx")
    onnx.shape_inference.infer_shapes_path("full.onnx")
    h = (x := size * random_values(8, 16, seed=2)) @ WEIGHT
    np.savez("reference.npz", x=x, y=h / np.sqrt((h * h).mean(1, keepdims=True)) + BIAS)


def test_an_overflow_fails_and_is_named_unless_the_graph_ships_to_a_cpu():
    norm(300)
    result = run_script("check_graph.py", *FLAGS)
    report = read_report("r.json")
    assert result.returncode == 1 and "square is the first node to overflow" in result.stderr
    assert (report["edgeproof"]["finding"], report["fp16"]["first_overflow"]) == (
        "overflow",
        "square",
    )
    assert all(name.startswith("fp16_") for name in failed_checks("r.json"))

    bundled = "GRAPH=half.onnx", "REFERENCE=reference.npz", "PRECISION=fp16"
    assert run_make("bundle", *bundled).returncode and not Path("results/half/bundle").exists()
    assert run_make("bundle", *bundled, "FP16_ON_CPU=1").returncode == 0
    stated = read_report("results/half/bundle/manifest.json")["metadata"]
    assert "not checked: fp16 overflow" in stated["validation"]


def test_large_values_that_fit_pass_with_their_headroom():
    norm(40)
    assert run_script("check_graph.py", *FLAGS).returncode == 0
    tightest = read_report("r.json")["fp16"]["least_headroom"][0]
    peak = np.square(np.load("reference.npz")["x"] @ WEIGHT).max()
    assert tightest["node"] == "square"
    assert tightest["headroom"] == pytest.approx(65504 / peak, rel=0.01)


@pytest.mark.parametrize("masked, culprit", [(3, None), (16, "mask")], ids=["some", "a whole row"])
def test_a_mask_that_reaches_minus_infinity_counts_only_if_it_does_harm(masked, culprit):
    mask, x = np.zeros((8, 16), np.float16), (random_values(8, 16) - 40).astype(np.float16)
    mask[0, :masked] = -65504
    nodes = [node("Add", ["x", "m"], ["s"], "mask"), node("Softmax", ["s"], ["y"], "softmax")]
    save_graph("half.onnx", nodes, *([value(n, np.float16, [8, 16])] for n in "xy"), {"m": mask})
    scores = x.astype(float) + mask
    weights = np.exp(scores - scores.max(1, keepdims=True))
    np.savez("reference.npz", x=x, y=(weights / weights.sum(1, keepdims=True)).astype("f"))
    assert run_script("check_graph.py", *FLAGS).returncode == bool(culprit)
    assert read_report("r.json")["fp16"]["first_overflow"] == culprit


def test_rounding_that_matters_with_no_overflow_is_too_coarse():
    nodes = [node("Add", ["x", "big"], ["s"]), node("Sub", ["s", "big"], ["y"])]
    ends = ([value(name, np.float16, [8, 16])] for name in "xy")
    save_graph("half.onnx", nodes, *ends, {"big": np.float16(2000)})
    np.savez("reference.npz", x=(x := random_values(8, 16).astype("e")), y=x.astype("f"))
    assert run_script("check_graph.py", *FLAGS).returncode == 1
    assert read_report("r.json")["edgeproof"]["finding"] == "too_coarse"


def test_a_copy_that_does_not_round_is_no_pass():
    norm(300)
    copy = fp16_copy.RoundedCopy(read_graph(Path("half.onnx")), Path())
    model = onnx.load(path := copy.write_for_a_host(), "protobuf")
    for made in (made for made in model.graph.node if made.op_type == "Identity"):
        made.op_type = "Neg"  # which has no fp16 kernel, and so keeps no cast
    onnx.save(model, path, "protobuf")
    check = [bare_python("bare"), REPO / "scripts/check_graph.py", *FLAGS]
    assert subprocess.run(check).returncode == 1
    assert "overflow planted" in read_report("r.json")["edgeproof"]["message"]


@pytest.mark.slow
def test_a_host_without_onnx_is_sent_the_copy_and_alone_says_what_to_install(tmp_path_factory):
    norm(300)
    with ssh_lab(tmp_path_factory.mktemp("lab")) as lab:
        alone = subprocess.run([lab.python, REPO / "scripts/check_graph.py", *FLAGS])
        assert alone.returncode == 0 and "onnx-tools" in str(
            read_report("r.json")["edgeproof"]["notes"]
        )
        host = "MAC_HOST=mac", f"MAC_PYTHON={lab.python}", f"SSH_CONFIG={lab.config}"
        run_make("check", "GRAPH=half.onnx", "REFERENCE=reference.npz", "PRECISION=fp16", *host)
    assert read_report("results/mac/half/check_fp16.json")["fp16"]["first_overflow"] == "square"


@pytest.mark.slow
def test_a_cluster_runs_the_copy_too():
    norm(300)
    assert run_script("check_graph.py", *FLAGS, "--cluster=local:1").returncode == 1
    assert read_report("r.json")["fp16"]["first_overflow"] == "square"


@pytest.mark.parametrize("size, kept", [(40, []), (300, ["square", "mean", "root"])])
def test_only_the_nodes_that_must_stay_in_fp32(size, kept):
    norm(size)
    with Step("export", None) as step:
        references = [Path("reference.npz")]
        found = write_fp16(step, Path("full.onnx"), Path("half.onnx"), references, RunOptions())
    assert found == kept and read_graph(Path("half.onnx")).share("fp16") > 0.99
    shutil.rmtree("cache")
    assert run_script("check_graph.py", *FLAGS).returncode == 0


def test_an_index_that_is_computed_in_floats_stays_exact():
    nodes = [
        node("Cast", ["i"], ["f"], "to_float", to=onnx.TensorProto.FLOAT),
        node("Div", ["f", "width"], ["q"], "divide"),
        node("Cast", ["q"], ["bucket"], "to_index", to=onnx.TensorProto.INT64),
        node("Gather", ["w", "bucket"], ["y"], "look_up"),
    ]
    weights = {"width": np.float32(1000.2), "w": WEIGHT}
    save_graph("full.onnx", nodes, [value("i", np.int64, [3])], [value("y", "f", [3, 16])], weights)
    onnx.shape_inference.infer_shapes_path("full.onnx")
    np.savez("reference.npz", i=np.array([1000, 3001, 9001]), y=WEIGHT[[0, 3, 8]])
    with Step("export", None) as step:
        kept = write_fp16(step, Path("full.onnx"), Path("half.onnx"), [], RunOptions())
    assert kept == ["to_float", "divide", "to_index"]
    assert run_script("check_graph.py", *FLAGS).returncode == 0


ONE_LOUD_CASE = """
import torch
class Normed(torch.nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        return hidden / (hidden * hidden).mean(-1, keepdim=True).sqrt()
def build():
    cases = list(torch.randn(9, 4, 32))
    cases[LOUD] *= 2000
    return Normed(32, 32), cases
"""


@pytest.mark.slow
@pytest.mark.sweep("held out")
@pytest.mark.parametrize("loud", [0, 1], ids=["held out", "searched"])
def test_qualify_keeps_in_fp32_what_overflows_on_any_one_input(loud):
    Path("model.py").write_text(ONE_LOUD_CASE.replace("LOUD", str(loud)))
    assert run_make("qualify", "MODEL=model.py:build", "VARIANT=fp16").returncode == 0
    (report,) = Path("results").glob("*/qualify.json")
    fp16 = read_report(report)["variants"][1]
    assert fp16["verdict"] == "pass" and fp16["recipe"].endswith("nodes in fp32")
