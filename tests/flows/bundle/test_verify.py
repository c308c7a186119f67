import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from edgeproof.storage import strict_json
from edgeproof.storage.files import sha256_file
from support.steps import command, read_report, run_script

MANIFEST = Path("bundle/manifest.json")
FILES = ["graph.onnx", "inputs.npz", "validation_report.json"]


@pytest.fixture(autouse=True)
def bundled(lab):
    assert lab.bundle(lab.ours, "cpu").exit_code == 0


def edit_json(path, edit):
    document = read_report(path)
    edit(document)
    strict_json.write(Path(path), document)


def list_again(name):
    """Make the manifest agree with a changed file, as a careless hand would."""
    edit_json(MANIFEST, lambda m: m["files"].update({name: sha256_file(Path("bundle", name))}))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("at", [0, 100, -1])
def test_one_changed_byte_fails_and_is_named(lab, name, at):
    content = bytearray((lab.folder / name).read_bytes())
    content[at] ^= 1
    (lab.folder / name).write_bytes(content)
    step = lab.verify()
    assert step.exit_code == 1 and name in step.message


def test_each_changed_missing_and_extra_file_is_named(lab):
    Path("bundle/graph.onnx").write_bytes(b"other")
    Path("bundle/inputs.npz").unlink()
    Path("bundle/deep").mkdir()
    Path("bundle/deep/stray.txt").touch()
    Path("bundle/link").symlink_to(Path.cwd())

    result = run_script("verify_bundle.py", "bundle")

    assert result.returncode == 1
    for said in ("(graph.onnx)", "(inputs.npz)", "(deep/stray.txt, link)"):
        assert said in result.stderr


def test_verifying_writes_nothing_even_from_inside_the_bundle(lab):
    before = lab.contents()
    assert run_script("verify_bundle.py", ".", "--run", cwd=lab.folder).returncode == 0
    assert lab.contents() == before


def test_verifying_needs_only_python():
    bare = [sys.executable, "-S", *command("verify_bundle.py", "bundle")[1:]]
    assert subprocess.run(bare).returncode == 0


@pytest.mark.parametrize(
    "name",
    ["../head.onnx", "/head.onnx", "a\\b", "C:x", "a/../../x", "", "a/", "manifest.json", "\x1b"],
)
def test_a_name_that_is_no_file_of_the_folder_is_refused(lab, name):
    edit_json(MANIFEST, lambda m: m["files"].update({name: sha256_file(lab.graph)}))
    assert lab.verify().exit_code == 2


@pytest.mark.parametrize("name", ["graph.onnx", "manifest.json"])
def test_a_link_out_of_the_folder_is_refused(lab, name):
    outside = (lab.folder / name).rename("outside").resolve()
    (lab.folder / name).symlink_to(outside)
    assert lab.verify().exit_code == 2


@pytest.mark.parametrize(
    ("edit", "code"),
    [
        (lambda m: m.update(extra=1), 2),
        (lambda m: m.update(schema_version=2), 2),
        (lambda m: m.update(schema_version=1), 0),
        (lambda m: m["files"].update(dict.fromkeys(map(str, range(9_990)), "0" * 64)), 1),
        (lambda m: m["files"].update(dict.fromkeys(map(str, range(10_000)), "0" * 64)), 2),
        (lambda m: m.update(files={}), 2),
        (lambda m: m["files"].update({"graph.onnx": "abc"}), 2),
        (lambda m: m["metadata"].update(graph_file="other.onnx"), 2),
        (lambda m: m["metadata"].update(graph_file="inputs.npz"), 1),
        (lambda m: m["metadata"].update(target="vitisai"), 1),
        (lambda m: m["metadata"].pop("target"), 1),
        (lambda m: m["metadata"].update(validation="ran on the NPU"), 1),
        (lambda m: m["metadata"].update(validation="NPU placement was measured"), 1),
        (lambda m: m["metadata"].update(calibration="on the NPU"), 1),
        (lambda m: m["metadata"]["claims"].update(npu_placement_measured=True), 1),
        (lambda m: m["metadata"]["claims"].update(lowest_snr_db=99.0), 1),
        (lambda m: m["metadata"].update(owner="the team"), 0),
        (lambda m: m.update(component="model_output_head_amd_npu"), 1),
    ],
)
def test_a_manifest_that_breaks_the_format_or_claims_too_much_is_refused(lab, edit, code):
    edit_json(MANIFEST, edit)
    assert lab.verify().exit_code == code


def test_a_manifest_with_no_claims_is_still_held_to_its_prose(lab):
    edit_json(MANIFEST, lambda m: m["metadata"].pop("claims"))
    assert lab.verify().exit_code == 0
    MANIFEST.write_text(MANIFEST.read_text().replace("no NPU placement", "NPU placement"))
    assert lab.verify().exit_code == 1


def test_a_subfolder_that_cannot_be_listed_may_hide_extra_files(lab, monkeypatch):
    (lab.folder / "closed").mkdir()

    def scandir(path, listing=os.scandir):  # permissions do not bind root
        if Path(path).name == "closed":
            raise PermissionError(13, "Permission denied", path)
        return listing(path)

    monkeypatch.setattr(os, "scandir", scandir)
    assert lab.verify().exit_code == 2


def test_matching_hashes_do_not_save_failing_evidence(lab):
    edit_json("bundle/validation_report.json", lambda r: r["npu_rows"][5].update(snr_db=39.9))
    list_again("validation_report.json")
    assert "worst_row_snr_db 39.9" in lab.verify().message


def test_matching_hashes_do_not_save_a_graph_that_was_not_validated(lab):
    Path("bundle/graph.onnx").write_bytes(b"other")
    list_again("graph.onnx")
    assert "graph_is_the_validated_one" in lab.verify().message


def test_a_bundle_with_no_evidence_fails(lab):
    Path("bundle/validation_report.json").unlink()
    edit_json(MANIFEST, lambda m: m["files"].pop("validation_report.json"))
    assert lab.verify().exit_code == 1


def test_a_bundle_from_a_users_own_script_verifies(lab):
    lab.bundle()
    names = {"graph_file": "graph.onnx", "example_inputs_file": "inputs.npz"}
    edit_json(MANIFEST, lambda m: m.update(metadata={**names, "validation": "four matches"}))
    assert lab.verify().exit_code == 0


def test_a_replay_compares_the_outputs_with_those_that_were_validated(lab):
    assert lab.verify(run=True).exit_code == 0
    np.savez("bundle/inputs.npz", x=np.load(lab.activations)["x"][1])
    list_again("inputs.npz")
    assert "replay_snr_db" in lab.verify(run=True).message
