import math

import numpy as np
import pytest

from edgeproof.compare import metrics
from edgeproof.steps.gates import Check, Control, worst_of


@pytest.mark.parametrize(
    "reference, output, difference, snr",
    [
        pytest.param([0.0], [0.0], 0, math.inf, id="zeros"),
        pytest.param([0.0], [1.0], 1, -math.inf, id="zero_signal"),
        pytest.param([10.0], [9.0], 1, 20, id="plain"),
        pytest.param(
            np.float16([60000]), np.float16([-60000]), 120000, -6.02, id="halves_overflow"
        ),
        pytest.param(np.float16([300, 300]), np.float16([330, 300]), 30, 23.01, id="half_squares"),
        pytest.param(np.float32([3e20, 3e20]), np.float32([3.3e20, 3e20]), 3e19, 23.01, id="fp32"),
        pytest.param(np.uint8([5]), np.uint8([3]), 2, 7.96, id="unsigned"),
        pytest.param(np.int8([-128]), np.int8([0]), 128, 0, id="int8"),
        pytest.param(np.uint8([100]), np.uint8([116]), 16, 15.92, id="steps"),
        pytest.param([1, 1, 1], [1, np.nan, 1], math.inf, -math.inf, id="nan"),
        pytest.param([np.nan], [np.nan], math.inf, -math.inf, id="both_nan"),
    ],
)
def test_differences_are_taken_in_float64(reference, output, difference, snr):
    assert metrics.max_abs_difference(reference, output) == pytest.approx(difference, rel=1e-5)
    assert metrics.snr_db(reference, output) == pytest.approx(snr, abs=0.01)


def test_relative_l2_is_against_the_reference():
    assert metrics.snr_db([3, 4], [-3, -4]) == pytest.approx(-6.02, abs=0.01)
    assert metrics.snr_db([0], [1]) == -math.inf


def test_only_minus_infinity_on_both_sides_is_no_difference():
    assert metrics.max_abs_difference([-np.inf, 1], [-np.inf, 3]) == 2
    assert metrics.max_abs_difference([-np.inf, 1], [0, 1]) == math.inf


def test_shapes_never_broadcast():
    with pytest.raises(ValueError, match="never broadcast"):
        metrics.snr_db(np.ones((3, 1)), np.ones(3))


def test_nan_is_never_the_top_label():
    gaps = metrics.top_label_gap([[5, 1], [5, 1], [5, 1]], [[np.nan, 1], [0, 1], [2, 1]])
    assert gaps.tolist() == [math.inf, 4, 0]


@pytest.mark.parametrize("observed", [math.nan, None])
@pytest.mark.parametrize("comparison", ["<=", "<", ">=", ">", "=="])
def test_what_was_not_measured_fails_and_is_the_worst(observed, comparison):
    unmeasured, others = Check("x", observed, comparison, 1), [Check("x", 5, "<=", 1)]
    assert not unmeasured.passed
    assert worst_of([*others, unmeasured]) == worst_of([unmeasured, *others]) == [unmeasured]


@pytest.mark.parametrize(
    "comparison, passes",
    [("<=", [0, 1]), ("<", [0]), (">=", [1, 2]), (">", [2]), ("==", [1])],
)
def test_a_limit_means_what_its_sign_says(comparison, passes):
    assert [n for n in (0, 1, 2) if Check("x", n, comparison, 1).passed] == passes


def test_a_failure_on_the_limit_outranks_a_pass_with_no_margin():
    failing = Check("x", 1, "<", 1)
    assert worst_of([Check("x", 1, "<=", 1), failing, Check("x", 0, "<", 1)]) == [failing]


def test_a_control_is_rejected_only_by_a_failed_check():
    assert Control.judged("c", [Check("x", 0, "<=", 1), Check("y", 2, "<=", 1)]).rejected
    assert not Control.judged("c", [Check("x", 0, "<=", 1)]).rejected
    assert not Control.judged("c", []).rejected


def test_a_margin_is_positive_on_the_passing_side():
    assert (Check("x", 1, "<=", 3).margin, Check("x", 1, ">", 3).margin) == (2, -2)
    assert str(Check("x", 1, "<", 3)) == "x 1, needs < 3, margin 2"
    assert str(Check("x", 1, "==", 1)) == "x 1, needs == 1"
