import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import read_graph
from edgeproof.compare.metrics import row_snr_db
from edgeproof.running.runner import Runner
from flows.head.activations import CPU_SESSION
from flows.head.gates import row_checks
from support.graphs import save_graph, value
from support.heads import save_safetensors, seeded_head
from support.proving import edited
from support.steps import failed_checks, last_line, read_report, run_script

pytestmark = pytest.mark.slow


def run_rows(graph, rows, log):
    with Runner(read_graph(graph), RunOptions(session_config=CPU_SESSION), log) as runner:
        results = [runner.run({"x": np.float32(x)[None, None]}) for x in rows]
    return np.concatenate([result.outputs["logits_concatenated"] for result in results])


def test_the_plain_recipe_is_taken_where_it_holds_and_a_second_run_does_no_work(tmp_path):
    head = seeded_head(tmp_path)
    command = ["export_head.py", *head.export_flags(), "--shard-columns", 256]

    assert run_script(*command).returncode == 0

    report, graph = read_report("head.export.json"), read_graph(head.graph)
    assert (report["recipe"], len(report["held_out_rows"])) == ("plain", 8)
    assert (graph.operators["MatMul"], graph.opset) == (3, {"ai.onnx": 21})
    assert (graph.inputs["x"].dtype, graph.inputs["x"].shape) == ("float32", (1, 1, 32))
    assert graph.outputs["logits_concatenated"].shape == (1, 700)
    onnx.checker.check_model(head.graph, full_check=True)
    assert "reusing" in run_script(*command).stderr


def test_an_outlier_fails_the_plain_recipe_and_is_held_by_the_whitened_one(tmp_path):
    head = seeded_head(tmp_path, outlier=True)

    assert head.export(["plain"]).exit_code == 1
    assert "worst_row_snr_db" in failed_checks("export.json")

    step = head.export()
    assert (step.exit_code, step.fields["recipe"]) == (0, "whitened")
    assert "plain recipe was dropped" in step.notes[0]


def test_whitened_ranges_hold_for_inputs_that_nothing_calibrated(tmp_path):
    head = seeded_head(tmp_path, outlier=True)
    head.export(["whitened"])
    widest = head.matrix[np.argsort(np.linalg.norm(head.matrix, axis=1))[-8:]] * head.gain
    rows = np.concatenate([np.eye(32), 1e4 * widest, -widest, 1e-2 * np.ones((1, 32))])

    got = run_rows(head.graph, rows, tmp_path / "run.log")

    assert row_snr_db(head.logits(rows), got).min() > 40


def test_plain_ranges_are_judged_on_rows_that_did_not_set_them(tmp_path):
    head = seeded_head(tmp_path, rows=(1, 8))
    assert head.export(["plain"]).exit_code == 1


def test_calibration_rows_are_refused_as_held_out(tmp_path):
    head = seeded_head(tmp_path)
    head.save_activations(head.held_out, np.load(head.calibration)["x"][:8, 0, 0])
    step = head.export()
    assert step.exit_code == 2 and "not held out" in step.message


