"""Nothing private reaches a public file or a message."""

import json
import re
import stat
import sys

import pytest

from flows.frontier import fixture, prepare
from flows.frontier.scan import scan
from support.frontier import Site, contents, token_rows, with_content, write_rows

MARKER = "zq7Marker"


def marked_rows():
    def content(n):
        return {
            "request_id": f"{MARKER}-q{n}",
            "session_id": f"{MARKER}-s{n // 2}",
            "messages": [{"role": "user", "content": f"{MARKER} asks question {n} " * 4}],
            MARKER: MARKER,
        }

    return with_content(content)


@pytest.mark.parametrize("base", ["absolute", "relative"])
def test_a_planted_marker_is_in_no_public_byte_and_no_message(tmp_path, tokenizer, base):
    site = Site(f"my {MARKER} é" if base == "relative" else tmp_path / f"my {MARKER} é")
    site.private = site.folder / f"{MARKER} root"
    site.pilot, site.windows = site.private / site.pilot.name, site.private / site.windows.name
    shared = ["--tokenizer", tokenizer]
    runs = [site.plan(*shared, rows=marked_rows())]
    roots = [f"--{name}={site.folder / 'x'}" for name in ("frontier-root", "replayserve-root")]
    runs.append(site.prepare(*shared, *roots, f"--cache-dir={MARKER}"))
    public = contents(site.output)
    for flag in ("--tokenizer", "--band-root", "--calibration", "--phase6-raw-root"):
        runs.append(site.prepare(*shared, flag, site.folder / "absent"))
    runs.append(site.plan("--tokenizer", site.folder / "absent"))
    assert [run.returncode for run in runs] == [0, 0, 2, 2, 2, 2, 2]
    assert MARKER in (site.private / "low1.jsonl").read_text()
    everything = repr(public) + repr(runs)
    assert MARKER not in everything and str(tmp_path) not in everything


def test_public_files_do_not_depend_on_what_the_prompts_say(passed):
    """So no token id or hash of a block can be in them; only whole bands have a hash."""
    other, rows = Site(passed.folder / "other"), token_rows()
    for row in rows:
        row["prompt_token_ids"] = [3 * token + 1 for token in row["prompt_token_ids"]]
    assert other.both(rows).returncode == 0
    first, second = contents(passed.output), contents(other.output)
    assert [name for name in first if first[name] != second[name]] == ["manifest.json"]
    hashes = rb'"sha256": "\w+"'
    assert re.sub(hashes, b"", first["manifest.json"]) == re.sub(
        hashes, b"", second["manifest.json"]
    )


@pytest.mark.parametrize(
    "line",
    [
        f'{{"prompt": "{MARKER}',
        f'{{"{MARKER}": 1, "{MARKER}": 2}}',
        f'"{MARKER}"',
        f'{{"timestamp": "{MARKER}", "input_length": 1}}',
        f'{{"prompt": "{MARKER}\\ud800"}}',
        json.dumps({"messages": [{"role": "refused", "content": MARKER}]}),
        json.dumps({"messages": [{"role": "user", "content": [{"type": MARKER}]}]}),
    ],
)
def test_an_error_names_the_line_and_quotes_nothing(site, tokenizer, line):
    with write_rows(site.trace, token_rows()).open("a") as trace:
        trace.write(line)
    result = site.plan("--tokenizer", tokenizer)
    site.refuses(result, "trace.jsonl, line 41")
    assert MARKER not in result.stderr


def test_an_unexpected_error_is_quoted_only_in_the_private_log(passed, monkeypatch):
    monkeypatch.setattr(prepare.Band, "read", lambda _: {}[MARKER])
    result = passed.prepare()
    assert result.returncode == 2 and "KeyError" in result.stderr and MARKER not in result.stderr
    assert MARKER in (passed.private / "logs/prepare_fixtures.traceback.log").read_text()


def test_the_scan_fires_on_a_private_path_and_nothing_is_published(site):
    site.plan(rows=token_rows())
    site.refuses(site.prepare("--model", site.folder / "model"), "privacy scan", "absolute path")
    assert not site.output.exists()


def test_the_scan_fires_on_a_file_that_is_named_after_a_session(site, tokenizer):
    site.trace = site.folder / f"{MARKER}-s3.jsonl"
    result = site.both(marked_rows(), "--tokenizer", tokenizer)
    site.refuses(result, "'source_trace' holds a request or session id")
    assert not site.output.exists() and MARKER not in result.stderr


def test_the_scan_fires_if_the_writer_leaks_and_older_fixtures_stay_as_they_were(
    passed, monkeypatch
):
    before = contents(passed.output / "fixtures")
    monkeypatch.setattr(fixture.PrefixTrie, "add", lambda _, keys: ([(keys >> 40).tolist()], 0))
    result = passed.prepare()
    assert result.returncode == 2 and "frontier.csv holds ids that do not count up" in result.stderr
    assert contents(passed.output / "fixtures") == before and not passed.manifest.exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '{"note": "my account"}'),
        ("a.json", '{"note": "word"}'),
        ("a.json", '{"tokens": [5, 9]}'),
        ("a.json", '{"my account": 1}'),
        ("a.json", f'{{"sha256": "{"ab" * 32}"}}'),
        ("a.json", '{"path": "C:\\\\Users\\\\me"}'),
        ("a.json", '{"fixture_id": "fidelity_p1_unknown_low1"}'),
        ("frontier.csv", "prompt\n"),
        ("frontier.csv", fixture.CSV_HEADER + "0.000000000000,16,1,alice,[0]\n"),
        ("frontier.csv", fixture.CSV_HEADER + "0.000000000000,16,1,4711,[0]\n"),
        ("frontier.csv", fixture.CSV_HEADER + "0.000000000000,32,1,0,[0|2]\n"),
        ("sidecar.jsonl", '{"request_id": "q1"}\n'),
    ],
)
def test_the_scan_accepts_only_what_it_knows(tmp_path, name, content):
    (tmp_path / "good.json").write_text('{"fixture_id": "fidelity_p1_tp1_low1", "n": 1}')
    assert scan(tmp_path, ["tp1"], [], []) == []
    (tmp_path / name).write_text(content)
    assert len(scan(tmp_path, ["tp1"], [], [])) == 1


def test_the_private_root_and_public_files_stay_apart(passed):
    inner = passed.output / "work"
    passed.refuses(passed.prepare("--private-root", inner), "inside --output")
    assert not inner.exists()
    passed.refuses(passed.prepare("--private-root", passed.folder), "--output lies inside")
    result = passed.prepare("--public-manifest", passed.private / "manifest.json")
    passed.refuses(result, "--public-manifest lies inside")


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX modes and links")
def test_the_private_root_is_closed_and_a_link_does_not_hide_where_it_is(passed):
    passed.private.chmod(0o755)
    passed.prepare()
    assert stat.S_IMODE(passed.private.stat().st_mode) == 0o700
    (passed.folder / "link").symlink_to(passed.output)
    passed.refuses(passed.prepare("--private-root", passed.folder / "link/work"), "inside --output")
    passed.private.chmod(0o1777)
    passed.refuses(passed.plan(), "shared folder")
    assert stat.S_IMODE(passed.private.stat().st_mode) == 0o1777
