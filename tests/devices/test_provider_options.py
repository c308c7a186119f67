"""Options, devices and caches of providers, with OpenVINO's build and WebGPU as real ones."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from edgeproof import flags
from edgeproof.backends.onnx import provider_log
from edgeproof.backends.onnx.profiles import placement_checks
from edgeproof.backends.onnx.providers import with_own_cache
from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import BACKENDS, read_graph
from edgeproof.check.reporting import conclude
from edgeproof.check.result import CheckResult
from edgeproof.errors import StepError
from edgeproof.running.identity import runtime_identity
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from support import judging
from support.graphs import random_values
from support.networks import SECOND, network, network_reference
from support.openvino import openvino_python, run_there
from support.ssh_host import ssh_lab
from support.steps import last_line, read_report, run_make, run_script
from support.webgpu import webgpu_env

FILES = "--graph=net.onnx", "--reference=reference.npz", "--report=r.json"
MADE = "GRAPH=net.onnx", "REFERENCE=reference.npz"
OPENVINO = "--provider=openvino", "--provider-option=precision=ACCURACY"


@pytest.fixture(autouse=True)
def graph(own_working_folder):
    network_reference("reference.npz")
    return network("net.onnx")


def block(path="r.json"):
    return read_report(path)["edgeproof"]


def test_a_value_may_hold_spaces():
    given = flags.pairs(r" target=X1  xclbin=C:\Program Files\a b.xclbin ep.a=1")
    assert given == [("target", "X1"), ("xclbin", r"C:\Program Files\a b.xclbin"), ("ep.a", "1")]


def test_session_options_are_in_the_key_and_the_report():
    given = {"graph_optimization_level": "basic", "session.disable_prepacking": "1"}
    assert run_script("check_graph.py", *FILES).returncode == 0
    words = " ".join(map("=".join, given.items()))
    assert run_make("check", *MADE, f"SESSION_OPTIONS={words}").returncode == 0
    with_them = block("results/net/check_fp32.json")
    assert with_them["key"] != block()["key"] and with_them["placement"]["session_options"] == given


@pytest.mark.parametrize(
    "flag, said",
    [("--session-option=optimise=0", "no session option"), ("--provider-option=a=1", "is the CPU")],
)
def test_an_option_that_would_be_ignored_is_refused(flag, said):
    result = run_script("check_graph.py", *FILES, flag)
    assert result.returncode == 2 and said in last_line(result)


def test_a_file_that_an_option_names_is_part_of_the_identity():
    options, found = RunOptions(1, "vitisai", provider_options={"config_file": "c.json"}), []
    for content in ("{}", "[]"):
        Path("c.json").write_text(content)
        found.append(runtime_identity(BACKENDS["onnx"], options))
    assert found[0] != found[1]


@pytest.mark.parametrize(
    "provider, given",
    [
        ("vitisai", {}),
        ("vitisai", {"cache_dir": "kept"}),
        ("tensorrt", {"trt_engine_cache_enable": "1"}),
        ("coreml", {"ModelCacheDirectory": "kept"}),
        ("openvino", {"cache_dir": "kept"}),
    ],
)
def test_two_graphs_never_share_a_providers_cache(provider, given, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    first, second = (with_own_cache(provider, given, digest.__str__) for digest in "ab")
    folders = [key for key in first if Path(first[key]).is_dir()]
    assert folders and all(first[key] != second[key] for key in folders)
    assert provider != "vitisai" or first["cache_key"] != second["cache_key"]
    with pytest.raises(StepError, match="another graph's weights"):
        with_own_cache("vitisai", {"cache_key": "mine"}, str)


@pytest.mark.parametrize(
    "log, failed",
    [
        ("No. of Operators :   CPU     8    NPU  2356 VITIS_EP_CPU    13", []),
        ("No. of Operators : VAIML   124", []),
        ("No. of Operators :   CPU   713 VITIS_EP_CPU  1664", ["npu_share_of_provider"]),
        ("No. of Subgraphs :   NPU     2 Actually running on NPU      0", ["subgraphs_on_npu"]),
        ("Falling back to OV CPU for execution", ["provider_fell_back"]),
    ],
)
def test_a_providers_own_cpu_nodes_are_no_placement(log, failed):
    busy = {"events": 1, "fused_events": 1, "multiply_adds": 0, "weights": 0, "microseconds": 9}
    busy |= {"wait_microseconds": 0, "operators": {}, "heavy_nodes": {}}
    said = provider_log.parse_log(f"I stat.cpp:193] [Vitis AI EP] {log}\r\n")
    profile = {"runs": 1, "weights": 9, "providers": {"vitisai": busy}, "provider_log": said}
    assert said and [c.name for c in placement_checks(profile, "vitisai") if not c.passed] == failed


@pytest.mark.parametrize(
    "target, error, finding, said",
    [
        ("cuda", 3e-4, "other_precision", "use_tf32=0"),
        ("vitisai", 2.4e-3, "other_precision", "PRECISION=bf16"),
        ("cuda", 0.1, "bug", "A bug"),
        ("cpu", 3e-4, "bug", "A bug"),
    ],
)
def test_an_error_of_a_providers_own_arithmetic_is_named_and_still_fails(
    target, error, finding, said
):
    expected = [random_values(8, 32)]
    found = judging.judged(expected, [judging.rounded(expected[0], error, 0)], noise=1e-7)
    judge = judging.judge_of(expected, expected)
    with Step("check", None) as step:
        step.checks.append(Check("ran", True, "==", True))
        conclude(step, CheckResult(None, judge, found, target))
    assert (step.verdict, step.finding) == ("fail", finding) and said in step.conclusion


@pytest.mark.slow
def test_openvino_names_its_device_its_build_and_its_options_through_a_host(tmp_path_factory):
    setup = f"export PATH='{openvino_python().parent}':$PATH; cat"
    with ssh_lab(tmp_path_factory.mktemp("lab")) as lab:
        host = "NPU_HOST=mac", "NPU_PYTHON=python", f"SSH_CONFIG={lab.config}"
        asked = *MADE, *host, "PROVIDER=openvino", "PROVIDER_OPTIONS=precision=ACCURACY"
        assert "no Python answered" in run_make("bundle", *asked, "NPU_SETUP=false").stderr
        assert run_make("bundle", *asked, f"NPU_SETUP={setup}").returncode == 0
    claims = read_report("results/net/bundle/manifest.json")["metadata"]["claims"]
    assert (claims["device"], claims["provider_options"]) == ("CPU", {"precision": "ACCURACY"})
    packages = block("results/net/bundle/validation_report.json")["env"]["packages"]
    assert packages["onnxruntime-openvino"] == "1.24.1" and packages["numpy"] == "1.26.4"
    assert run_there("verify_bundle.py", "results/net/bundle", "--run", *OPENVINO).returncode == 0
    assert run_script("verify_bundle.py", "results/net/bundle", *OPENVINO).returncode == 2


@pytest.mark.slow
def test_openvino_in_bf16_passes_only_under_that_claim_and_a_missing_device_is_an_error():
    missing = run_there("check_graph.py", *FILES, "--provider=openvino", "--device-type=NPU")
    assert missing.returncode == 2 and "did not start" in last_line(missing)
    if "amx_bf16" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("OpenVINO computes in bf16 only on a processor that has it")
    config = json.dumps({"CPU": {"INFERENCE_PRECISION_HINT": "bf16"}})
    coarse = *FILES, "--provider=openvino", f"--provider-option=load_config={config}"
    assert run_there("check_graph.py", *coarse).returncode == 1
    assert block()["finding"] == "other_precision" and "precision=ACCURACY" in block()["conclusion"]
    assert run_there("check_graph.py", *coarse, "--precision=bf16").returncode == 0


def compile_for_openvino(**weights):
    for stale in Path().glob("compiled*"):
        stale.unlink()
    network("net.onnx", **weights)
    code = """import onnxruntime as ort
