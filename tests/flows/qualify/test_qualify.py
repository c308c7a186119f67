"""Tiny seeded models of each task, from a folder to a verified bundle."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from edgeproof.backends.decoding import allowed_logits
from edgeproof.backends.registry import read_graph
from edgeproof.console import excerpt
from edgeproof.errors import StepError
from edgeproof.storage.arrays import ArrayFile
from flows.inputs import media
from flows.inputs.texts import read_texts
from flows.models import feeds, tasks
from flows.qualify.app.inputs import SAMPLE_TEXT
from flows.sources.checkpoints import Source
from support.bundles import readme_answer
from support.ssh_host import ssh_lab
from support.steps import command, read_report, run_make
from support.tiny_models import save, save_embedder


def qualify(*words):
    code = run_make("qualify", "MODEL=tiny", "THREADS=1", *words).returncode
    return code, read_report("results/tiny/qualify.json").get("variants")


@pytest.mark.slow
def test_each_variant_of_an_embedding_model_is_measured_bundled_and_shown():
    from sentence_transformers import SentenceTransformer

    save_embedder()
    Path("tiny/LICENSE").write_text("Free to use.")
    Path("texts.txt").write_text("\n".join(text.text for text in read_texts(feeds.SENTENCES)[:60]))
    code, variants = qualify("INPUTS=texts.txt")
    assert code == 0 and [v["precision"] for v in variants] == ["fp32", "fp16", "int8"]
    for variant in variants:
        assert variant["verdict"] == "pass" and variant["cosine"] > 0.99
        assert min(variant["bytes"], variant["latency_ms"], variant["peak_memory_bytes"]) > 0
        assert Path("results/tiny", variant["bundle"], "manifest.json").is_file()
    graph = read_graph(Path("results/tiny", variants[0]["graph"]))
    assert set(graph.inputs) == {"input_ids", "token_type_ids", "attention_mask"}
    vectors = np.load("results/tiny/qualify_onnx/reference.npz")["case003_sentence_embedding"]
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1)
    assert Path("results/tiny/qualify.md").read_text().count("| pass |") == 3
    bundle = Path("results/tiny", variants[0]["bundle"])
    theirs = SentenceTransformer("tiny").encode(SAMPLE_TEXT)
    assert np.allclose(readme_answer(bundle), theirs, atol=1e-5)
    manifest = read_report(bundle / "manifest.json")
    assert {"LICENSE", "tokenizer.json", "README.md"} < manifest["files"].keys()
    assert manifest["metadata"]["longest_input"] == "96 tokens"
    assert run_make("report").returncode == 0
    assert "Speed against agreement" in Path("results/report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_classifier_is_scored_on_its_labels_and_a_host_checks_and_times_it(tmp_path_factory):
    from transformers import pipeline

    save("BertForSequenceClassification", id2label={0: "bad", 1: "```\ngood"})
    classify = pipeline("text-classification", "tiny")
    texts = [text.text for text in read_texts(feeds.SENTENCES)[:45]]
    rows = [{"text": text, "label": classify(text)[0]["label"]} for text in texts]
    Path("texts.json").write_text(json.dumps(rows))
    with ssh_lab(tmp_path_factory.mktemp("lab")) as lab:
        host = "MAC_HOST=mac", f"MAC_PYTHON={lab.python}", f"SSH_CONFIG={lab.config}"
        code, (floats, int8) = qualify(
            "INPUTS=texts.json", "MAX_DROP=10", "INT8_RECIPE=nbits8-32", "VARIANT=int8", *host
        )
    assert (code, int8["recipe"], int8["metric"]) == (0, "nbits8-32", "accuracy")
    checked = read_report("results/mac/tiny/qualify_onnx_mac/int8.json")
    assert checked["cost"]["latency_ms"] == int8["latency_ms"] and checked["proof"]["proven"]

    with ArrayFile(Path("results/tiny/qualify_onnx_mac/reference.npz")) as arrays:
        names = (name for name in arrays.names if name.endswith("_logits"))
        held_out = [text for name in names for text in arrays.facts(name)["samples"]]
    own = [row for row in rows if excerpt(row["text"]) in held_out]
    right = [classify(row["text"])[0]["label"] == row["label"] for row in own]
    assert len(own) == 30 and floats["score"] == pytest.approx(100 * np.mean(right))
    (theirs,) = classify(SAMPLE_TEXT)
    ours = readme_answer(Path("results/tiny", floats["bundle"]))
    assert ours[theirs["label"]] == pytest.approx(theirs["score"], abs=1e-5)


@pytest.mark.sweep("T5ForConditionalGeneration-changes6")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "changes", "runtime", "measure"),
    [
        ("BertForSequenceClassification", {"num_labels": 1}, "litert", "snr_db"),
        ("BertForTokenClassification", {"num_labels": 5}, "onnx", "changed_labels"),
        ("BertForQuestionAnswering", {}, "onnx", "changed_labels"),
        ("BertForPreTraining", {}, "onnx", "snr_db"),
        ("ViTForImageClassification", {}, "onnx", "changed_labels"),
        ("Wav2Vec2ForCTC", {}, "onnx", "same_transcripts"),
        ("T5ForConditionalGeneration", {}, "onnx", "same_transcripts"),
        ("BertForMaskedLM", {}, "onnx", "changed_labels"),
        ("T5ForConditionalGeneration", {}, "litert", "same_transcripts"),
    ],
)
def test_each_task_passes_in_fp32_by_its_own_measure(architecture, changes, runtime, measure):
    save(architecture, **changes)
    code, variants = qualify("VARIANT=fp32", f"RUNTIME={runtime}")
    assert code == 0 and all(v["bundle"] and measure in v for v in variants)
    assert readme_answer(Path("results/tiny", variants[0]["bundle"])) is not None
    assert [v["part"] for v in variants] == (
        ["encoder", "decoder"] if "T5" in architecture else [None]
    )


@pytest.mark.slow
def test_a_model_that_changes_while_it_is_exported_is_a_bug_and_is_not_bundled(monkeypatch):
    import torch
    from transformers import BertModel

    import export_model

    save_embedder("cls_token")
    sound = BertModel.forward

    def forward(self, input_ids=None, attention_mask=None, token_type_ids=None, **_):
        mask = attention_mask.clamp(min=int(torch.onnx.is_in_onnx_export()))
        return sound(self, input_ids, mask, token_type_ids)

    monkeypatch.setattr(BertModel, "forward", forward)
    monkeypatch.setattr(sys, "argv", ["", "--model", "tiny"])
    assert export_model.main() == 0
    code, variants = qualify()
    assert code and [(v["finding"], v["bundle"]) for v in variants] == [("bug", None)]


@pytest.mark.parametrize(
    ("config", "task"),
    [
        ({"architectures": ["BertForTokenClassification"]}, "token classification"),
        ({"architectures": ["BertForMaskedLM"]}, "masked words"),
        ({"architectures": ["GPT2LMHeadModel"]}, "causal language model"),
        ({"architectures": ["Dinov2Model"]}, "features"),
        (
            {"architectures": ["DetrForObjectDetection"], "is_encoder_decoder": True},
            "object detection",
        ),
        ({"architectures": ["WhisperForConditionalGeneration"]}, "encoder and decoder"),
        ({"architectures": ["XForSequenceClassification"]}, "sequence classification"),
        (
            {
                "architectures": ["XForSequenceClassification"],
                "id2label": {0: "entailment", 1: "no"},
            },
            "pair classification",
        ),
    ],
)
def test_the_task_follows_the_architecture_that_the_checkpoint_names(config, task):
    Path("config.json").write_text(json.dumps(config))
    assert tasks.task_of(Source("m", "m", Path(), None)).name == task


def test_a_greedy_step_takes_only_what_generate_allows():
    logits, rules = np.array([3.0, 2, 1, 0]), {"start": np.array([[2, 3, -1]])}
    rules |= {"ruled_out_first": np.array([0, 1]), "ruled_out": np.array([0])}
    assert [allowed_logits(logits, step, rules).argmax() for step in range(3)] == [2, 2, 1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.jsonl", '{"Query": "a", "passage": "b"}'),
        ("p.jsonl", '["a", "b"]\n["a", "b"]'),
        ("p.json", '[["a", "b"]]'),
        ("p.csv", "\ufeffQuestion;Context\r\na;b\r\n"),
        ("p.tsv", "sentence1\tsentence2\tlabel\na\tb\t1"),
    ],
)
def test_pairs_are_read_as_people_store_them(name, content):
    Path(name).write_text(content, encoding="utf-8")
    first = read_texts(Path(name), pairs=True)[0]
    assert (first.text, first.second) == ("a", "b")


def test_audio_is_mixed_down_and_resampled_and_a_bad_file_is_named():
    import soundfile

    tone = np.sin(2 * np.pi * 440 * np.arange(44100) / 44100) / 2
    soundfile.write("a.FLAC", np.stack([tone, tone], 1), 44100, format="FLAC")
    shutil.copy(__file__, "b.wav")
    folder = media.MediaFolder(Path(), "audio", 16000)
    good, bad = folder.files
    read = folder.read(good)
    assert len(read) == 16000 and np.abs(np.fft.rfft(read)).argmax() == 440
    with pytest.raises(StepError, match=r"b\.wav is no audio"):
        folder.read(bad)


@pytest.mark.long
@pytest.mark.slow
def test_after_kills_and_swaps_each_bundle_holds_the_model_as_it_now_is():
    import onnxruntime
    import torch
    from transformers import BertForTokenClassification

    def files():
        return {file for file in Path("results").rglob("*") if "partial" not in str(file)}

    words = command("qualify_model.py", "--model=tiny", "--variant=fp16", "--threads=1")
    for swap, more in enumerate(np.random.default_rng(0).integers(3, 8, 3)):
        save("BertForTokenClassification", initializer_range=0.1 + swap % 2 / 50)
        enough = len(files()) + more
        with subprocess.Popen(words) as process:
            while process.poll() is None and len(files()) < enough:
                time.sleep(0.01)
            process.kill()
        assert process.returncode == -signal.SIGKILL

    save("BertForTokenClassification", initializer_range=0.12)
    code, variants = qualify("VARIANT=fp16")
    assert code == 0 and len(variants) == 2
    ids = np.arange(5, 13)[None]
    feed = {"input_ids": ids, "token_type_ids": 0 * ids, "attention_mask": ids // ids}
    expected = BertForTokenClassification.from_pretrained("tiny")(torch.tensor(ids)).logits.detach()
    for variant in variants:
        (graph,) = Path("results/tiny", variant["bundle"]).rglob("*.onnx")
        (logits,) = onnxruntime.InferenceSession(graph).run(None, feed)
        assert np.allclose(logits, expected, atol=0.02)
    assert not list(Path().rglob("*.partial*"))
