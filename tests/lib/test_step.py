import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from edgeproof.errors import GateFailure, Incomplete, StepError
from edgeproof.steps.gates import Check, Control
from edgeproof.steps.report import CaseCount
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.files import HashedFile, atomic_folder, inside
from edgeproof.storage.keys import content_key
from support.heads import seeded_head
from support.steps import REPO, read_report, verdict

REPORT = Path("report.json")
GOOD, BAD = Check("x", 0, "<=", 1), Check("y", 2, "<=", 1)


@pytest.mark.parametrize(
    "checks, rows, controls, code",
    [
        ([GOOD], CaseCount(2, 2), [Control("c", True)], 0),
        ([GOOD, BAD], CaseCount(2, 2), [], 1),
        ([GOOD], CaseCount(2, 2), [Control("c", True), Control("d", False)], 1),
        ([], CaseCount(2, 2), [], 2),
        ([GOOD], CaseCount(0, 0), [], 2),
        ([GOOD], CaseCount(2, 1), [], 3),
        ([GOOD], CaseCount(2, 3), [], 3),
    ],
)
def test_a_pass_is_earned(checks, rows, controls, code):
    with Step("s", REPORT) as step:
        step.checks, step.count, step.controls = checks, rows, controls
    assert step.exit_code == code
    assert verdict(REPORT) == ["pass", "fail", "error", "incomplete"][code]


@pytest.mark.parametrize(
    "stop, code",
    [(GateFailure("x"), 1), (StepError("x"), 2), (KeyError("x"), 2), (SystemExit(0), 2),
     (OSError(28, "full"), 2), (Incomplete("x"), 3), (KeyboardInterrupt(), 3)],
)  # fmt: skip
def test_no_exception_ends_in_a_pass_and_the_old_report_goes_first(stop, code):
    REPORT.write_text("an old pass")
    with Step("s", REPORT) as step:
        was_there = REPORT.exists()
        step.checks.append(GOOD)
        raise stop
    assert (step.exit_code, was_there) == (code, False)


def test_an_input_that_changes_on_the_way_is_an_error():
    Path("graph").write_text("one")
    with Step("s", REPORT) as step:
        step.input(Path("graph"))
        Path("graph").write_text("two")
        step.checks.append(GOOD)
    assert step.exit_code == 2 and "graph changed" in step.message


def test_a_report_never_takes_the_place_of_a_graph():
    Path("model.onnx").write_text("weights")
    with Step("s", Path("model.onnx")) as step:
        step.checks.append(GOOD)
    assert (step.exit_code, Path("model.onnx").read_text()) == (2, "weights")


def test_work_is_skipped_only_for_the_same_key_and_intact_outputs():
    built, output = [], Path("output")

    def run(key):
        def build():
            built.append(key)
            output.write_text(key)
            return [output], {"key": key}

        with Step("s", REPORT) as step:
            facts = step.cached(key, build)
        return facts

    assert [run(key)["key"] for key in "aaba"] == list("aaba")
    output.write_text("spoiled")
    run("a")
    assert built == list("abaa")


def test_a_key_follows_content_and_not_names():
    for name, text in (("a", "1"), ("b", "1"), ("c", "2")):
        Path(name).write_text(text)
    assert content_key(x=Path("a")) == content_key(x=HashedFile.of(Path("b")))
    zeros = np.zeros(4, "f4")
    unlike = [Path("a"), Path("c"), zeros, zeros + 1, zeros.reshape(2, 2), zeros.view("i4"), 1, "1"]
    assert len({content_key(x=part) for part in unlike} | {content_key(y=1)}) == len(unlike) + 1
    with pytest.raises(TypeError):  # or every set would have the same key
        content_key(x={1})


def test_reports_are_strict_json_with_a_reason_for_each_null():
    with Step("s", REPORT) as step:
        step.checks.append(Check("x", math.nan, "<=", 1))
        step.fields = {"a": np.float32(0.5), "b": np.True_, "c": np.array([np.inf])}
    report = read_report(REPORT)
    assert [report[key] for key in "abc"] == [0.5, True, [None]]
    (check,) = report["edgeproof"]["checks"]
    assert (check["observed"], check["reason"], check["passed"]) == (None, "observed nan", False)


@pytest.mark.parametrize(
    "text",
    ['{"a": NaN}', '{"a": -Infinity}', '{"a": 1e999}', '{"a": 1, "a": 1}', '{"a": true}',
     '{"a": "1"}', "{}", "[" * 200 + "]" * 200, "[" * 10**5, '{"a": 1'],
    ids=range(10),
)  # fmt: skip
def test_loose_json_is_refused(text):
    with pytest.raises(StepError, match="^file"):
        strict_json.field(strict_json.parse(text, "file"), "a", float, "file")


@pytest.mark.parametrize("name", ["../x", "/etc/passwd", "a/../../x", "C:x", "a\\b", "", "link"])
def test_a_name_in_a_strangers_file_cannot_leave_its_folder(name, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    (folder / "link").symlink_to(tmp_path / "secret")
    assert inside(folder, "sub/file", Path("manifest")) == folder / "sub/file"
    with pytest.raises(StepError, match="not a plain relative path"):
        inside(folder, name, Path("manifest"))


def test_a_folder_is_replaced_whole_or_not_at_all():
    with atomic_folder(Path("made")) as folder:
        (folder / "old").touch()
    with pytest.raises(OSError), atomic_folder(Path("made")) as folder:
        (folder / "half").touch()
        raise OSError
    assert [path.name for path in Path().rglob("*")] == ["made", "old"]
    with atomic_folder(Path("made")) as folder:
        (folder / "new").touch()
    assert [path.name for path in Path().rglob("*")] == ["made", "new"]


@pytest.mark.slow
def test_stored_work_is_done_again_once_any_of_our_code_has_changed():
    for folder in ("lib", "scripts"):
        shutil.copytree(REPO / folder, Path("kit", folder), ignore=lambda *_: ["__pycache__"])
    head = seeded_head("head")
    words = [sys.executable, "kit/scripts/export_head.py", *map(str, head.export_flags())]

    def reused():
        return "reusing" in subprocess.run(words, capture_output=True, text=True, check=True).stderr

    assert (reused(), reused()) == (False, True)
    for name in ("lib/edgeproof/compare/judge.py", "scripts/flows/models/families.py"):
        with Path("kit", name).open("a") as source:
            source.write("# changed\n")
        assert not reused()