settings = ort.SessionOptions()
for key, value in dict(enable="1", embed_mode="0", file_path="compiled.onnx").items():
    settings.add_session_config_entry("ep.context_" + key, value)
provider = "OpenVINOExecutionProvider", {"precision": "ACCURACY"}
ort.InferenceSession("net.onnx", settings, [provider])"""
    subprocess.run([openvino_python(), "-c", code], check=True)


@pytest.mark.slow
def test_a_compiled_graphs_file_is_hashed_probed_and_bundled(monkeypatch):
    compile_for_openvino()
    # The wheel cannot load what it compiled for the CPU, so the source stands in for that.
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import functools, onnxruntime as ort\n"
        "load = functools.partial(ort.InferenceSession, 'net.onnx')\n"
        "ort.InferenceSession = lambda _, *rest, **named: load(*rest, **named)"
    )
    monkeypatch.setenv("PYTHONPATH", "site")
    files = "--graph=compiled.onnx", *FILES[1:], *OPENVINO
    assert run_there("probe_placement.py", *files).returncode == 0
    packing = "--validation-report=r.json", "--activations=reference.npz", "--output-dir=bundle"
    assert run_script("bundle_head.py", files[0], *packing, OPENVINO[0]).returncode == 0
    assert "compiled_OpenVINOExecutionProvider.bin" in read_report("bundle/manifest.json")["files"]
    assert run_there("verify_bundle.py", "bundle", *OPENVINO).returncode == 0
    assert "needs that PROVIDER" in last_line(run_script("verify_bundle.py", "bundle", "--run"))

    assert run_there("check_graph.py", *files).returncode == 0
    compile_for_openvino(second=1.1 * SECOND)
    assert run_there("check_graph.py", *files).returncode == 1


def test_a_compiled_graph_names_its_file():
    model = onnx.load("net.onnx")
    context = {"embed_mode": 0, "ep_cache_context": "net.bin", "domain": "com.microsoft"}
    model.graph.node.append(onnx.helper.make_node("EPContext", ["x"], ["z"], **context))
    onnx.save(model, "net.onnx")
    with pytest.raises(StepError, match="net.bin does not exist"):
        read_graph(Path("net.onnx"))
    Path("net.bin").write_bytes(np.zeros(4).tobytes())
    assert read_graph(Path("net.onnx")).external_files == (Path("net.bin"),)


@pytest.mark.slow
def test_an_older_onnxruntime_profiles_a_node_with_a_quote_in_its_name():
    model = onnx.load("net.onnx")
    for number, node in enumerate(model.graph.node):
        node.name = f'layer "{number}" \\ a\tb'
    onnx.save(model, "net.onnx")
    assert run_there("probe_placement.py", *FILES, "--provider=cpu").returncode == 0
    assert any(
        '"' in node
        for node in block()["placement"]["providers"]["CPUExecutionProvider"]["heavy_nodes"]
    )


@pytest.mark.slow
def test_webgpu_takes_its_options_on_a_cluster_too():
    asked = *FILES, "--provider=webgpu", "--cluster=local:1"
    good = run_script(
        "check_graph.py", *asked, "--provider-option=preferredLayout=NCHW", env=webgpu_env()
    )
    assert good.returncode == 0 and block()["placement"]["device"]
    bad = run_script(
        "check_graph.py", *asked, "--provider-option=preferredLayout=no", env=webgpu_env()
    )
    assert bad.returncode == 2
