"""Pairing a graph's tensors with its model's never hides a fault."""

from pathlib import Path

import pytest
import torch

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import read_graph
from edgeproof.errors import StepError
from edgeproof.running.runner import Runner
from flows.references.partners import ModelSide, Pairer
from support.graphs import value
from support.own_models import FIRST, SECOND, check, write_graph, write_model

USER, ITEM = torch.randn(2, 4, 16, generator=torch.Generator().manual_seed(0))
PRODUCTS = {"a": USER @ torch.tensor(FIRST), "b": ITEM @ torch.tensor(SECOND)}


def products(user, item, first, second):
    return [("MatMul", [user, "first"], first), ("MatMul", [item, "second"], second)]


def paired(order_is_known=True, implied=None, left_out=(), **stated):
    model = ModelSide({"user": USER, "item": ITEM}, implied or {}, PRODUCTS, order_is_known)
    graph = read_graph(Path("g.onnx"))
    with Runner(graph, RunOptions(), Path("runtime.log")) as runner:
        pairing = Pairer(runner, graph, model, stated, left_out).pair()
    partners = pairing.inputs | pairing.outputs
    return {name: partner.name for name, partner in partners.items()}, " ".join(pairing.notes)


IN_ORDER = {"args_0": "user", "args_1": "item", "output_0": "a", "output_1": "b"}


@pytest.mark.parametrize(
    "nodes, swap",
    [
        (products("args_0", "args_1", "output_0", "output_1"), ""),
        (products("args_1", "args_0", "output_0", "output_1"), "--rename args_0=item"),
        (products("args_0", "args_1", "output_1", "output_0"), "--rename output_0=b"),
    ],
)
def test_numbered_tensors_are_paired_by_their_numbers_whatever_would_agree(nodes, swap):
    write_graph(nodes, ["args_1", "args_0"], ["output_1", "output_0"])
    pairs, notes = paired()
    assert pairs == IN_ORDER and swap in notes and bool(notes) == bool(swap)


def test_no_output_of_the_model_serves_twice():
    nodes = [("MatMul", ["user", "first"], "p"), ("Identity", ["p"], "q")]
    write_graph(nodes, ["user", "item"], ["p", "q"])
    with pytest.raises(StepError, match="By position, q as b"):
        paired()


@pytest.mark.parametrize(
    "left, right, order_is_known", [("x", "y", True), ("args_0", "args_1", False)]
)
def test_an_order_that_nothing_fixes_is_asked_for_and_then_taken(left, right, order_is_known):
    write_graph(products(right, left, "a", "b"), [left, right], ["a", "b"])
    with pytest.raises(StepError, match=f"--rename {left}=item --rename {right}=user"):
        paired(order_is_known)
    assert paired(order_is_known, **{left: "item", right: "user"})[0][left] == "item"


def test_no_input_is_invented_while_one_of_the_models_is_left_over():
    write_graph(products("user", "token_type_ids", "a", "b"), ["user", "token_type_ids"], "ab")
    with pytest.raises(StepError, match="lacks the model's item"):
        paired(implied={"token_type_ids": 0 * ITEM})


def test_an_output_that_is_left_out_keeps_its_position():
    write_graph(products("user", "item", "p", "q"), ["user", "item"], ["p", "q"])
    assert paired(left_out=["p"])[0]["q"] == "b"


@pytest.mark.slow
@pytest.mark.parametrize(
    "mask_nodes, finding", [(["Identity"], "same"), (["Not"], "bug"), ([], "bug")]
)
def test_a_mask_that_is_inverted_or_ignored_is_a_bug(mask_nodes, finding):
    cases = "zip(torch.randn(6, 4, 16), torch.rand(6, 4, 8) > 0.3)"
    write_model("(input_ids @ first).where(attention_mask, 1)", "input_ids, attention_mask", cases)
    nodes = [("MatMul", ["args_0", "first"], "h"), ("Div", ["h", "h"], "ones")]
    inputs = ["args_0"]
    for operator in mask_nodes:
        nodes += [(operator, ["args_1"], "kept"), ("Where", ["kept", "h", "ones"], "y")]
        inputs.append(value("args_1", "?", ["n", 8]))
    write_graph(nodes, inputs, ["y" if mask_nodes else "h"])
    assert check()[1]["finding"] == finding


@pytest.mark.slow
def test_outputs_that_are_numbered_from_one_are_paired_by_their_order():
    write_model("x @ first, x @ second")
    write_graph(products("x", "x", "output_1", "output_2"), outputs=["output_1", "output_2"])
    assert check()[1]["finding"] == "same"
