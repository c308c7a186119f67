"""The script, its exit codes and its refusals."""

import json
from pathlib import Path

import numpy as np
import pytest

from flows.locate.search import fewest_repairs
from support.faulty import Transformer, plant_in_a_matmul, record
from support.graphs import table_graph
from support.steps import last_line, read_report, run_make, run_script

KNOWN_CASES = [
    "fp16_norm_overflow", "harmless_noise_upstream", "transposed_weight", "two_causes",
    "weight_scale",
]  # fmt: skip


def locate(graph="model.onnx", baseline="baseline.onnx", reference="reference.npz"):
    files = "--graph", graph, "--baseline", baseline, "--reference", reference
    result = run_script("locate_fault.py", *files, "--report", "locate.json")
    return result, read_report("locate.json")


@pytest.fixture
def planted():
    record(Transformer().save("baseline.onnx"))
    return plant_in_a_matmul("baseline.onnx", "model.onnx", seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", KNOWN_CASES)
def test_known_cases(public_data, name):
    case = public_data(f"cases/locate/{name}")
    result, report = locate(case / "model.onnx", case / "baseline.onnx", case / "reference.npz")
    assert result.returncode == 0
    expected = json.loads((case / "expect.json").read_bytes())["culprits"]
    assert sorted(report["culprits"]) == sorted(expected)


def test_make_locate_proves_the_blame_on_every_case_and_leaves_no_copies(planted):
    files = "GRAPH=model.onnx", "BASELINE=baseline.onnx", "REFERENCE=reference.npz"
    result = run_make("locate", *files)
    assert result.returncode == 0 and f"CULPRIT  {planted}" in result.stderr
    report = read_report("results/model/locate.json")
    assert report["culprits"] == [planted]
    assert report["edgeproof"]["rows"]["done"] == 3
    assert [control["rejected"] for control in report["edgeproof"]["controls"]] == [True]
    assert not list(Path("cache").iterdir())


def test_a_sound_graph_has_no_culprit(planted):
    result, report = locate(Transformer(norm="spelled").save("model.onnx"))
    assert (result.returncode, report["culprits"]) == (0, [])


def test_a_baseline_that_fails_is_refused(planted):
    result, report = locate("baseline.onnx", "model.onnx")
    assert (result.returncode, report["culprits"]) == (2, [])
    assert "the baseline model.onnx itself fails" in last_line(result)


def test_a_fault_in_a_long_stretch_without_partners_is_not_pinned_down(planted):
    graph, last = Transformer(), "/pool/Gather"
    for number in range(20):
        graph.insert_after(last, f"stray{number}", "Sin")
        last = f"/stray{number}/Sin"
    result, report = locate(graph.save("model.onnx"))
    assert (result.returncode, report["culprits"]) == (1, [])
    assert "not pinned down" in last_line(result) and report["ranking"]


def cut_in_half(name):
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size // 2])


@pytest.mark.parametrize(
    ("corrupt", "said"),
    [
        pytest.param(lambda: cut_in_half("model.onnx"), "model.onnx is cut short", id="cut_graph"),
        pytest.param(
            lambda: cut_in_half("reference.npz"), "reference.npz is cut short", id="cut_reference"
        ),
        pytest.param(lambda: Path("baseline.onnx").unlink(), "does not exist", id="no_baseline"),
        pytest.param(
            lambda: table_graph("baseline.onnx", logits=np.ones((2, 3), np.float32)),
            "Give a baseline of the same model",
            id="another_model",
        ),
    ],
)
def test_bad_input_is_one_error_and_replaces_the_old_answer(planted, corrupt, said):
    Path("locate.json").write_text('{"culprits": ["old"]}')
    corrupt()
    result, report = locate()
    assert result.returncode == 2 and said in last_line(result)
    assert not report.get("culprits")


def test_an_onnx_graph_needs_its_model_or_a_reference(planted):
    result = run_script("locate_fault.py", "--graph", "model.onnx")
    assert result.returncode == 2 and "as --model" in last_line(result)


def test_the_search_keeps_only_needed_repairs_and_admits_defeat():
    names = list("abcdef")
    assert fewest_repairs(names, names, lambda repaired: repaired >= {"b", "e"}) == ["b", "e"]
    assert fewest_repairs(names, names, lambda repaired: False) is None

    def a_and_b_cancel(repaired):
        return repaired >= set("cde") and ("a" in repaired) == ("b" in repaired)

    assert fewest_repairs(names, names, a_and_b_cancel) == list("cde")


@pytest.mark.long
@pytest.mark.slow
def test_a_fault_in_a_random_matmul_of_distilbert_is_named_first():
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    assert run_script("export_classifier.py", "--model", model, "--root", ".").returncode == 0
    with np.load("validation/reference.npz") as arrays:  # the first case is one short sentence
        case = arrays.files[0].split("_")[0]
        np.savez("reference.npz", **{n: arrays[n] for n in arrays if n.startswith(f"{case}_")})
    named = 0
    for seed in range(20):
        planted = plant_in_a_matmul("onnx/model.onnx", "model.onnx", seed)
        named += locate(baseline="onnx/model.onnx")[1]["culprits"][:1] == [planted]
    assert named >= 19
