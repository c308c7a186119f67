"""Several lengths and models in one folder, and trimming their cache."""

import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from edgeproof.storage.files import exclusive
from flows.page.runs import read_runs
from support import row_models, row_rig
from support.steps import last_line, read_report, run_make, run_script


def standing(root=Path()):
    runs = [run for run in read_runs(root / "results") if run.step == "check_row" and run.counts]
    return sorted((run.model, run.label, run.state) for run in runs)


@pytest.mark.slow
def test_each_pass_stays_current_and_a_fine_tuned_model_needs_no_conversion():
    def cpu_check(model, length):
        result = run_make(
            "cpu-check", f"L={length}", f"MODEL={model}", "RECORDS=t.csv", "TEXT_COLUMN=q"
        )
        assert result.returncode == 0
        return result.stderr

    Path("t.csv").write_text("q\nA short one.\nAnother and somewhat longer record.\n12 + 30 = 42\n")
    shutil.copytree(row_models.save_model("base", "qwen3_5_text"), "tuned")
    weights = load_file("base/model.safetensors")
    save_file({name: 1.05 * x for name, x in weights.items()}, "tuned/model.safetensors")

    def computed():
        return {path: path.stat().st_mtime_ns for path in Path("cache/records").rglob("*.np?")}

    cpu_check("base", 40)
    first = computed()
    cpu_check("base", 48)
    assert first and computed() == first
    assert "exporting" not in cpu_check("tuned", 48)
    passes = [("base", 40), ("base", 48), ("tuned", 48)]
    passes = [(model, f"check_row L={length} on XNNPACK", "pass") for model, length in passes]
    assert standing() == passes
    assert run_make("trim").returncode == 0 and standing() == passes
    assert "writing" not in cpu_check("base", 48)

    # Scripts run alone find the latest reference in ref/, and a stored check its own.
    assert run_script("merge_parts.py", "--length=40").returncode == 0
    graph = read_report("results/cpu_check_L48.json")["tflite"]
    assert run_script("check_row.py", f"--tflite={graph}").returncode == 0


def test_a_reference_in_another_folder_is_found_again_by_later_steps(rig):
    (rig.root / "ref").rename(kept := rig.root / "kept")
    (rig.root / "fixtures/red_arms.json").rename(kept / "red_arms.json")
    assert rig.check().returncode == 2
    assert rig.check(f"--reference={kept}").returncode == 0
    assert run_script("merge_parts.py", f"--root={rig.root}").returncode == 0


def test_a_pass_gives_way_to_another_model_but_not_to_a_later_run_of_its_own(rig):
    shutil.copytree(rig.root / "model", rig.root / "other")
    assert rig.check().returncode == rig.check(f"--model={rig.root}/other").returncode == 0
    assert [(model, state) for model, _, state in standing(rig.root)] == [
        ("model", "pass"),
        ("other", "pass"),
    ]
    row_rig.write_graph(rig.root / "bad.tflite", rope=1.1)
    assert rig.check("--tflite=bad.tflite").returncode == 1
    assert [state for *_, state in standing(rig.root)] == ["fail", "pass"]


def test_trimming_removes_only_what_no_current_report_needs(rig):
    (graphs := rig.root / "cache/graphs/model").mkdir(parents=True)
    (private := rig.root / "cache/frontier/rows/private.json").parent.mkdir(parents=True)
    private.write_text("{}")
    for name, rope in (("old", 1.1), ("new", 1.0)):
        row_rig.write_graph(graphs / f"row_L16_{name}.tflite", rope=rope)
        rig.check(f"--tflite=cache/graphs/model/row_L16_{name}.tflite")
    (graphs / "mine.tflite").write_text("the user's own")
    before = sorted(rig.root.glob("cache/*/*/[!.]*"))

    shown = run_make("doctor", cwd=rig.root)
    assert "stored results" in shown.stderr and sorted(rig.root.glob("cache/*/*/[!.]*")) == before
    with exclusive(rig.merged):
        assert "another run works on" in last_line(run_script("trim_cache.py", cwd=rig.root))

    assert run_make("trim", cwd=rig.root).returncode == 0
    assert sorted(path.name for path in graphs.iterdir()) == ["mine.tflite", "row_L16_new.tflite"]
    assert private.exists()
    assert len(list(rig.root.glob("cache/rows/[!.]*"))) == 1
    assert run_script("merge_parts.py", f"--root={rig.root}").returncode == 0
