import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest

from flows.hosts.ssh import quoted_python
from support.graphs import random_values, table_graph, table_reference
from support.row_rig import LAYERS, LENGTHS, Rig, write_graph
from support.ssh_host import bare_python, powershell_lab, ssh_lab, wait_until
from support.steps import command, last_line, read_report, run_make, run_script, verdict

pytestmark = pytest.mark.slow

AWKWARD = 'it\'s "a" $HOME %PATH% `é` [*]'
MERGED = Path("results/mac/cpu_check_L16.json")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with ssh_lab(tmp_path_factory.mktemp("lab")) as running:
        yield running


@pytest.fixture
def remote(lab, tmp_path_factory):
    """The flags of run_remote.py for a host folder that no other test has used."""
    folder = lab.home / tmp_path_factory.mktemp("host").name
    return "--ssh-config", lab.config, "--python", lab.python, "--dir", folder


def row_step(rig, remote, *more, host="mac"):
    return "run_remote.py", *remote, "--host", host, "--", "check_row.py", *rig.arguments, *more


def test_a_check_runs_on_the_host_and_a_second_sends_nothing(remote, tmp_path):
    rig = Rig(tmp_path)
    assert run_script(*row_step(rig, remote, "--deadline-s=0.001")).returncode == 3
    assert not MERGED.exists()
    second = run_script(*row_step(rig, remote))
    assert second.returncode == 0 and "sending 0 of" in second.stderr

    report = read_report(MERGED)
    assert (report["parts"], report["edgeproof"]["env"]["host"]) == (2, "mac")
    assert all((MERGED.parent / file["path"]).is_file() for file in report["edgeproof"]["inputs"])
    assert len(list(Path(report["hidden_dir"]).glob("*.npy"))) == 10
    assert Path("logs/mac/cpu_check_L16_part2.runtime.log").is_file()
    assert not rig.merged.exists() and not Path("cache/rows").exists()

    write_graph(rig.graph, layers=LAYERS * 1.01)
    third = run_script(*row_step(rig, remote))
    assert (third.returncode, verdict(MERGED)) == (1, "fail") and "sending 1 of" in third.stderr
    assert not MERGED.with_stem("cpu_check_L16_part2").exists()


def check_with_awkward_names(lab):
    folder = Path(AWKWARD)
    table = random_values(3, 5)
    table_graph(folder / f"{AWKWARD}.onnx", **{AWKWARD: table, "noise": table})
    table_reference(folder / "reference.npz", **{AWKWARD: table, "noise": -table})
    python = lab.home / "my é $venv's"
    python.symlink_to(lab.python.parents[1])
    result = run_make(
        "check",
        *(f"GRAPH={folder}/{AWKWARD}.onnx", f"REFERENCE={folder}/reference.npz"),
        *("MAC_HOST=mac", f"SSH_CONFIG={lab.config}", f"MAC_DIR={AWKWARD}"),
        *(f"MAC_PYTHON={python}/bin/python", "MAC_THREADS=1", "ARGS=--exclude noise"),
    )
    assert result.returncode == 0
    report = read_report(next(Path("results/mac").glob("*/check_fp32.json")))
    assert list(report["cases"][0]["outputs"]) == [AWKWARD]
    assert report["edgeproof"]["env"]["threads"] == 1
    assert len(list((lab.home / AWKWARD / "blobs").iterdir())) == 3


def test_awkward_names_arrive_intact(lab):
    check_with_awkward_names(lab)


def test_through_powershell_names_and_a_deadline_arrive_intact(tmp_path, tmp_path_factory):
    with powershell_lab(tmp_path_factory.mktemp("lab")) as lab:
        check_with_awkward_names(lab)
        flags = "--ssh-config", lab.config, "--python", lab.python
        assert run_script(*row_step(Rig(tmp_path), flags, "--deadline-s=0")).returncode == 3


def test_cmd_gets_the_interpreter_in_double_quotes():
    assert (
        quoted_python(r"C:\My Env\python.exe", "Windows_NT $ShellId") == r'"C:\My Env\python.exe"'
    )


def test_external_weights_travel_with_their_graph(remote):
    table_graph("graph/model.onnx", external=True, y=random_values(3, 5))
    table_reference("reference.npz", y=random_values(3, 5))
    step = (
        "check_graph.py",
        "--graph",
        "graph/model.onnx",
        "--reference=reference.npz",
        "--report=r.json",
    )
    assert run_script("run_remote.py", *remote, "--host=mac", "--", *step).returncode == 0


def test_a_script_declares_its_files_and_runs_nothing(tmp_path):
    step = "check_graph.py", "--graph=g.onnx", "--reference=r.npz", "--report=out/r.json"
    declared = json.loads(run_script(*step, "--signature=r.npz", "--list-files").stdout)
    assert (declared["reads"], declared["report"]) == (["g.onnx", "r.npz"], "out/r.json")
    assert not list(tmp_path.iterdir())


