"""The fast paths give the ids of transformers' own, for tokenizers that tempt them not to."""

import json
import shutil
from array import array

import pytest

from flows.frontier import chat, segments, tokens
from flows.frontier.rows import Row
from support.frontier import load, load_lines, save_tokenizer, table, with_content

TOOLS = [{"type": "function", "function": {"name": "find", "description": "the question"}}]


def chats(count=60):
    for n in range(count):
        turns = [{"role": "user", "content": f"the user asks {k} é "} for k in range(n % 5 + 1)]
        # Only rows that no spot check reaches quote a special token.
        quoted = [{"role": "user", "content": "a<|open|>b <|close|>"}] if n % 50 == 7 else []
        yield Row({"messages": turns + quoted}, n, f"line {n}", 50_000)


def encode(folder, tmp_path):
    encoder = tokens.Encoder(folder, tmp_path / "log")
    found = encoder.settled(
        lambda: [array("I", ids).tolist() for _, ids in encoder.encode(chats())]
    )
    reference = [
        encoder.tokenizer.apply_chat_template(
            row.fields["messages"], add_generation_prompt=True, return_dict=False
        )
        for row in chats()
    ]
    assert found == reference
    return encoder


@pytest.mark.parametrize(
    ("kind", "cuts"),
    [
        ({}, ["<s>", "<|open|>", "<|close|>"]),
        ({"metaspace": True}, ["<s>", "<|open|>", "<|close|>"]),
        ({"strip": True}, []),
        ({"split_special_tokens": True}, []),
        ({"extra": ["a<|op"]}, ["<s>", "<|close|>"]),
        ({"sanitize_control_tokens": True}, ["<s>", "<|open|>", "<|close|>"]),
    ],
)
def test_ids_equal_the_reference_path(tmp_path, kind, cuts):
    encoder = encode(save_tokenizer(tmp_path / "tokenizer", **kind), tmp_path)
    assert sorted(segments.cut_tokens(encoder.tokenizer)) == sorted(cuts)
    assert encoder.paths[0] == "segments"


@pytest.mark.parametrize("place", [0, 50, 59])
def test_a_checked_row_that_differs_starts_all_rows_again(tmp_path, tokenizer, monkeypatch, place):
    real, calls = segments.SegmentCache.encode, iter(range(60))

    def faulty(cache, texts):
        return [ids[4:] if next(calls) in (3, place) else ids for ids in real(cache, texts)]

    monkeypatch.setattr(segments.SegmentCache, "encode", faulty)
    assert encode(tokenizer, tmp_path).paths[0] == "whole texts"


def test_the_reference_path_is_the_last_resort(tmp_path, tokenizer, monkeypatch):
    for module in (segments, tokens):
        monkeypatch.setattr(module, "encode_whole", lambda _, texts, special=0: [b""] * len(texts))
    assert encode(tokenizer, tmp_path).paths == ["reference"]


def test_a_full_cache_forgets_and_stays_right(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(segments, "CACHE_CHARACTERS", 10)
    assert encode(tokenizer, tmp_path).paths[0] == "segments"


def test_messages_as_apis_log_them_are_made_renderable():
    calls = [{"function": {"arguments": text}} for text in ('{"b": 1}', "{cut", "[1]")]
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "assistant", "content": None, "tool_calls": calls}]
    first, second = chat.renderable(
        Row({"messages": [*messages, {"role": "user", "content": parts}]}, 0, "")
    )
    assert (first["content"], second["content"]) == ("", "one\ntwo")
    assert [c["function"]["arguments"] for c in first["tool_calls"]] == [{"b": 1}, "{cut", "[1]"]


def test_text_and_its_token_ids_give_the_same_fixture(site, tokenizer):
    """Tools keep the order of their keys through the band, and a prompt gets its <s>."""
    loaded = tokens.Encoder(tokenizer, site.folder / "log").tokenizer

    def as_text(n):
        if n % 4 == 3:
            return {"prompt": f"the question {n // 8} " * 9}
        return {"messages": [{"role": "user", "content": f"asks {n // 2} " * 9}], "tools": TOOLS}

    def as_ids(n):
        row = as_text(n)
        if "prompt" in row:
            return {"prompt_token_ids": loaded(row["prompt"])["input_ids"]}
        ids = loaded.apply_chat_template(
            row["messages"], tools=TOOLS, add_generation_prompt=True, return_dict=False
        )
        return {"prompt_token_ids": ids}

    mixed = with_content(lambda n: as_text(n) if n % 2 else as_ids(n))
    assert site.both(mixed, "--tokenizer", tokenizer).returncode == 0
    from_text = table(site.fixture() / "frontier.csv")
    assert json.dumps(load_lines(site.private / "low1.jsonl")[1]["tools"]) == json.dumps(TOOLS)
    described = load(site.fixture() / "fixture_manifest.json")["tokenizer"]
    assert len(described["backend_sha256"]) == len(described["chat_template_sha256"]) == 64
    assert site.both(with_content(as_ids)).returncode == 0
    assert table(site.fixture() / "frontier.csv") == from_text


def test_another_tokenizer_than_the_pilots_stops(site, tokenizer):
    own = shutil.copytree(tokenizer, site.folder / "tokenizer")
    rows = with_content(lambda n: {"messages": [{"role": "user", "content": "the user"}]})
    assert site.both(rows, "--tokenizer", own).returncode == 0
    (own / "chat_template.jinja").write_text("{{ messages[0].content }}")
    result = site.prepare("--tokenizer", own, "--band-root", site.private)
    assert result.flags == ["token_gate_low1", "token_gate_high1"]


@pytest.mark.parametrize(
    ("removed", "words"),
    [("tokenizer.json", "no fast tokenizer"), ("chat_template.jinja", "no chat template")],
)
def test_an_incomplete_tokenizer_is_refused(site, tokenizer, removed, words):
    own = shutil.copytree(tokenizer, site.folder / "tokenizer")
    (own / removed).unlink()
    rows = with_content(lambda n: {"messages": [{"role": "user", "content": "the user"}]})
    site.refuses(site.plan("--tokenizer", own, rows=rows), words)
