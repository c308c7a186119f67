from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeproof.steps.step import Step
from flows.head.capture import DEFAULT_TEXTS, capture, pick_positions
from support import row_models
from support.heads import Head
from support.steps import last_line, read_report, run_make, run_script

TEXTS = st.lists(st.lists(st.integers(0, 2), max_size=6), max_size=5)


@given(TEXTS, TEXTS, st.integers(1, 20))
def test_no_opening_is_picked_twice_within_or_across_the_sets(first, second, rows):
    picks = pick_positions([first, second], rows)
    sets = [[tuple(ids[: at + 1]) for ids, kept in chosen for at in kept] for chosen in picks]
    assert len({*sets[0], *sets[1]}) == len(sets[0]) + len(sets[1])
    assert not any(list(opening) == text[: len(opening)] for opening in sets[1] for text in first)
    assert max(map(len, sets)) <= rows


def test_one_text_cannot_be_split(tmp_path):
    (tmp_path / "texts.txt").write_text("the same\nthe same\n")
    flags = ["--model", "unused", "--output-dir", "out", "--texts", "texts.txt"]
    result = run_script("capture_activations.py", *flags)
    assert result.returncode == 2 and "none can be held out" in last_line(result)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "qwen3_5_text"])
def test_captured_rows_are_those_that_the_checkpoints_head_gives(tmp_path, family):
    head = Head(tmp_path, None, None)
    row_models.save_model(head.model, family, "bfloat16")

    with Step("capture_activations", tmp_path / "capture.json") as step:
        capture(step, str(head.model), DEFAULT_TEXTS, tmp_path, 16)

    assert step.exit_code == 0
    with np.load(head.held_out) as stored:
        assert (stored["x"].shape, stored["hidden_out"].shape) == ((16, 1, 1, 48), (16, 1, 384))
    assert head.export().exit_code == 0


@pytest.mark.slow
def test_a_multimodal_model_keeps_its_final_norm_in_its_language_model(tmp_path):
    import transformers

    head, sizes = Head(tmp_path, None, None), row_models.SIZES
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=sizes, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(head.model)
    row_models.save_tokenizer(head.model)
    with Step("capture_activations", None) as step:
        capture(step, str(head.model), DEFAULT_TEXTS, tmp_path, 16)
    assert step.exit_code == head.export().exit_code == 0


@pytest.mark.slow
@pytest.mark.usefixtures("default_runs")
def test_make_bundle_holds_40_db_on_256_held_out_rows_of_the_default_model():
    assert run_make("bundle").returncode == 0
    verified = run_make("verify")

    assert verified.returncode == 0 and "CPU only" in verified.stderr
    (bundle,) = Path("results").glob("*/bundle")
    report = read_report(bundle / "validation_report.json")
    assert (report["held_out"], report["npu_node_events"]) == (True, 0)
    assert len(report["npu_rows"]) >= 256
    assert min(row["snr_db"] for row in report["npu_rows"]) > 40
