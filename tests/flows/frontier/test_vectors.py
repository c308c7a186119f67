"""The arithmetic that existing manifests and Frontier itself depend on."""

from array import array
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flows.frontier.blocks import KeyMaker, PrefixTrie, hit_blocks
from flows.frontier.rows import session_u
from flows.frontier.selection import Band, Request, evidence
from support.frontier import write_rows


def test_the_three_order_hashes(tmp_path):
    band = tmp_path / "band.jsonl"
    band.write_text(
        '{"request_id": "a", "timestamp": 0, "input_length": 40, "output_length": 1}\n\n'
        '{"request_id": "", "id": 7, "timestamp": 1.5, "input_length": 32, "output_length": 1}\n'
        '{"id": 0, "timestamp": 100000.1, "input_length": 8192, "output_length": 1}\n'
    )
    requests = Band.read(band).retained
    assert [r.identifier for r in requests] == ["a", "7", "3"]
    assert [r.arrival for r in requests] == [
        *("0.000000000000", "0.150000000000", "10000.010000000002")
    ]
    assert list(evidence(requests).values()) == [
        3,
        "69bf70bd12a863fa96b2d5682c4888746c31647617e1facea37704ddc8b7f23d",
        "d44d64ef177c2635b01c2d0f1eabe7245413cbece03f1acc90413c1f819bc6f7",
        "af6010ff82175b3f87d0aa8bc57c1fb632b12dc357732bfba8374f9478a57f62",
    ]


def test_a_session_gives_its_sampling_u():
    assert (session_u("s1"), session_u("row:0")) == (0.9091199777348566, 0.07676851070502755)


def test_retention_keeps_0_to_8192_tokens_in_order_of_time_then_row(tmp_path):
    pairs = [(5, 8192), (1, 8193), (2, 0), (2, 7), (0, -1)]
    rows = [{"timestamp": t, "input_length": n, "output_length": 1} for t, n in pairs]
    band = Band.read(write_rows(tmp_path / "band.jsonl", rows))
    assert (band.rows, [r.row_index for r in band.retained]) == (5, [2, 3, 0])


def band_of(count):
    return Band(count, [Request(n, n, n / 1000, 1, 1, "", "") for n in range(count)])


def test_the_pool_is_spread_over_the_retained_rows():
    places = [request.row_index for request in band_of(700).pool(1, 512)]
    assert (places[:4], places[-1], len(set(places))) == ([0, 1, 2, 4], 698, 512)
    assert len(band_of(700).pool(4, 512)) == 700


@pytest.mark.parametrize("count", [0, 200])
def test_a_small_pool_holds_each_row_once(count):
    assert [request.row_index for request in band_of(count).pool(1, 512)] == list(range(count))


def test_a_row_on_the_anchor_is_selected():
    assert len(band_of(10).select(4, 512, 0.004)) == 5


def numbered(prompts):
    maker, trie = KeyMaker(), PrefixTrie()
    for prompt in prompts:
        ids, seen = trie.add(maker.of_tokens(array("I", prompt).tobytes()))
        yield list(chain(*ids)), hit_blocks(seen, len(prompt))


def test_block_ids_and_hits():
    prompts = [range(40), range(32), [*range(16), *range(100, 134)], range(15)]
    assert list(numbered(prompts)) == [([0, 1], 0), ([0, 1], 1), ([0, 2, 3], 1), ([], 0)]


@given(st.lists(st.lists(st.integers(0, 2), max_size=7), max_size=25))
def test_equal_ids_mean_equal_whole_prefixes(block_lists):
    nodes, expected = {}, []
    for blocks in block_lists:
        before = len(nodes)
        ids = [nodes.setdefault(tuple(blocks[: n + 1]), len(nodes)) for n in range(len(blocks))]
        expected.append((ids, sum(i < before for i in ids)))
    prompts = [[*(token for b in blocks for token in [0] * 15 + [b]), 9] for blocks in block_lists]
    assert list(numbered(prompts)) == expected


def test_keys_of_different_kinds_never_match():
    maker, trie = KeyMaker(), PrefixTrie()
    trie.add(maker.of_tokens(bytes(64)))
    assert trie.add(maker.of_hash_ids([0], 16, 16))[1] == 0
    assert trie.add(maker.of_hash_ids(["0"], 16, 16))[1] == 0
    assert trie.add(maker.of_hash_ids([0], 16, 16))[1] == 1


def test_a_long_hash_block_is_shared_as_far_as_both_prompts_reach():
    maker, trie = KeyMaker(), PrefixTrie()
    assert trie.add(maker.of_hash_ids([7, 8], 64, 100)) == ([range(6)], 0)
    assert trie.add(maker.of_hash_ids([7, 8, 9], 64, 150)) == ([range(6), range(6, 9)], 6)
