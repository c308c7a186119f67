"""Ways in which the judge could grant more than rounding explains, and must not."""

import numpy as np
import pytest

from edgeproof.compare.comparison import Comparison, Totals, excess_of
from edgeproof.compare.exact_gates import tied_places
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import Limits
from edgeproof.compare.meaning import Meaning
from edgeproof.compare.noise import Noise, NoiseModel, Rounding, moved_power
from edgeproof.compare.pool import Pool
from edgeproof.compare.sizes import Scale
from edgeproof.compare.value_gates import judge_values
from edgeproof.compare.values import Values
from edgeproof.errors import StepError
from edgeproof.graphs import Tensor
from support.graphs import random_values
from support.judging import Listed, changed, judged, rounded

CASES = random_values(4, 1, 40, 64)
ROWS = random_values(4, 16).astype(float)
ALL = np.ones(ROWS.shape, bool)


def failed(found):
    return {check.name for check in found.checks if not check.passed}


def sizes_of(rows):
    (scale := Scale(False, lone=0.1)).learn(rows, ALL)
    return scale, scale.sizes(rows)


def test_one_output_that_is_always_empty_is_refused_beside_a_full_one():
    reference = Listed("y", CASES)
    reference.output_names = ["y", "z"]
    reference.output = lambda case, name: CASES[0] if name == "y" else np.zeros(0, "f")
    with pytest.raises(StepError, match="'z' is empty"):
        Judge(dict.fromkeys("yz", Tensor("float32", None)), reference, Limits.of("fp32"))


def test_a_large_value_that_is_exact_earns_the_others_no_allowance():
    values = changed(CASES, (..., 0), 3e4)
    got = changed(rounded(values, 2e-5, 0), (..., 0), 3e4)
    assert "excess" in failed(judged(values, got, noise=0.0).whole)


def test_a_quantizers_step_is_noise_only_under_a_quantized_claim_and_only_that_much():
    got, step = np.round(CASES * 100) / 100, {"step": 0.01}
    assert "excess" in failed(judged(CASES, got, "fp16", noise=1e-6, tensor=step).whole)
    assert judged(CASES, got, "int8", noise=1e-6, tensor=step).whole.passed
    coarser = np.round(CASES * 20) / 20
    assert "excess" in failed(judged(CASES, coarser, "int8", noise=1e-6, tensor=step).whole)


def pooled(*cases):
    pool = Pool({"y": Meaning()}, Limits.of("fp32"), gates_noise=True)
    for error, noise, margin, peaks in cases:
        pool.add(
            Comparison(totals={"y": [Totals(9, 1e9, error, noise, margin, 4, 4 * peaks**2, False)]})
        )
    return failed(pool.result())


def test_all_cases_together_hide_none():
    assert pooled((1, 1, 5, 9), (1e6, 1e6, 5, 9)) == set()
    assert pooled((81, 1, 5, 1), (1e6, 1e6, 5, 1)) == {"excess"}
    assert pooled((1, 1, 5, 11)) == {"peak_excess"}
    assert pooled((1, 1, -5, 1), (1, 1, -5, 1), (1, 1, 5, 1)) == {"rounding_snr_db"}
    assert excess_of(1.0, 0.0) == np.inf


def test_a_quiet_place_that_is_wrong_is_not_hidden_by_a_noisy_one_that_is_further_off():
    scale, sizes = sizes_of(ROWS)
    power = changed(np.full(ROWS.shape, 1e-12), 0, 1e-4)
    got = ROWS + np.array([1e-2, 1e-3, 0, 0])[:, None]
    noise = Noise(power, power[:, 0], power[:, 0], np.array([1e-4]), Rounding())
    found = Comparison(outputs={"y": {}})
    values = Values(ROWS, got, ALL, sizes, scale, Meaning(), Limits.of("fp16"), "", (), noise)
    judge_values(values, "y", found)
    assert {"worst_row_snr_db", "relative_error"} <= failed(found)


def test_the_worst_row_decides_what_matters():
    got = changed(CASES, (0, 0, 7), CASES[0, 0, 7] + random_values(64) / 2)
    found = judged(CASES, got, "int8", noise=1e-2, meaning="embedding").whole
    assert {"cosine", "variation_snr_db"} <= failed(found)
    assert "relative_l2" in failed(judged(CASES, 1.002 * CASES, max_relative_l2=1e-3).whole)


def test_a_top_k_may_swap_only_tied_entries_and_never_repeat_one():
    reference, scores = Listed("ids", [None]), np.float32([[9, 5, 5, 1]])
    reference.output_names = ["ids", "scores"]
    reference.output = lambda case, name: np.array([[0, 1, 2, 3]]) if name == "ids" else scores
    tensors = {
        name: Tensor(dtype, None, made_by="TopK", node=1)
        for name, dtype in (("ids", "int64"), ("scores", "float32"))
    }
    judge = Judge(tensors, reference, Limits.of("fp32"))
    for ids, passed in (([0, 2, 1, 3], True), ([1, 0, 2, 3], False), ([0, 1, 1, 3], False)):
        assert judge.compare("c0", {"ids": np.array([ids]), "scores": scores}).passed == passed
    assert not tied_places(np.array([[0, 1]]), np.array([[1, 1]]), np.ones((1, 2)), 0.1).any()


def test_a_copy_that_overflows_shows_no_noise_there():
    copy = changed(ROWS + 1e-6, (0, 0), np.inf)
    assert moved_power(ROWS, [copy], ALL).max() < 2e-12


def test_a_case_with_no_noise_run_gets_the_typical_noise_for_its_size():
    model, (_, sizes), (_, quiet) = NoiseModel(False), sizes_of(ROWS), sizes_of(ROWS / 1000)
    for power in (1e-8, 1e-8, 1e-2):
        model.learn(np.full(ROWS.shape, power), ALL, sizes)
    rest = np.zeros(ROWS.shape), np.zeros(4, int), Rounding()
    assert model.noise(None, ALL, sizes, *rest).of_cases == pytest.approx(1e-8)
    assert model.noise(None, ALL, quiet, *rest).of_cases < 2e-14
    assert Rounding.typical([Rounding(n, n, n) for n in (1, 2, 900)]).overall == 2
