import numpy as np
import pytest

from edgeproof.compare.inference import infer
from edgeproof.compare.kinds.registry import parse_meaning
from edgeproof.compare.meaning import Meaning, masks
from edgeproof.compare.metrics import softmax
from edgeproof.graphs import Tensor
from support.graphs import random_values

ROWS, PICTURE = random_values(4, 40), random_values(1, 3, 8, 8)
BOXES = np.hstack([100 * ROWS[:, :4], [[3], [0], [7], [1]]])
INFERRED = [
    ("class_logits", ROWS, {}, "logits"),
    ("ensemble_scores", ROWS, {}, "logits"),  # it holds "emb", which is no word of it
    ("logistics_cost", 300 + ROWS, {}, "values"),
    ("y", ROWS[:, :3], {}, "logits"),
    ("y", 300 + ROWS[:, :3], {}, "values"),
    ("y", ROWS, {}, "logits"),  # however many classes it has
    ("y", softmax(ROWS), {}, "probabilities"),
    ("y", np.moveaxis(softmax(PICTURE), -1, 1), {}, "probabilities,axis=1"),
    ("y", 1 / (1 + np.exp(ROWS)), {"made_by": "Sigmoid"}, "probabilities,axis=none"),
    ("logits", PICTURE, {"channel_axis": 1}, "logits,axis=1"),
    ("logits", ROWS[:, :1], {}, "logits,axis=none"),
    ("y", ROWS / np.linalg.norm(ROWS, axis=1, keepdims=True), {}, "embedding"),
    ("y", ROWS, {"made_by": "LayerNormalization"}, "embedding"),
    ("sentenceEmbeddings", ROWS, {}, "embedding"),
    ("y", np.rint(100 * ROWS), {}, "ids"),
    ("y", np.rint(100 * ROWS), {"made_by": "Round"}, "values"),
    ("y", BOXES, {}, "values,id_columns=4"),
]


def inferred(name, values, tensor=None, inputs=None, **stated):
    cases = [(np.float32(values), inputs or {})]
    return infer(
        [name], Tensor("float32", None, **tensor or {}), cases, stated, may_guess_labels=True
    )


@pytest.mark.parametrize("name, values, tensor, meaning", INFERRED)
def test_a_meaning_is_inferred_and_reads_back_from_its_text(name, values, tensor, meaning):
    found = inferred(name, values, tensor)
    assert str(found) == meaning and Meaning(**parse_meaning(meaning, "a flag")) == found


def test_what_is_stated_stands():
    assert str(inferred("logits", ROWS, kind="values")) == "values"
    assert str(inferred("y", PICTURE, kind="logits", axis=2)) == "logits,axis=2"


@pytest.mark.parametrize(
    "name, mask, valid",
    [
        ("attention_mask", [[0, 1, 1, 1]], "attention_mask"),
        ("mask", [[1, 1, 1, 0]], "mask"),
        ("key_padding_mask", [[0, 0, 0, 1]], "~key_padding_mask"),
        ("mask", [[1, 0, 1, 0]], None),  # as of the words that are to be guessed
        ("token_type_ids", [[1, 1, 1, 0]], None),
        ("attention_mask", [[1, 1, 0]], None),
    ],
)
def test_only_a_mask_of_padding_takes_positions_out(name, mask, valid):
    assert inferred("y", ROWS[None], inputs={name: np.array(mask)}).valid == valid


@pytest.mark.parametrize("level", [-1e3, -1e4, -65504, -1e9, -3e38, -np.inf])
def test_a_mask_is_known_at_any_level_that_stands_apart(level):
    assert masks(np.float32([2.5, level, -1.5, level])).tolist() == [False, True, False, True]


def test_low_values_among_others_of_their_size_are_no_mask():
    assert not masks(3000 * ROWS - 30000).any() and not masks(3e4 * ROWS).any()
