"""Detection, segmentation, depth, CLIP and speech: scored, bundled, and used from the README."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import vision
from support.bundles import readme_answer
from support.steps import failed_checks, read_report, run_make, run_script
from support.tiny_models import save

pytestmark = pytest.mark.slow
OWN = Path("results/tiny/qualify_onnx")


def qualify(*words):
    result = run_make("qualify", "MODEL=tiny", "THREADS=1", *words)
    return result, read_report("results/tiny/qualify.json")


def library(kind):
    import transformers

    model = getattr(transformers, read_report("tiny/config.json")["architectures"][0])
    return model.from_pretrained("tiny").requires_grad_(False), getattr(
        transformers, kind
    ).from_pretrained("tiny")


def sample_picture():
    from PIL import Image

    return Image.open(OWN / "bundle_fp32/sample.png")


def finding_with(change, *flags, part=""):
    """Of the fp32 graph with each of its matrices changed."""
    model = onnx.load(OWN / f"tiny_{part}fp32.onnx")
    for stored in (t for t in model.graph.initializer if len(t.dims) > 1 and t.data_type == 1):
        values = change(onnx.numpy_helper.to_array(stored)).astype("f4")
        stored.CopyFrom(onnx.numpy_helper.from_array(values, stored.name))
    onnx.save(model, "changed.onnx")
    files = "--graph=changed.onnx", f"--reference={OWN}/{part}reference.npz", "--report=r.json"
    run_script("check_graph.py", *files, *flags)
    return read_report("r.json")["edgeproof"]["finding"]


def test_a_trained_detector_gets_its_map_and_its_bundle_holds_no_picture_of_the_users():
    vision.save_detector("tiny")
    vision.save_pictures("pictures", 30, "boxes")
    result, report = qualify("INPUTS=pictures", "VARIANT=int8", "MAX_DROP=10", "GOAL=size")
    floats, int8 = report["variants"]
    assert (result.returncode, report["task"], int8["metric"]) == (0, "object detection", "mAP")
    assert floats["score"] == pytest.approx(floats["reference_score"]) and floats["score"] > 30
    assert floats["detections"] >= 20 and int8["drop_interval"][1] > int8["drop"]
    for file in (OWN / "bundle_int8").rglob("*.*"):
        assert b"secret" not in file.read_bytes() and b"worst_picture" not in file.read_bytes()

    model, processor = library("AutoImageProcessor")
    picture = sample_picture()
    outputs = model(**processor(picture, return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(outputs, 0.5, [picture.size[::-1]])
    ours = readme_answer(OWN / "bundle_fp32")
    assert [found["label"] for found in ours] == [
        model.config.id2label[int(n)] for n in theirs["labels"]
    ]
    assert ours and np.allclose([found["box"] for found in ours], theirs["boxes"], atol=0.1)

    assert finding_with(lambda x: x * 1.02) == "bug"
    _, report = qualify("INPUTS=pictures", "VARIANT=int4", "ARGS=--max-probability-difference=1e-4")
    assert report["variants"][1]["finding"] == "too_coarse"
    assert "detections are lost" in report["variants"][1]["message"]
    assert failed_checks("results/tiny/qualify.json") == ["named_variants_not_bundled"]
    assert run_make("report").returncode == 0
    page = Path("results/report.html").read_text("utf-8")
    assert (
        page.index('class="variants"')
        < page.index('id="verdicts"')
        < page.index("The worst picture")
    )


def test_a_trained_segmenter_gets_its_mean_iou():
    vision.save_segmenter("tiny")
    vision.save_pictures("pictures", 12, "masks")
    result, report = qualify("INPUTS=pictures", "VARIANT=fp32")
    (floats,) = report["variants"]
    assert (result.returncode, report["task"], floats["metric"]) == (0, "segmentation", "mean IoU")
    assert floats["score"] > 70 and floats["class_iou"] == 1
    model, processor = library("AutoImageProcessor")
    outputs = model(**processor(picture := sample_picture(), return_tensors="pt"))
    (theirs,) = processor.post_process_semantic_segmentation(outputs, [picture.size[::-1]])
    assert (np.array(readme_answer(OWN / "bundle_fp32")) == theirs.numpy()).mean() > 0.999
    assert finding_with(lambda x: x * 1.02) == "bug"


@pytest.mark.long
def test_a_depth_model_is_judged_by_its_relative_error():
    save("DPTForDepthEstimation", initializer_range=0.2)
    result, report = qualify("VARIANT=fp32")
    assert (result.returncode, report["task"]) == (0, "depth")
    assert report["variants"][0]["depth_error"] < 1e-3 and readme_answer(OWN / "bundle_fp32")
    assert finding_with(lambda x: x * 1.02) == "bug"


def test_clip_is_two_graphs_in_one_bundle_and_each_picture_picks_the_same_text():
    save("CLIPModel")
    vision.save_pictures("pictures", 9, "folders")
    result, report = qualify("INPUTS=pictures", "VARIANT=fp32")
    image, text = report["variants"]
    assert (result.returncode, report["task"]) == (0, "image and text embeddings")
    assert image["bundle"] == text["bundle"] and image["same_picks"] == image["picks"] == 6
    assert image["metric"] == "accuracy" and image["drop"] == 0
    ours = readme_answer(bundle := OWN / "bundle_fp32")
    model, processor = library("AutoImageProcessor")
    texts = library("AutoTokenizer")[1](list(ours), padding=True, return_tensors="pt")
    seen = processor(sample_picture(), return_tensors="pt")
    theirs = model(texts.input_ids, attention_mask=texts.attention_mask, **seen)
    assert np.allclose([*ours.values()], theirs.text_embeds @ theirs.image_embeds[0], atol=1e-4)

    assert finding_with(lambda x: -x if x.ndim == 4 else x, part="image_") == "bug"
    files = f"--reference={OWN}/image_reference.npz", f"--second-reference={OWN}/text_reference.npz"
    graphs = "--graph=changed.onnx", f"--second-graph={OWN}/tiny_text_fp32.onnx"
    strict = "--max-probability-difference=0", "--report=r.json"
    assert run_script("check_whole.py", *graphs, *files, *strict).returncode == 1
    assert failed_checks("r.json") == ["changed_picks"]
    shutil.copy("changed.onnx", bundle / "text.onnx")
    assert run_script("verify_bundle.py", bundle).returncode == 1


def test_whisper_ships_with_a_cache_and_gives_the_transcripts_of_generate():
    import soundfile

    save("WhisperForConditionalGeneration")
    result, report = qualify("VARIANT=fp32")
    encoder, decoder = report["variants"]
    assert result.returncode == 0 and encoder["bundle"] == decoder["bundle"]
    metadata = read_report((bundle := OWN / "bundle_fp32") / "manifest.json")["metadata"]
    assert metadata["whole"]["same_transcripts"] == 4 and metadata["whole"]["utterance_ms"] > 0
    assert "past_key_values.0.key" in [tensor["name"] for tensor in metadata["second"]["inputs"]]
    assert run_script("verify_bundle.py", bundle, "--run").returncode == 0

    model, processor = library("AutoFeatureExtractor")
    heard = processor(
        soundfile.read(bundle / "sample.wav")[0], sampling_rate=16000, return_tensors="pt"
    )
    ids = model.generate(**heard, max_length=24)[0]
    assert readme_answer(bundle) == library("AutoTokenizer")[1].decode(
        ids, skip_special_tokens=True
    )

    part = f"--graph={OWN}/tiny_encoder_fp32.onnx", f"--reference={OWN}/encoder_reference.npz"
    assert (
        run_script("check_graph.py", *part, "--max-drop=50").returncode == 2
    )  # only the whole has a score

    finding_with(lambda x: -x if x.ndim == 3 else x, part="encoder_")
    files = "--graph=changed.onnx", f"--second-graph={OWN}/tiny_decoder_fp32.onnx"
    files += f"--reference={OWN}/whole.npz", "--report=r.json"
    for flags, gate in (
        ((), "changed_transcripts"),
        (("--precision=int8",), "word_error_rate"),
        (("--precision=int8", "--max-drop=40"), "drop"),
    ):
        assert run_script("check_whole.py", *files, *flags).returncode == 1
        assert failed_checks("r.json") == [gate]

    manifest = read_report(bundle / "manifest.json")
    manifest["metadata"]["whole"]["utterance_ms"] = 0.01
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    assert run_script("verify_bundle.py", bundle).returncode == 1
