"""Each kind of fault, on graphs that share no inner name and no node order with the baseline."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from edgeproof.backends.options import RunOptions
from edgeproof.compare.limits import Limits
from edgeproof.steps.step import Step
from flows.locate.baseline import locate_node
from flows.toolchains.onnx.ranking.suspects import rank_nodes
from support.faulty import Transformer, record, renumber
from support.graphs import random_values, save_graph, value
from support.steps import read_report, run_script

slow = pytest.mark.slow


def locate(graph, baseline, precision=None, renumbered=True):
    graph = graph if isinstance(graph, Path) else graph.save("model.onnx")
    baseline = baseline.save("baseline.onnx")
    reference = record(baseline)
    if renumbered:
        renumber(graph, 1), renumber(baseline, 2)
    with Step("locate_fault", Path("locate.json")) as step:
        locate_node(step, graph, baseline, reference, Limits.of, precision, RunOptions())
    report = read_report("locate.json")
    assert step.verdict == "pass", step.traceback or step.message
    return report


def times(factor):
    return lambda values: values * factor


def transposed():
    return Transformer(change={"0/k/weight": np.transpose}), Transformer(), ["/0/k/MatMul"]


def wrong_scale_among_int8_weights():
    graph = Transformer(int8=True, change={"1/v/step": times(3)})
    return graph, Transformer(), ["/1/v/DequantizeLinear"]


def three_causes_with_other_node_counts():
    change = {"0/scores/scale": times(3), "0/norm2/gain": times(2), "1/up/bias": times(-9)}
    causes = ["/0/scores/Mul", "/0/norm2/LayerNormalization", "/1/up/Add"]
    return Transformer(change=change), Transformer(norm="spelled"), causes


def fault_inside_what_the_baseline_fuses():
    graph = Transformer(norm="spelled", change={"0/norm1/gain": times(2), "1/q/weight": times(2)})
    return graph, Transformer(), ["/0/norm1/Mul", "/1/q/MatMul"]


def overflow_beside_a_wrong_weight():
    graph = Transformer(norm="half_squares", loud="0/down", change={"1/v/weight": np.transpose})
    causes = ["/0/norm2/to_half/Cast", "/1/v/MatMul"]
    return graph, Transformer(norm="spelled", loud="0/down"), causes


def overflow_inside_what_the_baseline_fuses():
    graph = Transformer(norm="half_squares", loud="1/out")
    return graph, Transformer(loud="1/out"), ["/1/norm1/to_half/Cast"]


def mask_overflows_to_nan():
    graph = Transformer(change={"mask/lowest": lambda _: -np.inf, "1/down/weight": times(2)})
    return graph, Transformer(), ["/mask/Mul", "/1/down/MatMul"]


def overflow_that_an_earlier_fault_causes():
    graph = Transformer(norm="half_squares", change={"0/down/weight": times(1000)})
    return graph, Transformer(norm="spelled"), ["/0/down/MatMul"]


def harmless_noise_upstream():
    graph = Transformer(change={"0/k/bias": times(80), "1/down/weight": times(1.1)})
    return graph, Transformer(), ["/1/down/MatMul"]


def scale_moved_by_an_optimizer():
    moved = {"0/q/weight": times(4), "0/q/bias": times(4), "0/scores/scale": times(0.25)}
    return (
        Transformer(change={**moved, "1/up/weight": times(1.02)}),
        Transformer(),
        ["/1/up/MatMul"],
    )


def wrong_operator():
    graph = Transformer()
    graph.node("/0/act/Tanh").op_type = "Relu"
    return graph, Transformer(), ["/0/act/Tanh"]


def wrong_attribute():
    graph = Transformer()
    graph.node("/1/scores/Softmax").attribute[0].i = 2
    return graph, Transformer(), ["/1/scores/Softmax"]


def extra_node():
    graph = Transformer().insert_after("/0/norm1/LayerNormalization", "stray", "Relu")
    return graph, Transformer(), ["/stray/Relu"]


def missing_node():
    return Transformer().drop("/0/scores/Mul"), Transformer(), ["/0/scores/Add"]


def mask_left_out():
    return Transformer().drop("/0/scores/Add"), Transformer(), ["/0/scores/Softmax"]


def activations_clipped_by_their_scale():
    graph = Transformer(int8=True)
    for name, step in (("0/norm1", 0.03), ("0/norm2", 0.002), ("1/norm1", 0.03)):
        scale, zero = graph.constant(f"{name}/step", step), f"{name}/zero"
        graph.weights[zero] = np.int8(0)
        graph.insert_after(f"/{name}/LayerNormalization", name, "QuantizeLinear", scale, zero)
        graph.insert_after(f"/{name}/QuantizeLinear", name, "DequantizeLinear", scale, zero)
    return graph, Transformer(), ["/0/norm2/QuantizeLinear"]


def cause_that_only_the_largest_case_shows():
    def spoil_token_0(table):
        return np.vstack([-table[:1], table[1:]])

    graph = Transformer(change={"embed": spoil_token_0, "1/out/bias": times(3)})
    return graph, Transformer(), ["/embed/Gather", "/1/out/Add"]


def branch_that_reads_the_outer_graph():
    def with_branch(gain):
        graph = Transformer()
        graph.weights["yes"] = np.array(True)
        branches = {}
        for key in ("then_branch", "else_branch"):
            node = helper.make_node("Mul", ["/branch/If_in", graph.constant("gain", gain)], [key])
            branches[key] = helper.make_graph([node], key, [], [value(key, np.float32)])
        graph.insert_after("/0/act/Tanh", "branch", "If", **branches)
        graph.node("/branch/If").input[0] = "yes"
        return graph

    return with_branch(2), with_branch(1), ["/branch/If"]


def halves_of_a_split_swapped():
    def with_split(halves):
        graph = Transformer().insert_after("/0/up/Add", "join", "Concat", "b", axis=-1)
        join = graph.node("/join/Concat")
        split = helper.make_node("Split", join.input[:1], halves, "split", axis=-1, num_outputs=2)
        graph.nodes.insert(graph.nodes.index(join), split)
        join.input[0] = "a"
        return graph

    return with_split(["b", "a"]), with_split(["a", "b"]), ["/join/Concat"]


def output_of_the_wrong_shape():
    graph = Transformer().insert_after("/head/Add", "stray", "Transpose")
    return graph, Transformer(), ["/stray/Transpose"]


QUICK = [three_causes_with_other_node_counts, mask_overflows_to_nan, harmless_noise_upstream]
SLOW = [
    transposed, wrong_scale_among_int8_weights, fault_inside_what_the_baseline_fuses,
    overflow_beside_a_wrong_weight, overflow_inside_what_the_baseline_fuses,
    overflow_that_an_earlier_fault_causes, scale_moved_by_an_optimizer, wrong_operator,
    wrong_attribute, extra_node, missing_node, mask_left_out, activations_clipped_by_their_scale,
    cause_that_only_the_largest_case_shows, branch_that_reads_the_outer_graph,
    halves_of_a_split_swapped, output_of_the_wrong_shape,
]  # fmt: skip


@pytest.mark.parametrize("kind", QUICK + [pytest.param(kind, marks=slow) for kind in SLOW])
@pytest.mark.slow
def test_every_cause_is_named_and_no_other_node(kind):
    graph, baseline, causes = kind()
    assert sorted(locate(graph, baseline)["culprits"]) == sorted(causes)


@slow
def test_a_graph_that_is_fp16_throughout():
    from onnxruntime.transformers.float16 import convert_float_to_float16

    path = Transformer(change={"0/v/weight": np.transpose}).save("model.onnx")
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)
    report = locate(path, Transformer())
    assert report["culprits"] == ["/0/v/MatMul"]
    assert report["gates"]["precision"] == "fp16"


@slow
def test_overflow_to_nan_in_an_fp16_stretch():
    graph = Transformer(loud="0/down").insert_after("/0/down/Add", "gain", "Mul", "big")
    baseline = Transformer(loud="0/down").insert_after("/0/down/Add", "gain", "Mul", "big")
    graph.constant("big", 500), baseline.constant("big", 500)
    graph.insert_after("/gain/Mul", "narrow", "Cast", to=TensorProto.FLOAT16)
    graph.insert_after("/narrow/Cast", "widen", "Cast", to=TensorProto.FLOAT)
    report = locate(graph, baseline)
    assert report["culprits"] == ["/narrow/Cast"] and report["ranking"][0]["overflows"]
    assert "nonfinite_mismatches" in report["edgeproof"]["controls"][0]["detail"]


@slow
def test_an_overflow_that_the_cpu_hides_by_computing_in_fp32_is_said_to_be_open():
    from onnxruntime.transformers.float16 import convert_float_to_float16

    graph = Transformer(norm="spelled", loud="0/down")
    path = graph.save("model.onnx")
    half = convert_float_to_float16(
        onnx.load(path), keep_io_types=True, op_block_list=["ReduceMean"]
    )
    onnx.save(half, path)
    report = locate(path, Transformer(norm="spelled", loud="0/down"))
    assert report["culprits"] == []
    assert any("overflow on fp16 hardware is still open" in n for n in report["edgeproof"]["notes"])


@slow
def test_a_graph_that_the_runtime_has_fused():
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "model.onnx"
    plain = Transformer(change={"1/v/weight": times(2)}).save("plain.onnx")
    onnxruntime.InferenceSession(str(plain), options, providers=["CPUExecutionProvider"])
    (culprit,) = locate(Path("model.onnx"), Transformer(norm="spelled"))["culprits"]
    assert culprit.startswith("/1/v/MatMul")


@slow
def test_dynamic_quantization_with_one_wrong_weight():
    from onnxruntime.quantization import quantize_dynamic

    plain = Transformer(change={"0/up/weight": times(3)}).save("plain.onnx")
    extra = {"DefaultTensorType": TensorProto.FLOAT}
    quantize_dynamic(
        plain, "model.onnx", ["MatMul"], reduce_range=True, per_channel=True, extra_options=extra
    )
    culprits = locate(Path("model.onnx"), Transformer())["culprits"]
    assert culprits[0].startswith("/0/up/MatMul")


def test_unnamed_nodes_external_weights_and_an_older_opset():
    graph = Transformer(change={"1/up/weight": times(2)})
    for node in graph.nodes:
        node.name = ""
    path = graph.save(Path("far/model.onnx"))
    model = onnx.load(path)
    model.opset_import[0].version = 17
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=100)
    assert locate(path, Transformer(), renumbered=False)["culprits"] == ["/1/up/MatMul_out"]


def test_the_ranking_names_each_quantized_weight_s_node_in_the_baseline():
    graph = Transformer(int8=True, change={"0/down/step": times(1.2)}).save("model.onnx")
    feed = {"input_ids": np.arange(16).reshape(2, 8), "attention_mask": np.ones((2, 8), np.int64)}
    ranking = rank_nodes(graph, Transformer().save("baseline.onnx"), [feed], Path("work"))
    assert ranking[0].baseline_name == "/0/down/MatMul"
    assert ranking[0].local_snr_db == pytest.approx(14, abs=0.5)
    assert len(ranking) == 13
    assert all(s.baseline_name == s.name.replace("DequantizeLinear", "MatMul") for s in ranking)
    assert [path.suffix for path in Path("work").iterdir()] == [".log"]


def test_a_wrong_activation_range_is_named_where_the_quantizer_dropped_a_relu():
    from onnxruntime.quantization import quantize_static

    nodes, weights = [], {f"w{n}": random_values(24, 24, seed=n) / 4 for n in range(4)}
    for n, source in enumerate(["x", "relu0", "relu1", "relu2"]):
        made = "y" if n == 3 else f"product{n}"
        nodes.append(helper.make_node("MatMul", [source, f"w{n}"], [made], f"MatMul{n}"))
        nodes += [helper.make_node("Relu", [made], [f"relu{n}"], f"Relu{n}")] * (n < 3)
    ends = ([value(name, "f4", [8, 24])] for name in "xy")
    baseline = save_graph("baseline.onnx", nodes, *ends, weights)
    x = random_values(8, 24, seed=9)
    np.savez("reference.npz", x=x, y=onnxruntime.InferenceSession(baseline).run(None, {"x": x})[0])
    feeds = iter([{"x": x}, None])
    quantize_static(baseline, "model.onnx", SimpleNamespace(get_next=feeds.__next__))
    model = onnx.load("model.onnx")
    assert "Relu" not in {node.op_type for node in model.graph.node}
    (scale,) = (tensor for tensor in model.graph.initializer if tensor.name == "relu1_scale")
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) / 10, scale.name))
    onnx.save(model, "model.onnx")

    files = "--graph=model.onnx", "--baseline=baseline.onnx", "--reference=reference.npz"
    assert run_script("locate_fault.py", *files).returncode == 0
    assert read_report("results/model/locate.json")["culprits"] == ["relu1_QuantizeLinear"]
