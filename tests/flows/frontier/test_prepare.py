"""The prepare step's files, red flags and input errors."""

import hashlib
import json
import shutil
import subprocess

import pytest

from flows.frontier import manifest, prepare, prompts, publish
from flows.frontier.selection import HASH_KEYS
from support.frontier import (
    contents,
    edited,
    load,
    load_lines,
    table,
    token_rows,
    with_content,
    write_rows,
)
from support.steps import failed_checks, verdict


def selection(pilot, cell="tp1_mns8"):
    return pilot["cells"][cell]["targets"]["low"]["selections"]["low1"]


def test_a_fixture_holds_the_selected_requests_and_their_sharing(passed):
    folder = passed.fixture()
    assert (folder / "frontier.csv").read_bytes().splitlines()[:4] == [
        b"arrived_at,num_prefill_tokens,num_decode_tokens,session_id,block_hash_ids",
        b"0.000000000000,52,5,0,[0|1|2]",
        b"0.150000000000,72,6,0,[0|1|2|3]",
        b"0.300000000000,52,7,1,[0|1|4]",
    ]
    sidecar = load_lines(folder / "sidecar.jsonl")
    assert [row["expected_hit_blocks"] for row in sidecar] == [0, 3, 2, 3, 2, 3]
    described = load(folder / "fixture_manifest.json")
    for key in ("frontier_csv", "sidecar_jsonl"):
        file = described.pop(key)
        assert (
            hashlib.sha256((passed.output / file["path"]).read_bytes()).hexdigest()
            == file["sha256"]
        )
    assert described == {
        "fixture_id": "fidelity_p1_tp4_mns16_low1",
        "cell": {
            "cell_id": "tp4_mns16",
            "tensor_parallel_size": 4,
            "max_num_seqs": 16,
            "store_role": "companion",
            "kv_capacity": {"block_size_tokens": 16, "num_blocks": 4096},
        },
        "probe": {"probe_index": 0, "sampling_u": 0.25},
        "requests": 6,
        "distinct_blocks": 8,
        "expected_hit_blocks": 13,
        "blocks_needed": 15,
        "oracle_exact": True,
        "max_total_tokens": 82,
        "token_gates": {
            "length": {"status": "pass", "checked": 6, "failed": 0},
            "hash_ids": {"status": "pass", "checked": 0, "failed": 0},
            "positive": {"status": "pass", "checked": 6, "failed": 0},
        },
        "tokenizer": None,
    }


def test_the_public_manifest_keeps_to_its_keys(passed):
    result = passed.prepare("--frontier-root", passed.folder / "sim", "--cache-dir", "held")
    assert result.stdout == '{"entries": 4, "red_flags": [], "status": "PASS"}\n'
    assert "uncalibrated" in result.stderr
    public = load(passed.manifest)
    assert sorted(public) == [
        *("entries", "generator", "sanity", "schema", "simulator", "source", "status")
    ]
    assert public["source"] == {
        "pilot_manifest": "pilot_manifest.json",
        "source_windows": "source_windows.json",
        "source_trace": "trace.jsonl",
        "source_window_id": "w0",
        "private_windows": "windows.json",
        "pre_materialized_band_root": None,
        "band_stats": load(passed.pilot)["private"]["band_stats"],
    }
    assert public["simulator"] == {
        "replayserve_root": None,
        "frontier_root": "sim",
        "tokenizer": None,
        "mode": "uncalibrated",
    }
    assert [(e["role"], e["level"], e["cell"]) for e in public["entries"]] == [
        (role, role[:-1], cell) for role in ("low1", "high1") for cell in ("tp1_mns8", "tp4_mns16")
    ]
    assert public["sanity"]["selected_count"] == {"n": 4, "min": 3, "max": 16, "distinct_n": 4}
    private = load(passed.private / "prepared.private.json")
    for key in ("fixture_manifest", "frontier_csv", "sidecar", "config"):
        assert private["entries"][0][key] == str(passed.output / public["entries"][0][key])
    assert verdict(passed.private / "prepare_fixtures.report.json") == "pass"


