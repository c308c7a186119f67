import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from edgeproof.storage import strict_json
from edgeproof.storage.files import sha256_file
from flows.presets.encoder.export import pictures
from support.steps import REPO, failed_checks, last_line, read_report, run_make, run_script

FILES = ["--output", "out/encoder.onnx", "--fixtures", "out/fixtures.npz", "--report", "out/r.json"]
SOURCE = Path("vllm_omni/diffusion/models/internvla_a1")


def test_the_fixtures_are_the_ramp_and_the_pattern():
    made = pictures((6, 3, 256, 256))
    assert (made["ramp"].flat[0], made["ramp"].flat[-1]) == (-1, 1)
    assert (np.diff(made["ramp"].ravel()) > 0).all()
    expected = np.zeros((6, 3, 256, 256), np.float32)
    expected[:, 0, 64:192, 64:192], expected[:, 1, 32:96, 32:96] = 0.75, -0.5
    assert np.array_equal(made["pattern"], expected)
    assert pictures((1, 1, 8, 8))["pattern"].any()


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["--encoder", "CI8x8.jit"], "pickled"),
        (["--encoder", "encoder.safetensors"], "must hold"),
        (["--encoder", "CI8x8.safetensors", "--source", "."], "has no Cosmos source"),
        (["--encoder", ".", "--source", "."], "--source goes with"),
        (["--encoder", "./no such folder"], "neither a folder nor a hub id"),
    ],
    ids=["pickle", "compression", "source", "needless source", "folder"],
)
def test_bad_input_replaces_the_report_with_a_failed_one(arguments, told):
    for name in ("encoder.safetensors", "CI8x8.safetensors"):
        Path(name).touch()
    Path("out").mkdir()
    Path("out/r.json").write_text('{"status": "passed"}')

    result = run_script("export_encoder.py", *arguments, *FILES)
    report = read_report("out/r.json")
    assert result.returncode == 2 and told in last_line(result)
    assert report["status"] == json.loads(result.stdout)["status"] == "failed"
    assert told in report["error"] and report["traceback"]


def export_here(monkeypatch, *arguments):
    import export_encoder

    monkeypatch.setattr(sys, "argv", ["", *map(str, arguments), *FILES])
    return export_encoder.main()


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    import torch
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 32, "intermediate_size": 32, "image_size": 32, "patch_size": 8}
    torch.manual_seed(0)
    model = ViTForImageClassification(
        ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    )
    model.save_pretrained(folder := tmp_path_factory.mktemp("vit"))
    return folder


@pytest.mark.slow
def test_a_vision_model_passes_and_is_exported_again_only_if_need_be(
    vision_model, monkeypatch, capfd
):
    assert export_here(monkeypatch, "--encoder", vision_model) == 0
    assert read_report("out/r.json")["output_shape"] == [1, 17, 32]
    assert export_here(monkeypatch, "--encoder", vision_model) == 0
    Path("out/encoder.onnx.data").unlink()
    assert export_here(monkeypatch, "--encoder", vision_model) == 0
    assert capfd.readouterr().err.count("reusing") == 1


@pytest.mark.slow
@pytest.mark.parametrize("factor", [-1, 1.0002], ids=["f2", "slight"])
def test_a_model_that_changes_while_it_is_exported_fails(vision_model, monkeypatch, factor):
    import torch
    from transformers import ViTModel

    sound = ViTModel.forward

    def forward(self, pixels):
        return sound(self, pixels)[0] * (factor if torch.onnx.is_in_onnx_export() else 1)

    monkeypatch.setattr(ViTModel, "forward", forward)
    assert export_here(monkeypatch, "--encoder", vision_model) == 1
    report = read_report("out/r.json")
    assert report["status"] == "failed" and "relative_l2_ramp" in failed_checks("out/r.json")
    assert report["cpu_parity"]["ramp"]["relative_l2"] == pytest.approx(abs(factor - 1), rel=0.01)


@pytest.fixture(scope="module")
def cosmos(tmp_path_factory):
    """A folder with vllm-omni installed in it, and a checkpoint of seeded weights."""
    import runpy

    import torch
    from safetensors.torch import save_file

    folder = tmp_path_factory.mktemp("cosmos")
    install = ["pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
    subprocess.run([sys.executable, "-m", *install, "vllm-omni==0.30.0"], check=True)
    build = runpy.run_path(folder / SOURCE / "cosmos_ci_torch.py")["build_cosmos_ci_torch_model"]
    torch.manual_seed(0)
    save_file(build(8).encoder_module().state_dict(), folder / "CI8x8.safetensors")
    return folder


@pytest.mark.slow
def test_cosmos_exports_with_four_flags_where_vllm_omni_is_installed(cosmos):
    checkpoint = cosmos / "CI8x8.safetensors"
    env = {"PYTHONPATH": str(cosmos)}
    assert run_script("export_encoder.py", "--encoder", checkpoint, *FILES, env=env).returncode == 0

    report = read_report("out/r.json")
    assert (report["input_shape"], report["output_shape"]) == ([6, 3, 256, 256], [6, 16, 32, 32])
    assert (report["status"], report["opset"], report["input_dtype"]) == ("passed", 21, "float32")
    assert report["encoder_sha256"] == sha256_file(checkpoint)
    names = "model_cosmos.py", "cosmos_ci_torch.py"
    assert report["source_sha256"] == {name: sha256_file(cosmos / SOURCE / name) for name in names}
    (weights,) = report["artifact"]["external_data"]
    assert weights["sha256"] == sha256_file(Path("out", weights["path"]))
    assert set(np.load("out/fixtures.npz")) == {
        f"{name}_{part}" for name in ("ramp", "pattern") for part in ("pixels", "reference")
    }
    graph = Path("out/encoder.onnx").read_bytes()
    assert not any(str(path).encode() in graph for path in (cosmos, REPO, sys.prefix, Path.cwd()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("missing", "lacks 1, such as quant_conv.bias"),
        ("extra", "has no use for 1, such as stray"),
        ("shape", "size mismatch for quant_conv.bias"),
        ("cut", "does not load"),
    ],
)
def test_a_cosmos_checkpoint_with_wrong_keys_is_refused(cosmos, monkeypatch, fault, told):
    from safetensors.numpy import load_file, save

    weights = load_file(cosmos / "CI8x8.safetensors")
    if fault == "missing":
        del weights["quant_conv.bias"]
    elif fault != "cut":
        weights["stray" if fault == "extra" else "quant_conv.bias"] = np.zeros(3, np.float32)
    Path("CI8x8.safetensors").write_bytes(save(weights)[: 10_000 if fault == "cut" else None])

    assert export_here(monkeypatch, "--encoder", "CI8x8.safetensors", "--source", cosmos) == 2
    assert told in read_report("out/r.json")["error"]
    assert not Path("out/encoder.onnx").exists()


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.usefixtures("default_runs")
def test_the_default_encoder_passes():
    assert run_make("encoder-check").returncode == 0
    assert read_report("results/resnet-50/encoder_report.json")["output_shape"] == [1, 2048, 7, 7]


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.usefixtures("default_runs")
def test_our_report_has_every_key_of_a_recorded_one(public_data):
    recorded = strict_json.read(public_data("data/npu/cosmos_export_report.json"))
    assert (recorded["status"], len(recorded["node_op_types"])) == ("passed", 22)
    assert run_make("encoder-check").returncode == 0
    ours = read_report("results/resnet-50/encoder_report.json")
    assert recorded.keys() <= ours.keys()
    for key in ("cpu_parity", "artifact", "fixtures"):
        assert recorded[key].keys() == ours[key].keys()
