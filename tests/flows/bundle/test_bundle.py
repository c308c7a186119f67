import errno
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from edgeproof.storage.files import HashedFile, sha256_file
from flows.bundle.evidence import read_evidence
from flows.bundle.folder import Manifest, write_bundle
from support.graphs import random_values, table_graph, table_reference
from support.heads import CPU
from support.reports import rewrite
from support.steps import last_line, read_report, run_script


def rows(count=4, **last):
    row = {"snr_db": 55.0, "top1_match": True, "finite": True}
    made = [{**row, "index": index} for index in range(count)]
    return [*made[:-1], {**made[-1], **last}]


def flip_a_byte(path):
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 2] ^= 1
    Path(path).write_bytes(content)


def test_the_five_flags_give_the_bundle_that_the_graph_stage_loads(lab):
    result = run_script("bundle_head.py", *lab.flags(), "--checkpoint-revision", "448e61")

    assert result.returncode == 0
    manifest = read_report("bundle/manifest.json")
    names = ["graph.onnx", "inputs.npz", "validation_report.json"]
    assert list(manifest) == ["schema_version", "component", "files", "metadata"]
    assert manifest["component"] == "spark_x2_5_1_7b_output_head_amd_npu"
    assert manifest["files"] == {name: sha256_file(lab.folder / name) for name in names}
    assert json.loads(result.stdout) == {"bundle": "bundle", "files": manifest["files"]}
    assert sorted(lab.contents()) == sorted([*names, "manifest.json"])
    metadata = manifest["metadata"]
    assert (metadata["checkpoint_revision"], metadata["precision"][:5]) == ("448e61", "A16W8")
    assert metadata["layout"] == "[1,1,32] pre-final-norm input -> [1,700] logits"
    with np.load("bundle/inputs.npz") as inputs:
        assert list(inputs) == ["x"]
        rows = np.load(lab.activations)["x"]
        assert (inputs["x"].shape, inputs["x"].dtype) == (rows[0].shape, rows.dtype)
        assert not np.isin(inputs["x"], rows).any()
    assert run_script("verify_bundle.py", "bundle", "--run").returncode == 0


def test_the_same_inputs_give_the_same_bytes(lab):
    lab.bundle()
    first = lab.contents()
    lab.folder = Path("other place")
    lab.bundle()
    assert lab.contents() == first


def test_a_cpu_report_gives_no_npu_bundle(lab):
    refused = run_script("bundle_head.py", *lab.flags(lab.ours), "--checkpoint-revision", "a")
    assert (refused.returncode, refused.stdout) == (1, "") and "vitisai" in last_line(refused)
    for name, code in (("head_AMD-NPU", 1), ("head_AMDNPU", 1), ("two_inputs", 0)):
        assert lab.bundle(lab.ours, "cpu", component=name).exit_code == code
    shutil.rmtree(lab.folder)

    report = read_report(lab.ours)
    del report["edgeproof"]
    strict_json.write(lab.users, report)
    assert lab.bundle().exit_code == 1
    assert not lab.folder.exists()


def test_a_cpu_bundle_says_so_in_its_name_its_manifest_and_the_summary(lab):
    result = run_script("bundle_head.py", *lab.flags(lab.ours), "--cpu-if-no-npu")

    assert result.returncode == 0 and "CPU only; no NPU placement" in result.stderr
    manifest = read_report("bundle/manifest.json")
    assert manifest["component"] == "model_output_head_cpu_only"
    assert "CPU only; no NPU placement" in manifest["metadata"]["validation"]
    assert "8 rows, held out" in manifest["metadata"]["validation"]
    assert manifest["metadata"]["checkpoint_revision"].startswith("sha256:")


def test_a_users_fallback_report_is_no_cpu_bundle_either(lab):
    lab.write_users_report(npu_node_events=0)
    assert run_script("bundle_head.py", *lab.flags(), "--cpu-if-no-npu").returncode == 1


