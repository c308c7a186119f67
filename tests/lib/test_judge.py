"""The gates on values, in process: what a graph gave against what the reference holds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproof.compare.limits import Limits
from edgeproof.compare.metrics import softmax
from edgeproof.errors import StepError
from edgeproof.graphs.precision import PRECISIONS
from support.graphs import random_values
from support.judging import changed, judged

INF, NAN = np.inf, np.nan


def compare(expected, got, precision="fp32", name="y", others=(), **options):
    """One case. The `others` are in the reference, and the graph has them exactly right."""
    expected, got = (np.asarray(x, getattr(x, "dtype", np.float32)) for x in (expected, got))
    return judged([expected, *others], [got, *others], precision, name, **options)


def failed(*arguments, **options):
    return [check.name for check in compare(*arguments, **options).whole.checks if not check.passed]


def measures(*arguments, **options):
    (found,) = compare(*arguments, **options).cases["c0"].outputs.values()
    return found


WIDE = random_values(32, 64)
BOXES = np.abs(random_values(16, 5)) * np.float32([900, 900, 900, 900, 0.5])
QUIET_TOKEN = changed(WIDE, 7, WIDE[7] * 1e-3)
MASKED = changed(WIDE, (slice(None), slice(4, None)), -1e9)
FLAT = softmax(random_values(4, 1000)).astype("f4")
HALVES = np.full(10**6, 0.5, "f4")
LOW = 3000 * WIDE - 30000
WRONG = {
    "nan": (WIDE, changed(WIDE, (3, 3), NAN), "nonfinite_mismatches"),
    "inf": (WIDE, changed(WIDE, (3, 3), INF), "nonfinite_mismatches"),
    "one_logit": ([[0.3], [1.0]], [[-15.0], [-50.0]], "relative_error"),
    "shape": (np.ones(3, "f4"), np.ones((3, 1), "f4"), "shape_matches"),
    "dtype": (WIDE, WIDE.astype(np.int32), "dtype_matches"),
    "zero_reference": ([0.0, 0.0], [0.0, 1e-9], "relative_error"),
    "uint8": (np.uint8([0, 5]), np.uint8([255, 3]), "exact_mismatches"),
    "token_id": (np.int64([131071]), np.int64([131070]), "exact_mismatches"),
    "past_float64": (np.int64([2**53 + 1]), np.int64([2**53]), "exact_mismatches"),
    "bool": (np.array([True, False]), np.array([True, True]), "exact_mismatches"),
    "text": (np.array(["cat"]), np.array(["catalogue"]), "exact_mismatches"),
    "mask_at_another_place": ([1, -INF, 2], [1, 2, -INF], "nonfinite_mismatches"),
    "infinity_of_another_sign": ([1, -INF], [1, INF], "nonfinite_mismatches"),
    "beside_a_finite_mask": ([9.5, -9.5, -1e4], [-9.5, 9.5, -1e4], "worst_row_snr_db"),
    "mostly_masked": (MASKED, changed(MASKED, (0, 1), 40), "relative_error"),
    "mask_leak": ([9.5, -9.5, -1e4], [9.5, -9.5, 0], "mask_mismatches"),
    "one_in_a_million": (HALVES, changed(HALVES, 9, 3), "relative_error"),
    "wide_softmax_twice": (FLAT, softmax(FLAT).astype("f4"), "worst_row_snr_db"),
    "wide_softmax_halved": (FLAT, FLAT / 2, "worst_row_snr_db"),
    "low_values_are_no_masks": (LOW, LOW * np.float32(1.4), "worst_row_snr_db"),
    "wide_values_are_no_masks": (
        WIDE * 3e4,
        np.minimum(WIDE * 3e4, WIDE * 4.2e4),
        "worst_row_snr_db",
    ),
    "a_lone_low_value": ([-20000.5], [-28000.5], "worst_row_snr_db"),
    "a_low_value_beside_small_ones": ([1, 2, -20000], [1, 2, -60000], "mask_mismatches"),
    "one_token": (WIDE, changed(WIDE, 7, WIDE[8]), "worst_row_snr_db"),
    "one_quiet_token": (QUIET_TOKEN, changed(QUIET_TOKEN, 7, 0), "relative_error"),
    "small_beside_large": (BOXES, changed(BOXES, (slice(None), 4), 0), "relative_error"),
}


@pytest.mark.parametrize("noise", [None, 1e-6], ids=["fixed_limits", "measured_noise"])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("expected, got, gate", WRONG.values(), ids=WRONG)
def test_a_wrong_output_fails_at_every_precision(expected, got, gate, precision, noise):
    assert gate in failed(expected, got, precision, noise=noise)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_with_no_noise_known_each_precision_has_its_own_limit_on_a_row(precision):
    limit = 10 ** (-Limits.of(precision).min_row_snr_db / 20)
    assert "worst_row_snr_db" not in failed(WIDE, WIDE * np.float32(1 + 0.9 * limit), precision)
    assert "worst_row_snr_db" in failed(WIDE, WIDE * np.float32(1 + 1.1 * limit), precision)


@pytest.mark.parametrize("precision, limit", [("fp32", 1e-3), ("fp16", 0.05), ("int8", 0.5)])
def test_with_no_noise_known_each_precision_has_its_own_limit_on_a_value(precision, limit):
    values = HALVES[:16384].reshape(4, -1)
    assert failed(values, changed(values, (1, 1), 0.5 + 0.45 * limit), precision) == []
    over = failed(values, changed(values, (1, 1), 0.5 + 0.55 * limit), precision)
    assert over == ["relative_error"]


@pytest.mark.parametrize("precision, limit", [("fp32", 1e-3), ("fp16", 0.01), ("int8", 0.05)])
def test_each_precision_has_its_own_limit_on_a_probability(precision, limit):
    def logits(p):
        return [[90 + np.log(p / (1 - p)), 90]]

    gate = "probability_difference"
    assert gate not in failed(logits(0.7), logits(0.7 + 0.8 * limit), precision, "logits")
    assert gate in failed(logits(0.7), logits(0.7 + 1.2 * limit), precision, "logits")


@given(st.integers(1, 40), st.integers(1, 200), st.integers(-15, 3), st.integers(0, 99))
def test_rounding_passes_and_a_flipped_sign_fails_at_any_shape_and_scale(rows, width, power, seed):
    values = random_values(rows, width, seed=seed) * np.float32(10.0**power)
    noise = random_values(rows, width, seed=seed + 100) * np.abs(values).mean() * 1e-6
    assert failed(values, values + noise.astype("f4"), meaning="values") == []
    worst = np.unravel_index(np.abs(values).argmax(), values.shape)
    assert failed(values, changed(values, worst, -values[worst]), "int8", meaning="values")


def test_a_small_column_is_known_from_other_cases():
    one, others = BOXES[:1], BOXES[1:, None]
    assert "relative_error" in failed(one, one * np.float32([1, 1, 1, 1, 1.01]), others=others)


def test_logits_near_zero_are_judged_by_the_size_of_the_others():
    others = np.float32([3, -3]) + random_values(9, 1, 2)
    assert failed([[0.02, -0.02]], [[0.06, -0.06]], "int8", "logits", others) == []
    assert failed([[0.02, -0.02]], [[0.06, -0.06]], "int8", "logits") != []


def test_exact_outputs_pass_and_are_flagged():
    zeros = np.zeros((2, 3), "f4")
    assert failed(zeros, zeros) == [] and measures(zeros, zeros)["exact"] is True


def test_an_absolute_limit_can_decide_on_a_zero_reference():
    assert failed([0.0, 0.0], [0.0, 1e-9], atol=1e-8) == []
    assert failed([0.0, 0.0], [0.0, 2e-8], atol=1e-8) != []


def test_quantized_outputs_are_dequantized_first():
    found = measures(np.uint8([110]), np.uint8([126]), "int8", tensor={"quantization": (0.125, 10)})
    assert found["snr_db"] == pytest.approx(15.92, abs=0.01)


def test_agreement_counts_every_position():
    logits = random_values(2, 5, 7)
    assert measures(logits, logits, name="logits")["samples"] == 10


def test_matching_masks_are_left_out_and_counted():
    logits = [[1, -INF, 2], [-INF, -INF, -INF]]
    assert failed(logits, logits, name="logits") == []
    assert measures(logits, logits, name="logits")["masked"] == 4


def test_a_positive_infinity_must_match():
    assert failed([1.5, INF], [1.5, INF]) == []
    assert failed([1.5, INF], [1.5, 3e38]) == ["nonfinite_mismatches"]


def test_a_finite_mask_is_no_signal_and_can_be_declared():
    swapped = measures([9.5, -9.5, -1e4], [-9.5, 9.5, -1e4])
    assert swapped["snr_db"] == pytest.approx(-6.02, abs=0.01)
    assert failed([9, -3e38], [9, -65504], "fp16") == []
    assert failed([9, -INF], [9, -65504], "fp16") == ["nonfinite_mismatches"]
    assert failed([9, -3e38], [9, -65504]) == ["mask_mismatches"]
    assert failed([9, -3e38], [9, -65504], mask_below=-1e4) == []
    assert failed([9, -3e38], [9, 0], "fp16", mask_below=-1e4) != []


def test_a_tie_is_reported_and_a_near_tie_is_no_excuse():
    tie = [[1, 1]], [[1, 1 + 1e-6]], "fp32", "logits"
    assert failed(*tie) == [] and measures(*tie)["ties"] == 1
    near = [[1.001, 1]], [[1, 1.001]], "int8", "logits"
    assert failed(*near) == failed(*near, noise=1e-3) == ["argmax_disagreements"]


def test_a_lone_logit_that_changes_sign_is_a_changed_label():
    found = failed([[3], [2], [0.01]], [[3], [2], [-0.01]], "int8", "logits")
    assert found == ["argmax_disagreements"]


def test_a_logit_for_each_sample_is_no_row_of_classes():
    logits, inputs = np.float32([5, 5.01, 0.01]), {"x": np.ones((3, 7), "f4")}
    assert not failed(logits, changed(logits, 0, 5.02), "int8", "logits", inputs=inputs)
    assert failed(logits, changed(logits, 2, -0.01), "int8", "logits", inputs=inputs)


def test_ids_held_as_floats_may_not_be_one_off():
    ids = np.float32([[20556, 31000, 47001]])
    assert failed(ids, ids + 1) == ["exact_mismatches"]
    assert failed(ids, ids + np.float32(0.004)) == []


def test_a_probability_is_allowed_its_runtimes_approximation():
    rare, sigmoid = np.float32([[2e-5], [3e-4], [1e-5]]), {"made_by": "Sigmoid"}
    assert failed(rare, rare + np.float32(6e-8), tensor=sigmoid, noise=1e-7) == []
    assert failed(rare, rare + np.float32(6e-8), noise=1e-7) != []
    assert failed(rare, rare + np.float32(6e-6), tensor=sigmoid, noise=1e-7) != []


@pytest.mark.parametrize(
    "recorded, given", [("f8", "f4"), ("f4", "f8"), ("i8", "i4"), ("u1", "i8"), ("?", "u1")]
)
def test_another_width_is_the_same_type(recorded, given):
    values = np.array([[1, 0, 1], [0, 1, 1]])
    assert failed(values.astype(recorded), values.astype(given)) == []
    assert failed(values.astype(recorded), (1 - values).astype(given)) != []


def test_only_looser_precisions_take_an_fp16_output():
    assert failed(WIDE, WIDE.astype("f2"), "fp16") == []
    assert failed(WIDE, WIDE.astype("f2"), "fp32") == ["dtype_matches"]


@pytest.mark.parametrize(
    "expected, options, reason",
    [
        pytest.param([1, NAN], {}, "reference itself has NaN", id="nan"),
        pytest.param([], {}, "nothing would be compared", id="empty"),
        pytest.param([-INF, -INF], {}, "nothing would be compared", id="all_masked"),
        pytest.param([1], {"logits": ["z"]}, "no compared output z", id="unknown_logits"),
        pytest.param([1], {"meaning": "logit"}, "is no meaning", id="unknown_kind"),
        pytest.param([1], {"meaning": "logits,axis=2"}, "cannot be logits", id="no_such_axis"),
        pytest.param([1], {"meaning": "valid=mask"}, "names no input", id="no_such_mask"),
    ],
)
def test_a_reference_that_shows_nothing_is_refused(expected, options, reason):
    with pytest.raises(StepError, match=reason):
        compare(expected, expected, **options)
