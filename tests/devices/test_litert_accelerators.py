"""LiteRT's GPU accelerator on software Vulkan, and its NPU on recorded logs."""

from pathlib import Path

import numpy as np
import pytest

from edgeproof.backends.litert.accelerator_options import on_accelerator
from edgeproof.backends.litert.delegation import accelerated_share, parse_log
from edgeproof.errors import StepError
from support.graphs import random_values
from support.row_rig import Tflite
from support.steps import failed_checks, read_report, run_make, run_script
from support.webgpu import webgpu_env

FILES = "--graph=net.tflite", "--reference=reference.npz", "--report=r.json"
REPLACING = (
    "Replacing {} out of {} node(s) with delegate ({}) node, yielding 1 partitions "
    "for subgraph {}\n"
)


def scaled(then=None):
    build, x = Tflite(), random_values(4, 20)
    given = build.tensor(x.shape)
    made = build.op("MUL", [given, build.constant([0.3])], build.tensor(x.shape))
    made = build.op(then, [made], build.tensor(x.shape)) if then else made
    build.save("net.tflite", {"x": given}, {"y": made})
    np.savez("reference.npz", x=x, y=np.float32(0.3) * x)


@pytest.mark.parametrize(
    "name, gpu, npu",
    [
        ("android_gpu_full", 1, 0),
        ("android_gpu_partial", 109 / 3673, 0),
        ("android_npu_full", 0, 1),
        ("linux_npu_falls_back_to_cpu", 0, 0),
        ("linux_cpu_verbose_off", 0, 0),
        ("macos_gpu_refused", 0, 0),
    ],
)
def test_recorded_logs(name, gpu, npu, public_data):
    found = parse_log(public_data(f"data/litert/logs/{name}.log").read_text())
    assert [accelerated_share(found, f"litert_{kind}") for kind in ("gpu", "npu")] == [gpu, npu]


def test_a_part_or_a_signature_that_stays_on_the_cpu_counts():
    compiled = "Partitioned subgraph<0>, selected 3 ops, from a total of 12 ops. resulted in 1\n"
    log = compiled + REPLACING.format(1, 1, "DispatchDelegate", 0)
    assert accelerated_share(parse_log(log), "litert_npu") == 0.25
    log = REPLACING.format(9, 9, "LITERT_METAL", 0) + REPLACING.format(
        7, 7, "TfLiteXNNPackDelegate", 1
    )
    assert accelerated_share(parse_log(log), "litert_gpu") == 0


def test_options_take_their_own_types():
    given = {"qualcomm.htp_performance_mode": "burst", "qualcomm.vtcm_size": "8"}
    own = on_accelerator("litert_npu", given).qualcomm_options
    assert (own.htp_performance_mode.name, own.vtcm_size) == ("BURST", 8)
    assert on_accelerator("litert_gpu", {"enforce_f32": "False"}).gpu_options.enforce_f32 is False
    for wrong in ({"enforce_f32": "maybe"}, {"use_tf32": "0"}):
        with pytest.raises(StepError, match=min(wrong)):
            on_accelerator("litert_gpu", wrong)


def test_a_silent_fallback_from_the_npu_fails():
    scaled()
    assert run_script("check_graph.py", *FILES, "--provider=npu").returncode == 1
    assert failed_checks("r.json") == ["node_share_on_target"]
    assert read_report("r.json")["edgeproof"]["placement"]["device"] is None


@pytest.mark.slow
def test_the_gpu_is_judged_at_its_precision_bundled_and_replayed():
    scaled()
    made, env = ("GRAPH=net.tflite", "REFERENCE=reference.npz", "PROVIDER=gpu"), webgpu_env()
    coarse = run_make("check", *made, env=env)
    assert coarse.returncode and "enforce_f32=1" in coarse.stderr
    assert run_make("check", *made, "PRECISION=fp16", env=env).returncode == 0

    exact = "PROVIDER_OPTIONS=enforce_f32=1"
    assert run_make("bundle", *made, exact, env=env).returncode == 0
    claims = read_report("results/net/bundle/manifest.json")["metadata"]["claims"]
    assert claims["target"] == "litert_gpu" and "llvmpipe" in claims["device"]
    assert run_make("verify", *made[::2], exact, env=env).returncode == 0
    assert "replay_snr_db" in run_make("verify", *made[::2], env=env).stderr.splitlines()[-2]
    assert run_make("verify", made[0], "PROVIDER=npu").returncode


@pytest.mark.slow
def test_weights_beside_a_tflite_are_hashed_and_bundled(public_data):
    for file in public_data("data/litert/external_buffer").iterdir():
        Path(file.name).write_bytes(file.read_bytes())
    made = "GRAPH=model.tflite", "REFERENCE=reference.npz"
    assert run_make("bundle", *made).returncode == 0
    assert "w.bin" in read_report("results/model/bundle/manifest.json")["files"]
    assert run_make("verify", made[0], "ARGS=--run").returncode == 0
    Path("w.bin").write_bytes(bytes(Path("w.bin").stat().st_size))
    assert run_make("check", *made).returncode
