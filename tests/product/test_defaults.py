"""Under default settings, no pass is wrong, no work is lost and no data of the user's ships."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from edgeproof import command, record_reference
from edgeproof.command import targets
from edgeproof.storage.folders import Origin
from support.graphs import random_values, save_graph, table_graph, table_reference, value
from support.steps import REPO, last_line, read_report, run_make, run_script, verdict

TABLE = random_values(4, 8)


@pytest.fixture(autouse=True)
def graphs(own_working_folder):
    table_graph("good/model.onnx", y=TABLE)
    table_graph("bad/model.onnx", y=-TABLE)
    table_reference("ref.npz", y=TABLE)


def check(folder, *more):
    return run_make("check", f"GRAPH={folder}/model.onnx", "REFERENCE=ref.npz", *more)


@pytest.mark.slow
def test_a_pass_does_not_erase_the_failure_of_a_namesake():
    assert check("bad").returncode and not check("good").returncode
    assert sorted(map(verdict, Path("results").glob("*/check_fp32.json"))) == ["fail", "pass"]
    assert verdict("results/model/check_fp32.json") == "fail"
    assert not check("good", "NAME=mine").returncode
    assert verdict("results/mine/check_fp32.json") == "pass"
    assert check("bad", "NAME=mine").returncode
    assert verdict("results/mine/check_fp32.json") == "pass"


def test_hub_ids_that_end_alike_have_a_folder_each():
    first, second = (Origin.of_model(f"{owner}/bert", Path()) for owner in "ab")
    folders = [origin.folder(Path()) for origin in (first, second, first)]
    assert folders[0] == folders[2] == Path("results/bert") != folders[1]


def test_verify_compares_the_graph_that_it_is_given():
    assert not run_make("bundle", "GRAPH=good/model.onnx", "REFERENCE=ref.npz").returncode
    assert not run_make("verify", "GRAPH=good/model.onnx").returncode
    table_graph("good/model.onnx", y=-TABLE)
    assert last_line(run_script("verify_bundle.py", "--graph=good/model.onnx")).startswith("fail")


def test_a_bundle_holds_no_value_or_name_of_the_users():
    weight, x = random_values(8, 8), random_values(3, 8, seed=1)
    ends = [value("x", "f4", [3, 8])], [value("y", "f4", [3, 8])]
    save_graph("g.onnx", [helper.make_node("MatMul", ["x", "w"], ["y"])], *ends, {"w": weight})
    np.savez("patient files.npz", secret_x=x, secret_y=x @ weight)
    assert not run_make("bundle", "GRAPH=g.onnx", "REFERENCE=patient files.npz").returncode
    bundle = Path("results/g/bundle")
    shipped = b"".join(path.read_bytes() for path in bundle.rglob("*.*"))
    assert b"secret" not in shipped and b"patient" not in shipped
    assert not np.isin(np.load(bundle / "inputs.npz")["x"], x).any()
    assert "secret" in Path("results/g/validation.json").read_text("utf-8")
    assert read_report(bundle / "manifest.json")["metadata"]["source"]["weights_sha256"]
    assert not run_script("verify_bundle.py", bundle, "--run").returncode


def test_a_variable_that_is_not_read_is_refused_with_the_nearest():
    refused = check("good", "PROVIDR=cuda")
    assert refused.returncode and "PROVIDER" in refused.stderr and not Path("results").exists()
    Path("local.mk").write_text("MINE = 1\n")
    assert not check("good", "MINE=2", "THREADS=1", "NPU_PYTHON=python").returncode


def test_a_file_name_is_never_run():
    run_make("check", "GRAPH=$(shell touch ran).onnx", "REFERENCE=ref.npz")
    assert not Path("ran").exists()


def test_clean_deletes_only_what_we_wrote():
    check("good")
    mine = [Path("logs/training.log"), Path("cache/datasets/a.bin")]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    assert not run_make("clean").returncode
    left = [
        path for name in ("logs", "cache") for path in Path(name).rglob("[!.]*") if path.is_file()
    ]
    assert left == mine


@pytest.mark.parametrize(("precision", "size"), [("fp32", 1e-5), ("fp16", 1e-3)])
def test_a_small_row_must_be_right_too(precision, size):
    right = random_values(4, 8, 32).astype(np.float16 if precision == "fp16" else np.float32)
    right[:, 3] *= size
    wrong = right.copy()
    wrong[:, 3] *= -1
    table_graph("good/model.onnx", y=right)
    table_graph("bad/model.onnx", y=wrong)
    table_reference("ref.npz", y=right)
    codes = [check(folder, f"PRECISION={precision}").returncode for folder in ("good", "bad")]
    assert codes == [0, 2]


def edgeproof(*words):
    """With no Make on the path."""
    code = "from edgeproof.command import main; raise SystemExit(main())"
    env = {"PYTHONPATH": str(REPO / "lib"), "PATH": ""}
    return subprocess.run(
        [sys.executable, "-c", code, *words], env=env, capture_output=True, text=True
    )


def test_the_command_needs_no_make_and_exits_with_the_verdict():
    graphs = ["--graph", "good/model.onnx"], ["GRAPH=bad/model.onnx"], ["--graph=absent.onnx"]
    assert [edgeproof("check", *g, "REFERENCE=ref.npz").returncode for g in graphs] == [0, 1, 2]
    assert edgeproof("--version").stdout.startswith("edgeproof ")
    assert "--reference" in edgeproof("check", "--help").stdout
    assert "check" in edgeproof("chek").stderr


@pytest.mark.parametrize("target", ["check", "qualify", "verify", "locate", "report"])
def test_the_command_gives_a_script_what_the_makefile_does(target):
    variables = {name: f"x{n}" for n, name in enumerate(targets.read_by(target))}
    Path("echo").write_text(
        f"#!{sys.executable}\nimport json, sys\njson.dump(sys.argv, open('argv', 'w'))\n"
    )
    Path("echo").chmod(0o755)
    run_make(target, "PYTHON=./echo", *(f"{name}={x}" for name, x in variables.items()))
    words = read_report("argv")
    assert sorted(words[2:]) == sorted(command.script_flags(target, variables))


@pytest.mark.slow
def test_no_script_crashes_on_its_defaults():
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": os.path.abspath("hub")}
    scripts = sorted({path.name for path in REPO.glob("scripts/*.py")} - {"setup_venv.py"})
    said = {script: run_script(script, env=offline).stderr for script in scripts}
    assert "SmolLM2" in said["record_decode.py"]  # and run_script refuses any traceback


def test_a_budget_that_no_output_can_be_scored_for_is_refused():
    refused = check("good", "MAX_DROP=100", "ARGS=--meaning=y=intermediate")
    assert "no output has a score" in refused.stderr and refused.returncode


def test_a_users_reference_cannot_take_the_budget_away():
    import torch

    ends = ([value(name, "f4", [3, 8])] for name in "xy")
    save_graph("g.onnx", [helper.make_node("Relu", ["x"], ["y"])], *ends)
    cases, names = list(torch.tensor(random_values(2, 3, 8))), {"input_names": ["x"]}
    names |= {"output_names": ["y"], "meanings": {"y": "intermediate"}}
    record_reference(torch.nn.ReLU(), cases, "own.npz", **names)
    refused = run_make("check", "GRAPH=g.onnx", "REFERENCE=own.npz", "MAX_DROP=100")
    assert "no output has a score" in refused.stderr and refused.returncode