@pytest.mark.parametrize(
    ("changes", "code", "said"),
    [
        pytest.param({"npu_node_events": 0}, 1, "npu_node_events", id="no_npu_events"),
        pytest.param({"session_providers": [CPU]}, 1, "vitisai", id="no-provider"),
        pytest.param({"npu_node_events": 3}, 1, "npu_node_events", id="three-events"),
        pytest.param({"cpu_node_events": 4000}, 1, "npu_node_share", id="small_share"),
        pytest.param({"npu_rows": []}, 1, "rows 0", id="no_rows"),
        pytest.param({"composite_with_norm": "false"}, 2, "true or false", id="text_for_a_flag"),
        pytest.param({"npu_rows": rows(top1_match="false")}, 2, "npu_rows[3]", id="text-row"),
        pytest.param({"npu_node_events": True}, 2, "whole number", id="text-count"),
        pytest.param({"status": "failed"}, 1, "report_says_failed", id="says_failed"),
        pytest.param({"passed": False}, 1, "report_says_failed", id="failed-flag"),
        pytest.param({"error": "compiler died"}, 1, "compiler died", id="failed-error"),
        pytest.param({"npu_rows": rows(1)}, 1, "rows 1", id="one_row"),
        pytest.param({"npu_rows": rows(3)}, 1, "rows 3", id="rows-three"),
        pytest.param({"npu_rows": rows(1) * 4}, 1, "distinct_rows", id="rows-repeated"),
        pytest.param({"npu_rows": rows(9)}, 1, "rows_in_activations", id="rows-invented"),
        pytest.param({"npu_rows": rows(snr_db=40)}, 1, "row 3", id="at_the_limit"),
        pytest.param({"npu_rows": rows(snr_db=None)}, 1, "row 3", id="null-snr"),
        pytest.param({"npu_rows": rows(finite=False)}, 1, "nonfinite_rows", id="not-finite"),
        pytest.param({"npu_rows": rows(top1_match=False, top1_gap=0.01)}, 1, "top1", id="top1"),
        pytest.param({"composite_with_norm": False}, 1, "composite_with_norm", id="no-norm"),
        pytest.param({"composite_with_norm": None}, 1, "composite_with_norm", id="no-layout"),
    ],
)
def test_a_refusal_names_the_gate_and_leaves_the_last_good_bundle(lab, changes, code, said):
    assert lab.bundle().exit_code == 0
    before = lab.contents()
    lab.write_users_report(**changes)

    step = lab.bundle()

    assert step.exit_code == code and said in step.message
    assert lab.contents() == before


@pytest.mark.parametrize(
    ("corrupt", "code", "said"),
    [
        pytest.param(lambda lab: flip_a_byte(lab.graph), 1, "graph_is_the", id="graph"),
        pytest.param(
            lambda lab: flip_a_byte(lab.activations), 1, "activations_are", id="activations"
        ),
        pytest.param(lambda lab: lab.activations.write_bytes(b"PK"), 1, "activat", id="cut"),
        pytest.param(
            lambda lab: lab.users.write_text('{"npu_ro'), 2, "not valid JSON", id="cut_report"
        ),
        pytest.param(lambda lab: lab.users.write_text("[]"), 2, "no validation", id="other"),
        pytest.param(
            lambda lab: lab.users.write_text(lab.users.read_text().replace("55.5", "NaN", 1)),
            2,
            "not a finite number",
            id="nan",
        ),
    ],
)
def test_a_file_that_is_not_what_was_validated_is_refused(lab, corrupt, code, said):
    corrupt(lab)
    step = lab.bundle()
    assert step.exit_code == code and said in step.message
    assert not lab.folder.exists()


