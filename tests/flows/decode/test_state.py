"""The same scenarios on each layout of a decoder's state."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import read_decoder
from edgeproof.running.loop import CheckLoop
from edgeproof.steps.step import Step
from flows.decode.cache import check_cache, check_levels
from flows.sources.families import Config
from support.stateful import LAYOUTS, VOCABULARY, save_decoder

TEXT = SimpleNamespace(
    long_text=np.random.default_rng(0).integers(VOCABULARY, size=40),
    windows=[(0, 40)],
    vocabulary=VOCABULARY,
    completed=lambda feed: feed,
)


def checked(path, check=check_cache):
    decoder = read_decoder(Path(path))
    options = RunOptions(decoder=decoder.layout.describe(), float_activations=check is check_cache)
    with (
        Step("test", None).as_helper() as step,
        CheckLoop(step, decoder.graph, options, keep=False) as loop,
    ):
        return check(loop, decoder, TEXT)


@pytest.mark.parametrize("layout", [*LAYOUTS, "recurrent"])
def test_a_sound_decoder_passes_and_its_controls_are_rejected(layout):
    found = checked(save_decoder(layout))
    assert found.passed and [control.rejected for control in found.controls] == [True] * 3
    batches = [scenario["id"] for scenario in found.scenarios if "batch" in scenario["id"]]
    padded = {"growing": ["a batch padded on the left"], "recurrent": ["a batch"]}
    assert batches == padded.get("growing" if layout == "int8" else layout, [])


@pytest.mark.parametrize(
    ("layout", "fault", "cause"),
    [
        ("growing", ("(past_0_key, k)", "(k, past_0_key)"), "in the cache"),
        ("fixed", ("(past_0_value, spread", "(past_0_key, spread"), "present_0_value"),
        ("fixed", ("Add(scores, attention_mask)", "Identity(scores)"), "in the cache"),
        ("written by the caller", ("Identity(v)", "Identity(k)"), "in the cache"),
        ("int8", ("(past_0_key, steps_key)", "(past_0_value, steps_key)"), "in the cache"),
        (
            "growing",
            (
                "masked = Add(scores, attention_mask)",
                "shared = ReduceMax(attention_mask, first) masked = Add(scores, shared)",
            ),
            "in batches",
        ),
    ],
)
def test_a_fault_in_the_state_is_found(layout, fault, cause):
    faulty = fault[1].replace("shared = ", "first = Sub(one, one) shared = ")
    found = checked(save_decoder(layout, (fault[0], faulty)))
    assert not found.passed and cause in found.fault


@pytest.mark.parametrize(
    ("scale", "failed"), [(0.06, []), (1.0, ["cache_range_used"]), (0.01, ["cache_clipped"])]
)
def test_the_scales_of_a_quantized_cache_neither_waste_nor_clip_its_range(scale, failed):
    checks = checked(save_decoder("int8", scale=scale), check_levels)
    assert len(checks) == 2 and [check.name for check in checks if not check.passed] == failed


def test_a_check_goes_past_a_ring_only_if_no_layer_looks_further():
    sliding = {"sliding_window": 8, "layer_types": ["sliding_attention"]}
    assert Config(Path(), sliding).slides_within(8) and not Config(Path(), sliding).slides_within(7)
    assert not Config(Path(), sliding | {"layer_types": ["full_attention"]}).slides_within(8)


def test_a_check_ends_where_longrope_changes_the_earlier_keys():
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 32}
    assert Config(Path(), {"rope_parameters": rope}).rope_switch == 32
