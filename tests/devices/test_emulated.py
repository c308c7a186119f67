"""Arm under QEMU, and Qualcomm's NPU in its simulator."""

import os
import re
from pathlib import Path

import pytest

from edgeproof.backends.options import FOLDER_VARIABLE, emulator_folder
from edgeproof.backends.processors import device_of, is_simulated
from edgeproof.running import emulator
from support.steps import REPO, last_line, read_report, run_make, run_script

NET = """
import torch
from torch import nn


def build():
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3)
    return nn.Sequential(*layers), [torch.rand(1, 3, 12, 12) for _ in range(12)]
"""


@pytest.fixture
def arm(monkeypatch):
    """One emulator for every run of the tests."""
    monkeypatch.setenv(FOLDER_VARIABLE, str(folder := emulator_folder(REPO)))
    if cause := emulator.obstacle(folder):
        pytest.skip(cause)


def qualify(*words):
    Path("net.py").write_text(NET)
    assert run_make("qualify", "MODEL=net.py:build", "NAME=net", *words).returncode == 0
    last = read_report("results/net/qualify.json")["variants"][-1]
    assert last["latency_ms"] is None and last["peak_memory_bytes"] is None
    bundle = Path("results/net", last["bundle"])
    return read_report(bundle / "manifest.json"), read_report(bundle / "validation_report.json")


@pytest.mark.slow
def test_a_model_is_qualified_on_arm_with_no_word_on_time_or_memory(arm):
    manifest, report = qualify("EMULATE=cortex-a76", "VARIANT=int8")
    env = report["edgeproof"]["env"]
    assert (env["emulated"], env["cpu"]["machine"]) == ("cortex-a76", "aarch64")
    assert "ASIMDDP" in env["cpu"]["features"] and report["proof"]["proven"]
    assert manifest["metadata"]["claims"]["emulated"] == "cortex-a76"
    assert "emulated" in manifest["component"] and {c["seconds"] for c in report["cases"]} == {None}

    own = "results/net/qualify_onnx_cortex_a76"
    files = f"--graph={own}/net_fp32.onnx", f"--reference={own}/reference.npz"
    assert "Did you mean cortex-a76" in last_line(
        run_script("check_graph.py", *files, "--emulate=cortexa76")
    )
    assert run_script("check_graph.py", *files).returncode == 0
    reports = sorted(path.name for path in Path("results/net_fp32").glob("check_*.json"))
    assert reports == ["check_fp32.json", "check_fp32_cortexa76.json"]


def test_with_no_installer_one_line_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    assert re.search("Install micromamba|Linux x86-64 only", emulator.obstacle(Path("none")))


@pytest.mark.slow
def test_a_simulated_npu_is_never_called_an_npu():
    pytest.importorskip("onnxruntime_qnn")
    manifest, report = qualify("PROVIDER=qnn", "VARIANT=a16w8")
    claims, placement = manifest["metadata"]["claims"], report["edgeproof"]["placement"]
    assert (claims["simulated"], claims["npu_placement_measured"], claims["proven"]) == (
        "qnn",
        False,
        True,
    )
    assert "simulated" in placement["device"] and "NPU" not in manifest["metadata"]["validation"]
    assert manifest["metadata"]["operator_domains"] == ["ai.onnx"]
    assert "uint16" in report["graph"]["weights"]


@pytest.mark.parametrize(
    ("name", "options", "device"),
    [
        ("qnn", {}, "NPU"),
        ("qnn", {"backend_type": "gpu"}, "GPU"),
        ("qnn", {"backend_path": r"C:\htp\QnnCpu.dll"}, "CPU"),
        ("qnn", {"backend_type": "saver"}, None),
        ("litert_npu", {"intel_openvino.graph_backend": "CPU"}, "CPU"),
        ("litert_npu", {"qualcomm.backend": "GPU"}, "GPU"),
    ],
)
def test_a_backend_names_the_device(name, options, device):
    assert device_of(name, options) == device
    assert device == "NPU" or not is_simulated(name, options)