def test_a_rerun_gives_the_same_bytes_from_stored_or_damaged_work(passed):
    first = contents(passed.output)
    assert "reusing" in passed.prepare().stderr
    assert contents(passed.output) == first
    for damaged in ("low1.jsonl", "cache/low1.keys"):
        (passed.private / damaged).write_bytes(b"")
    (passed.fixture() / "frontier.csv").write_bytes(b"")
    assert passed.prepare().returncode == 0
    assert contents(passed.output) == first


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"request_id": "other"}, HASH_KEYS[0]),
        ({"timestamp": 0.001}, HASH_KEYS[1]),
        ({"prompt_token_ids": [1] * 53}, HASH_KEYS[2]),
    ],
)
def test_a_changed_selected_row_stops_with_the_hash_that_names_it(passed, change, key):
    rows = token_rows()
    rows[0].update(change)
    write_rows(passed.trace, rows)
    result = passed.prepare()
    assert result.returncode == 1
    assert result.flags == [f"selection_hash_{c}_low1_{key}" for c in ("tp1_mns8", "tp4_mns16")]
    assert load(passed.manifest)["status"] == "STOP"
    assert len(contents(passed.output)) == 17
    assert failed_checks(passed.private / "prepare_fixtures.report.json") == [
        "selection_hash_flags"
    ]


def test_a_changed_pilot_count_stops(passed):
    with edited(passed.pilot) as pilot:
        selection(pilot)["selected_count"] += 1
    assert passed.prepare().flags == ["selection_count_tp1_mns8_low1"]
    assert load(passed.manifest)["entries"][0]["selected_count"] == 3


@pytest.mark.parametrize(
    ("change", "gate", "line"),
    [
        ({"input_length": 40}, "length", "40,6,0,[3|4]"),
        ({"output_length": 0}, "positive", "72,0,0,[3|4|5|6]"),
        ({"prompt_token_ids": []}, "positive", "0,6,0,[]"),
        (
            {"prompt_token_ids": None, "hash_ids": [1, 2], "input_length": 33},
            "hash_ids",
            "33,6,0,[3|4]",
        ),
    ],
)
def test_a_row_that_fails_a_gate_stops_and_shares_nothing(site, change, gate, line):
    rows = token_rows()
    rows[1].update(change)
    result = site.both(rows)
    assert (result.returncode, result.flags) == (1, ["token_gate_low1"])
    assert f"low1.jsonl, line 2 fails the {gate} gate" in result.stderr
    assert (site.fixture() / "frontier.csv").read_text().splitlines()[2] == f"0.150000000000,{line}"
    assert load_lines(site.fixture() / "sidecar.jsonl")[1]["expected_hit_blocks"] == 0
    gates = load(site.fixture() / "fixture_manifest.json")["token_gates"]
    assert [name for name, held in gates.items() if held["status"] != "pass"] == [gate]


def test_a_selected_row_that_is_never_processed_stops(site, monkeypatch):
    read = prompts.read_rows
    monkeypatch.setattr(prompts, "read_rows", lambda band, only: read(band, only - {1}))
    assert site.both(token_rows()).flags == ["selected_union_low1", "selected_union_high1"]


def test_too_few_retained_rows_stop(passed):
    with edited(passed.pilot) as pilot:
        pilot["pool_size"] = 21
    assert {"retained_too_small_low1", "retained_too_small_high1"} <= set(passed.prepare().flags)
    assert table(passed.fixture("tp1_mns8_low1") / "frontier.csv") == table(
        passed.fixture() / "frontier.csv"
    )


def test_bands_with_no_retained_row_give_empty_fixtures_and_a_stop(passed):
    write_rows(passed.trace, with_content(lambda n: {"input_length": 9000}))
    result = passed.prepare()
    assert result.returncode == 1
    assert result.flags[-2:] == [
        *("invariant_selected_nonnegative", "invariant_per_config_not_identical")
    ]
    assert table(passed.fixture() / "frontier.csv") == []


@pytest.mark.parametrize(("num_blocks", "stops", "exact"), [(6, 1, 0), (15, 0, 0), (16, 0, 1)])
def test_kv_capacity_is_judged_at_99_percent(passed, num_blocks, stops, exact):
    with edited(passed.pilot) as pilot:
        pilot["cells"]["tp4_mns16"]["num_blocks"] = num_blocks
    result = passed.prepare()
    assert ("kv_capacity_tp4_mns16_low1" in result.flags) == stops
    assert load(passed.fixture() / "fixture_manifest.json")["oracle_exact"] == exact
    assert ("of low1 need more KV blocks" in result.stderr) != exact


