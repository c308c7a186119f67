"""Programs written against a release keep working, and what it stored still opens.

Each .json and .zip beside this file was written by its release: see `support/released.py`. Only
what that release's manual shows is pinned.
"""

import hashlib
import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest

import edgeproof
from support import released
from support.frontier import contents
from support.steps import REPO, read_report, run_script, verdict

SURFACES = {path.stem: json.loads(path.read_text()) for path in released.PINS.glob("*.json")}
pytestmark = pytest.mark.parametrize("release", sorted(SURFACES))


def unpack(release, folder):
    zipfile.ZipFile(released.PINS / f"{release}.zip").extractall(folder)
    return Path(folder)


def shown(release, names):
    """Those that the release's manual shows. Of a key such as `a.b[].c`, each part."""
    words = set(SURFACES[release]["manual"])
    return [name for name in names if set(re.findall(r"[\w-]+(?:\.py)?", name)) <= words]


@pytest.fixture
def stored(release):
    return unpack(release, ".")


def test_each_script_takes_the_flags_that_were_shown(release):
    scripts = SURFACES[release]["scripts"]
    for script in shown(release, scripts):
        now, then = released.flags_of(REPO / "scripts" / script), scripts[script]
        for flag in shown(release, then):
            was = then[flag]
            # A default may come to follow from the other flags.
            assert now[flag]["default"] in (was["default"], "None") or was["required"], flag
            assert now[flag]["nargs"] in (was["nargs"], "?"), flag
            assert not now[flag]["choices"] or set(was["choices"]) <= set(now[flag]["choices"]), (
                flag
            )
        required = {flag for flag in now if now[flag]["required"]}
        assert required <= {flag for flag in then if then[flag]["required"]}


def test_make_has_the_targets_and_variables_that_were_shown(release):
    now, then = released.make_surface(REPO), SURFACES[release]["make"]
    assert set(shown(release, then["targets"])) <= set(now["targets"])
    variables = shown(release, then["variables"])
    assert "GRAPH" in variables
    changed = [name for name in variables if now["variables"][name] != then["variables"][name]]
    assert set(changed) <= {"VARIANT"}  # whose default each target now has itself


@pytest.mark.parametrize("name", ["assert_graph_matches", "record_reference"])
def test_a_public_call_takes_its_released_arguments(release, name):
    now, then = released.public_calls()[name], SURFACES[release]["calls"][name]
    positional = [argument for argument in then if argument[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(positional)] == positional
    assert [argument for argument in then if argument not in now] == []
    assert [argument for argument in now if argument not in then and "required" in argument] == []


def test_the_released_limits_are_arguments(stored):
    limits = {"min_row_snr_db": 60, "max_relative_error": 0.01, "max_probability_difference": 0.1}
    limits |= {"tie_margin": 0.001, "atol": 1e-9, "mask_below": -1e4}
    report = edgeproof.assert_graph_matches("net.onnx", "reference.npz", **limits)
    assert limits.items() <= report["gates"].items()


@pytest.mark.slow
def test_the_released_commands_pass_on_the_released_files_and_keep_the_keys_shown(release):
    then, now = unpack(release, "then"), unpack(release, "now")
    shutil.rmtree(now / "public")
    for report in released.COMMANDS:
        released.run(REPO, now, report)
    for report in (*released.COMMANDS, *released.OTHER_REPORTS):
        old, new = (released.key_paths(read_report(folder / report)) for folder in (then, now))
        assert shown(release, sorted(old - new)) == [], report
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
@pytest.mark.slow
def test_released_rows_are_not_run_again(release, stored, root, report):
    fresh = unpack(release, "fresh")
    shutil.rmtree(fresh / root / "cache")
    released.run(REPO, fresh, report)
    (header,) = (fresh / root).glob("cache/rows/*/store.json")
    as_if_stored_here(stored / root, read_report(header)["identity"])

    before = contents(stored / root / "cache/rows" / header.parent.name / "entries/rows")
    released.run(REPO, stored, report)
    assert contents(stored / root / "cache/rows" / header.parent.name / "entries/rows") == before
    assert before and len(list((stored / root).glob("cache/rows/*/store.json"))) == 1
