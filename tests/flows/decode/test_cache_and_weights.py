"""The cache against the graph's own prefill, and the weights against transformers."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from edgeproof.backends.decoding import Call, DecodingGraph, feed_of
from edgeproof.backends.onnx.in_float import with_float_activations
from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import read_decoder
from edgeproof.backends.tokens import kl_divergence, log_probabilities
from flows.decode.reference import context_of, decoded_windows
from flows.sources.families import Config
from support.decoders import CACHE_FAULTS, check, copied
from support.steps import failed_checks, run_script

BOTH = ["onnx", pytest.param("litert", marks=pytest.mark.slow)]


def edited(graph, edit):
    model = onnx.load(path := copied(graph))
    edit(model.graph)
    onnx.save(model, path)
    return path


def scale(graph, name, factor, rows=slice(None)):
    (tensor,) = (t for t in graph.initializer if name in t.name)
    values = numpy_helper.to_array(tensor).copy()
    values[rows] *= factor
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


@pytest.mark.parametrize("runtime", BOTH)
@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_a_sound_export_passes_with_its_engine(exported, reference, runtime, precision):
    code, report = check(exported(runtime, precision), reference, "--precision", precision)
    assert (code, report["not_checked"], report["edgeproof"]["finding"]) == (0, [], "same")
    controls = {c["name"]: c["rejected"] for c in report["edgeproof"]["controls"]}
    assert all(controls[name] for name in ("position off by one", "stale cache", "dropped token"))
    figures = report["against_transformers"]
    assert (figures["kl_mean"] < 1e-9) == (figures["top1_agreement"] == 1) == (precision == "fp32")
    assert None not in report["kl_by_position"] and len(report["kl_by_position"]) == 192
    assert all(answer["engine"] is not None for answer in report["answers"])
    assert report["speed"]["tokens_per_second"] > 0


def test_the_copy_for_the_cache_keeps_the_weights_of_an_8_bit_graph(exported):
    import onnxruntime

    model = onnx.load(exported("onnx", "int8"))
    levels = [a for node in model.graph.node for a in node.attribute if a.name == "accuracy_level"]
    ours = with_float_activations(exported("onnx", "int8"), Path())
    for level in levels:
        level.i = 1
    feed = {"input_ids": np.arange(9)[None], "attention_mask": np.ones((1, 9), int)}
    feed |= {value.name: np.zeros((1, 2, 0, 16), "f4") for value in model.graph.input[2:]}
    sessions = map(onnxruntime.InferenceSession, (model.SerializeToString(), ours))
    right, found = (session.run(["logits"], feed)[0] for session in sessions)
    assert levels and b"MatMulNBits" not in ours.read_bytes() and np.abs(right - found).max() < 1e-4


@pytest.mark.parametrize("runtime", BOTH)
@pytest.mark.parametrize("fault", CACHE_FAULTS)
def test_each_fault_of_a_cache_is_caught_at_int4(exported, reference, runtime, fault):
    code, report = check(exported(runtime, "int4"), reference, "--precision", "int4", fault=fault)
    assert (code, report["edgeproof"]["finding"]) == (1, "bug")
    assert set(failed_checks("r.json")) == {"own_prefill_kl", "cache_snr_db"}
    if fault in ("layer not carried", "swapped"):
        assert report["cache"]["first_difference"]["layer"] == 1


def test_a_cache_that_goes_wrong_only_in_its_last_slots_is_named(exported, reference):
    def edit(graph):
        name = "present.2.value"
        for node in graph.node:
            node.output[:] = [f"{out}.sound" if out == name else out for out in node.output]
        gain = np.where(np.arange(193) > 188, 1.01, 1).astype(np.float32)
        graph.initializer.append(numpy_helper.from_array(gain, "gains"))
        graph.node.extend(
            [
                helper.make_node("Shape", ["past_key_values.2.value"], ["past"], start=2, end=3),
                helper.make_node("Gather", ["gains", "past"], ["gain"]),
                helper.make_node("Mul", [f"{name}.sound", "gain"], [name]),
            ]
        )

    code, report = check(edited(exported("onnx", "int4"), edit), reference, "--precision", "int4")
    first = report["cache"]["first_difference"]
    assert (code, first["tensor"], first["scenario"]) == (1, "present.2.value", "step by step")


@pytest.mark.parametrize(
    ("name", "factor", "rows"),
    [("layers.1.mlp.down_proj", 1.001, slice(None)), ("sin_cache", -1, slice(180, None))],
    ids=["a matrix", "the rope's last rows"],
)
def test_a_fault_that_prefill_and_decode_share_is_a_bug(exported, reference, name, factor, rows):
    graph = edited(exported("onnx", "fp32"), lambda graph: scale(graph, name, factor, rows))
    code, report = check(graph, reference, "--precision", "fp32")
    assert (code, report["edgeproof"]["finding"]) == (1, "bug")
    assert report["cache"]["first_difference"] is None


def test_a_graph_that_stops_short_of_its_context_fails(exported, reference):
    def edit(graph):
        for tensor in (t for t in graph.initializer if t.name in ("cos_cache", "sin_cache")):
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor)[:150], tensor.name)
            )
        del graph.value_info[:]

    code, report = check(edited(exported("onnx", "fp32"), edit), reference)
    assert code == 1 and "takes a short prompt, but not" in report["edgeproof"]["message"]


@pytest.mark.parametrize(
    ("flag", "limit", "gate"),
    [
        ("--max-kl-mean", 1e-4, "kl_mean"),
        ("--max-kl-p99", 1e-4, "kl_p99"),
        ("--min-top1-agreement", 0.999, "top1_agreement"),
        ("--max-perplexity-ratio", 0.5, "perplexity_ratio"),
    ],
)
def test_a_budget_that_is_missed_is_too_coarse(exported, reference, flag, limit, gate):
    code, report = check(exported("onnx", "int4"), reference, "--precision", "int4", flag, limit)
    assert (code, report["edgeproof"]["finding"]) == (1, "too_coarse")
    assert gate in failed_checks("r.json")


def test_an_int4_graph_is_no_int8_pass(exported, reference):
    code, report = check(exported("onnx", "int4"), reference, "--precision", "int8")
    assert (code, report["edgeproof"]["finding"]) == (1, "other_precision")


def test_a_check_goes_on_after_its_deadline(exported, reference):
    graph = exported("onnx", "fp32")
    assert check(graph, reference, "--deadline-s", 1e-6)[0] == 3
    stored = {path: path.stat().st_mtime_ns for path in Path("cache/rows").glob("*/rows/*")}
    assert stored and check(graph, reference)[0] == 0
    assert stored == {path: path.stat().st_mtime_ns for path in stored}


@pytest.mark.parametrize(
    "case",
    [
        "lite_fp32",
        "lite_int8",
        "lite_crossed_keys",
        "onnx_fp32",
        "onnx_int4",
        "onnx_crossed_values",
    ],
)
def test_known_cases(public_data, known_reference, case):
    folder = public_data(f"cases/decode/{case}")
    expect = json.loads((folder / "expect.json").read_bytes())
    for graph in (folder / expect["graph"], *folder.glob("*.litertlm")):
        assert (
            check(graph, known_reference, "--precision", expect["precision"])[0] == expect["exit"]
        )


def test_other_checks_point_here_and_keep_their_verdict(public_data, exported):
    np.savez("r.npz", x=np.zeros(1))
    for graph in (exported("onnx", "fp32"), public_data("cases/decode/lite_fp32/model.tflite")):
        files = "--graph", graph, "--reference", "r.npz", "--report", "r.json"
        for result in (
            run_script("check_graph.py", *files),
            run_script("check_row.py", "--tflite", graph),
        ):
            assert result.returncode == 2 and "make decode-check" in result.stderr


@given(st.integers(16, 9000), st.integers(1, 2000), st.none() | st.integers(1, 9000))
def test_the_decoded_windows_reach_both_ends_and_never_overlap(context, steps, sliding):
    decoded = [
        n for start, end in decoded_windows(context, steps, sliding) for n in range(start, end)
    ]
    assert decoded == sorted(set(decoded)) and (decoded[0], decoded[-1]) == (0, context - 1)
    assert len(decoded) >= min(steps, context)
    assert not sliding or sliding >= context or sliding in decoded


@pytest.mark.parametrize(
    ("positions", "window", "slots", "asked", "context"),
    [
        (8192, None, None, None, 2048),
        (32768, 4096, None, None, 4352),
        (512, None, None, 9000, 512),
        (128, None, 4096, None, 4096),
        (8192, None, 4096, 100, 100),
    ],
)
def test_how_far_a_check_goes(positions, window, slots, asked, context):
    config = Config(Path(), {"max_position_embeddings": positions, "sliding_window": window})
    assert context_of(config, slots, None, asked) == context


def test_the_kept_distribution_gives_nearly_all_of_the_divergence():
    random = np.random.default_rng(0)
    right = -2.0 * np.log(np.arange(1, 50_001))[random.permutation(50_000)]
    found = right + random.standard_normal(50_000) / 2
    watched = np.argsort(-right)[:256]
    whole, kept = (
        kl_divergence(*(log_probabilities(x, chosen, 64)[0][None] for x in (right, found)))
        for chosen in (np.arange(50_000), watched)
    )
    p, q = (np.exp(x) / np.exp(x).sum() for x in (right, found))
    assert whole == pytest.approx((p * np.log(p / q)).sum(), rel=1e-4)
    assert 0.98 * whole < kept <= whole


@pytest.mark.slow
def test_decoding_that_falls_back_from_an_accelerator_fails(exported, reference):
    code, report = check(exported("litert", "fp32"), reference, "--provider=npu")
    assert code == 1 and report["edgeproof"]["message"].startswith("node_share_on_target 0")


def test_one_set_of_buffers_gives_what_two_do(exported):
    from edgeproof.backends.litert.stepper import LiteRTStepper

    decoder = read_decoder(exported("litert", "fp32"))
    (log := Path("log")).touch()
    stepper = LiteRTStepper(decoder.graph, RunOptions(), log, decoder.layout)
    assert stepper._in_place
    tokens = np.random.default_rng(0).integers(256, size=90)
    calls = [Call(tokens[:80], 0, scored=True), Call(tokens[80:], 80, decode=True, scored=True)]
    feed = feed_of(calls, 64, sketch=1)
    in_place = DecodingGraph(stepper).run(feed)[0]
    stepper._in_place = False
    apart = DecodingGraph(stepper).run(feed)[0]
    assert all(np.array_equal(in_place[name], apart[name]) for name in ("log_probs", "cache"))
