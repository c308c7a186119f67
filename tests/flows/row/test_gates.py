import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.row_rig import HEAD, LAYERS, TABLE, Rig, write_graph
from support.steps import failed_checks, last_line, read_report, run_script, verdict

PART_KEYS = """what status part tflite tflite_bytes L threads ai_edge_litert cpu_options inputs
outputs started_at finished_at seconds_wall compile_seconds stopped_at_deadline rows runs_total
runs_this_part runs_skipped_longer_than_L ms_run_this_part is_fully_accelerated logger runtime_log
runtime_log_lines runtime_log_key_lines delegation memory_before_compile memory_after_compile
memory_end files_next_to_model_before files_next_to_model_after new_files_next_to_model tmpdir
tmpdir_before tmpdir_after"""
MERGED_KEYS = """what tflite tflite_bytes ai_edge_litert cpu_options parts runs rows all_finite
hidden_max_abs_vs_reference hidden_max_abs_vs_torch_check new_files_next_to_model compile_seconds
delegation is_fully_accelerated memory_after_compile"""


def test_a_sound_graph_passes_and_lists_the_row_that_is_too_long(rig):
    result = rig.check()
    assert result.returncode == 0
    assert "long/text 17" in result.stderr and last_line(result).startswith("pass")
    merged, part = read_report(rig.merged), read_report(rig.merged.with_stem("cpu_check_L16_part1"))
    assert merged["edgeproof"]["rows"] == {"expected": 10, "done": 10, "skipped": ["long/text 17"]}
    assert set(MERGED_KEYS.split()) <= merged.keys()
    assert [key for key in PART_KEYS.split() if part[key] is None] == []
    assert part["delegation"]["replacing"][0]["delegated"] == 9
    assert (rig.root / part["runtime_log"]).stat().st_size
    hidden = np.load(rig.root / json.loads(result.stdout)["hidden_dir"] / "e__text.npy")
    np.testing.assert_allclose(hidden, np.load(rig.npz("e"))["last_hidden"], atol=1e-5)


def test_a_slightly_wrong_weight_replaces_the_pass_and_is_located(rig):
    assert rig.check().returncode == 0
    write_graph(rig.graph, layers=LAYERS * np.array([1, 1.002])[:, None, None])
    result = rig.check()
    assert result.returncode == 1
    assert {"worst_token_snr_db", "excess"} <= set(failed_checks(rig.merged))
    assert read_report(rig.merged)["edgeproof"]["finding"] == "bug"
    assert "make locate GRAPH=row.tflite MODEL=model" in result.stderr

    found = run_script("locate_fault.py", "--report=found.json", "--model=model", cwd=rig.root)
    report = read_report(rig.root / "found.json")
    assert (found.returncode, report["culprits"]) == (0, ["layer 1"])
    assert f"record {report['record']}: at [{report['position']}, :]" in last_line(result)


def test_outputs_that_are_all_nan_fail(rig):
    write_graph(rig.graph, layers=LAYERS * np.nan)
    assert rig.check().returncode == 1
    assert "nonfinite_values" in failed_checks(rig.merged)
    assert read_report(rig.merged)["all_finite"] is False


def test_a_reference_of_another_shape_is_never_broadcast(rig):
    np.savez(rig.npz("c"), last_hidden=np.load(rig.npz("c"))["last_hidden"][:1])
    result = rig.check()
    assert result.returncode == 1
    assert "graph [4, 8], reference [1, 8]" in last_line(result)


def test_a_wrong_head_fails_the_probability_and_argmax_gates(rig):
    tensors = {"model.embed_tokens.weight": TABLE, "lm_head.weight": -HEAD}
    save_file(tensors, rig.root / "model/model.safetensors")
    assert rig.check().returncode == 1
    assert failed_checks(rig.merged) == [
        "probability_difference",
        "mean_probability_difference",
        "argmax_disagreements",
    ]


def test_answers_of_a_foreign_head_are_said_not_to_be_scored(rig):
    for name in ("ref/records_ref.json", "ref/records_ref_red.json"):
        rig.edit(name, lambda d: [r["questions"][0].pop("option_token_ids") for r in d["rows"]])
    result = rig.check()
    assert result.returncode == 0 and "head was not scored" in result.stderr


def test_a_node_outside_xnnpack_fails_although_the_numbers_hold(rig):
    write_graph(rig.graph, undelegated=True)
    assert rig.check().returncode == 1
    expected = ["fully_accelerated_on_xnnpack", "delegated_share", "partitions"]
    assert failed_checks(rig.merged) == expected


def test_looser_gates_need_a_file_with_the_smaller_weights(rig):
    assert rig.check("--precision=int8").returncode == 1
    assert failed_checks(rig.merged) == ["share_of_int8_weights"]


def test_a_red_arm_that_changes_nothing_fails_the_run(rig):
    rig.write("ref/records_ref_red.json", {"rows": [rig.record("red_e", rig.ids["e"])]})
    result = rig.check()
    assert result.returncode == 1 and "red arm red_e was not rejected" in last_line(result)


