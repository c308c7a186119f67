"""Programs written against a release keep working, and what it stored still opens.

The .json and .zip beside this file were written by that release: see `support/released.py`.
"""

import hashlib
import json
import shutil
import zipfile
from pathlib import Path

import pytest

import edgeproof
from support import released
from support.frontier import contents
from support.steps import REPO, read_report, run_script, verdict

RELEASE = "4d144a0"
SURFACE = json.loads((released.PINS / f"{RELEASE}.json").read_text())


def unpack(folder):
    zipfile.ZipFile(released.PINS / f"{RELEASE}.zip").extractall(folder)
    return Path(folder)


@pytest.fixture
def stored():
    return unpack(".")


@pytest.mark.parametrize("script", SURFACE["scripts"])
def test_a_script_takes_its_released_flags(script):
    now, then = released.flags_of(REPO / "scripts" / script), SURFACE["scripts"][script]
    for flag, was in then.items():
        assert (now[flag]["default"], now[flag]["nargs"]) == (was["default"], was["nargs"]), flag
        assert not now[flag]["choices"] or set(was["choices"]) <= set(now[flag]["choices"]), flag
    required = {flag for flag in now if now[flag]["required"]}
    assert required <= {flag for flag in then if then[flag]["required"]}


def test_make_has_its_released_targets_and_variables():
    now, then = released.make_surface(REPO), SURFACE["make"]
    assert set(then["targets"]) <= set(now["targets"])
    assert then["variables"].items() <= now["variables"].items()


@pytest.mark.parametrize("name", SURFACE["calls"])
def test_a_public_call_takes_its_released_arguments(name):
    now, then = released.public_calls()[name], SURFACE["calls"][name]
    positional = [argument for argument in then if argument[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(positional)] == positional
    assert [argument for argument in then if argument not in now] == []
    assert [argument for argument in now if argument not in then and "required" in argument] == []


def test_the_released_limits_are_arguments(stored):
    limits = {"min_row_snr_db": 60, "max_relative_error": 0.01, "max_probability_difference": 0.1}
    limits |= {"tie_margin": 0.001, "atol": 1e-9, "mask_below": -1e4}
    report = edgeproof.assert_graph_matches("net.onnx", "reference.npz", **limits)
    assert limits.items() <= report["gates"].items()


def test_the_released_commands_pass_on_the_released_files_and_keep_every_report_key():
    then, now = unpack("then"), unpack("now")
    shutil.rmtree(now / "public")
    for report in released.COMMANDS:
        released.run(REPO, now, report)
    for report in (*released.COMMANDS, *released.OTHER_REPORTS):
        old, new = (released.key_paths(read_report(folder / report)) for folder in (then, now))
        assert sorted(old - new) == [], report
    assert contents(now / "public/fixtures") == contents(then / "public/fixtures") != {}


@pytest.mark.parametrize("bundle", ["graph_bundle", "head_bundle"])
def test_a_released_bundle_verifies_and_replays(stored, bundle):
    assert run_script("verify_bundle.py", bundle, "--run").returncode == 0


def test_a_released_report_is_shown_and_bundled(stored):
    assert run_script("render_report.py").returncode == 0
    assert "3 pass" in Path("results/report.html").read_text()
    released.run(REPO, stored, "graph_bundle.bundling.json")


def test_released_rows_are_judged_again_without_a_run(stored):
    Path("row/results/cpu_check_L16.json").unlink()
    assert run_script("merge_parts.py", "--root=row").returncode == 0
    assert verdict("row/results/cpu_check_L16.json") == "pass"


def as_if_stored_here(root, identity):
    """Rows belong to a runtime and a processor. The key is derived as the release derived it."""
    for file in list(root.glob("cache/rows/*/store.json")):
        header = {**json.loads(file.read_text()), "identity": identity}
        covered = {k: header[k] for k in ("graph_sha256", "signature", "identity", "options")}
        header["key"] = hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()
        file.write_text(json.dumps(header))
        file.parent.rename(file.parent.with_name(header["key"][:20]))


@pytest.mark.parametrize(
    "root, report",
    [("row", "row/results/cpu_check_L16.json"), ("classifier", "classifier/validation/fp32.json")],
)
def test_released_rows_are_not_run_again(stored, root, report):
    fresh = unpack("fresh")
    shutil.rmtree(fresh / root / "cache")
    released.run(REPO, fresh, report)
    (header,) = (fresh / root).glob("cache/rows/*/store.json")
    as_if_stored_here(stored / root, read_report(header)["identity"])

    before = contents(stored / root / "cache/rows" / header.parent.name / "entries/rows")
    released.run(REPO, stored, report)
    assert contents(stored / root / "cache/rows" / header.parent.name / "entries/rows") == before
    assert before and len(list((stored / root).glob("cache/rows/*/store.json"))) == 1