def test_the_plain_graph_is_what_quantize_static_makes(tmp_path):
    from onnxruntime import quantization

    head = seeded_head(tmp_path, vocabulary=512)
    head.export(["plain"])
    ours = onnx.load(head.graph)
    norm = list(ours.graph.node)[:7]
    used = {name for node in norm for name in node.input}
    weights = {t.name: numpy_helper.to_array(t) for t in ours.graph.initializer if t.name in used}
    shards = []
    for offset in (0, 256):
        weights[f"weight_offset_{offset}"] = head.matrix[offset : offset + 256].T
        names = ["flat", f"weight_offset_{offset}"], [f"logits_offset_{offset}"]
        shards.append(helper.make_node("MatMul", *names, name=f"shard{offset}"))
    parts = [node.output[0] for node in shards]
    nodes = [*norm, *shards, helper.make_node("Concat", parts, ["logits_concatenated"], axis=1)]
    ends = [value("x", "f4", [1, 1, 32])], [value("logits_concatenated", "f4", [1, 512])]
    feeds = iter([{"x": x} for x in np.load(head.calibration)["x"]])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    quantization.quantize_static(
        save_graph("float.onnx", nodes, *ends, weights),
        "theirs.onnx",
        Reader(),
        quant_format=quantization.QuantFormat.QDQ,
        activation_type=quantization.QuantType.QUInt16,
        weight_type=quantization.QuantType.QInt8,
        op_types_to_quantize=["MatMul"],
    )

    theirs = onnx.load("theirs.onnx")
    kinds = [sorted((n.domain, n.op_type) for n in model.graph.node) for model in (ours, theirs)]
    assert kinds[0] == kinds[1]
    mine, expected = (
        {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        for model in (ours, theirs)
    )
    assert mine.keys() == expected.keys()
    for name, values in expected.items():
        assert (mine[name].dtype, mine[name].shape) == (values.dtype, values.shape), name
        np.testing.assert_allclose(mine[name], values, rtol=1e-5, err_msg=name)


def test_an_untied_head_is_read_and_changed_weights_are_never_served_from_the_cache(tmp_path):
    head = seeded_head(tmp_path)
    tensors = {"model.embed_tokens.weight": -head.matrix, "model.norm.weight": head.gain}
    file = head.model / "model.safetensors"
    save_safetensors(file, {**tensors, "lm_head.weight": head.matrix})
    assert head.export().exit_code == 0

    save_safetensors(file, tensors)

    assert head.export().exit_code == 1
    assert failed_checks("export.json") == ["float_head_snr_db"]


def test_equal_inputs_give_equal_bytes_and_other_heads_get_other_graph_names(tmp_path):
    heads = [seeded_head(tmp_path / str(n), seed=seed) for n, seed in enumerate((0, 0, 1))]
    for head in heads:
        head.export(["whitened"])
    assert heads[0].graph.read_bytes() == heads[1].graph.read_bytes()
    assert onnx.load(heads[0].graph).graph.name != onnx.load(heads[2].graph).graph.name


def _resave(path, **changes):
    with np.load(path) as stored:
        arrays = {name: changes.get(name, np.asarray)(stored[name]) for name in stored}
    np.savez(path, **arrays)


def _config(head, config):
    (head.model / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("corrupt", "said"),
    [
        (lambda head: _resave(head.held_out, x=lambda x: x[:, 0]), "[N,1,1,H]"),
        (lambda head: _resave(head.held_out, x=np.float64), "float32"),
        (lambda head: _resave(head.held_out, hidden_out=lambda y: y * np.nan), "row 0 itself"),
        (lambda head: _resave(head.held_out, hidden_out=lambda y: y[..., :9]), "this model"),
        (lambda head: _resave(head.calibration, x=lambda x: x[..., :9]), "this model"),
        (lambda head: head.held_out.write_bytes(b"PK"), "cut short"),
        (lambda head: _config(head, {}), "rms_norm_eps"),
        (lambda head: next(head.model.glob("*2-of-*")).unlink(), "model.norm.weight"),
    ],
)
def test_bad_input_gets_its_cause_named(tmp_path, corrupt, said):
    head = seeded_head(tmp_path)
    corrupt(head)
    step = head.export()
    assert step.exit_code == 2 and said in step.message


def test_weights_that_are_slightly_off_the_recorded_logits_fail_before_any_rounding(tmp_path):
    head = seeded_head(tmp_path)
    _resave(head.held_out, hidden_out=lambda y: y * np.float32(1.0001))
    step = head.export()
    assert step.exit_code == 1 and "float_head_snr_db" in step.message


def test_too_few_rows_are_no_evidence():
    row = {"finite": True, "top1_match": True, "snr_db": 50.0}
    held = [all(check.passed for check in row_checks([row] * count)) for count in (0, 3, 4)]
    assert held == [False, False, True]


@pytest.mark.long
def test_a_head_of_sparks_size_exports_in_four_shards(tmp_path):
    head = seeded_head(tmp_path, 2048, 131072, rows=(64, 4))

    result = run_script("export_head.py", *head.export_flags())

    assert result.returncode == 0, last_line(result)
    graph = read_graph(head.graph)
    assert (graph.inputs["x"].shape, graph.operators["MatMul"]) == ((1, 1, 2048), 4)
    assert graph.outputs["logits_concatenated"].shape == (1, 131072)


@pytest.mark.parametrize("recipe", ["plain", "whitened"])
def test_a_head_is_proven_by_its_model_and_one_wrong_step_is_found(tmp_path, recipe):
    head = seeded_head(tmp_path)
    run_script("export_head.py", *head.export_flags(), "--shard-columns", 256, "--recipe", recipe)

    def probe():
        given = "--graph", head.graph, "--activations", head.held_out, "--model", head.model
        code = run_script(
            "probe_placement.py", *given, "--provider=cpu", "--report=p.json"
        ).returncode
        return code, read_report("p.json")["proof"]

    code, proof = probe()
    assert (code, proof["proven"], proof["matrices"]) == (0, True, 3)
    with edited(head.graph) as (_, stored):
        stored["weight_offset_256_quantized"][3, 5] ^= 2
    code, proof = probe()
    assert (code, proof["weights"]) == (1, "at fault")