def test_a_bundle_outside_the_working_folder_is_verified_on_a_host(remote, tmp_path_factory):
    table_graph("model.onnx", y=random_values(3, 5))
    table_reference("reference.npz", y=random_values(3, 5))
    assert run_make("bundle", "GRAPH=model.onnx", "REFERENCE=reference.npz").returncode == 0
    bundle = shutil.move("results/model/bundle", tmp_path_factory.mktemp("elsewhere"))
    step = "verify_bundle.py", bundle, "--run"
    assert run_script("run_remote.py", *remote, "--host=mac", "--", *step).returncode == 0


@pytest.mark.parametrize(
    "host, reason", [("impostor", "Host key verification"), ("unplugged", "Connection refused")]
)
def test_a_host_that_fails_is_an_error_that_displaces_its_pass(remote, tmp_path, host, reason):
    old = Path(f"results/{host}/cpu_check_L16.json")
    old.parent.mkdir(parents=True)
    old.write_text('{"edgeproof": {"verdict": "pass"}}')
    result = run_script(*row_step(Rig(tmp_path), remote, host=host))
    assert result.returncode == 2 and reason in last_line(result)
    assert verdict(old) == "error"


def test_a_missing_runtime_is_named_before_anything_is_sent(remote, tmp_path):
    python = bare_python(tmp_path / "bare", ["numpy"])
    result = run_script(*row_step(Rig(tmp_path), (*remote, "--python", python)))
    assert result.returncode == 2 and "-m pip install ai-edge-litert" in last_line(result)
    assert not remote[-1].exists()


def test_a_step_that_dies_with_code_1_is_no_failed_graph(remote, tmp_path):
    python = bare_python(tmp_path / "bare", ["ai_edge_litert"])
    (next(python.parents[1].glob("lib/*/site-packages")) / "numpy.py").write_text("exit(1)")
    result = run_script(*row_step(Rig(tmp_path), (*remote, "--python", python)))
    assert result.returncode == 2 and "no verdict" in last_line(result)


def test_a_cut_upload_or_a_corrupted_copy_is_never_used(lab, remote, tmp_path):
    step = row_step(Rig(tmp_path), remote)
    lab.sftp_hook.write_text('dd bs=1 count=20000 2>/dev/null | "$1"')
    try:
        result = run_script(*step)
    finally:
        lab.sftp_hook.unlink()
    assert result.returncode == 2 and "upload was cut" in last_line(result)
    assert not list(remote[-1].glob("blobs/*"))
    assert run_script(*step).returncode == 0

    (copy,) = remote[-1].glob("work/*/row.tflite")
    copy.write_bytes(copy.read_bytes()[::-1])
    again = run_script(*step)
    assert again.returncode == 0 and "sending 1 of" in again.stderr


def test_a_killed_client_leaves_nothing_running_and_the_next_run_resumes(remote, tmp_path):
    rig = Rig(tmp_path, {**LENGTHS, **{f"r{n}": 12 for n in range(400)}})
    step, folder = row_step(rig, remote), remote[-1]

    def running():
        lines = [" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])]
        return [line for line in lines if f"{folder}/kit" in line]

    with subprocess.Popen(command(*step)) as client:
        wait_until(lambda: list(folder.glob("work/*/cache/rows/*/entries/rows/[!.]*")))
        assert running()
        client.kill()
    wait_until(lambda: not running(), seconds=10)
    assert not MERGED.exists()
    assert run_script(*step).returncode == 0
    report = read_report(MERGED)
    assert report["runs"] == 410 and any(row["part"] == 1 for row in report["rows"])
    assert np.load(Path(report["hidden_dir"], "a__text.npy")).shape == (1, 8)


def test_doctor_goes_through_every_host_and_says_what_fixes_it(lab, tmp_path):
    python = bare_python(tmp_path / "bare", [])
    Path("local.mk").write_text(
        f"SSH_CONFIG = {lab.config}\nAAA_HOST = unplugged\nPI_HOST = mac\nPI_PYTHON = {python}\n"
    )
    result = run_make("doctor", env={"DOCKER_HOST": "from-the-environment"})
    assert result.returncode == 2 and "the host unplugged" in result.stderr
    assert "can run     cpu-check (exporting)" in result.stderr
    assert f"{python} -m pip install numpy onnxruntime" in result.stderr
    assert "from-the-environment" not in result.stderr


def test_doctor_gives_programs_the_facts():
    facts = json.loads(run_script("inspect_host.py").stdout)
    assert "CPUExecutionProvider" in facts["onnxruntime"]["providers"]
    assert facts["cores"] == os.cpu_count()
    assert facts["disk_free_gib"] == pytest.approx(shutil.disk_usage(".").free / 2**30, abs=2)
