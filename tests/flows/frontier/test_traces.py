"""Traces in each format and as people save them, and the pilot step's own refusals."""

import json

import pytest

from edgeproof.errors import StepError
from flows.frontier import rows as native
from flows.frontier.formats import FORMATS, read_trace
from support.frontier import contents, load, load_lines, table, token_rows, with_content, write_rows

EVERY_ROW = ("--low-anchor=1", "--high-anchor=1", "--pool-size=1")
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\r\n" + "".join(
    f"2023-11-16 18:15:{59 - n:02d}.000000{n % 10},{40 + n},7\r\n" for n in range(20)
)
TRACES = {
    "native": token_rows(),
    "mooncake": [
        {"timestamp": 500 * n, "input_length": 600, "output_length": 3, "hash_ids": [0, n + 1]}
        for n in range(20)
    ],
    "bailian": [
        {
            "chat_id": n,
            "parent_chat_id": n - 1 if n % 3 else -1,
            "timestamp": n,
            "input_length": 20,
            "output_length": 3,
            "hash_ids": [n // 3, 100 + n],
        }
        for n in reversed(range(30))
    ],
    "tau-bench": [
        {"traj": [{"role": r, "content": f"the {n}"} for r in ["user", "assistant"] * 2]}
        for n in range(6)
    ],
}


def write_trace(site, format):
    write_rows(site.trace, TRACES.get(format, []))
    if format == "azure":
        site.trace.write_bytes(AZURE.encode())


def banded(site):
    rows = load_lines(site.private / "low1.jsonl") + load_lines(site.private / "high1.jsonl")
    return sorted(rows, key=lambda row: row["timestamp"])


@pytest.mark.parametrize("actual", FORMATS)
def test_a_wrong_format_is_refused_with_the_name_of_the_right_one(site, actual):
    write_trace(site, actual)
    for declared in set(FORMATS) - {actual}:
        site.refuses(site.plan("--format", declared), f"--format {actual} ")


def test_mooncake_times_are_milliseconds_and_an_id_covers_32_blocks(site):
    write_trace(site, "mooncake")
    assert site.plan("--format=Mooncake", *EVERY_ROW).returncode == site.prepare().returncode == 0
    assert [row["timestamp"] for row in banded(site)][:3] == [0, 0.5, 1]
    hits = [row["expected_hit_blocks"] for row in load_lines(site.fixture() / "sidecar.jsonl")]
    assert hits[:3] == [0, 32, 32]


def test_azure_times_count_from_the_earliest_row_and_nothing_is_shared(site):
    write_trace(site, "azure")
    assert site.plan("--format=azure", *EVERY_ROW).returncode == site.prepare().returncode == 0
    first = [(r["timestamp"], r["input_length"], r["session_id"]) for r in banded(site)[:2]]
    assert first == [(0, 59, "row:19"), (0.9999999, 58, "row:18")]
    ids = [row["block_hash_ids"] for row in table(site.fixture() / "frontier.csv")]
    assert ids[:2] == ["[0|1|2]", "[3|4|5]"]


def test_a_bailian_session_is_the_root_of_its_chain_in_any_row_order(site):
    rows = [row for row in TRACES["bailian"] if row["chat_id"] != 3]
    assert site.plan("--format=bailian", *EVERY_ROW, rows=rows).returncode == 0
    assert [row["session_id"] for row in banded(site)[:6]] == ["0", "0", "0", "3", "3", "6"]
    rows[-1] = {**rows[-1], "parent_chat_id": 2}
    site.refuses(site.plan("--format=bailian", rows=rows), "'parent_chat_id'", "loop")


def test_each_tau_bench_reply_answers_a_request(site, tokenizer):
    write_trace(site, "tau-bench")
    site.refuses(site.plan("--format=tau-bench"), "line 1", "--tokenizer")
    assert site.plan("--format=tau-bench", "--tokenizer", tokenizer, *EVERY_ROW).returncode == 0
    rows = banded(site)
    assert [(r["timestamp"], len(r["messages"])) for r in rows[:3]] == [(0, 1), (30, 1), (50, 3)]
    assert (len(rows), rows[0]["output_length"]) == (12, 3)
    assert site.prepare("--tokenizer", tokenizer).returncode == 0


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", ""),
        lambda text: text.replace(",", ";").lower(),
        lambda text: text.replace(",", "\t").replace("\r\n", "\n\n"),
        lambda text: "Requests, November\r\n\r\n" + text + ",,\r\n",
        lambda text: text.replace(" 18", "T19").replace(",4", "+01:00,4").replace(",5", "+01:00,5"),
    ],
)
def test_an_azure_file_as_people_save_it_gives_the_same_bands(site, saved):
    write_trace(site, "azure")
    site.plan("--format=azure", *EVERY_ROW)
    clean = banded(site)
    site.trace.write_bytes(saved(AZURE).encode())
    assert site.plan("--format=azure", *EVERY_ROW).returncode == 0
    assert banded(site) == clean


