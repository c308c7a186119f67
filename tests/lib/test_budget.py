"""MAX_DROP= is a promise: about the true drop, on samples that count, of a score that can fall."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from edgeproof.compare import budget, measures, samples, scores
from edgeproof.compare.cases import LABEL, UNLABELLED, OutputOptions
from edgeproof.compare.judge import Judge
from edgeproof.compare.kinds.labels import ACCURACY
from edgeproof.compare.kinds.segmentation import MEAN_IOU
from edgeproof.compare.limits import Limits
from edgeproof.compare.reference import Reference
from edgeproof.errors import StepError
from edgeproof.graphs import Tensor
from edgeproof.storage.arrays import ArrayFile, write_arrays
from support.graphs import random_values

ONE_POINT = Limits.of("int8", max_drop=1)


def with_changes(changed, count, limits=ONE_POINT):
    ours = [(0, 1)] * changed + [(1, 1)] * (count - changed)
    return budget.paired(measures.AGREEMENT, [(1, 1)] * count, ours, limits)


def passes(found, limits=ONE_POINT):
    return all(check.passed for check in budget.checks(found, limits))


@pytest.mark.parametrize("changed, count", [(0, 32), (1, 320), (7, 600), (50, 5000)])
def test_the_bound_on_changed_labels_is_clopper_and_pearsons(changed, count):
    exact = 100 * stats.beta.ppf(0.95, changed + 1, count - changed)
    assert with_changes(changed, count)["drop_bound"] == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("max_drop", [0.5, 1, 5, 25])
@pytest.mark.parametrize("candidate", [None, 1, 4])
def test_a_perfect_graph_passes_on_the_number_of_samples_that_is_asked_for(max_drop, candidate):
    limits = Limits.of("int8", max_drop=max_drop)
    limits = limits.for_candidate(candidate) if candidate else limits
    assert passes(with_changes(0, budget.fewest_samples(limits), limits), limits)


@pytest.mark.parametrize("count", [190, 320, 600, 2000])
def test_twice_the_budget_passes_at_most_one_time_in_twenty_over_a_whole_search(count):
    def chance_to_pass(limits):
        changed = 0
        while passes(with_changes(changed, count, limits), limits):
            changed += 1
        return stats.binom.cdf(changed - 1, count, 0.02)

    assert 0 < chance_to_pass(ONE_POINT) <= 0.05
    assert sum(chance_to_pass(ONE_POINT.for_candidate(n)) for n in range(1, 9)) <= 0.05


def test_the_number_of_samples_that_would_do_does():
    found = with_changes(2, 250)
    assert not passes(found) and found["drop"] < 1
    needed = found["samples_needed"]
    assert passes(with_changes(int(needed * 2 / 250), needed)) and needed < 1000


def test_the_interval_holds_the_true_drop_where_labels_are_lost_and_gained():
    random, held = np.random.default_rng(0), 0
    for _ in range(60):
        theirs = random.random(80) < 0.8
        ours = theirs ^ (random.random(80) < 0.15)  # 68 + 3 of 100 stay or become right
        notes = (np.column_stack([side, np.ones(80)]) for side in (theirs, ours))
        low, high = budget.paired(ACCURACY, *notes, ONE_POINT, True)["drop_interval"]
        held += low <= 9 <= high and high - low < 30
    assert held >= 55


def judge_of(expected, meaning, x=None, labels=None, about=None, limits=ONE_POINT):
    """Of one case, whose inputs differ in every row unless `x` is given."""
    arrays = {"a_x": random_values(len(expected), 4) if x is None else x, "a_y": expected}
    if about:
        arrays[f"{LABEL}s"] = np.frombuffer(json.dumps(about).encode(), "u1")
    if labels is not None:
        arrays |= {f"a_{LABEL}{row}": np.asarray(label) for row, label in enumerate(labels)}
    write_arrays(Path("r.npz"), arrays.items(), facts={"a_y": {"samples": ["s"] * len(expected)}})
    reference = Reference(ArrayFile(Path("r.npz")), {"x": "x"}, {"y": "y"})
    tensors = {"y": Tensor(str(expected.dtype), None)}
    return Judge(tensors, reference, limits, OutputOptions(meanings={"y": meaning}))


def scored(expected, got, meaning, **more):
    return scores.measure(judge_of(expected, meaning, **more), lambda case: {"y": got})


def as_logits(labels, classes):
    return np.eye(classes, dtype="f4")[labels]


def test_repeats_and_the_samples_that_chose_the_graph_do_not_count():
    x, logits = np.tile(random_values(5, 4), (40, 1)), np.tile(random_values(5, 3), (40, 1))
    judge = judge_of(logits, "logits", x=x)
    with pytest.raises(StepError, match="on 5 samples: it needs 150"):
        scores.refuse_unmeasurable_budget(judge)

    judge = judge_of(logits, "logits", x=x)
    judge.reference.searched = frozenset(samples.keys_in(judge.reference, "a")[:2])
    found = scores.measure(judge, lambda case: {"y": logits})
    assert (found["samples"], found["held_out"]) == (3, True)


def test_a_text_is_one_sample_whatever_its_padding():
    def padded(length):
        return {"ids": np.array([5, 6, 9, 9])[:length], "mask": np.array([1, 1, 0, 0])[:length]}

    assert samples.key_of(padded(2)) == samples.key_of(padded(4))


def test_the_frames_of_one_input_are_one_sample():
    logits = random_values(500, 3)
    assert scored(logits, logits, "logits", x=random_values(1, 16))["samples"] == 1


def test_rare_positive_labels_are_not_held_up_by_the_many_noes():
    right = random_values(400, 200) - 2.6
    found = scored(right, right - 0.1, "logits,axis=none")
    assert ((right > 0) == (right > 0.1)).mean() > 0.99
    assert found["metric"] == "micro F1" and found["drop"] > 10


def test_rare_tags_are_not_held_up_by_the_background():
    tags = (np.random.default_rng(0).random((300, 200)) < 0.005).astype(int)
    found = scored(as_logits(tags, 2), as_logits(0 * tags, 2), "logits")
    assert found["drop"] == 100 and found["lost_classes"][0]["class"] == "1"


def test_only_the_masked_words_count_where_there_are_any():
    ids = np.random.default_rng(0).integers(5, 50, (200, 100))
    ids[:, 7], filled = 4, ids.copy()
    wrong = np.where(ids == 4, 3, ids)
    about = {"mask_token": 4}
    assert (
        scored(as_logits(filled, 50), as_logits(wrong, 50), "logits", x=ids, about=about)["drop"]
        == 100
    )


def test_ids_below_zero_count():
    ids = np.where(np.arange(200) % 2, -1, 1)
    assert scored(ids, np.abs(ids), "ids")["drop"] == 50


def test_a_lost_class_is_named_though_the_budget_holds():
    labels = np.where(np.arange(4000) % 250, np.arange(4000) % 2, 2)
    about = {"names": ["cat", "dog", "lynx"]}
    found = scored(as_logits(labels, 3), as_logits(labels % 2, 3), "logits", about=about)
    assert passes(found) and "in y" in budget.told(found)
    assert "class 2 (lynx) is lost, as the graph keeps 0 of 16" in budget.told(found)


@pytest.mark.parametrize("clusters", [1, 20])
def test_embeddings_with_a_large_common_part_are_scored_by_their_neighbours(clusters):
    common = 30 * random_values(clusters, 64, seed=1)[np.arange(300) % clusters]
    right, noise = common + random_values(300, 64), random_values(300, 64, seed=2)
    found = scored(right, right + 0.4 * noise, "embedding")
    assert found["metric"] == "nearest-neighbour agreement" and found["drop"] > 10
    assert passes(scored(right, right + 0.01 * noise, "embedding"))


def test_a_small_column_is_not_held_up_by_a_large_one():
    right = random_values(300, 2) * np.float32([1000, 1])
    assert scored(right, right * np.float32([1, 0]), "values")["drop"] > 90
    assert passes(scored(right, right * np.float32(1.001), "values"))


def test_an_output_that_only_repeats_an_input_has_no_score():
    ids = np.arange(400).reshape(200, 2)
    with pytest.raises(StepError, match="no output has a score"):
        scores.refuse_unmeasurable_budget(judge_of(ids, "ids", x=ids))


@pytest.mark.parametrize("relabel", [lambda n: 1 - n, np.random.default_rng(0).permutation])
def test_labels_on_which_pytorch_is_at_chance_void_no_budget(relabel):
    answers = np.arange(400) % 2
    given = as_logits(answers, 2), as_logits(answers, 2), "logits"
    assert passes(scored(*given, labels=answers, about={"kind": "class"}))
    with pytest.raises(StepError, match="no better than chance"):
        scored(*given, labels=relabel(answers), about={"kind": "class"})


def test_a_good_model_of_unbalanced_classes_is_not_at_chance():
    labels = (np.arange(2000) % 100 == 0).astype(int)
    answers = as_logits(np.where(np.arange(2000) < 300, 0, labels), 2)
    assert passes(scored(answers, answers, "logits", labels=labels, about={"kind": "class"}))


def test_a_sample_with_no_label_is_left_out_of_the_score_on_labels():
    logits, labels = as_logits([0, 1, 1], 2), [0, UNLABELLED, 1]
    no_budget = replace(ONE_POINT, max_drop=None)
    found = scored(
        logits, logits, "logits", labels=labels, about={"kind": "class"}, limits=no_budget
    )
    assert (found["samples"], found["score"]) == (2, 100)


def test_a_constant_answer_loses_all_of_a_wide_vectors_score():
    expected = random_values(200, 40) + np.linspace(20, 200, 40, dtype="f4")
    constant = np.broadcast_to(expected.mean(0), expected.shape)
    assert scored(expected, constant, "values")["drop"] > 90


def test_a_budget_hides_no_lost_column_of_an_output_that_is_only_guessed_to_be_logits():
    expected = random_values(200, 3) * np.float32([5, 5, 0.05])
    judge = judge_of(expected, {})
    pool = judge.pool()
    pool.add(judge.compare("a", {"y": expected * np.float32([1, 1, 0])}))
    assert judge.meanings["y"].kind == "logits"
    assert "channel_snr_db" in [check.name for check in pool.result().checks if not check.passed]


def test_one_picture_of_a_rare_class_does_not_vouch_for_that_class():
    common, rare = np.array([[100, 0], [100, 0]]), np.array([[50, 50], [50, 50]])
    notes = [common] * 999 + [rare]
    assert not passes(budget.paired(MEAN_IOU, notes, notes, ONE_POINT))


def test_masks_that_fit_no_picture_are_at_chance():
    logits = random_values(20, 2, 8, 8)
    masks = np.random.default_rng(1).integers(0, 2, (20, 8, 8))
    more = {"labels": masks, "about": {"kind": "mask"}}
    with pytest.raises(StepError, match="no better than chance"):
        scored(logits, logits, "segmentation,axis=1", **more)


def test_ids_that_may_be_the_users_own_are_never_listed_as_lost_classes():
    ids = np.repeat([73019955, 12], 100)
    found = scored(ids, np.full(200, 12), "ids")
    assert found["drop"] == 50 and not found["lost_classes"]
