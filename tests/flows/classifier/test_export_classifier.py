import functools
import json
import shutil
import sys
from pathlib import Path

import pytest

from edgeproof.backends.registry import read_graph
from support.steps import REPO, last_line, read_report, run_make, run_script, verdict

pytestmark = pytest.mark.slow
WORDS = ["good", "bad", "film", "plot", "slow", "warm", "long", "odd"]
TEXTS = [" ".join(WORDS[n * k % 7 + n % 2] for k in range(1, 2 + n % 9)) for n in range(60)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("models") / "tiny bért"
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    config = transformers.BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=96,
        max_position_embeddings=40,
        initializer_range=0.2,
        num_labels=3,
    )
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(vocabulary)})
    tokenizer.save_pretrained(folder)
    return folder


def export_here(monkeypatch, model):
    import export_classifier

    Path("texts.txt").write_text("\n".join(TEXTS))
    monkeypatch.setattr(sys, "argv", ["", "--model", str(model), "--texts", "texts.txt"])
    return export_classifier.main()


def test_make_checks_three_variants_of_a_users_model_on_their_texts(model):
    repeats = [TEXTS[3].upper(), "film " * 100, "film " * 101]
    Path("my texts.csv").write_text("\n".join(["text", *TEXTS, *repeats]))
    target = "onnx-check", f"MODEL={model}", "TEXTS=my texts.csv"
    assert run_make(*target).returncode == 0

    root = Path("results", model.name)
    counts = read_report(root / "validation/export.json")["texts"]
    assert counts["search"] + counts["held_out"] == len(set(TEXTS)) + 1
    for variant, name in {"fp32": "", "fp16": "_fp16", "int8": "_int8"}.items():
        report = read_report(root / f"validation/{variant}.json")
        assert report["passed"] and report["samples"] == counts["held_out"]
        assert read_graph(root / report["model"]).precision == variant
        content = (root / f"onnx/model{name}.onnx").read_bytes()
        assert not any(str(path).encode() in content for path in (REPO, sys.prefix, model))
    assert [1, 40] in [case["shape"] for case in report["cases"]]
    assert "reusing" in (again := run_make(*target).stderr) and "\ncases:" not in again


@pytest.mark.long
def test_a_model_that_changes_while_it_is_exported_fails(model, monkeypatch):
    import torch
    from transformers import BertForSequenceClassification

    sound = BertForSequenceClassification.forward

    @functools.wraps(sound)  # its signature says that it takes text
    def forward(self, **inputs):
        output = sound(self, **inputs)
        output.logits = -output.logits if torch.onnx.is_in_onnx_export() else output.logits
        return output

    monkeypatch.setattr(BertForSequenceClassification, "forward", forward)
    Path("validation").mkdir()
    Path("validation/int8.json").write_text('{"passed": true}')

    assert export_here(monkeypatch, model) == 1
    assert verdict("validation/export.json") == "fail"
    assert not Path("validation/int8.json").exists()
    assert run_script("check_variant.py", "fp32").returncode == 1


def test_a_model_with_no_trained_head_is_refused(model, monkeypatch, capfd):
    from transformers import BertModel

    BertModel.from_pretrained(model).save_pretrained(shutil.copytree(model, "base"))
    shutil.copy(model / "config.json", "base")
    assert export_here(monkeypatch, "base") == 2
    assert "classifier.bias, which would be random" in capfd.readouterr().err


@pytest.mark.parametrize(
    "change",
    [
        {"architectures": ["BertForTokenClassification"]},
        {"id2label": {"0": "score"}, "sbert_ce_default_activation_function": "x"},
    ],
    ids=["a token head", "a reranker"],
)
def test_a_near_miss_is_sent_to_qualify(model, monkeypatch, capfd, change):
    config = Path(shutil.copytree(model, "other"), "config.json")
    config.write_text(json.dumps(read_report(config) | change))
    assert export_here(monkeypatch, "other") == 2
    assert "make qualify MODEL=other" in capfd.readouterr().err


def test_a_model_with_no_tokenizer_is_refused(model, monkeypatch, capfd):
    shutil.copytree(model, "bare", ignore=shutil.ignore_patterns("tok*", "vocab*"))
    assert export_here(monkeypatch, "bare") == 2
    assert "has no tokenizer" in capfd.readouterr().err


@pytest.mark.long
@pytest.mark.usefixtures("default_runs")
def test_the_default_model_holds_in_int8_in_less_memory_than_fp32():
    result = run_make("onnx-check")
    assert result.returncode == 0 and last_line(result).startswith("pass")

    (folder,) = Path("results").glob("distilbert*/validation")
    counts = read_report(folder / "export.json")["texts"]
    assert read_report(folder / "int8.json")["samples"] == counts["held_out"] >= 300
    assert counts["held_out_unsure"] >= counts["held_out"] / 10
    chosen = read_report(folder / "quantize.json")
    assert chosen["peak_memory_bytes"] <= chosen["fp32"]["peak_memory_bytes"]
    weights = read_graph(folder.parent / "onnx/model_int8.onnx").weights
    assert weights["uint8"] >= weights["float32"]
