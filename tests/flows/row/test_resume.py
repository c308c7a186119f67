import json
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeproof.backends.options import RunOptions
from edgeproof.running.workers import Schedule
from edgeproof.steps.step import Step
from support.interrupt import DISK_FULL, run_interrupted
from support.row_rig import LAYERS, LENGTHS, Rig, write_graph
from support.steps import command, last_line, read_report, verdict

EVERY_ROW = sorted({*LENGTHS, "red_e"} - {"long"})


def interrupted(rig, how, at, part="entries"):
    return run_interrupted(how, at, "check_row.py", *rig.arguments, "--threads=1", part=part)


def rows_by_part(rig):
    return {row["id"]: row["part"] for row in read_report(rig.merged)["rows"]}


def spoil_reference(rig, name):
    np.savez(rig.npz(name), last_hidden=np.load(rig.npz(name))["last_hidden"] * 1.01)


def test_a_deadline_gives_no_verdict_and_later_runs_do_each_row_once(rig):
    assert rig.check("--deadline-s=0").returncode == 3
    assert rig.check("--deadline-s=0.001").returncode == 3
    assert not rig.merged.exists()
    part = read_report(rig.merged.with_stem("cpu_check_L16_part1"))
    assert (part["stopped_at_deadline"], part["runs_this_part"]) == (True, 1)
    assert part["edgeproof"]["verdict"] == "incomplete"

    assert rig.check().returncode == 0
    merged = read_report(rig.merged)
    assert sorted(row["id"] for row in merged["rows"]) == EVERY_ROW
    assert (merged["parts"], [row["part"] for row in merged["rows"]].count(1)) == (2, 1)
    assert rig.check().returncode == 0 and read_report(rig.merged)["parts"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "how, code", [(signal.SIGINT, 3), (signal.SIGTERM, 3), (signal.SIGKILL, -9)]
)
def test_a_bad_row_from_before_a_kill_still_fails(rig, how, code):
    spoil_reference(rig, "a")
    assert interrupted(rig, how, at=3).returncode == code
    assert not rig.merged.exists()
    result = rig.check()
    assert result.returncode == 1 and "record a:" in last_line(result)
    assert rows_by_part(rig)["a"] == 1 and sorted(rows_by_part(rig)) == EVERY_ROW


def test_rows_of_another_graph_are_not_reused_and_its_reports_are_kept(rig):
    write_graph(rig.graph, layers=LAYERS * 2)
    assert rig.check("--deadline-s=0.001").returncode == 3
    write_graph(rig.graph)
    assert rig.check().returncode == 0
    assert read_report(rig.merged)["parts"] == 1
    (kept,) = rig.root.glob("results/earlier/cpu_check_L16_part1.*.json")
    assert read_report(kept)["runs_this_part"] == 1
    assert len(list(rig.root.glob("logs/earlier/*.log"))) == 1


@pytest.mark.slow
def test_another_length_or_other_options_reuse_nothing(rig):
    folders = {json.loads(rig.check().stdout)["hidden_dir"]}
    folders.add(json.loads(rig.check("--threads=2").stdout)["hidden_dir"])
    write_graph(rig.graph, length=32)
    folders.add(json.loads(rig.check().stdout)["hidden_dir"])
    assert len(folders) == 3
    assert read_report(rig.root / "results/cpu_check_L32_part1.json")["runs_this_part"] == 11


@pytest.mark.slow
def test_another_runtime_version_reuses_nothing(rig, tmp_path):
    before = json.loads(rig.check().stdout)["hidden_dir"]
    (info := tmp_path / "newer/ai_edge_litert-99.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: ai-edge-litert\nVersion: 99\n")
    after = json.loads(rig.check(env={"PYTHONPATH": str(info.parent)}).stdout)["hidden_dir"]
    assert before != after


def test_a_changed_reference_is_judged_again_with_no_new_run(rig):
    assert rig.check().returncode == 0
    spoil_reference(rig, "f")
    assert rig.check().returncode == 1
    assert read_report(rig.merged)["parts"] == 1
    assert [verdict(path) for path in rig.root.glob("results/earlier/*.json")] == ["pass"]