@pytest.mark.parametrize(
    ("edit", "code"),
    [
        pytest.param(lambda r: r["npu_rows"][0].update(top1_match=False, top1_gap=0.09), 0),
        pytest.param(lambda r: r["npu_rows"][0].update(top1_match=False, top1_gap=0.1), 1),
        pytest.param(lambda r: r["npu_rows"].pop(), 1, id="a_row_dropped"),
        pytest.param(lambda r: r["edgeproof"].update(verdict="incomplete"), 1, id="incomplete"),
        pytest.param(lambda r: r["edgeproof"]["checks"][0].update(observed=1), 1, id="failed-gate"),
        pytest.param(lambda r: r["edgeproof"]["checks"][0].update(comparison="about"), 1),
        pytest.param(lambda r: r["edgeproof"]["checks"].clear(), 1),
        pytest.param(lambda r: r["edgeproof"]["controls"][0].update(rejected=False), 1),
        pytest.param(lambda r: r["edgeproof"]["rows"].update(expected=9), 1),
        pytest.param(lambda r: r["edgeproof"].update(step="locate_fault"), 2),
    ],
)
def test_our_own_report_is_judged_again_and_only_its_near_ties_are_excused(lab, edit, code):
    report = read_report(lab.ours)
    edit(report)
    strict_json.write(lab.ours, report)
    assert lab.bundle(lab.ours, "cpu").exit_code == code


def test_naming_the_npu_as_a_cpu_reports_target_proves_nothing(lab):
    report = {**read_report(lab.ours), "npu_node_events": 8}
    report["edgeproof"]["placement"]["target"] = "vitisai"
    strict_json.write(lab.ours, report)
    assert "node_events_on_target 0" in lab.bundle(lab.ours).message


def test_the_manifests_text_comes_from_the_report(lab):
    lab.write_users_report(npu_rows=rows(6, snr_db=41.25), npu_node_events=6)
    lab.bundle(component="my_head")
    manifest = read_report("bundle/manifest.json")
    assert manifest["component"] == "my_head"
    for fact in ("6 NPU node events", "6 rows", "6 top-1 matches", "41.25 dB"):
        assert fact in manifest["metadata"]["validation"]


def test_the_revision_must_be_known_and_must_not_contradict_the_export(lab):
    assert "--checkpoint-revision" in lab.bundle(revision=None).message
    strict_json.write(lab.ours, {**read_report(lab.ours), "checkpoint_revision": "12fd25"})
    assert lab.bundle(lab.ours, "cpu", revision="448e61").exit_code == 2
    assert lab.bundle(lab.ours, "cpu", revision="12FD").exit_code == 0


@pytest.mark.parametrize("script", ["check_graph.py", "probe_placement.py"])
def test_external_weights_are_bundled_and_held_to_their_hash(lab, script):
    table = random_values(3, 40)
    lab.graph = table_graph("any/model.onnx", external=True, y=table)
    lab.activations = table_reference("reference.npz", y=table)
    files = ["--graph", lab.graph, "--reference", lab.activations, "--report", lab.ours]
    assert run_script(script, *files, "--provider", "cpu").returncode == 0
    assert lab.bundle(lab.ours, "cpu").exit_code == 0
    assert read_report("bundle/manifest.json")["component"] == "model_graph_cpu_only"

    flip_a_byte("any/model.onnx.data")
    assert "model.onnx.data" in lab.bundle(lab.ours, "cpu").message

    shutil.rmtree("any")
    lab.folder = lab.folder.rename("elsewhere")
    assert lab.verify(run=True).exit_code == 0


def test_a_checks_report_must_bear_out_its_pass_and_its_gates_are_stated(lab):
    table = random_values(3, 40)
    lab.graph = table_graph("model.onnx", y=table * np.float32(1.001))
    lab.activations = table_reference("reference.npz", y=table)
    files = ["--graph", lab.graph, "--reference", lab.activations, "--report", lab.ours]
    loose = "--min-row-snr-db=50", "--max-relative-error=0.01"
    assert run_script("check_graph.py", *files, *loose).returncode == 0
    assert lab.bundle(lab.ours, "cpu").exit_code == 0
    stated = read_report("bundle/manifest.json")["metadata"]["validation"]
    assert stated.endswith("fp32 gates, but min_row_snr_db 50.0, max_relative_error 0.01")

    for top, block, gate in (
        ({"passed": False}, {}, "report_says_failed"),
        ({"cases": [{"passed": False}] * 3}, {}, "report_says_failed"),
        ({"cases": []}, {}, "cases"),
        ({}, {"controls": []}, "no control"),
    ):
        edited = rewrite(lab.ours, "edited.json", top, **block)
        step = lab.bundle(edited, "cpu")
        assert step.exit_code == 1 and gate in step.message


