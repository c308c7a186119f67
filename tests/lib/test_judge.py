"""The gates on values, in process: what a graph gave against what the reference holds."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproof.compare.judge import Judge
from edgeproof.compare.metrics import softmax
from edgeproof.compare.precision import Limits
from edgeproof.compare.reference import Reference
from edgeproof.errors import StepError
from edgeproof.graphs import Graph, Tensor
from edgeproof.storage.arrays import ArrayFile
from support.graphs import random_values, table_reference

INF, NAN = np.inf, np.nan


def compare(expected, got, precision="fp32", name="y", others=(), scale=None, nodes=(), **limits):
    expected, got = (np.asarray(x, getattr(x, "dtype", np.float32)) for x in (expected, got))
    tensor = Tensor(str(got.dtype), None, scale)
    graph = Graph(
        Path("g.onnx"), "onnx", {"index": tensor}, {name: tensor}, {}, dict.fromkeys(nodes, 1)
    )
    logits = limits.pop("logits", None)
    with ArrayFile(table_reference("r.npz", **{name: [expected, *others]})) as arrays:
        reference = Reference(arrays, ["index"], [name])
        judge = Judge(graph, reference, Limits.of(precision, **limits), logits)
        return judge.compare("c0", {name: got})


def failed(*arguments, **options):
    return [check.name for check in compare(*arguments, **options).checks if not check.passed]


def measures(*arguments, **options):
    (found,) = compare(*arguments, **options).outputs.values()
    return found


def changed(values, index, value):
    values = np.array(values)
    values[index] = value
    return values


WIDE = random_values(32, 64)
BOXES = np.abs(random_values(16, 5)) * np.float32([900, 900, 900, 900, 0.5])
QUIET_TOKEN = changed(WIDE, 7, WIDE[7] * 1e-3)
MASKED = changed(WIDE, (slice(None), slice(4, None)), -1e9)
FLAT = softmax(random_values(4, 1000)).astype("f4")
LOW = 3000 * WIDE - 30000
WRONG = {
    "f5_nan": (WIDE, changed(WIDE, (3, 3), NAN), "nonfinite_mismatches"),
    "f6_inf": (WIDE, changed(WIDE, (3, 3), INF), "nonfinite_mismatches"),
    "f8_one_logit": ([[0.3], [1.0]], [[-15.0], [-50.0]], "relative_error"),
    "f9_m11_shape": (np.ones(3, "f4"), np.ones((3, 1), "f4"), "shape_matches"),
    "f10_dtype": (WIDE, WIDE.astype(np.float64), "dtype_matches"),
    "m2_zero_reference": ([0.0, 0.0], [0.0, 1e-9], "relative_error"),
    "m6_uint8": (np.uint8([0, 5]), np.uint8([255, 3]), "exact_mismatches"),
    "m8_token_id": (np.int64([131071]), np.int64([131070]), "exact_mismatches"),
    "m8_past_float64": (np.int64([2**53 + 1]), np.int64([2**53]), "exact_mismatches"),
    "m9_bool": (np.array([True, False]), np.array([True, True]), "exact_mismatches"),
    "text": (np.array(["cat"]), np.array(["catalogue"]), "exact_mismatches"),
    "m12_other_place": ([1, -INF, 2], [1, 2, -INF], "nonfinite_mismatches"),
    "m12_other_sign": ([1, -INF], [1, INF], "nonfinite_mismatches"),
    "m13_finite_mask": ([9, -9, -1e4], [-9, 9, -1e4], "worst_row_snr_db"),
    "mostly_masked": (MASKED, changed(MASKED, (0, 1), 40), "relative_error"),
    "mask_leak": ([9, -9, -1e4], [9, -9, 0], "relative_error"),
    "m18_one_in_a_million": (
        np.ones(10**6, "f4"),
        changed(np.ones(10**6, "f4"), 9, 6),
        "relative_error",
    ),
    "wide_softmax_twice": (FLAT, softmax(FLAT).astype("f4"), "worst_row_snr_db"),
    "wide_softmax_halved": (FLAT, FLAT / 2, "worst_row_snr_db"),
    "low_values_are_no_masks": (LOW, LOW * np.float32(1.4), "worst_row_snr_db"),
    "wide_values_are_no_masks": (
        WIDE * 3e4,
        np.minimum(WIDE * 3e4, WIDE * 4.2e4),
        "worst_row_snr_db",
    ),
    "a_lone_low_value": ([-20000.0], [-28000.0], "worst_row_snr_db"),
    "a_low_value_beside_small_ones": ([1, 2, -20000], [1, 2, -60000], "relative_error"),
    "one_token": (WIDE, changed(WIDE, 7, WIDE[8]), "worst_row_snr_db"),
    "one_quiet_token": (QUIET_TOKEN, changed(QUIET_TOKEN, 7, 0), "relative_error"),
    "small_beside_large": (BOXES, changed(BOXES, (slice(None), 4), 0), "relative_error"),
}


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("expected, got, gate", WRONG.values(), ids=WRONG)
def test_a_wrong_output_fails_at_every_precision(expected, got, gate, precision):
    assert gate in failed(expected, got, precision)


@pytest.mark.parametrize("precision, limit", [("fp32", 1e-4), ("fp16", 0.0178), ("int8", 0.178)])
def test_each_precision_has_its_own_limit_on_a_row(precision, limit):
    assert failed(WIDE, WIDE * np.float32(1 + 0.9 * limit), precision) == []
    assert failed(WIDE, WIDE * np.float32(1 + 1.1 * limit), precision) == ["worst_row_snr_db"]


@pytest.mark.parametrize("precision, limit", [("fp32", 1e-3), ("fp16", 0.05), ("int8", 0.5)])
def test_each_precision_has_its_own_limit_on_a_value(precision, limit):
    ones = np.ones((4, 4096), "f4")
    assert failed(ones, changed(ones, (1, 1), 1 + 0.9 * limit), precision) == []
    assert failed(ones, changed(ones, (1, 1), 1 + 1.1 * limit), precision) == ["relative_error"]


@pytest.mark.parametrize("precision, limit", [("fp32", 1e-4), ("fp16", 0.01), ("int8", 0.05)])
def test_each_precision_has_its_own_limit_on_a_probability(precision, limit):
    def logits(p):
        return [[50 + np.log(p / (1 - p)), 50]]

    assert failed(logits(0.7), logits(0.7 + 0.8 * limit), precision, "logits") == []
    over = failed(logits(0.7), logits(0.7 + 1.2 * limit), precision, "logits")
    assert over == ["probability_difference"]


@given(st.integers(1, 40), st.integers(1, 200), st.integers(-15, 3), st.integers(0, 99))
def test_rounding_passes_and_a_flipped_sign_fails_at_any_shape_and_scale(rows, width, power, seed):
    values = random_values(rows, width, seed=seed) * np.float32(10.0**power)
    noise = random_values(rows, width, seed=seed + 100) * np.abs(values).mean() * 1e-6
    assert failed(values, values + noise.astype("f4"), logits=[]) == []
    worst = np.unravel_index(np.abs(values).argmax(), values.shape)
    assert failed(values, changed(values, worst, -values[worst]), "int8", logits=[])


def test_a_small_column_is_known_from_other_cases():
    one, others = BOXES[:1], BOXES[1:, None]
    assert "relative_error" in failed(one, one * np.float32([1, 1, 1, 1, 1.01]), others=others)


def test_logits_near_zero_are_judged_by_the_size_of_the_others():
    others = np.float32([3, -3]) + random_values(9, 1, 2)
    assert failed([[0.02, -0.02]], [[0.06, -0.06]], "int8", "logits", others) == []
    assert failed([[0.02, -0.02]], [[0.06, -0.06]], "int8", "logits") != []


def test_m1_exact_outputs_pass_and_are_flagged():
    found = compare(np.zeros((2, 3), "f4"), np.zeros((2, 3), "f4"))
    assert found.passed and found.outputs["y"]["exact"] is True


def test_m2_an_absolute_limit_can_decide_on_a_zero_reference():
    assert failed([0.0, 0.0], [0.0, 1e-9], atol=1e-8) == []
    assert failed([0.0, 0.0], [0.0, 2e-8], atol=1e-8) != []


def test_m7_quantized_outputs_are_dequantized_first():
    found = measures(np.uint8([110]), np.uint8([126]), "int8", scale=(0.5, 10))
    assert found["snr_db"] == pytest.approx(15.92, abs=0.01)


def test_f11_agreement_counts_every_position():
    logits = random_values(2, 5, 7)
    assert measures(logits, logits, name="logits")["samples"] == 10


def test_f12_m12_matching_masks_are_left_out_and_counted():
    logits = [[1, -INF, 2], [-INF, -INF, -INF]]
    found = compare(logits, logits, name="logits")
    assert found.passed and found.outputs["logits"]["masked"] == 4


def test_m13_a_finite_mask_is_no_signal_and_can_be_declared():
    assert measures([9, -9, -1e4], [-9, 9, -1e4])["snr_db"] == pytest.approx(-6.02, abs=0.01)
    assert failed([9, -3e38], [9, -65504], "fp16") == []
    assert failed([9, -INF], [9, -65504], "fp16") == ["nonfinite_mismatches"]
    assert failed([9, -3e38], [9, -65504]) == ["relative_error"]
    assert failed([9, -3e38], [9, -65504], mask_below=-1e4) == []
    assert failed([9, -3e38], [9, 0], "fp16", mask_below=-1e4) != []


def test_f13_m15_a_tie_is_reported_and_a_near_tie_is_no_excuse():
    tie = compare([[1, 1]], [[1, 1 + 1e-6]], name="logits")
    assert tie.passed and tie.outputs["logits"]["ties"] == 1
    assert failed([[1.001, 1]], [[1, 1.001]], "int8", "logits") == ["argmax_disagreements"]


@pytest.mark.parametrize(
    "name, expected, gated",
    [
        ("class_logits", np.ones((1, 3, 40), "f4"), True),
        ("y", np.ones((1, 3), "f4"), True),
        ("y", np.full((1, 40), 1 / 40, "f4"), True),
        ("y", np.ones((1, 40), "f4"), False),
        ("tag_scores", np.ones((1, 3, 40), "f4"), True),
        ("embedding", np.ones((1, 8), "f4"), False),
        ("attention_probs", np.full((1, 40), 1 / 40, "f4"), False),
        ("y", np.full((1, 4), 300, "f4"), False),
    ],
)
def test_which_outputs_count_as_logits_by_default(name, expected, gated):
    assert ("samples" in measures(expected, expected, name=name)) == gated


def test_a_lone_logit_that_changes_sign_is_a_changed_label():
    found = failed([[3], [2], [0.01]], [[3], [2], [-0.01]], "int8", "logits")
    assert found == ["argmax_disagreements"]


def test_a_logit_for_each_sample_is_no_row_of_classes():
    logits, tensor = np.float32([5, 5.01, 0.01]), Tensor("float32", None)
    np.savez("r.npz", x=np.ones((3, 7), "f4"), logits=logits)
    graph = Graph(Path("g.onnx"), "onnx", {"x": tensor}, {"logits": tensor}, {}, {})
    with ArrayFile(Path("r.npz")) as arrays:
        judge = Judge(graph, Reference(arrays, ["x"], ["logits"]), Limits.of("int8"))
        assert judge.compare("case", {"logits": changed(logits, 0, 5.02)}).passed
        assert not judge.compare("case", {"logits": changed(logits, 2, -0.01)}).passed


def test_ids_held_as_floats_may_not_be_one_off():
    ids = np.float32([[20556, 31000, 47001]])
    assert failed(ids, ids + 1) == ["exact_mismatches"]
    assert failed(ids, ids + np.float32(0.004)) == []


def test_only_a_sigmoid_is_allowed_its_runtimes_approximation():
    rare = np.float32([[2e-5], [3e-4], [1e-5]])
    assert failed(rare, rare + np.float32(6e-8), nodes=["Sigmoid"]) == []
    assert failed(rare, rare + np.float32(6e-8)) != []
    assert failed(rare, rare + np.float32(6e-7), nodes=["Sigmoid"]) != []
    assert failed(rare / 1000, rare / 900, nodes=["Sigmoid"]) != []


def test_only_looser_precisions_take_an_fp16_output():
    assert failed(WIDE, WIDE.astype("f2"), "fp16") == []
    assert failed(WIDE, WIDE.astype("f2"), "fp32") == ["dtype_matches"]


@pytest.mark.parametrize(
    "expected, options, reason",
    [
        pytest.param([1, NAN], {}, "reference itself has NaN", id="m14"),
        pytest.param([1, INF], {}, "reference itself has NaN or \\+inf", id="inf"),
        pytest.param([], {}, "nothing would be compared", id="f4_m10"),
        pytest.param([-INF, -INF], {}, "nothing would be compared", id="all_masked"),
        pytest.param([1], {"logits": ["z"]}, "no compared output z", id="unknown_logits"),
    ],
)
def test_a_reference_that_shows_nothing_is_refused(expected, options, reason):
    with pytest.raises(StepError, match=reason):
        compare(expected, expected, **options)