def test_a_cleared_cache_does_not_keep_the_old_merged_report(rig):
    assert rig.check().returncode == 0
    write_graph(rig.graph, layers=LAYERS * np.nan)
    subprocess.run(["rm", "-r", rig.root / "cache"], check=True)
    assert rig.check().returncode == 1 and verdict(rig.merged) == "fail"


def test_only_a_cut_row_is_run_again(rig):
    stored = rig.root / json.loads(rig.check().stdout)["hidden_dir"] / "d__text.npy"
    stored.write_bytes(stored.read_bytes()[:-8])
    assert rig.check().returncode == 0
    assert [name for name, part in rows_by_part(rig).items() if part == 2] == ["d"]


def test_rows_that_ran_packed_do_not_count_once_packing_is_off(rig):
    assert rig.check().returncode == rig.check("--pack=0").returncode == 0
    assert not any(row["packed"] for row in read_report(rig.merged)["rows"])


def test_two_runs_at_once_do_the_work_once(rig):
    runs = [subprocess.Popen(command("check_row.py", *rig.arguments)) for _ in range(2)]
    assert [run.wait(120) for run in runs] == [0, 0]
    assert read_report(rig.merged)["parts"] == 1 and sorted(rows_by_part(rig)) == EVERY_ROW


@pytest.mark.parametrize("part", ["__text.npy", "_part1.json"], ids=["output", "part"])
def test_a_full_disk_is_a_clear_error_and_the_next_run_completes(rig, part):
    result = interrupted(rig, DISK_FULL, at=1, part=part)
    assert result.returncode == 2 and "Free some space" in last_line(result)
    rig.merged.with_stem("cpu_check_L16_part1").write_bytes(b"")
    assert rig.check().returncode == 0 and sorted(rows_by_part(rig)) == EVERY_ROW


EVENTS = st.tuples(st.sampled_from(["graph", "reference", "nothing"]), st.integers(1, 30))


@pytest.mark.slow
@settings(max_examples=6)
@given(st.lists(EVENTS, min_size=2, max_size=4))
def test_kills_and_swaps_at_random_never_give_a_wrong_pass_or_lose_a_row(events):
    with tempfile.TemporaryDirectory() as folder:
        rig, corrupted = Rig(Path(folder, "lab")), set()
        for swapped, kill_at in events:
            corrupted ^= {swapped} - {"nothing"}
            write_graph(rig.graph, layers=LAYERS * (1.01 if "graph" in corrupted else 1))
            rig.record("c", rig.ids["c"])
            if "reference" in corrupted:
                spoil_reference(rig, "c")
            # Counted from the first rename into the cache, which is after the old report has gone.
            interrupted(rig, signal.SIGKILL, kill_at, part="cache")
            assert not (corrupted and rig.merged.exists() and verdict(rig.merged) == "pass")
        committed = {
            path: path.read_bytes() for path in rig.root.glob("cache/**/entries/rows/[!.]*")
        }
        assert rig.check().returncode == (1 if corrupted else 0)
        assert sorted(rows_by_part(rig)) == EVERY_ROW
        assert all(path.read_bytes() == entry for path, entry in committed.items())


def test_a_check_that_is_stopped_starts_no_run_in_float64(rig, monkeypatch):
    from flows.row import cases, checking
    from flows.row.subject import Subject

    def stop(*_):
        raise KeyboardInterrupt

    spoil_reference(rig, "a")
    assert rig.check().returncode == 1
    made, begin = [], cases.RecordCases.__init__
    monkeypatch.setattr(cases.RecordCases, "__init__", lambda *a: made.append(a[4]) or begin(*a))
    monkeypatch.setattr(checking, "run_records", stop)
    with Step("check_row", None, rig.root) as step:
        subject = Subject.open(step, rig.graph, str(rig.root / "model"), None, None)
        checking.check_row(step, subject, RunOptions(1), Schedule(), True)
    assert (step.exit_code, made) == (3, [False])