def test_a_report_with_no_hash_for_the_weight_file_cannot_vouch_for_it(lab):
    onnx.save(onnx.load(lab.graph), lab.graph, save_as_external_data=True, location="head.data")
    lab.write_users_report()
    step = lab.bundle()
    assert step.exit_code == 1 and "head.data" in step.message


@pytest.mark.parametrize("name", ["inputs.npz", "Manifest.json"])
def test_a_weight_file_cannot_take_the_place_of_a_bundles_own(lab, name):
    with pytest.raises(StepError, match="a bundle has its own"):
        write_bundle(lab.folder, {name: HashedFile.of(lab.graph)}, "head", {}, {"x": np.ones(1)})


def test_an_empty_folder_is_used_and_a_file_is_left_alone(lab):
    lab.folder.mkdir()
    assert lab.bundle().exit_code == 0
    lab.folder = lab.ours
    assert "is not a bundle" in lab.bundle().message


def test_an_older_bundle_is_replaced_whole(lab):
    lab.bundle()
    manifest = read_report("bundle/manifest.json")
    Path("bundle/old.data").write_bytes(b"old")
    manifest["files"]["old.data"] = sha256_file(Path("bundle/old.data"))
    strict_json.write(Path("bundle/manifest.json"), manifest)

    assert lab.bundle().exit_code == 0
    assert "old.data" not in lab.contents()


@pytest.mark.parametrize("bundled", [False, True])
def test_a_folder_with_other_files_is_never_wiped(lab, bundled):
    lab.bundle() if bundled else lab.folder.mkdir()
    Path("bundle/thesis.txt").write_text("mine")
    before = lab.contents()

    step = lab.bundle()

    assert step.exit_code == 2 and "left as it is" in step.message
    assert lab.contents() == before


def test_a_full_disk_leaves_the_old_bundle_valid_and_nothing_half_written(lab, monkeypatch):
    lab.bundle()
    before = lab.contents(), sorted(Path().iterdir())

    def fill_the_disk(source, target):
        Path(target).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device", str(target))

    monkeypatch.setattr(shutil, "copyfile", fill_the_disk)
    step = lab.bundle(revision="newer")

    assert step.exit_code == 2 and "Free some space" in step.message
    assert (lab.contents(), sorted(Path().iterdir())) == before
    assert lab.verify().exit_code == 0


def test_a_graph_that_changes_while_it_is_copied_is_not_bundled(lab, monkeypatch):
    monkeypatch.setattr(shutil, "copyfile", lambda _, target: Path(target).write_bytes(b"other"))
    assert "changed while" in lab.bundle().message
    assert not lab.folder.exists()


def test_the_recorded_pass_qualifies_and_names_the_recorded_bundles_graph(public_data):
    report, listing = (
        public_data(f"data/npu/{n}.json") for n in ("report_pass", "bundle_manifest")
    )
    evidence = read_evidence(strict_json.read(report), report)
    manifest = Manifest.parse(strict_json.read(listing), listing)

    assert all(check.passed for check in evidence.checks)
    snrs = [round(row["snr_db"], 2) for row in evidence.head_rows]
    assert (evidence.target, len(snrs), min(snrs), max(snrs)) == ("vitisai", 4, 55.43, 56.81)
    assert len(manifest.files) == 3 and evidence.graph_sha256.startswith("e2ae9c3f")
    assert evidence.graph_check(manifest.files["graph.onnx"]).passed


def test_the_recorded_silent_fallback_is_refused_for_its_placement(lab, public_data):
    step = lab.bundle(public_data("data/npu/report_silent_fallback.json"))

    assert step.exit_code == 1 and step.message.startswith("npu_node_events 0")
    snr = next(check for check in step.checks if check.name == "worst_row_snr_db")
    assert snr.passed and round(snr.observed, 2) == 54.07 and "32 ran on the CPU" in step.message
