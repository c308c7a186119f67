"""A reference, a bundle and the page speak of the model as it is now, and ship nothing private."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from edgeproof import record_reference
from edgeproof.running import example
from edgeproof.storage.folders import Origin
from flows.bundle import private
from flows.page.runs import read_runs
from support.bundles import readme_answer
from support.graphs import random_values, save_graph, table_graph, table_reference, value
from support.own_models import FIRST, MODEL, check, write_graph, write_model
from support.steps import last_line, make_command, read_report, run_make, run_script

TABLE = random_values(4, 8)
GIVEN = "GRAPH=g.onnx", "REFERENCE=r.npz"
BUNDLE = Path("results/g/bundle")


@pytest.fixture
def bundled():
    table_graph("g.onnx", y=TABLE)
    table_reference("r.npz", y=TABLE)
    result = run_make("bundle", *GIVEN)
    assert (result.returncode, result.stdout) == (0, "")
    assert last_line(result).startswith(f"pass: bundle: {BUNDLE} is written")


@pytest.mark.parametrize("target", ["check", "bundle"])
def test_a_bundle_that_a_later_run_disproves_moves_aside(bundled, target):
    table_reference("r.npz", y=TABLE * 1.1)
    assert run_make(target, *GIVEN).returncode
    assert not BUNDLE.exists() and run_make("verify", "GRAPH=g.onnx").returncode
    assert not run_make("verify", "BUNDLE=results/g/earlier/1/bundle").returncode


def test_a_refusal_or_a_stricter_gate_disproves_no_bundle(bundled):
    assert run_make("bundle", "GRAPH=g.onnx", "REFERENCE=absent.npz").returncode
    table_reference("r.npz", y=TABLE * (1 + 2e-7))
    assert run_make("check", *GIVEN, "ARGS=--min-row-snr-db=200").returncode
    assert BUNDLE.exists()


@pytest.mark.slow
def test_two_runs_of_make_bundle_at_once_both_pass(bundled):
    runs = [subprocess.Popen(make_command("bundle", *GIVEN)) for _ in range(3)]
    assert [run.wait() for run in runs] == [0] * 3


def test_no_bundle_verifies_against_a_model_that_does_not_exist(bundled):
    result = run_script("verify_bundle.py", BUNDLE, "--model=absent.py:build")
    assert result.returncode == 2 and "absent.py" in last_line(result)


PRIVATE = {
    "patient": np.array([[123456789, 987654321, 555000111]]),
    "account": np.full(3, 4485275742308327),
    "salary": np.float32([[51234.5, 87654.25]]),
    "fever": np.float32([38.5]),
    "year": np.float32([1987, 1990, 2003]),
}


def test_an_example_and_its_ranges_hold_no_value_of_the_users():
    own = np.concatenate([values.ravel() for values in PRIVATE.values()])
    for feed, told in example.attempts([PRIVATE]):
        ends = [entry[end] for entry in told["inputs"].values() for end in ("low", "high")]
        assert not np.isin([*ends, *np.concatenate([x.ravel() for x in feed.values()])], own).any()
        assert private.public_example(told) == told


def test_an_example_keeps_masks_lengths_and_indices_valid():
    feed = {"ids": np.array([[101, 30000, 0]]), "mask": np.array([[1, 1, 0]]), "n": np.array([3])}
    made_up, _ = next(example.attempts([feed]))
    assert made_up["mask"].all() and made_up["n"] == 3 and 0 <= made_up["ids"].max() <= 30000


def test_the_exact_ranges_of_a_stored_report_do_not_ship():
    exact = {"shape": [2], "dtype": "int64", "low": 123456.0, "high": 987654.0, "whole": True}
    shipped = private.public_example({"inputs": {"x": exact}, "outputs": {"y": {}}})
    assert shipped == {"inputs": {"x": exact | {"low": 0, "high": 524287}}, "outputs": {}}


@pytest.mark.slow
@pytest.mark.parametrize("changed", ["layers.py", "setting.txt", "the environment"])
def test_a_reference_is_recorded_again_whatever_its_model_depends_on(changed, monkeypatch):
    Path("layers.py").write_text("scale = 1")
    Path("setting.txt").write_text("1")
    above = "import os, layers\nread = float(open('setting.txt').read())"
    write_model("x @ first * layers.scale * read * float(os.getenv('GAIN', 1))", above=above)
    write_graph([("MatMul", ["x", "first"], "y")])
    assert check()[1]["verdict"] == "pass"
    if changed == "the environment":
        monkeypatch.setenv("GAIN", "2")
    else:
        Path(changed).write_text(Path(changed).read_text().replace("1", "2"))
    assert check()[1]["finding"] == "bug"


@pytest.mark.slow
def test_a_changed_model_outdates_its_page_its_reference_and_its_bundles():
    Path("layers.py").write_text("scale = 1")
    write_model("x @ first * layers.scale", above="import layers")
    assert not run_make("qualify", "MODEL=model.py:build", "VARIANT=fp16").returncode
    own = Path("results/model/qualify_onnx")
    assert not run_script("verify_bundle.py", own / "bundle_fp16", MODEL).returncode
    metadata = read_report(own / "bundle_fp16/manifest.json")["metadata"]
    assert metadata["runtime"]["name"] == "onnxruntime" and metadata["runtime"]["version"]

    Path("layers.py").write_text("scale = 2")
    assert "pass" not in {run.state for run in read_runs(Path("results"))}
    result = run_script("verify_bundle.py", own / "bundle_fp16", MODEL)
    assert result.returncode == 1 and "gives other outputs" in last_line(result)
    stored = f"--graph={own}/model_fp32.onnx", f"--reference={own}/reference.npz"
    assert "as it is now" in last_line(run_script("check_graph.py", *stored, MODEL))
    assert not run_make("qualify", "MODEL=model.py:build", "VARIANT=fp32").returncode
    assert [path.name for path in own.glob("bundle_*/")] == ["bundle_fp32"]


@pytest.mark.slow
def test_each_runtime_keeps_its_table_and_a_mistyped_recipe_costs_none():
    write_model("x @ first")
    words = "qualify", "MODEL=model.py:build", "VARIANT=fp32"
    assert run_make(*words, "INT8_RECIPE=smoth").returncode and not run_make("report").returncode
    assert not run_make(*words).returncode
    assert "Did you mean smooth" in run_make(*words, "INT8_RECIPE=smoth").stderr
    assert not run_make(*words, "RUNTIME=litert").returncode
    for name, runtime in (("qualify", "litert"), ("qualify_onnx", "onnx")):
        (variant,) = read_report(f"results/model/{name}.json")["variants"]
        assert Path("results/model", variant["bundle"]).parent.name == f"qualify_{runtime}"
        assert runtime in Path(f"results/model/{name}.md").read_text()


@pytest.mark.parametrize("name", ["run-2026-01-31T08:00", ".hidden", "x" * 150])
def test_a_folder_that_we_name_is_one_that_name_accepts(name):
    origin = Origin.of_model(name, Path())
    assert origin.folder(Path(), origin.folder(Path()).name).is_dir()


@pytest.mark.slow
def test_a_bundle_scores_only_the_samples_that_chose_nothing_and_names_its_recipe():
    ends = [value("x", "f4", ["n", 16])], [value("logits", "f4")]
    save_graph("g.onnx", [helper.make_node("MatMul", ["x", "w"], ["logits"])], *ends, {"w": FIRST})
    cases = {f"c{n}_x": x for n, x in enumerate(random_values(9, 50, 16))}
    np.savez("r.npz", **cases, **{f"{name[:-1]}logits": x @ FIRST for name, x in cases.items()})
    assert not run_make("quantize", *GIVEN, "MAX_DROP=10", "INT8_RECIPE=static").returncode
    Path("results/g/g_int8.onnx").rename("renamed.onnx")
    words = "GRAPH=renamed.onnx", "REFERENCE=r.npz", "PRECISION=int8", "MAX_DROP=10"
    assert not run_make("bundle", *words).returncode
    metadata = read_report("results/renamed/bundle/manifest.json")["metadata"]
    assert "300 held-out samples" in metadata["validation"]
    assert (metadata["recipe"], metadata["float_layers"]) == ("static", [])


@pytest.mark.slow
def test_the_code_of_a_bundle_quantizes_inputs_and_dequantizes_outputs():
    import litert_torch
    import torch
    from ai_edge_quantizer import quantizer, recipe

    torch.manual_seed(0)
    model, cases = torch.nn.Linear(16, 8).eval(), torch.randn(8, 4, 16)
    litert_torch.convert(model, (cases[0],)).export("float.tflite")
    tool = quantizer.Quantizer("float.tflite", recipe.static_wi8_ai8())
    seen = {"serving_default": [{"args_0": 2 * case.numpy()} for case in cases]}
    tool.quantize(tool.calibrate(seen)).export_model("g.tflite")
    record_reference(model, list(cases), "r.npz", meanings={"output_0": "values"})
    assert not run_make(
        "bundle", "GRAPH=g.tflite", "REFERENCE=r.npz", "PRECISION=int8", "ARGS=--min-row-snr-db=15"
    ).returncode

    (described,) = read_report(BUNDLE / "manifest.json")["metadata"]["inputs"]
    assert described["dtype"] == "int8" and described["scale"] > 0 and "zero_point" in described
    assert not run_make("verify", "GRAPH=g.tflite", "ARGS=--run").returncode
    np.savez(BUNDLE / "inputs.npz", args_0=cases[0].numpy())
    assert np.allclose(readme_answer(BUNDLE)["output_0"], model(cases[0]).detach(), atol=0.1)


@pytest.mark.slow
def test_a_reference_of_the_users_own_is_refused_beside_a_model_that_gives_other_outputs():
    write_model("x @ first")
    write_graph([("MatMul", ["x", "first"], "y")])
    x = random_values(4, 16)
    np.savez("r.npz", a_x=x, a_y=x @ FIRST)
    assert check("--reference=r.npz")[0].returncode == 0
    write_model("-3 * x @ first")
    result, _ = check("--reference=r.npz")
    assert result.returncode == 2 and "other values in y" in last_line(result)


@pytest.mark.slow
def test_a_model_that_now_treats_padding_otherwise_is_not_the_bundled_one():
    cases = "zip(torch.randn(6, 4, 16), (torch.rand(6, 4, 16) > 0.3).float())"
    write_model("(x * mask) @ first", "x, mask", cases)
    write_graph([("Mul", ["x", "mask"], "h"), ("MatMul", ["h", "first"], "y")], ["x", "mask"])
    given = "GRAPH=g.onnx", "MODEL=model.py:build"
    assert run_make("bundle", *given).returncode == run_make("verify", *given).returncode == 0
    write_model("(x * mask) @ first / mask.mean()", "x, mask", cases)
    assert "gives other outputs" in run_make("verify", *given).stderr
