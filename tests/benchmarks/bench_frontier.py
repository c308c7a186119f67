"""Tokenizing and hashing beside a plain per-request loop, and growth at ten times the rows."""

import hashlib
import json
import os
import random
import time
from array import array
from itertools import chain
from unittest.mock import patch

from measure import Result, cost

from flows.frontier import chat
from flows.frontier.blocks import KeyMaker, PrefixTrie
from flows.frontier.rows import Row
from flows.frontier.tokens import Encoder
from flows.sources import checkpoints
from support.steps import PUBLIC_DATA, command

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAU_BENCH = PUBLIC_DATA / "data" / "frontier" / "tau_bench_airline.jsonl"


def prose(draw, words):
    syllables = ["an", "ter", "the", "in", "or", "con", "est", "ly", "re", "at", "ion", "er"]
    return " ".join("".join(draw.choices(syllables, k=draw.randint(1, 3))) for _ in range(words))


def made_conversations(count, turns, words):
    draw = random.Random(0)
    system = {"role": "system", "content": prose(draw, 12 * words)}
    for _ in range(count):
        roles = ["user", "assistant"] * turns
        yield [system, *({"role": role, "content": prose(draw, words)} for role in roles)]


def requests_of(conversation):
    return [conversation[:n] for n, m in enumerate(conversation) if m["role"] == "assistant"]


def multi_turn():
    """tau-bench's trial 0 where the public samples are at hand; otherwise chats of its shape."""
    if TAU_BENCH.exists():
        records = map(json.loads, TAU_BENCH.read_bytes().splitlines())
        name, conversations = "tau-bench", [r["traj"] for r in records if r["trial"] == 0]
    else:
        name, conversations = "made-up", made_conversations(40, 14, 70)
    return name, [{"messages": m} for c in conversations for m in requests_of(c)]


def plain_loop(tokenizer, rows):
    """Tokenize each request whole, chain SHA-256 over its blocks, and number the digests."""
    numbers, tokens, blocks = {}, [], []
    for row in rows:
        ids = tokenizer.apply_chat_template(
            chat.renderable(row), add_generation_prompt=True, return_dict=False
        )
        digest, of_row = b"", []
        for start in range(0, len(ids) - 15, 16):
            digest = hashlib.sha256(digest + array("I", ids[start : start + 16]).tobytes()).digest()
            of_row.append(numbers.setdefault(digest, len(numbers)))
        tokens.append(ids)
        blocks.append(of_row)
    return tokens, blocks


def ours(encoder, rows):
    maker, trie, tokens, blocks = KeyMaker(), PrefixTrie(), [], []
    for _, ids in encoder.encode(rows):
        tokens.append(ids)
        blocks.append(list(chain(*trie.add(maker.of_tokens(ids))[0])))
    return tokens, blocks


@patch.dict(os.environ, TOKENIZERS_PARALLELISM="false")
def race(name, records, target, folder):
    """On one core, so that our batches gain nothing from a second. Each run starts cold."""
    rows = [Row(fields, n, "row", len(json.dumps(fields))) for n, fields in enumerate(records)]
    seconds, results = {"ours": [], "plain": []}, {}
    for side in ("ours", "plain") * 5:
        encoder = Encoder(
            checkpoints.resolve(TOKENIZER, weights=False).folder, folder / "tokenizer.log"
        )
        tokenizer = encoder.tokenizer
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}])  # compiles the template
        started = time.process_time()
        results[side] = ours(encoder, rows) if side == "ours" else plain_loop(tokenizer, rows)
        seconds[side].append(time.process_time() - started)
    tokens, blocks = results["ours"]
    if ([array("I", ids).tolist() for ids in tokens], blocks) != results["plain"]:
        raise RuntimeError(f"{name}: the token or block ids differ from the plain loop's")
    return Result(name, min(seconds["ours"]), min(seconds["plain"]), "CPU s", ">=", target)


def both_steps(folder, conversations):
    """CPU seconds, peak MB and the trace's MB, for chats of eight turns."""
    folder.mkdir()
    with (folder / "trace.jsonl").open("w") as trace:
        for number, conversation in enumerate(made_conversations(conversations, 8, 60)):
            for turn, messages in enumerate(requests_of(conversation)):
                row = {"timestamp": number + 9 * turn, "session_id": number, "output_length": 90}
                print(json.dumps({**row, "messages": messages}), file=trace)
    shared = ["--private-root=private", f"--tokenizer={TOKENIZER}"]
    plan = cost(command("plan_pilot.py", *shared, "--trace=trace.jsonl", "--pool-size=256"), folder)
    files = [
        *("--pilot-manifest=private/pilot_manifest.json", "--source-window-id=w0"),
        *("--source-windows=private/source_windows.json", "--output=public"),
        "--public-manifest=public/manifest.json",
    ]
    prepare = cost(command("prepare_fixtures.py", *shared, *files), folder)
    size = (folder / "trace.jsonl").stat().st_size / 1e6
    return plan.cpu_s + prepare.cpu_s, max(plan.peak_mb, prepare.peak_mb), size


def run(folder):
    draw = random.Random(1)
    unrelated = [{"messages": [{"role": "user", "content": prose(draw, 700)}]} for _ in range(400)]
    name, chats = multi_turn()
    yield race(f"fixtures: {len(chats)} {name} requests, vs a plain loop", chats, 8, folder)
    yield race("fixtures: unrelated prompts, vs a plain loop", unrelated, 1, folder)

    small_s, small_mb, small_trace = both_steps(folder / "small", 160)
    large_s, large_mb, large_trace = both_steps(folder / "large", 1600)
    yield Result("fixtures: ten times the rows, vs 1,280", large_s, small_s, "CPU s", "<=", 11)
    # Holding the selected prompts would add about half of the text that the trace gains.
    growth = large_mb - small_mb, large_trace - small_trace
    yield Result("fixtures: memory added at ten times, vs text added", *growth, "MB", "<=", 0.25)
