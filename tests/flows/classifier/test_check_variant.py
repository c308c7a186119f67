"""A folder made elsewhere: its graph looks up the logits of each row by the row's first token."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from edgeproof.storage.files import sha256_file
from support.graphs import random_values, save_graph, value
from support.steps import command, failed_checks, last_line, read_report, run_script, verdict

LOGITS = random_values(6, 2) * 2
LOGITS[5] = 0.52, 0.5
ROWS = {"one": [0], "two": [1, 2], "last": [3, 4, 5]}
INDEX, REFERENCE = Path("validation/reference.json"), Path("validation/reference.npz")


def write_graph(logits, name="model.onnx", output="logits"):
    nodes = [
        helper.make_node("Mul", ["input_ids", "attention_mask"], ["tokens"]),
        helper.make_node("Gather", ["tokens", "first"], ["row"], axis=1),
        helper.make_node("Gather", ["table", "row"], [output]),
    ]
    inputs = [
        value(name, np.int64, ["batch", "length"]) for name in ("input_ids", "attention_mask")
    ]
    weights = {"table": logits, "first": np.int64(0)}
    save_graph(Path("onnx", name), nodes, inputs, [value(output, logits.dtype)], weights)


def write_folder(logits=LOGITS, stored=ROWS, listed=ROWS):
    write_graph(logits)
    INDEX.parent.mkdir(exist_ok=True)
    arrays = {}
    for case in stored:
        tokens = np.array([[row, (row + 1) % 6] for row in ROWS[case]])
        arrays[f"{case}_input_ids"], arrays[f"{case}_attention_mask"] = tokens, np.ones_like(tokens)
        arrays[f"{case}_logits"] = logits[ROWS[case]]
    np.savez(REFERENCE, **arrays)
    Path("validation/fixtures.json").write_text("[]")
    index = {
        "cases": [{"id": case, "shape": [len(ROWS[case]), 2]} for case in listed],
        "reference_npz_sha256": sha256_file(REFERENCE),
        "fixtures_sha256": sha256_file(Path("validation/fixtures.json")),
    }
    INDEX.write_text(json.dumps(index))


def check(variant="fp32", *flags):
    return run_script("check_variant.py", variant, "--threads=1", *flags)


def changed(row, values):
    logits = LOGITS.copy()
    logits[row] = values
    return logits


def test_a_sound_folder_passes_with_the_keys_that_users_read(tmp_path):
    write_folder()
    (tmp_path / "away").mkdir()
    assert run_script("check_variant.py", "fp32", "--root", tmp_path, cwd="away").returncode == 0

    report = read_report("validation/fp32.json")
    expected = {
        "passed": True,
        "max_absolute_probability_difference": 0,
        "argmax_disagreements": 0,
        "samples": 6,
        "acceptance_probability_tolerance": 0.0001,
        "variant": "fp32",
        "model": "onnx/model.onnx",
        "model_sha256": sha256_file(Path("onnx/model.onnx")),
        "reference_npz_sha256": sha256_file(REFERENCE),
        "fixtures_sha256": sha256_file(Path("validation/fixtures.json")),
        "provider": "CPUExecutionProvider",
        "threads": 4,
    }
    assert {key: report[key] for key in expected} == expected
    assert report["limitations"] and report["onnxruntime"][0].isdigit() and report["load_seconds"]
    assert set(report["platform"]) == {"os", "version", "machine"}
    assert report["cases"][1].pop("single_run_seconds") > 0
    assert report["cases"][1] == {
        "id": "two",
        "shape": [2, 2],
        "samples": 2,
        "argmax_agreements": 2,
        "max_absolute_logit_difference": 0,
        "max_absolute_probability_difference": 0,
    }


def test_it_needs_only_numpy_and_onnxruntime(tmp_path):
    write_folder()
    write_graph(LOGITS, output="scores")
    absent = ["torch", "onnx", "transformers", "psutil", "tqdm", "huggingface_hub", "ml_dtypes"]
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    )
    env = {"PYTHONPATH": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", "import onnx"], env=env).returncode == 1
    assert run_script("check_variant.py", "fp32", env=env).returncode == 0
    for script in ("export_classifier", "quantize_graph", "export_encoder"):
        assert subprocess.run(command(f"{script}.py", "--help"), env=env).returncode == 0


@pytest.mark.parametrize(
    ("variant", "name", "shift", "code"),
    [
        ("fp32", "model.onnx", 0.001, 1),
        ("fp16", "model_fp16.onnx", 0.001, 0),
        ("fp16", "model_fp16.onnx", 0.06, 1),
        ("int8", "model_int8.onnx", 0.06, 0),
        ("int8", "model_int8.onnx", 0.25, 1),
    ],
)
def test_each_variant_has_its_own_tolerance(variant, name, shift, code):
    write_folder()
    write_graph(changed(5, [0.52 + shift, 0.5]), name)
    assert check(variant).returncode == code
    assert ("probability_difference" in failed_checks(f"validation/{variant}.json")) == bool(code)


def test_a_flip_within_the_tolerance_fails_and_is_not_sent_to_locate():
    write_folder()
    write_graph(changed(5, [0.5, 0.52]), "model_int8.onnx")
    result = check("int8")

    report = read_report("validation/int8.json")
    assert (result.returncode, report["passed"], report["argmax_disagreements"]) == (1, False, 1)
    assert failed_checks("validation/int8.json") == ["argmax_disagreements"]
    assert "case last" in last_line(result)
    assert report["edgeproof"]["finding"] == "too_coarse" and "make locate" not in result.stderr


@pytest.mark.parametrize(
    "logits",
    [changed(4, np.nan), LOGITS[:, None], LOGITS.astype(np.int32)],
    ids=["nan", "shape", "dtype"],
)
def test_logits_that_cannot_be_measured_give_no_flattering_figure(logits):
    write_folder()
    write_graph(logits)
    assert check().returncode == 1
    report = read_report("validation/fp32.json")
    assert report["max_absolute_probability_difference"] is report["argmax_disagreements"] is None


def test_a_one_logit_head_is_gated():
    write_folder(LOGITS[:, :1])
    write_graph(LOGITS[:, :1] * -50)
    assert check().returncode == 1


@pytest.mark.parametrize("name", ["reference.npz", "fixtures.json"])
def test_a_file_that_no_longer_matches_its_hash_replaces_the_pass(name):
    write_folder()
    assert check().returncode == 0
    with Path("validation", name).open("ab") as file:
        file.write(b" ")

    result = check()
    assert result.returncode == 1 and f"{name} no longer matches" in last_line(result)
    assert read_report("validation/fp32.json")["passed"] is False


@pytest.mark.parametrize(
    ("stored", "listed", "told"),
    [
        pytest.param(["one", "two"], ROWS, "reference.json: last", id="unlisted"),
        pytest.param(ROWS, ["one", "two"], "reference.npz: last", id="unrecorded"),
        pytest.param(ROWS, [], "lists no cases", id="no_cases"),
        pytest.param(ROWS, [*ROWS, "one"], "occurs twice", id="repeated_id"),
    ],
)
def test_the_list_and_the_arrays_must_hold_the_same_cases(stored, listed, told):
    write_folder(stored=stored, listed=listed)
    result = check()
    assert result.returncode == 2 and told in last_line(result)


def test_nan_in_the_reference_blames_the_reference():
    write_folder(changed(4, np.nan))
    result = check()
    assert result.returncode == 2 and "the reference itself" in last_line(result)


def test_a_missing_variant_lists_those_that_exist():
    write_folder()
    result = check("int8")
    assert result.returncode == 2 and "found: fp32" in last_line(result)


def test_a_deadline_is_no_pass_and_the_next_run_goes_on():
    write_folder()
    assert check("fp32", "--deadline-s=0").returncode == 3
    assert read_report("validation/fp32.json")["passed"] is False
    assert check().returncode == 0 and verdict("validation/fp32.json") == "pass"
