"""Each gate of decode-check alone, on made-up results."""

from types import SimpleNamespace as Made

import numpy as np
import pytest

from edgeproof.backends.decoding import Call
from edgeproof.compare.limits import Budget
from edgeproof.running.examination import Examination
from flows.decode import cache, weights
from support.graphs import random_values
from support.judging import changed

TOKENS = 200
LOG_PROBS = np.log(np.tile([0.5, 0.3, 0.2], (TOKENS, 1)))
SKETCH = np.concatenate([random_values(2, TOKENS, 4), np.ones((2, TOKENS, 1))], 2)
SCENARIO = cache.Scenario("steps", [Call(np.zeros(TOKENS), 0, decode=True)])


def moved(by, rows):
    return changed(LOG_PROBS, rows, np.log([0.5 + by, 0.3 - by, 0.2]))


def baseline(dtype="float32"):
    tensors = [Made(input="k", output=f"k{n}", layer=n) for n in range(2)]
    layout, graph = Made(cache=tensors, logits="y"), Made(outputs={"y": Made(dtype="float32")})
    decoder = Made(layout=layout, graph=graph, cache_types=[dtype])
    return cache._Baseline(
        {"log_probs": LOG_PROBS, "cache": SKETCH}, np.ones(TOKENS, bool), decoder
    )


def test_one_token_that_differs_from_the_prefill_fails_unless_the_cache_is_of_halves():
    for dtype, passed in (("float32", False), ("float16", True)):
        (check,) = baseline(dtype).logit_checks(SCENARIO, {"log_probs": moved(5e-4, 7)})
        assert check.passed == passed and check.detail.endswith("position 7")


@pytest.mark.parametrize("value", [np.nan, SKETCH[1, 9, 0] + 0.01])
def test_one_wrong_value_of_the_cache_fails_and_is_placed(value):
    assert baseline().cache_check(SCENARIO, SKETCH)[0].passed
    check, first = baseline().cache_check(SCENARIO, changed(SKETCH, (1, 9, 0), value))
    assert not check.passed and (first["layer"], first["slot"]) == (1, 9)


@pytest.mark.parametrize(
    "outputs, failed",
    [
        ({}, []),
        ({"log_probs": moved(0.04, slice(None))}, ["kl_mean"]),
        ({"log_probs": moved(0.1, slice(4))}, ["kl_p99"]),
        ({"top": np.arange(TOKENS) % 2}, ["top1_agreement"]),
        ({"following": np.full(TOKENS, -1.2)}, ["perplexity_ratio"]),
    ],
)
def test_each_limit_of_the_budget_fails_alone(outputs, failed):
    stored = {"watched": np.zeros((TOKENS, 1)), "following": np.full(TOKENS, -1.0)}
    got = {"log_probs": LOG_PROBS, "top": np.zeros(TOKENS), "following": stored["following"]}
    reference = Made(
        cases=["c"],
        output=lambda *_: LOG_PROBS,
        array=lambda _, name: stored[name],
        by_id={"c": Made(start=0)},
    )
    found = Examination(entries={"c": {}}, cases={"c": Made(outputs={"log_probs": {}})})
    work = Made(keys={"c": None}, reference=reference)
    loop = Made(store=Made(outputs=lambda *_: got | outputs))
    weights.measure_tokens(loop, work, found, Budget(1e-3, 1e-2, 0.9, 1.1))
    assert [check.name for check in found.whole.checks if not check.passed] == failed
