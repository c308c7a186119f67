"""The judge's two questions, in process: does rounding explain it, and does it matter?"""

import numpy as np
import pytest

from edgeproof.compare.limits import Limits
from edgeproof.compare.metrics import softmax
from edgeproof.compare.noise import Rounding
from edgeproof.graphs.precision import PRECISIONS
from support.graphs import random_values
from support.judging import changed, judged, rounded

CASES = random_values(12, 1, 40, 64)
NOISE = {"fp32": 1e-6, "tf32": 1e-3, "fp16": 1e-3, "bf16": 5e-3, "int8": 1e-2, "int4": 3e-2}


def names(checks):
    return {check.name for check in checks if not check.passed}


def bugs(*arguments, **options):
    return names(judged(*arguments, **options).whole.unexplained)


def too_coarse(*arguments, **options):
    whole = judged(*arguments, **options).whole
    assert not whole.unexplained
    return names(whole.checks)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_an_error_passes_up_to_its_precisions_multiple_of_the_noise(precision):
    noise, limit = NOISE[precision], Limits.of(precision).max_excess
    within = judged(CASES, rounded(CASES, 0.8 * limit * noise, 0), precision, noise=noise).whole
    assert within.passed and within.outputs["y"]["excess"] == pytest.approx(0.8 * limit, rel=0.1)
    assert within.outputs["y"]["noise_snr_db"] == pytest.approx(-20 * np.log10(noise), abs=1)
    assert bugs(CASES, rounded(CASES, 1.2 * limit * noise, 0), precision, noise=noise) == {"excess"}


SOUND = rounded(CASES, 1e-3, 0)
PEAKS = CASES.max(-1, keepdims=True) == CASES
IN_ONE_PLACE = {
    "case_excess": changed(SOUND, 3, rounded(CASES[3], 9e-3, 1)),
    "worst_row_snr_db": changed(SOUND, (3, 0, 7), CASES[3, 0, 7] * 1.025),
    "relative_error": changed(SOUND, (3, 0, 7, 9), CASES[3, 0, 7, 9] + 0.12),
    "peak_excess": np.where(PEAKS, CASES * np.float32(0.985), SOUND),
    "channel_excess": changed(SOUND, (..., 5), CASES[..., 5] + 0.03),
}


@pytest.mark.parametrize("gate", IN_ONE_PLACE)
def test_a_fault_in_one_place_cannot_hide_among_the_others(gate):
    found = bugs(CASES, IN_ONE_PLACE[gate].astype("f4"), "fp16", noise=1e-3)
    assert gate in found and (gate == "peak_excess" or "excess" not in found)


def test_noise_that_the_precision_cannot_have_excuses_nothing():
    assert too_coarse(CASES, SOUND, "fp32", noise=1e-3) == {"rounding_snr_db"}


def test_the_references_own_rounding_counts_unless_it_is_implausible():
    got = rounded(CASES, 1e-5, 0)
    assert "excess" in bugs(CASES, got, noise=1e-6)
    assert judged(CASES, got, noise=1e-6, rounding=Rounding(1e-5, 2e-5, 4e-5)).whole.passed
    assert "excess" in bugs(CASES, got, noise=1e-6, rounding=Rounding(0.1, 0.2, 0.4))


def test_a_limit_of_the_users_decides_in_place_of_the_noise():
    assert judged(CASES, SOUND, noise=1e-6, min_row_snr_db=50, max_relative_error=0.1).whole.passed
    assert too_coarse(CASES, SOUND, "fp16", noise=1e-3, min_row_snr_db=70) == {"worst_row_snr_db"}
    assert judged(CASES, rounded(CASES, 8e-3, 0), "fp16", noise=1e-3, max_excess=10).whole.passed


EMBEDDINGS = 30 + random_values(1, 64) + 0.3 * random_values(24, 1, 64, seed=1)
MATTERS = {
    "variation_snr_db": (100 + CASES, 0.01, "values", {}),
    "cosine": (CASES, 0.15, "embedding", {"min_cosine": 0.995}),
    "neighbour_loss": (EMBEDDINGS, 0.03, "embedding", {}),
    "probability_difference": (10 * CASES, 0.03, "logits", {}),
    "kl_divergence": (30 + CASES / 100, 0.012, "logits", {}),
}


@pytest.mark.parametrize("gate", MATTERS)
def test_rounding_that_harms_the_task_is_too_coarse_and_no_bug(gate):
    values, noise, meaning, limits = MATTERS[gate]
    options = {"meaning": meaning, **limits}
    assert gate in too_coarse(values, rounded(values, noise, 0), "int8", noise=noise, **options)
    fine = noise / 100
    assert too_coarse(values, rounded(values, fine, 0), "int8", noise=fine, **options) == set()


def test_a_small_channel_that_is_lost_matters():
    values = changed(CASES, (..., 5), CASES[..., 5] / 100)
    got, step = np.round(values * 10) / 10, {"step": 0.1}
    assert "channel_snr_db" in too_coarse(values, got, "int8", noise=0.03, tensor=step)


def test_scores_may_change_places_only_within_the_noise():
    scores = np.float32([[[5.5, 5.501, 3.3, 1.1, -2.2, 7.7]]])
    near, far = scores[..., [1, 0, 2, 3, 4, 5]], scores[..., [0, 1, 3, 2, 4, 5]]
    assert judged(scores, near, "fp16", noise=1e-3, meaning="scores").whole.passed
    assert "order_changes" in names(
        judged(scores, far, "fp16", noise=1e-3, meaning="scores").whole.checks
    )


def test_a_label_of_a_token_may_change_only_where_the_noise_can_bridge_the_gap():
    logits = changed(CASES, (3, 0, 7, slice(2)), [6.0, 6.001])
    near = judged(logits, changed(logits, (3, 0, 7, 0), 6.002), "fp16", "logits", noise=1e-3)
    assert near.whole.passed and near.cases["c3"].outputs["logits"]["ties"] == 1
    logits[3, 0, 7, 1] = 6.2
    far = judged(logits, changed(logits, (3, 0, 7, 0), 6.3), "fp16", "logits", noise=1e-3)
    assert "argmax_disagreements" in names(far.whole.checks)


def test_classes_are_compared_along_their_own_axis():
    pixels = np.moveaxis(softmax(3 * random_values(1, 1, 6, 6, 4)), -1, 2).astype("f4")
    found = judged(pixels, pixels[:, :, ::-1], "int8", noise=1e-2)
    assert found.cases["c0"].outputs["y"]["samples"] == 36
    assert "argmax_disagreements" in names(found.whole.checks)


@pytest.mark.parametrize("junk", [np.nan, np.inf, 1e6])
def test_padding_decides_nothing_and_a_real_token_does(junk):
    inputs = {"attention_mask": (np.arange(40) < 30)[None].astype(np.int64)}
    in_padding, in_a_token = (changed(SOUND, (..., place, 3), junk) for place in (30, 29))
    assert judged(CASES, in_padding, "fp16", noise=1e-3, inputs=inputs).whole.passed
    assert bugs(CASES, in_a_token, "fp16", noise=1e-3, inputs=inputs)
    assert bugs(CASES, in_padding, "fp16", noise=1e-3, inputs=inputs, meaning="valid=none")