@pytest.mark.parametrize(
    ("row", "field"),
    [("01/02/2023 10:00,5,5", "TIMESTAMP"), ("2023-11-16 18:00:00,1.200,5", "ContextTokens")],
)
def test_an_ambiguous_azure_cell_is_refused(site, row, field):
    write_rows(site.trace, []).write_bytes((AZURE + row).encode())
    site.refuses(site.plan("--format=azure"), "line 22", field)


def test_a_bom_crlf_blank_lines_and_u2028_change_no_fixture(passed):
    clean = contents(passed.output / "fixtures")
    lines = [json.dumps({**row, "note": "a\u2028b"}, ensure_ascii=False) for row in token_rows()]
    passed.trace.write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    assert passed.prepare().returncode == 0
    assert contents(passed.output / "fixtures") == clean


@pytest.mark.parametrize("format", ["native", "mooncake", "bailian"])
def test_whole_numbers_written_with_a_point_change_no_fixture(site, format):
    results = []
    for rows in (TRACES[format], json.loads(json.dumps(TRACES[format]), parse_int=float)):
        assert site.plan("--format", format, *EVERY_ROW, rows=rows).returncode == 0
        assert site.prepare().returncode == 0
        results.append(contents(site.output / "fixtures"))
    assert results[0] == results[1]


def test_blank_lines_that_change_the_sampling_are_pointed_out(site):
    write_trace(site, "mooncake")
    assert "blank lines" not in site.plan("--format=mooncake", *EVERY_ROW).stderr
    site.trace.write_bytes(b"\n" + site.trace.read_bytes())
    assert "blank lines" in site.plan("--format=mooncake", *EVERY_ROW).stderr


def test_a_sampling_u_of_1_is_in_the_top_band(site):
    site.plan(rows=with_content(lambda n: {"input_length": 5, "sampling_u": n % 3 / 2}))
    assert {row["sampling_u"] for row in load_lines(site.private / "high1.jsonl")} == {0, 1}


@pytest.mark.parametrize(
    "change",
    [
        {"timestamp": -1},
        {"timestamp": 10**400},
        {"output_length": None},
        {"output_length": True},
        {"input_length": 1.5},
        {"sampling_u": 1.5},
        {"session_id": {}},
        {"prompt_token_ids": [1, -1]},
        {"prompt_token_ids": "1 2"},
        {"hash_ids": [1e17], "prompt_token_ids": None},
        {"hash_block_tokens": 24, "hash_ids": [1], "prompt_token_ids": None},
    ],
)
def test_a_bad_field_is_named_with_its_line(site, change):
    rows = token_rows()
    rows[2].update(change)
    site.refuses(site.plan(rows=rows), f"trace.jsonl, line 3: '{next(iter(change))}'")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\n", "no requests"),
        (b'{"timestamp": NaN}', "not a finite number"),
        (b"[" * 5000, "nested deeper"),
        ('{"timestamp": 1}'.encode("utf-16"), "UTF-8"),
        (b" " * 2000, "over the limit"),
    ],
    ids=["empty", "nan", "deep", "utf-16", "long"],
)
def test_an_unreadable_trace_is_refused(site, monkeypatch, content, words):
    monkeypatch.setattr(native, "MAX_LINE_BYTES", 1999 if "limit" in words else 9999)
    write_rows(site.trace, []).write_bytes(content)
    site.refuses(site.plan(), "trace.jsonl", words)


def test_the_pilot_step_says_which_flag_to_change(site):
    site.refuses(site.plan("--pool-size=21", rows=token_rows()), "--pool-size 20 or less")
    site.refuses(site.plan("--cell=1:8:99"), "--cell")
    rows = with_content(lambda n: {"input_length": 5, "sampling_u": 0.4 + n % 2 / 10})
    site.refuses(site.plan(rows=rows), "--low-anchor to 0.801")
    assert not site.pilot.exists()
    assert site.plan("--low-anchor=0.801").returncode == 0
    assert load(site.pilot)["pool_size"] == 8


def test_a_trace_as_a_spreadsheet_or_pandas_saves_it_gives_the_same_rows(tmp_path):
    def read(text, format):
        (path := tmp_path / "trace").write_text(text)
        return [row.fields for row in read_trace(path, format, None)]

    respelled = AZURE.replace("ContextTokens", "Context Tokens").replace(",40,", ",4.0E+01,")
    assert read(respelled, "azure") == read(AZURE, "azure")
    for count in ("4.05E+01", "4.000", "4E+999"):
        with pytest.raises(StepError, match="line 2: 'ContextTokens' must be a whole number"):
            read(AZURE.replace(",40,", f",{count},"), "azure")

    rows = [{**row, "score": float("nan")} for row in TRACES["mooncake"]]
    lines = read("\n".join(map(json.dumps, rows)), "mooncake")
    assert read(json.dumps(rows, indent=2), "mooncake") == lines and len(lines) == 20
    with pytest.raises(StepError, match="item 1: 'sampling_u' is not a finite number"):
        read(json.dumps([{**rows[0], "sampling_u": float("nan")}]), "mooncake")
