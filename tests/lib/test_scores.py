"""The scores, the budget, and the gates of detection, segmentation and depth."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from edgeproof.compare.cases import LABEL, OutputOptions
from edgeproof.compare.judge import Judge
from edgeproof.compare.kinds.detections import MEAN_AP
from edgeproof.compare.kinds.labels import ENTITY_F1, MICRO_F1, WORD_ERRORS
from edgeproof.compare.kinds.quantities import CORRELATION
from edgeproof.compare.kinds.segmentation import MEAN_IOU
from edgeproof.compare.limits import Limits
from edgeproof.compare.queries import Queries
from edgeproof.compare.reference import Reference
from edgeproof.graphs import Tensor
from edgeproof.storage.arrays import ArrayFile, write_arrays
from support.graphs import random_values, save_graph, value
from support.steps import failed_checks, last_line, read_report, run_script

BOX = [[0, 0, 0.1, 0.1, 0.5, 0.5]]
FOUND = Queries(np.array([[5.0, 0], [0, 5]]), np.array([[0.3, 0.3, 0.4, 0.4], [0.8] * 4]), -1)


@pytest.mark.parametrize(
    ("metric", "pairs", "score"),
    [
        (WORD_ERRORS, [("A b, c d.", "a b x"), ("e", "E!")], 2 / 5),
        (ENTITY_F1, [(["B-A", None, "I-A", "B-B"], ["B-A", "O", "I-A", "O"])], 2 / 3),
        (MICRO_F1, [(np.array([1, 1, 0]), np.array([1, 0, 0]))], 2 / 3),
        (MEAN_IOU, [(np.array([[0, 1, 1, -1]]), np.eye(2)[None, [0, 0, 1, 0]])], 0.5),
        (MEAN_AP, [(np.array(BOX), FOUND)], 1),
        (MEAN_AP, [(np.array(BOX) + [0, 0, 0, 0, 0.15, 0], FOUND)], 0.5),
        (CORRELATION, [(n, np.array([-2.0 * n])) for n in range(3)], -1),
    ],
)
def test_each_metric_gives_its_known_value(metric, pairs, score):
    assert metric.score([metric.note(*pair) for pair in pairs]) == pytest.approx(score)


def check_classifier(*flags, count=200):
    """An int8 graph whose rounding flips some labels. Returns the result, and both accuracies."""
    x, weight = random_values(count, 32), random_values(32, 4, seed=1)
    step = np.abs(weight).max() / 15
    stored = {"q": np.rint(weight / step).astype("i1"), "s": np.float32(step)}
    nodes = [helper.make_node("DequantizeLinear", ["q", "s"], ["w"])]
    nodes.append(helper.make_node("MatMul", ["x", "w"], ["logits"]))
    save_graph("g.onnx", nodes, [value("x", "f4", ["n", 32])], [value("logits", "f4")], stored)
    truth = (x @ weight + random_values(count, 4, seed=2) / 16).argmax(1)
    arrays = {
        "a_x": x,
        "a_logits": x @ weight,
        f"{LABEL}s": np.frombuffer(b'{"kind": "class"}', "u1"),
    }
    arrays |= {f"a_{LABEL}{row}": label for row, label in enumerate(truth)}
    write_arrays(Path("r.npz"), arrays.items(), facts={"a_logits": {"samples": ["s"] * count}})
    files = "--graph=g.onnx", "--reference=r.npz", "--report=r.json", "--precision=int8"
    (logits,) = onnxruntime.InferenceSession("g.onnx").run(None, {"x": x})
    accuracies = [100 * (scores.argmax(1) == truth).mean() for scores in (x @ weight, logits)]
    return run_script("check_graph.py", *files, *flags), accuracies


def test_a_budget_replaces_the_tasks_gates_and_is_a_gate_itself():
    result, (theirs, ours) = check_classifier()
    found = read_report("r.json")["scores"]
    assert result.returncode == 1 and "argmax_disagreements" in failed_checks("r.json")
    assert (found["reference_score"], found["score"]) == pytest.approx((theirs, ours))
    assert (drop := theirs - ours) > 0.5

    result = check_classifier(f"--max-drop={drop}")[0]
    assert result.returncode == 1 and failed_checks("r.json") == ["drop_bound"]
    assert read_report("r.json")["edgeproof"]["finding"] == "too_few_samples"
    assert f"about {read_report('r.json')['scores']['samples_needed']} would" in result.stderr

    result = check_classifier(f"--max-drop={(drop := 2 * drop)}")[0]
    assert result.returncode == 0 and "95% interval" in result.stderr
    flags = "--graph=g.onnx", "--validation-report=r.json", "--provider=cpu", "--output-dir=b"
    assert run_script("bundle_head.py", *flags).returncode == 0
    claims = read_report("b/manifest.json")["metadata"]["claims"]
    assert claims["max_drop"] == drop and claims["drop_interval"] == found["drop_interval"]

    assert check_classifier("--max-drop=1")[0].returncode == 1
    assert failed_checks("r.json") == ["drop"]


def test_a_case_with_an_empty_output_does_not_lift_the_budget():
    ends = [[value(name, "f4", ["n", 8])] for name in "xy"]
    save_graph("g.onnx", [helper.make_node("Identity", ["x"], ["y"])], *ends)
    cases = {"full": random_values(100, 8), "empty": np.zeros((0, 8), np.float32)}
    arrays = {f"{case}_{name}": x for case, x in cases.items() for name in "xy"}
    np.savez("r.npz", **arrays)
    given = "--graph=g.onnx", "--reference=r.npz", "--report=r.json", "--max-drop=5"
    assert run_script("check_graph.py", *given).returncode == 0
    assert read_report("r.json")["scores"]["samples"] == 100


def test_too_few_samples_for_a_budget_are_refused_with_the_number_needed():
    result = check_classifier("--max-drop=2", count=74)[0]
    assert result.returncode == 2 and "it needs 75" in last_line(result)


def failures(expected, got, precision, **meanings):
    write_arrays(Path("r.npz"), expected.items())
    reference = Reference(ArrayFile(Path("r.npz")), {}, {name: name for name in expected})
    tensors = dict.fromkeys(expected, Tensor("float32", None))
    judge = Judge(tensors, reference, Limits.of(precision), OutputOptions(meanings=meanings))
    (pool := judge.pool()).add(judge.compare("case", got))
    return {check.name for check in pool.result().checks if not check.passed}


LOGITS, BOXES = 4 * random_values(1, 9, 3), 0.5 + random_values(1, 9, 4, seed=1) / 10
DETECTOR = {"logits": LOGITS, "pred_boxes": BOXES}


def test_queries_may_come_in_any_order_but_each_keeps_its_box():
    assert not failures(DETECTOR, {name: x[:, ::-1] for name, x in DETECTOR.items()}, "fp32")
    assert failures(DETECTOR, {**DETECTOR, "pred_boxes": BOXES[:, ::-1]}, "fp32")


@pytest.mark.parametrize(
    "change", [{"pred_boxes": BOXES + np.float32([0.1, 0, 0, 0])}, {"logits": LOGITS * 0.7}]
)
def test_a_detection_that_moves_or_fades_is_lost(change):
    meanings = {"logits": "detections,boxes=pred_boxes", "pred_boxes": "intermediate"}
    assert not failures(DETECTOR, DETECTOR, "int8", **meanings)
    assert "changed_detections" in failures(DETECTOR, DETECTOR | change, "int8", **meanings)


def test_coco_counts_a_hundred_detections_for_each_class():
    logits = np.where(np.arange(2) == np.arange(250)[:, None] // 150, 5.0, -9)
    classes = Queries(logits, np.full((250, 4), 0.5), None).detections()[:, 0]
    assert np.bincount(classes.astype(int)).tolist() == [100, 100]


def test_a_small_class_that_loses_its_pixels_fails():
    logits = np.full((1, 2, 20, 20), 5, "f4")
    logits[0, 1], logits[0, 1, :2, :2] = 0, 5.1
    faded = np.where(logits > 5, np.float32(4.9), logits)
    assert failures({"y": logits}, {"y": faded}, "int8", y="segmentation,axis=1") == {"class_iou"}


def test_depth_is_judged_by_its_relative_error():
    depth = np.exp(random_values(2, 8, 8))
    assert not failures({"y": depth}, {"y": depth * 1.04}, "int8", y="depth")
    assert failures({"y": depth}, {"y": depth * 1.06}, "int8", y="depth") == {"depth_error"}
