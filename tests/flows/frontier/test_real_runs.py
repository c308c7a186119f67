"""The Make target as users run it, and agreement with what Frontier itself recorded."""

import json
import re
from itertools import pairwise
from pathlib import Path

import pytest

from flows.frontier.blocks import hit_blocks
from flows.frontier.rows import Row
from flows.frontier.tokens import Encoder
from flows.sources import checkpoints
from support.frontier import Site, contents, load, load_lines, table, with_content, write_rows
from support.steps import run_make, run_script

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASS = {"entries": 12, "red_flags": [], "status": "PASS"}


@pytest.fixture
def data(public_data):
    return public_data("data/frontier")


def recorded_hits(folder):
    rows = sorted(table(folder / "request_metrics.csv"), key=lambda row: int(row["Request Id"]))
    assert all(row["request_e2e_time"] for row in rows)
    return [int(float(row["request_prefix_cache_hit_blocks"])) for row in rows]


def expected_hits(fixture):
    return [row["expected_hit_blocks"] for row in load_lines(fixture / "sidecar.jsonl")]


@pytest.mark.slow
def test_make_fixtures_gives_the_same_bytes_in_any_folder(tmp_path):
    folders = [tmp_path / "one", tmp_path / "côté two"]
    for folder in folders:
        folder.mkdir()
        assert json.loads(run_make("fixtures", cwd=folder).stdout) == PASS
    first, second = (contents(folder / "results/frontier") for folder in folders)
    assert len(first) == 49 and first == second
    for name in filter(lambda name: name.endswith("fixture_manifest.json"), first):
        described = json.loads(first[name])
        assert described["oracle_exact"]
        assert described["expected_hit_blocks"] > described["distinct_blocks"] > 100

    assert run_make("fixtures", "TRACE=absent.jsonl", cwd=folders[0]).returncode != 0
    assert not (folders[0] / "results/frontier/manifest.json").exists()


@pytest.mark.slow
def test_neither_step_imports_torch_and_prepare_never_downloads(site, tokenizer):
    rows = with_content(lambda n: {"messages": [{"role": "user", "content": f"the user {n}"}]})
    write_rows(site.trace, rows)
    plan = ["--trace", site.trace, "--private-root", site.private, "--pool-size=8"]
    for script, words in (
        ("plan_pilot.py", plan),
        ("prepare_fixtures.py", site.prepare_words("--expect-cells=6")),
    ):
        env = {"PYTHONPROFILEIMPORTTIME": "1"}
        result = run_script(script, *words, "--tokenizer", tokenizer, env=env)
        assert result.returncode == 0
        log = result.stderr + (site.private / "logs" / script).with_suffix(".log").read_text()
        assert "transformers.utils" in log and not re.search(r"\| +torch\.", log)

    (site.folder / "hub").mkdir()
    words = site.prepare_words("--tokenizer", SMOLLM)
    result = run_script(
        "prepare_fixtures.py", *words, env={"HF_HUB_CACHE": str(site.folder / "hub")}
    )
    site.refuses(result, "never downloads")
    assert not list((site.folder / "hub").rglob("*.json"))


@pytest.mark.slow
def test_mooncake_gives_the_recorded_pilot_fixture_flags_and_hits(data):
    trace, recorded = data / "mooncake_conversation.jsonl", data / "recorded/mooncake_low1"
    assert json.loads(run_make("fixtures", f"TRACE={trace}", "FORMAT=mooncake").stdout) == PASS
    pilot = load(Path("cache/frontier/pilot_manifest.json"))
    for holder, key in [
        (pilot, "pool_size"),
        *((c, "num_blocks") for c in pilot["cells"].values()),
    ]:
        del holder[key]
    assert pilot == load(recorded / "pilot_manifest.json")
    fixture = Path("results/frontier/fixtures/fidelity_p1_tp1_mns64_low1")
    for name in ("frontier.csv", "sidecar.jsonl"):
        assert (fixture / name).read_bytes() == (recorded / name).read_bytes()
    assert expected_hits(fixture) == recorded_hits(recorded)

    def settings(words):
        pairs = pairwise([*words, "--"])
        return {a: None if b[:2] == "--" else b for a, b in pairs if a[:2] == "--"}

    ours = load(Path(f"results/frontier/configs/{fixture.name}.json"))["frontier"]["args"]
    ran = [word for word in (recorded / "flags.txt").read_text().split() if "dummy" not in word]
    assert settings(ours) == settings(ran)


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("azure_llm_2023_conv.csv", ["FORMAT=azure"]),
        ("azure_llm_2023_code.csv", ["FORMAT=azure"]),
        ("tau_bench_airline.jsonl", ["FORMAT=tau-bench", f"TOKENIZER={SMOLLM}"]),
    ],
)
def test_a_public_trace_gives_fixtures_with_one_command(data, name, words):
    assert words[0] in run_make("fixtures", f"TRACE={data / name}").stderr
    assert json.loads(run_make("fixtures", f"TRACE={data / name}", *words).stdout) == PASS


@pytest.mark.slow
def test_real_chats_give_the_fixture_and_hits_that_frontier_recorded(data, tmp_path):
    rows = []
    for number, record in enumerate(load_lines(data / "tau_bench_airline.jsonl")[:8]):
        replies = [n for n, message in enumerate(record["traj"]) if message["role"] == "assistant"]
        for turn, place in enumerate(replies[:12]):
            row = {"timestamp": 30 * number + 50 * turn, "session_id": number, "sampling_u": 0}
            rows.append({**row, "output_length": 8, "messages": record["traj"][:place]})
    rows.append({"timestamp": 0, "sampling_u": 0.5, "input_length": 1, "output_length": 1})
    site, shared = Site(tmp_path), ["--tokenizer", SMOLLM]
    assert site.plan(*shared, "--pool-size=1", rows=rows).returncode == 0
    assert site.prepare(*shared).returncode == 0
    recorded = data / "recorded/tau_chat"
    assert table(site.fixture() / "frontier.csv")[:80] == table(recorded / "frontier.csv")
    assert expected_hits(site.fixture())[:80] == recorded_hits(recorded)


def test_the_oracle_agrees_with_frontier_on_edge_cases(data):
    known, hits = set(), []
    for row in table(data / "recorded/edge/frontier.csv"):
        ids = re.findall(r"\d+", row["block_hash_ids"])
        hits.append(hit_blocks(len(known.intersection(ids)), int(row["num_prefill_tokens"])))
        known.update(ids)
    assert hits == recorded_hits(data / "recorded/edge")


@pytest.mark.slow
def test_hello_is_31_tokens_of_smollm2(tmp_path):
    encoder = Encoder(checkpoints.resolve(SMOLLM, weights=False).folder, tmp_path / "log")
    [(_, ids)] = encoder.encode([Row({"messages": [{"role": "user", "content": "Hello"}]}, 0, "")])
    tokens = memoryview(ids).cast("I").tolist()
    assert (len(tokens), tokens[:4]) == (31, [1, 9690, 198, 2683])
