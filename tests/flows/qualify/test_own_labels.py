"""A user's own function gives labels, and its model is taken to a graph in integers only."""

from pathlib import Path

import numpy as np
import pytest

from edgeproof.errors import StepError
from flows.models.own_labels import Labelled
from support.steps import failed_checks, read_report, run_make

pytestmark = pytest.mark.slow

NET = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def trained():
    labels = torch.arange(240) % 4
    pictures = torch.randn(4, 1, 8, 8)[labels] + torch.randn(240, 1, 8, 8)
    net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4))
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(20):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(pictures), labels).backward()
        optimizer.step()
    labels[:24] = (labels[:24] + 1) % 4  # so that a tenth is wrong
    return net, pictures, labels


def listed():
    net, pictures, labels = trained()
    return net, list(pictures.split(20)), list(labels.split(20))


def loaded():
    net, pictures, labels = trained()
    return net, DataLoader(TensorDataset(pictures, labels), batch_size=20)


def too_few():
    return *listed()[:2], [0, 1]
"""


def exported():
    import torch

    Path("net.py").write_text(NET)
    exec(NET, names := {})
    torch.manual_seed(0)
    net, cases, _ = names["listed"]()
    torch.onnx.export(net, (cases[0],), "g.onnx", dynamo=False)


@pytest.mark.parametrize("function", ["listed", "loaded"])
def test_labels_are_scored_from_a_third_value_or_a_loader(function):
    exported()
    assert run_make("check", "GRAPH=g.onnx", f"MODEL=net.py:{function}").returncode == 0
    scores = read_report("results/g/check_fp32.json")["scores"]
    assert (scores["metric"], scores["samples"], scores["score"]) == (
        "accuracy",
        240,
        pytest.approx(90),
    )


def test_labels_for_other_cases_are_refused_and_a_float_graph_is_not_integer_only():
    exported()
    assert (
        "12 cases, and labels for 2"
        in run_make("check", "GRAPH=g.onnx", "MODEL=net.py:too_few").stderr
    )
    assert run_make("check", "GRAPH=g.onnx", "MODEL=net.py:listed", "INTEGER_ONLY=1").returncode
    assert failed_checks("results/g/check_fp32.json") == ["operators_left_in_float"]
    assert "RUNTIME=litert" in run_make("qualify", "MODEL=net.py:listed", "INTEGER_ONLY=1").stderr


@pytest.mark.parametrize(
    ("labels", "output", "task"),
    [
        (3, (1, 5), "classification"),
        ([0, 1], (2, 1), "classification"),
        ([0.5, 1.5], (2, 1), "regression"),
        ([[0, 1, 1]] * 2, (2, 3), "multi-label classification"),
        ([[0, 4, -100]] * 2, (2, 3, 5), "token classification"),
        ([[[0, 255], [1, 2]]] * 2, (2, 3, 8, 8), "segmentation"),
    ],
)
def test_the_shapes_say_which_task_it_is(labels, output, task):
    found = Labelled.of({"0": labels}, {"y": np.zeros(output, "f4")}, "f")
    rows = found.of_each_row(labels, output[0], "f")
    assert (found.task.name, len(rows)) == (task, output[0]) and np.max(rows) < 5


@pytest.mark.parametrize(("labels", "said"), [(["cat", "dog"], "fit none"), ([1, 5], "label 5")])
def test_labels_that_do_not_fit_are_refused(labels, said):
    with pytest.raises(StepError, match=said):
        Labelled.of({"0": labels}, {"y": np.zeros((2, 5), "f4")}, "f").of_each_row(labels, 2, "f")


def test_a_labelled_model_becomes_a_litert_graph_with_no_float():
    Path("net.py").write_text(NET)
    wanted = "RUNTIME=litert", "VARIANT=int8 a16w8", "INTEGER_ONLY=1", "MAX_DROP=5"
    assert run_make("qualify", "MODEL=net.py:loaded", "NAME=net", *wanted).returncode == 0
    report = read_report("results/net/qualify.json")
    assert report["task"] == "classification"
    for variant, dtype in zip(report["variants"][1:], ("int16", "int8"), strict=True):
        metadata = read_report(Path("results/net", variant["bundle"], "manifest.json"))["metadata"]
        assert {end["dtype"] for end in metadata["inputs"] + metadata["outputs"]} == {dtype}
        assert variant["metric"] == "accuracy" and metadata["claims"]["proven"]