def test_a_red_arm_that_moves_no_probability_fails_the_run(rig):
    early_change = rig.record("red_e", [0, *rig.ids["e"][1:]])  # this decoder has no attention
    rig.write("ref/records_ref_red.json", {"rows": [early_change]})
    result = rig.check()
    assert result.returncode == 1 and "moves a probability by" in last_line(result)


def test_a_graph_that_ignores_the_rope_control_fails(tmp_path):
    result = Rig(tmp_path / "lab", rope=0.0).check()
    assert result.returncode == 1 and "sin_negated was not rejected" in last_line(result)


@pytest.mark.parametrize("leaky, flag, packs", [(0, "1", True), (1, "1", False), (0, "0", False)])
def test_records_share_a_row_only_if_the_probe_and_the_user_allow_it(tmp_path, leaky, flag, packs):
    rig = Rig(tmp_path / "lab", leaky=leaky)
    assert rig.check("--pack", flag).returncode == 0
    rows = read_report(rig.merged)["rows"]
    assert any(row["packed"] for row in rows) == packs
    assert sum(row["ms_run"] is not None for row in rows) >= 3


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def drop_last_row(document):
    document["n_runs"] = len(document["rows"]) - 1
    del document["rows"][-2]


LISTING = "ref/records_ref.json"
BAD_INPUTS = {
    "no_records": (
        lambda rig: rig.edit(LISTING, lambda d: d.update(rows=[], n_runs=0)),
        "is not listed",
    ),
    "nan": (lambda rig: np.savez(rig.npz("d"), last_hidden=[[np.nan]]), "reference itself"),
    "missing_arrays": (lambda rig: rig.npz("full").unlink(), "full__text.npz does not exist"),
    "unlisted_arrays": (
        lambda rig: rig.edit(LISTING, drop_last_row),
        "full__text.npz is not listed",
    ),
    "cut_graph": (lambda rig: cut(rig.graph), "row.tflite is cut short"),
    "cut_arrays": (lambda rig: cut(rig.npz("c")), "c__text.npz is cut short"),
    "repeated_id": (
        lambda rig: rig.edit(LISTING, lambda d: d["rows"][1].update(id="A")),
        "occurs twice",
    ),
    "unfinished": (lambda rig: rig.edit(LISTING, lambda d: d.update(complete=False)), "complete"),
    "other_tokens": (lambda rig: shutil.copy(rig.npz("c"), rig.npz("d")), "of other tokens"),
    "cut_weights": (lambda rig: cut(rig.root / "model/model.safetensors"), "cut short"),
    "no_base": (lambda rig: rig.write("fixtures/red_arms.json", {"arms": []}), "gives no base"),
}


@pytest.mark.slow
@pytest.mark.parametrize("corrupt, reason", BAD_INPUTS.values(), ids=BAD_INPUTS)
def test_bad_input_is_refused_each_time_and_displaces_the_pass(rig, corrupt, reason):
    assert rig.check().returncode == 0
    corrupt(rig)
    for _ in range(2):
        result = rig.check()
        assert result.returncode == 2 and reason in last_line(result)
    assert verdict(rig.merged) == "error"


def test_merge_and_score_reach_the_same_verdict_as_the_check(rig):
    hidden = json.loads(rig.check().stdout)["hidden_dir"]
    score = "score_row.py", "--root", rig.root, "--tag", "t", "--hidden-dir"
    assert run_script("merge_parts.py", "--root", rig.root).returncode == 0
    assert run_script(*score, hidden).returncode == 0
    checks = read_report(rig.root / "results/score_t.json")["edgeproof"]["checks"]
    assert checks == read_report(rig.merged)["edgeproof"]["checks"]

    write_graph(rig.graph, layers=LAYERS * 2)
    assert run_script("merge_parts.py", "--root", rig.root).returncode == 1
    assert run_script(*score, hidden).returncode == 1


def test_hidden_states_from_elsewhere_are_judged_on_their_numbers_alone(rig):
    folder = shutil.copytree(rig.root / json.loads(rig.check().stdout)["hidden_dir"], "phone")
    score = "score_row.py", "--root", rig.root, "--model", rig.root / "model", "--tag=t"
    score += "--length=16", f"--hidden-dir=../{folder}"
    assert "Only numbers were judged" in run_script(*score).stderr
    assert verdict(rig.root / "results/score_t.json") == "pass"
    np.save("phone/c__text.npy", np.load("phone/c__text.npy") * 1.001)
    assert run_script(*score).returncode == 1


def test_a_graph_and_reference_made_elsewhere_pass_until_the_rope_is_off(public_data, tmp_path):
    root = shutil.copytree(public_data("data/litert/tiny_row"), tmp_path / "copy")
    for path in (root, *root.rglob("*")):
        path.chmod(0o755)
    command = (
        "check_row.py",
        "--tflite=row_L32_fp32.tflite",
        "--root",
        root,
        "--model",
        root / "model",
    )
    assert run_script(*command).returncode == 0
    config = root / "model/config.json"
    config.write_text(config.read_text().replace("10000.0", "10100.0"))
    assert run_script(*command).returncode == 1
