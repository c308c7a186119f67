import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproof.errors import StepError
from flows.inputs.batches import Sample, batches, split
from flows.inputs.texts import Text


def samples(tokens):
    return [Sample(Text(str(place), ""), tuple(ids)) for place, ids in enumerate(tokens)]


def tokens_of(group):
    return sorted(sample.tokens for sample in group)


TOKENS = st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=20), max_size=120)


@given(TOKENS.map(lambda drawn: [[7], [8], *drawn]))
def test_each_distinct_text_is_in_one_set_whatever_the_order(tokens):
    search, held_out = split(samples(tokens), "texts")
    assert search and held_out
    assert tokens_of(search + held_out) == sorted(set(map(tuple, tokens)))
    assert tokens_of(split(samples(tokens[::-1]), "texts")[0]) == tokens_of(search)


@given(TOKENS)
def test_batches_hold_every_text_once_and_whole(tokens):
    cases = list(batches(samples(tokens), "case", longest=20))
    assert tokens_of(s for case in cases for s in case.samples) == tokens_of(samples(tokens))
    assert all(len(s.tokens) <= case.length <= 20 for case in cases for s in case.samples)


def test_one_text_given_twice_cannot_fill_both_sets():
    with pytest.raises(StepError, match="two or more texts"):
        split(samples([[1, 2], [1, 2]]), "texts")
