"""The reference a layer at a time, weights written into a structure, and graphs past memory."""

import json
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from edgeproof.backends.litert import writing
from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import read_graph
from edgeproof.errors import StepError
from edgeproof.graphs import graph
from edgeproof.running.runner import Runner
from flows.row import structure
from flows.row.converting import convert, convert_placeholders
from flows.row.preflight import Needs
from flows.row.sizes import Sizes
from flows.sources import checkpoints
from flows.sources.families import Config
from flows.sources.weights import DecoderWeights, Weights
from support import row_models, row_rig
from support.graphs import random_values
from support.steps import last_line, read_report, run_make, run_script

RECORDS = [(5, 9, 200, 31, 7, 7, 90, 12, 3, 44, 81), (17,), tuple(range(100, 170))]


def run(path, feed):
    with Runner(read_graph(Path(path)), RunOptions(), Path("run.log")) as runner:
        return runner.run(feed).outputs["hidden"]


@pytest.mark.parametrize("family", row_models.FAMILIES)
def test_a_layer_at_a_time_gives_the_bits_of_the_whole_model(family, monkeypatch):
    from flows.models.language import LanguageModel
    from flows.row import layerwise

    monkeypatch.setattr(layerwise, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(layerwise, "HEAD_BLOCK_BYTES", 1)
    source = checkpoints.resolve(
        row_models.save_model("m", family, "bfloat16", "60KB", vocab_size=2560)
    )
    ours, whole = layerwise.Layerwise(source), LanguageModel(source, needs_head=False)
    asked = RECORDS, [True, False, True], None
    for got, expected in zip(ours.compute(*asked), whole.compute(*asked), strict=True):
        assert {k: v.tobytes() for k, v in got.items()} == {
            k: v.tobytes() for k, v in expected.items()
        }
    np.testing.assert_allclose(ours.in_float64(RECORDS)[0], whole.in_float64(RECORDS)[0], atol=2e-6)

    weights = Weights(source.folder)
    matrices = [weights.shape(n) for n in weights.names if "layers." in n]
    stored = sum(np.prod(shape) for shape in matrices if len(shape) == 2)
    assert Sizes.of(Config.read(source.folder)).weights == pytest.approx(stored, rel=0.02)


def test_a_recording_goes_on_from_the_layer_at_which_it_was_stopped(monkeypatch):
    from flows.row import layerwise

    monkeypatch.setattr(layerwise, "SAVE_EVERY_S", 0)
    model = layerwise.Layerwise(checkpoints.resolve(row_models.save_model("m")))
    asked = RECORDS, [True, False, False], Path("saved.npz")
    expected, load, loaded = model.compute(*asked[:2], None), model._layer, []

    def stop_once(n, dtype):
        loaded.append(n)
        if loaded == [0, 1, 2]:
            raise KeyboardInterrupt
        return load(n, dtype)

    monkeypatch.setattr(model, "_layer", stop_once)
    with pytest.raises(KeyboardInterrupt):
        model.compute(*asked)
    np.testing.assert_equal(model.compute(*asked), expected)
    assert loaded == [0, 1, 2, 2]


@pytest.mark.parametrize(
    "change, said",
    [
        (lambda weights, name: weights.pop(name), "lacks 1 weights"),
        (lambda weights, name: weights.update({name: weights[name].T.copy()}), "has the shape"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(change, said):
    from flows.row.layerwise import Layerwise

    weights = load_file(Path(row_models.save_model("m"), "model.safetensors"))
    change(weights, "model.layers.1.mlp.up_proj.weight")
    save_file(weights, "m/model.safetensors")
    with pytest.raises(StepError, match=said):
        Layerwise(checkpoints.resolve("m"))


@pytest.fixture
def bare():
    """The rig's graph as a structure, a checkpoint for it, and a feed."""
    given = structure.placeholders(dict.fromkeys(["layers.0.w", "layers.1.w"], (8, 8)))
    row_rig.write_graph("converted.tflite", layers=list(given.values()))
    slots = structure.strip(Path("converted.tflite"), given, Path("bare.tflite"))
    Path("m").mkdir()
    save_file(dict(zip(given, row_rig.LAYERS, strict=True)), "m/model.safetensors")
    feed = {name: random_values(1, 16, 8) for name in ("embeds", "cos", "sin")}
    return slots, {**feed, "valid": np.ones((1, 16), np.float32)}


@pytest.mark.parametrize("limit", [writing.MAX_FLATBUFFER_BYTES, 0], ids=["inline", "offsets"])
def test_weights_are_written_in_under_and_over_the_size_of_a_flatbuffer(bare, limit, monkeypatch):
    monkeypatch.setattr(writing, "MAX_FLATBUFFER_BYTES", limit)
    slots, feed = bare
    structure.fill(Path("bare.tflite"), slots, DecoderWeights(Path("m")), "fp32", Path("g.tflite"))
    assert np.array_equal(run("g.tflite", feed), run(row_rig.write_graph("own.tflite"), feed))


@pytest.mark.parametrize("times", [0, 2])
def test_a_placeholder_that_is_not_found_exactly_once_is_refused(times):
    (values,) = (given := structure.placeholders({"w": (8, 8)})).values()
    row_rig.write_graph("converted.tflite", layers=[values] * times + [2 * values])
    with pytest.raises(StepError, match=f"holds w {times} times"):
        structure.strip(Path("converted.tflite"), given, Path("bare.tflite"))
    assert not Path("bare.tflite").exists()


@pytest.mark.sweep("llama", "gemma3", "qwen3_5")
@pytest.mark.slow
@pytest.mark.parametrize("family", row_models.FAMILIES)
def test_each_familys_streamed_graph_gives_the_bits_of_its_ordinary_export(family):
    from flows.row.layerwise import Layerwise
    from flows.row.model_io import ModelIO, PrefillShape
    from flows.toolchains.litert import litert_export

    source = checkpoints.resolve(row_models.save_model("m", family))
    io, converted, bare = ModelIO(source.folder), Path("converted.tflite"), Path("bare.tflite")
    convert(Layerwise(source), 72, len(io.ropes) > 1, Path("fp32.tflite"))
    given = convert_placeholders(source, 72, len(io.ropes) > 1, converted)
    slots = structure.strip(converted, given, bare)
    feed = io.feed(PrefillShape.of(read_graph(Path("fp32.tflite"))), RECORDS[2:])
    recipes = {"fp16": "fp16", "int8": "weight_only_wi8_afp32"} if family == "llama" else {}
    for precision in ("fp32", *recipes):
        if precision in recipes:
            litert_export.quantize(
                recipes[precision], Path("fp32.tflite"), Path(f"{precision}.tflite")
            )
        structure.fill(bare, slots, DecoderWeights(source.folder), precision, Path("ours.tflite"))
        assert np.array_equal(run("ours.tflite", feed), run(f"{precision}.tflite", feed)), precision


@pytest.fixture
def all_graphs_are_large():
    """In the steps and their children."""
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import edgeproof.graphs.graph as info; info.LARGE_BYTES = 0"
    )
    return {"PYTHONPATH": f"{Path('site').resolve()}:{Path(graph.__file__).parents[2]}"}


def test_a_large_graph_gets_a_weight_cache_of_its_own_and_no_copy(rig, all_graphs_are_large):
    assert rig.check().returncode == 0
    assert read_report(rig.merged)["cpu_options"]["xnnpack_weight_cache_path"] == ""
    shutil.rmtree(rig.root / "cache")

    assert rig.check(env=all_graphs_are_large).returncode == 0
    report = read_report(rig.merged)
    assert report["cpu_options"]["xnnpack_weight_cache_path"] and report["parts"] == 1
    noise = [folder.name for folder in rig.root.glob("cache/rows/*/noise/*")]
    assert noise and all(name.endswith("-inputs") for name in noise)
    assert not list(rig.root.rglob("*.xnnpack_cache"))

    row_rig.write_graph(rig.graph, layers=row_rig.LAYERS * np.array([1, 1.002])[:, None, None])
    assert rig.check(env=all_graphs_are_large).returncode == 1
    located = run_script(
        "locate_fault.py",
        f"--root={rig.root}",
        f"--model={rig.root}/model",
        env=all_graphs_are_large,
    )
    assert located.returncode == 0 and "layer 1 is the first" in last_line(located)


@pytest.mark.slow
def test_a_model_three_times_a_memory_cap_passes_under_it():
    cap = 1100 << 20
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
    row_models.save_large_model("m", "llama", **sizes, num_hidden_layers=13, vocab_size=512)
    Path("t.txt").write_text("The kettle is on.\nWho is it?\n")

    def capped():
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    try:
        words = "cpu-check", "L=24", "MODEL=m", "RECORDS=t.txt"
        result = run_make(*words, preexec_fn=capped, env={"OPENBLAS_NUM_THREADS": "1"})
    finally:
        for folder in ("m", "cache"):
            shutil.rmtree(folder, ignore_errors=True)
    assert result.returncode == 0
    report = read_report("results/cpu_check_L24.json")
    assert report["tflite_bytes"] > 3 * cap and report["edgeproof"]["placement"]["node_share"] == 1


def test_preflight_follows_the_precision_and_refuses_what_the_disk_cannot_hold():
    config = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 12288}
    config |= {"num_attention_heads": 32, "num_hidden_layers": 32, "vocab_size": 248320}
    sizes = Sizes.of(Config(Path(), config))
    fp32, int8 = (Needs(sizes, 64, precision) for precision in ("fp32", "int8"))
    assert max(fp32.export_memory, fp32.check_memory) < 2 << 30 < fp32.weights < int8.check_memory
    assert int8.check_disk < fp32.check_disk == 2 * fp32.weights

    Path("m").mkdir()
    Path("m/config.json").write_text(json.dumps({**config, "num_hidden_layers": 4000}))
    result = run_script("export_row.py", "--model=m", "--length=64", "--preflight")
    assert result.returncode == 2 and "GiB of disk" in last_line(result)
