"""Kinds of fault that converters make. Each graph passes when it is sound, and fails with it."""

import numpy as np
import pytest
from onnx import helper

import edgeproof
from edgeproof.compare.metrics import softmax
from support.graphs import random_values, save_graph, table_graph, table_reference, value
from support.judging import changed, rounded

NOISE = {"fp32": 0, "fp16": 2e-4, "int8": 2e-3}
VALUES, WIDE = random_values(8, 4, 12), random_values(8, 4, 100)
PIXELS = 4 * random_values(4, 1, 3, 12, 12)
BOXES = np.float32(320 + 80 * random_values(8, 6, 4))
DETECTIONS = np.dstack([BOXES, np.arange(48).reshape(8, 6) % 5]).astype("f4")
CLEAN = np.float32(0.5 + 0.2 * random_values(4, 1, 3, 12, 12))
CLEAR = 9 * np.eye(100, dtype="f4")[WIDE.argmax(-1)] + WIDE
SCORES = np.float32([[[0.1], [0.47], [0.9]], [[0.8], [0.2], [0.3]]])
CLOSE = np.float32([[[2.0, -1.5]], [[0.05, -0.02]], [[-3.1, 1.2]]])
MASKED = changed(VALUES, (..., slice(8, None)), -np.inf)
IDS = np.arange(2**24, 2**24 + 64).reshape(8, 8)
# The output's name, its precision, what it should be, and what the fault makes of it.
FAULTS = {
    "mask_overflows_to_nan": ("y", "fp16", VALUES, changed(VALUES, (5, 2), np.nan)),
    "mask_leaks": ("logits", "fp32", MASKED, changed(MASKED, (7, 3, 11), -30)),
    "large_ids_rounded": ("y", "fp32", IDS, IDS.astype("f4").astype("i8")),
    "activation_missing": ("y", "fp32", 1 / (1 + np.exp(-VALUES[..., :1])), VALUES[..., :1]),
    "one_label_flips": ("logits", "int8", CLOSE, changed(CLOSE, 1, [-0.02, 0.05])),
    "constant_behind_a_large_mean": ("y", "int8", 20 + VALUES, np.full_like(VALUES, 20.01)),
    "pixels_shifted": ("y", "int8", PIXELS, np.roll(PIXELS, 1, -1)),
    "probability_crosses_half": ("probability", "int8", SCORES, changed(SCORES, (0, 1), 0.55)),
    "top_labels_clipped": ("y", "int8", CLEAR, np.minimum(CLEAR, 1.5)),
    "boxes_shifted": ("boxes", "int8", BOXES, BOXES + 16),
    "class_column_one_off": ("y", "fp16", DETECTIONS, DETECTIONS + np.float32([0, 0, 0, 0, 1])),
    "denoiser_does_nothing": (
        "y",
        "int8",
        CLEAN,
        CLEAN + 0.05 * random_values(*CLEAN.shape, seed=1),
    ),
    "softmax_twice": ("y", "int8", softmax(CLEAR), softmax(softmax(CLEAR))),
}


def check(precision="fp32"):
    edgeproof.assert_graph_matches("model.onnx", "reference.npz", precision=precision)


@pytest.mark.parametrize("name, precision, right, wrong", FAULTS.values(), ids=FAULTS)
def test_a_fault_in_the_values(name, precision, right, wrong):
    right, wrong = (x.astype("f4") if x.dtype.kind == "f" else x for x in (right, wrong))
    table_reference("reference.npz", **{name: right})
    table_graph("model.onnx", **{name: rounded(right, NOISE[precision], 0)})
    check(precision)
    table_graph("model.onnx", **{name: wrong})
    with pytest.raises(AssertionError, match="^fail"):
        check(precision)


def node(operator, *inputs, output="y", **attributes):
    return helper.make_node(operator, inputs, [output], **attributes)


def mean_over(axis):
    return [node("ReduceMean", "a", axis, output="mean"), node("Sub", "b", "mean")]


# What the model computes, the nodes that do so, and those of a faulty export.
WIRING = {
    "inputs_swapped": (lambda a, b: a - b, [node("Sub", "a", "b")], [node("Sub", "b", "a")]),
    "traced_length": (
        lambda a, b: a + b,
        [node("Add", "a", "b")],
        [node("Add", "a", "b", output="sum"), node("Slice", "sum", "zero", "traced", "one")],
    ),
    "depends_on_its_batch": (
        lambda a, b: b - a.mean(1, keepdims=True), mean_over("one"), mean_over("both"),
    ),
}  # fmt: skip


@pytest.mark.parametrize("model, sound, faulty", WIRING.values(), ids=WIRING)
def test_a_fault_in_the_wiring_that_only_the_last_case_may_show(model, sound, faulty):
    arrays = {}
    for case, shape in enumerate([(1, 16), (1, 16), (3, 24)]):
        a, b = random_values(2, *shape, seed=case)
        arrays |= {f"c{case}_a": a, f"c{case}_b": b, f"c{case}_y": model(a, b)}
    np.savez("reference.npz", **arrays)
    ends = [value(name, "f4", ["batch", "length"]) for name in "ab"], [value("y", "f4")]
    constants = {"zero": [0], "one": [1], "both": [0, 1], "traced": [16]}
    save_graph("model.onnx", sound, *ends, constants)
    check()
    save_graph("model.onnx", faulty, *ends, constants)
    with pytest.raises(AssertionError, match="^fail"):
        check()


def test_tied_entries_of_a_top_k_may_come_in_any_order_and_no_others():
    x = np.float32([[0.5, 3.5, 3.5, 1.5, -2.5]])
    top = helper.make_node("TopK", ["x", "k"], ["scores", "places"])
    outputs = [value("scores", "f4"), value("places", "i8")]
    save_graph("model.onnx", [top], [value("x", "f4")], outputs, {"k": [3]})
    np.savez("reference.npz", x=x, scores=x[:, [2, 1, 3]], places=[[2, 1, 3]])
    check()
    np.savez("reference.npz", x=x, scores=x[:, [2, 1, 3]], places=[[3, 1, 2]])
    with pytest.raises(AssertionError, match="exact_mismatches"):
        check()
