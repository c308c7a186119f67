"""Nothing but an earned, current pass of a graph may look like one, in any of the three formats."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from flows.page import evidence, formats
from flows.page.runs import read_runs
from flows.page.table import Table
from support.reports import checked, rewrite
from support.row_rig import LAYERS, Rig, write_graph
from support.steps import last_line, read_report, run_make, run_script

REPORT = Path("results/good.json")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("checked")
    checked(root, "good")
    return root


@pytest.fixture(autouse=True)
def passing_check(original, tmp_path):
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)


def states():
    return {run.name: run.state for run in read_runs(Path("results"))}


def shown_as_a_pass():
    """By the page, by JUnit and by Markdown."""
    runs = read_runs(Path("results"))
    table = Table.of(runs)
    cases = ElementTree.fromstring(formats.junit(runs)).iter("testcase")
    page = formats.html(runs, table, [])
    return (
        any(sign in page for sign in ('"badge pass"', '"cell pass"')),
        any(len(case) == 0 for case in cases),
        " pass (" in formats.markdown(table),
    )


def with_check(**changed):
    checks = read_report(REPORT)["edgeproof"]["checks"]
    snr = next(check for check in checks if check["name"] == "worst_row_snr_db")
    rewrite(REPORT, checks=[*checks, snr | changed])


def flip_a_byte():
    content = Path("good.onnx").read_bytes()
    Path("good.onnx").write_bytes(content[:-40] + bytes([content[-40] ^ 1]) + content[-39:])


def move_to_earlier():
    rewrite(REPORT, "results/earlier/good.json", inputs=[])
    REPORT.unlink()


NO_PASS = {
    "graph_changed": (flip_a_byte, "stale"),
    "reference_missing": (lambda: Path("good.npz").unlink(), "stale"),
    "earlier": (move_to_earlier, "stale"),
    "cut_in_half": (lambda: REPORT.write_bytes(REPORT.read_bytes()[:900]), "unreadable"),
    "text_for_a_flag": (lambda: with_check(passed="false"), "unreadable"),
    "newer_schema": (lambda: rewrite(REPORT, schema=2), "unreadable"),
    "says_fail": (lambda: rewrite(REPORT, verdict="fail"), "fail"),
    "a_check_failed": (lambda: with_check(passed=False), "fail"),
    "figure_belies_the_flag": (lambda: with_check(observed=3.0), "fail"),
    "unmeasured": (lambda: with_check(observed=None, reason="observed nan"), "fail"),
    "control_accepted": (
        lambda: rewrite(REPORT, controls=[{"name": "noise", "rejected": False}]),
        "fail",
    ),
    "rows_missing": (lambda: rewrite(REPORT, rows={"expected": 2, "done": 1}), "incomplete"),
    "no_rows": (lambda: rewrite(REPORT, rows={"expected": 0, "done": 0}), "error"),
    "no_checks": (lambda: rewrite(REPORT, checks=[]), "error"),
    "no_files": (lambda: rewrite(REPORT, inputs=[]), "error"),
    "an_export": (lambda: rewrite(REPORT, step="export_row"), "done"),
    "nothing_diverges": (lambda: rewrite(REPORT, step="locate_fault"), "done"),
    "a_proven_blame": (
        lambda: rewrite(REPORT, top={"culprits": ["MatMul"]}, step="locate_fault"),
        "located",
    ),
}


def test_a_pass_is_shown_as_one():
    with_check(observed=None, reason="observed inf")  # an exact match
    assert shown_as_a_pass() == (True, True, True)


@pytest.mark.parametrize("name", NO_PASS)
def test_anything_else_is_not(name):
    tamper, state = NO_PASS[name]
    tamper()
    assert list(states().values()) == [state]
    assert shown_as_a_pass() == (False, False, False)


def test_the_conclusion_is_shown_only_while_its_verdict_stands():
    def page():
        runs = read_runs(Path("results"))
        return formats.html(runs, Table.of(runs), [])

    assert "The same model" in page() and "Error against noise" in page()
    flip_a_byte()
    assert "The same model" not in page()


def test_a_cell_takes_its_worst_run_and_each_host_has_its_own():
    rewrite(REPORT, "results/other.json", verdict="error")
    files = read_report(REPORT)["edgeproof"]["inputs"]
    inputs = [file | {"path": f"../{file['path']}"} for file in files]
    rewrite(REPORT, "results/mac/good.json", env={"host": "mac"}, inputs=inputs)
    table = Table.of(read_runs(Path("results")))
    assert table.hosts == ["local", "mac"]
    assert [cell.state for cell in table.rows["good.onnx", "fp32"]] == ["error", "pass"]


def test_an_outdated_blame_does_not_hold_back_a_later_pass():
    gone = [{"path": "gone.onnx", "sha256": "0", "bytes": 1}]
    rewrite(REPORT, "results/locate.json", {"culprits": ["x"]}, step="locate_fault", inputs=gone)
    assert states()["locate.json"] == "stale"
    assert Table.of(read_runs(Path("results"))).tally == "1 pass"


def test_a_part_shows_only_until_its_rows_are_merged():
    rewrite(REPORT, "results/part1.json", step="check_row_part", verdict="incomplete")
    assert states() == {"good.json": "pass"}
    rewrite(REPORT, key="another")
    assert states() == {"good.json": "pass", "part1.json": "incomplete"}


def test_bundles_and_other_json_are_left_out():
    rewrite(REPORT, "results/bundle/validation_report.json")
    Path("results/bundle/manifest.json").write_text(
        '{"component": "head", "files": {}, "metadata": {}}'
    )
    Path("results/fixtures.json").write_text('["edgeproof"]')
    assert states() == {"good.json": "pass"}


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["name", "passed", "host", "cpu", "done"]), inner)
    ),
    max_leaves=4,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.data())
def test_a_value_of_any_type_in_any_place_is_no_crash(original, data):
    document = read_report(original / REPORT)
    block = document["edgeproof"]
    holder = data.draw(st.sampled_from([document, block, block["checks"][-1], block["inputs"][0]]))
    holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(ANY_JSON)
    REPORT.write_text(json.dumps(document))
    runs = read_runs(Path("results"))
    assert len(list(ElementTree.fromstring(formats.junit(runs)).iter("testcase"))) == 1
    assert all(isinstance(text, str) for _, text in evidence.facts(runs[0]))


def test_make_report_writes_all_three_and_succeeds_beside_a_failure(tmp_path):
    checked(tmp_path, "a|b*", wrong=True)
    assert run_make("report").returncode == 0
    suite = ElementTree.parse("results/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert "worst_row_snr_db" in suite.find("testcase/failure").text
    assert "| a\\|b\\*.onnx | fp32 | **fail** (" in Path("results/report.md").read_text()
    assert "Error by case" in Path("results/report.html").read_text(encoding="utf-8")


def test_with_no_report_left_the_old_page_goes_too():
    REPORT.rename("results/report.html")
    result = run_script("render_report.py")
    assert result.returncode == 2 and "holds no report" in last_line(result)
    assert not Path("results/report.html").exists()


@pytest.mark.slow
def test_a_row_check_still_stands_after_one_at_another_precision(tmp_path):
    rig = Rig(tmp_path / "rig")

    def shown():
        runs = read_runs(rig.root / "results")
        return sorted((run.precision, run.state) for run in runs if run.counts)

    assert (rig.check().returncode, rig.check("--precision=int8").returncode) == (0, 1)
    assert shown() == [("fp32", "pass"), ("int8", "fail")]

    write_graph(rig.graph, layers=LAYERS * 1.01)
    assert (rig.check().returncode, rig.check("--precision=int8").returncode) == (1, 1)
    write_graph(rig.graph)  # the bytes of the first pass are back, but a newer run has failed
    assert shown() == [("fp32", "stale"), ("int8", "stale")]