def test_another_number_of_cells_stops(passed):
    result = passed.prepare("--expect-cells", 6)
    assert (result.returncode, result.flags) == (1, ["invariant_entries_12", "invariant_cells_6"])


def test_ready_made_bands_need_no_trace_and_a_changed_one_is_refused(passed):
    expected = contents(passed.output / "fixtures")
    bands = passed.folder / "bands"
    shutil.copytree(passed.private, bands)
    passed.trace.unlink()
    assert passed.prepare("--band-root", bands).returncode == 0
    assert contents(passed.output / "fixtures") == expected
    source = load(passed.manifest)["source"]
    assert (source["pre_materialized_band_root"], source["private_windows"]) == ("bands", None)
    with (bands / "high1.jsonl").open("a") as band:
        band.write("\n")
    passed.refuses(passed.prepare("--band-root", bands), "high1.jsonl", "SHA-256")


def test_a_window_may_set_its_own_bands(passed):
    with edited(passed.windows) as windows:
        windows["windows"][0]["bands"] = {"low1": [0.5, 0.6], "high1": [0, 0.1]}
    passed.prepare()
    band = load_lines(passed.private / "low1.jsonl")
    assert [row["request_id"] for row in band] == ["q20", "q21", "q22", "q23"]
    assert band[2]["sampling_u"] == pytest.approx(0.5)


def test_a_window_id_may_be_a_number(passed):
    with edited(passed.windows) as windows:
        windows["windows"][0]["window_id"] = 7
    assert passed.prepare("--source-window-id", 7).returncode == 0
    assert load(passed.manifest)["source"]["source_window_id"] == "7"


def test_opprof_streams_give_the_capacity_and_must_agree(passed):
    raw = passed.folder / "raw"

    def stream(cell, name, blocks):
        steps = [{"step_index": n, "kv": {"total_blocks": blocks + n}} for n in range(2)]
        write_rows(raw / cell / "opprof" / name, [{"kv": {"total_blocks": 1}}, *steps])

    stream("tp4_mns16", "a.jsonl", 777)
    passed.refuses(passed.prepare("--phase6-raw-root", raw), "tp1_mns8", "step_index")
    stream("tp1_mns8", "a.jsonl", 500)
    assert passed.prepare("--phase6-raw-root", raw).returncode == 0
    args = load(passed.output / "configs/fidelity_p1_tp4_mns16_low1.json")["frontier"]["args"]
    assert args[args.index("--vllm_v1_scheduler_config_num_blocks") + 1] == "777"
    stream("tp1_mns8", "b.jsonl", 501)
    passed.refuses(passed.prepare("--phase6-raw-root", raw), "a.jsonl, line 2", "b.jsonl")


def test_a_calibration_is_recorded_for_each_tp(passed):
    scales = passed.folder / "scales.json"
    scales.write_text('{"1": 0.9, "4": 2}')
    assert "uncalibrated" not in passed.prepare("--calibration", scales).stderr
    config = load(passed.output / "configs/fidelity_p1_tp4_mns16_low1.json")
    assert config["mode"] == load(passed.manifest)["simulator"]["mode"] == "frozen-calibrated"
    assert config["calibration"] == {"a_tp": 2.0, "source": "file"}
    for text in ('{"1": 0.9}', '{"1": 0.9, "4": 0}'):
        scales.write_text(text)
        passed.refuses(passed.prepare("--calibration", scales), "scales.json", "'4'")


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("pilot", lambda d: d["cells"].clear(), "'cells'"),
        ("pilot", lambda d: d["cells"].update({"../up": {}}), "name of cell 3"),
        ("pilot", lambda d: d["cells"].update({"TP1_MNS8": {}}), "letter case"),
        ("pilot", lambda d: d["cells"]["tp1_mns8"].update(tp=True), "'tp'"),
        ("pilot", lambda d: d["cells"]["tp1_mns8"].pop("num_blocks"), "--phase6-raw-root"),
        ("pilot", lambda d: selection(d).pop("anchor"), "low1: the key 'anchor'"),
        ("pilot", lambda d: d.update(pool_size=0), "'pool_size'"),
        ("windows", lambda d: d["windows"].append(d["windows"][0]), "repeated"),
        ("windows", lambda d: d["windows"][0].update(window_id="w1"), "--source-window-id"),
        ("windows", lambda d: d["windows"][0].update(format="parquet"), "'format'"),
        ("windows", lambda d: d["windows"][0].update(trace_file="../gone/t.jsonl"), ": t.jsonl"),
        (
            "windows",
            lambda d: d["windows"][0].update(bands={"low1": [0, 0.6], "high1": [0.5, 1]}),
            "overlap",
        ),
    ],
)
def test_an_input_error_takes_the_older_manifests_away(passed, file, change, words):
    with edited(getattr(passed, file)) as document:
        change(document)
    passed.refuses(passed.prepare(), words)
    assert not (passed.private / "prepared.private.json").exists()
    assert verdict(passed.private / "prepare_fixtures.report.json") == "error"


