"""Signals, kills, damaged caches and full disks: a clear end, and nothing left behind."""

import gc
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from edgeproof import assert_graph_matches
from edgeproof.compare.reference import Reference
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage import temporary
from edgeproof.storage.files import atomic_folder
from edgeproof.storage.store import CaseKey, Store
from support.interrupt import run_interrupted
from support.networks import network, network_reference
from support.row_rig import Rig
from support.ssh_host import bare_python, wait_until
from support.steps import REPO, command, last_line, run_script, verdict

FILES = "--graph=net.onnx", "--reference=reference.npz", "--report=r.json"


def in_a_collection():
    gc.callbacks.append(send := lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        gc.collect()
    finally:
        gc.callbacks.remove(send)


def under_a_bare_except():
    try:
        signal.raise_signal(signal.SIGTERM)
    except BaseException:
        return


@pytest.mark.parametrize("swallow", [in_a_collection, under_a_bare_except])
def test_a_signal_that_a_library_swallows_still_stops_the_step(swallow):
    went_on = False
    with Step("s", Path("r.json")) as step:
        step.checks.append(Check("x", 0, "<=", 1))
        swallow()
        for _ in range(1000):
            time.sleep(0.01)
        went_on = True
    assert (step.exit_code, went_on) == (3, False)


def test_ctrl_c_during_imports_or_a_missing_numpy_is_one_line():
    Path("site").mkdir()
    Path("site/numpy.py").write_text("raise KeyboardInterrupt")
    result = run_script("check_graph.py", *FILES, env={"PYTHONPATH": "site"})
    assert result.returncode == 3 and last_line(result).startswith("incomplete:")
    words = [bare_python("bare", []), *command("check_graph.py", *FILES)[1:]]
    bare = subprocess.run(words, capture_output=True, text=True)
    assert bare.returncode == 2 and bare.stderr.startswith("error: numpy is not installed")


def test_a_child_that_holds_the_interpreters_lock_dies_with_its_parent():
    code = """import sys
from edgeproof.running.children import child_process
with child_process([sys.executable, "-c", "import re; re.match('(a*)*b', 'a' * 99)"]) as child:
    print(child.pid, flush=True)
    child.wait()"""
    env = {"PYTHONPATH": str(REPO / "lib")}
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, env=env) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, 10)


def test_any_next_step_removes_what_a_killed_one_left_but_not_a_living_ones(monkeypatch, tmp_path):
    Path("temp").mkdir(), network("net.onnx"), network_reference("reference.npz")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    with temporary.temporary_folder(Path("cache")) as living:
        run_interrupted(signal.SIGKILL, 1, "check_graph.py", *FILES, part="noise")
        left = {path.parts[0] for path in Path().rglob("*.partial*") if path != living}
        assert left == {"cache", "temp"}
        run_script("verify_bundle.py", "absent")
        assert list(Path().rglob("*.partial*")) == [living]


def test_another_machines_leftovers_go_only_after_a_day_and_a_users_files_never():
    names = [".00000000-1-0123456789ab.partial.npy", ".0123456789ab.partial", "my.partial.npy"]
    for name in names:
        Path(name).touch()
    temporary.sweep(Path())
    assert len(os.listdir()) == 3
    for name in names:
        os.utime(name, (0, 0))
    temporary.sweep(Path())
    assert os.listdir() == names[2:]


def wrong_forms(document):
    yield from ([], {}, None)
    for key in document.keys() - {"checksum"}:
        yield {name: value for name, value in document.items() if name != key}


@pytest.mark.slow
def test_a_cache_file_of_the_wrong_form_is_computed_again():
    rig = Rig(Path("rig"))
    assert rig.check().returncode == 0
    for kind in ("sessions/*", "entries/*/*", "store"):
        for form in ("[]", '{"load_seconds": 1, "id": "a"}'):
            for path in rig.root.glob(f"cache/**/{kind}.json"):
                path.write_text(form)
            assert rig.check().returncode == 0


def test_each_key_of_a_stored_case_and_a_finished_step_is_needed():
    network("net.onnx"), network_reference("reference.npz")
    assert_graph_matches("net.onnx", "reference.npz")
    (folder,) = Path("cache/rows").glob("[!.]*")
    entry = next(folder.glob("entries/rows/*"))
    key = CaseKey(*map(json.loads(entry.read_text()).get, ("id", "input_key")))
    for path in (entry, folder / "sessions/1.json"):
        sound = path.read_text()
        for form in wrong_forms(json.loads(sound)):
            path.write_text(json.dumps(form))
            assert Store(folder).entry(key) is None
        path.write_text(sound)
        assert Store(folder).entry(key)

    step = Step("s", None)
    step.cached("k", lambda: ([], {"n": 1}))
    (stamp,) = Path("cache/steps").iterdir()
    for form in wrong_forms(json.loads(stamp.read_text())):
        stamp.write_text(json.dumps(form))
        assert step.cached("k", lambda: ([], {"n": 2})) == {"n": 2}


@pytest.mark.parametrize("damage, code", [(lambda p: p.write_text("x" * 999), 1), (Path.mkdir, 2)])
def test_a_damaged_lock_leaves_no_old_pass(damage, code):
    Path("r.json").write_text('{"edgeproof": {"verdict": "pass"}}')
    damage(Path(".r.json.lock"))
    with Step("s", Path("r.json")) as step:
        step.checks.append(Check("x", 2, "<=", 1))
    assert step.exit_code == code and not (Path("r.json").exists() and verdict("r.json") == "pass")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no /dev/full")
def test_standard_output_on_a_full_disk_is_an_error_and_no_failure():
    rig = Rig(Path("rig"))
    with open("/dev/full", "w") as full:
        words = command("check_row.py", *rig.arguments)
        result = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True)
        assert subprocess.run(words, stdout=subprocess.DEVNULL, stderr=full).returncode == 0
    assert result.returncode == 2 and "standard output: No space" in last_line(result)
    assert "Traceback" not in result.stderr and verdict(rig.merged) == "pass"


def test_a_copy_onto_a_full_disk_names_its_target():
    with Step("s", None) as step, atomic_folder(Path("bundle")) as partial:
        raise OSError(28, "No space left on device", "net.onnx", None, str(partial / "graph.onnx"))
    assert step.message.startswith(f"{Path('bundle/graph.onnx').resolve()}: No space")


def test_an_extra_tensor_that_ends_as_an_output_does_costs_no_pass_over_all_cases():
    def work(cases):
        names = [f"c{n}_{tensor}" for n in range(cases) for tensor in ("x", "y", "aux_y")]
        arrays = type("Arrays", (), {"path": Path(), "names": names})
        calls = 0

        def count(frame, event, _):
            nonlocal calls
            calls += 1

        sys.setprofile(count)
        try:
            reference = Reference(arrays, {"x": "x"}, {"y": "y"})
        finally:
            sys.setprofile(None)
        assert (len(reference.cases), reference.unmatched) == (cases, ["aux_y"])
        return calls

    assert work(400) < 5 * work(100)


def test_what_the_tests_install_serves_every_target():
    import setup_venv

    assert {"report", "onnx", "litert-export", "sign", "cluster"} <= setup_venv.included({"dev"})
    assert "torch" not in setup_venv.included({"onnx-tools"})