def test_a_rerun_removes_stale_fixtures_and_nothing_of_the_users(passed):
    stale = passed.fixture("tp1_mns8_low1")
    shutil.copytree(stale, passed.fixture("my_copy_low1"))
    config = passed.output / "configs/fidelity_p1_tp1_mns8_low1.json"
    shutil.copy(config, config.with_name("fidelity_p1_my_copy_low1.json"))
    for path in (stale / "notes.txt", passed.output / "README", config.with_name("mine.json")):
        path.write_text("mine")
    before = contents(passed.output)
    with edited(passed.pilot) as pilot:
        del pilot["cells"]["tp1_mns8"]
    assert passed.prepare("--expect-cells", 1).returncode == 0
    gone = before.keys() - contents(passed.output).keys()
    assert gone == {name for name in before if "tp1_mns8" in name and "notes" not in name}
    assert not passed.fixture("tp1_mns8_high1").exists()


def test_no_input_is_written_over(passed):
    pilot = passed.folder / "pilot.json"
    shutil.copy(passed.pilot, pilot)
    for target in (pilot, passed.trace):
        before = target.read_bytes()
        assert (
            passed.prepare("--pilot-manifest", pilot, "--public-manifest", target).returncode == 2
        )
        assert target.read_bytes() == before
    windows = passed.windows.replace(passed.private / "windows.json")
    passed.refuses(passed.prepare("--source-windows", windows), "write over it")
    assert load(windows)["windows"][0]["window_id"] == "w0"
    passed.trace = passed.private / "low1.jsonl"
    passed.refuses(passed.plan(), "write over it")


def test_an_input_that_changes_during_the_run_leaves_no_manifest(passed, monkeypatch):
    monkeypatch.setattr(prepare.publish, "publish", lambda *_: passed.pilot.write_text("{}"))
    result = passed.prepare()
    assert (result.returncode, result.stdout, passed.manifest.exists()) == (2, "", False)


def test_a_full_disk_leaves_no_manifest(passed, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(publish.shutil, "copyfileobj", full)
    result = passed.prepare()
    assert (result.returncode, result.stdout, passed.manifest.exists()) == (2, "", False)
    assert "Free some space" in result.stderr and str(passed.folder) not in result.stderr


def test_git_facts_come_only_from_the_projects_own_checkout(tmp_path):
    def script(folder):
        (folder / "scripts").mkdir(parents=True)
        (folder / "scripts/step.py").touch()
        return folder / "scripts/step.py"

    own = script(tmp_path / "clone")
    assert manifest.generator(own)["aituner_git_head"] is None
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", "."], [*who, "commit", "-qm", "first", "--no-gpg-sign"]):
        subprocess.run(["git", *words], cwd=tmp_path / "clone", check=True)
    clean = manifest.generator(own)
    assert (len(clean["aituner_git_head"]), clean["aituner_git_status_short"]) == (40, "")
    installed = script(tmp_path / "clone/venv/kit")
    assert manifest.generator(installed)["aituner_git_status_short"] is None
    assert manifest.generator(own)["aituner_git_status_short"] == "dirty"
    assert "venv" not in json.dumps(manifest.generator(own))
