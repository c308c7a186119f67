"""References as users have them, and graphs whose outputs are no plain tensors."""

from pathlib import Path

import flatbuffers
import numpy as np
import onnx
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file

import edgeproof
from support.graphs import random_values, save_graph, table_graph, table_reference, value
from support.networks import SECOND, network, network_cases
from support.row_rig import Tflite
from support.steps import last_line, read_report, run_script

X = random_values(3, 4, 20)


def check(*more, graph="model.onnx", reference="reference.npz"):
    flags = f"--graph={graph}", f"--reference={reference}", "--report=report.json"
    return run_script("check_graph.py", *flags, *more)


def as_test_data(arrays, path, named):
    for name, values in arrays.items():
        case, _, tensor = name.partition("_")
        (folder := Path(path, f"test_data_set_{case[1:]}")).mkdir(parents=True, exist_ok=True)
        file = folder / ("input_0.pb" if tensor == "x" else "output_0.pb")
        onnx.save_tensor(numpy_helper.from_array(values, tensor if named else ""), file)


WRITERS = {
    "reference.safetensors": save_file,
    "named": lambda arrays, path: as_test_data(arrays, path, named=True),
    "unnamed": lambda arrays, path: as_test_data(arrays, path, named=False),
}


@pytest.mark.parametrize("path", WRITERS)
def test_each_format_passes_a_sound_graph_and_fails_a_wrong_one(path):
    WRITERS[path](network_cases(), path)
    assert check(graph=network("model.onnx"), reference=path).returncode == 0
    assert read_report("report.json")["edgeproof"]["rows"]["done"] == 6
    wrong = network("model.onnx", second=1.001 * SECOND)
    assert check(graph=wrong, reference=path).returncode == 1


def test_any_other_format_is_told_what_is_read():
    torch.save(network_cases(), "reference.pt")
    np.save("reference.npy", X)
    Path("empty").mkdir()
    for path in ("reference.pt", "reference.npy", "empty"):
        result = check(graph=network("model.onnx"), reference=path)
        assert result.returncode == 2 and ".safetensors" in last_line(result)


def doubling(inputs="x", output="y", gain=2.0):
    build = Tflite()
    x = build.tensor([4, 20])
    y = build.op("MUL", [x, build.constant([gain])], build.tensor([4, 20]))
    return build.save("model.tflite", {inputs: x}, {output: y})


class Doubling(torch.nn.Module):
    def forward(self, x):
        return 2 * x


def record(**options):
    edgeproof.record_reference(Doubling(), list(torch.from_numpy(X)), "reference.npz", **options)


def test_an_output_named_as_an_input_is_never_compared_with_that_input():
    record(input_names=["state"], output_names=["state"])
    assert check(graph=doubling("state", "state")).returncode == 0
    assert check(graph=doubling("state", "state", gain=1.0)).returncode == 1
    np.savez("reference.npz", state=X[0])
    result = check(graph="model.tflite")
    assert result.returncode == 2 and "state:output" in last_line(result)


def test_one_reference_serves_graphs_with_other_names():
    record(output_names=["y"], meanings={"y": "embedding"})
    assert "Matched by position" in check(graph=doubling("args_0", "output_0")).stderr
    assert read_report("report.json")["meanings"] == {"output_0": "embedding"}
    result = check(graph=doubling("in", "out"))
    assert result.returncode == 2 and "--rename" in last_line(result)
    renamed = "--rename=in=x", "--rename=out=y", "--meaning=out=values"
    assert check(*renamed, graph="model.tflite").returncode == 0
    assert read_report("report.json")["meanings"] == {"out": "values"}


def test_a_pattern_excludes_outputs_and_one_that_matches_nothing_is_refused():
    table_graph("model.onnx", y=X, **{"present.0": X, "present.1": X})
    table_reference("reference.npz", y=X)
    assert check("--exclude", "present.*").returncode == 0
    assert "Fix --exclude" in last_line(check("--exclude", "present.*", "past.*"))


def test_a_sequence_is_compared_item_by_item():
    parts = helper.make_tensor_sequence_value_info("parts", TensorProto.FLOAT, None)
    nodes = [helper.make_node("SplitToSequence", ["x", "sizes"], ["parts"])]
    save_graph("model.onnx", nodes, [value("x", "f4")], [parts], {"sizes": np.int64([1, 3])})
    for items, code in (([X[0, :1], X[0, 1:]], 0), ([X[0, :1], X[1, 1:]], 1), ([X[0, :1]], 1)):
        np.savez("reference.npz", x=X[0], **{f"parts.{n}": item for n, item in enumerate(items)})
        assert check().returncode == code


def test_maps_of_probabilities_are_compared_as_a_table():
    floats = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.STRING, floats))
    labels = {"classlabels_strings": ["owl", "cat", "dog"], "domain": "ai.onnx.ml"}
    nodes = [
        helper.make_node("Softmax", ["x"], ["p"]),
        helper.make_node("ZipMap", ["p"], ["y"], **labels),
    ]
    model = onnx.load(
        save_graph("model.onnx", nodes, [value("x", "f4")], [helper.make_value_info("y", maps)])
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(model, "model.onnx")
    x = X[0, :, :3]
    right = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    for table, code in ((right, 0), (right[:, [1, 2, 0]], 1)):
        np.savez("reference.npz", x=x, y=table)
        assert check().returncode == code


def test_each_case_of_a_graph_with_a_variable_tensor_starts_from_its_first_state():
    build, weight, recurrent = Tflite(), random_values(6, 20) / 5, random_values(6, 6)
    x, state = build.tensor([4, 20]), build.tensor([4, 6], isVariable=True)
    operands = [x, *map(build.constant, (weight, recurrent, np.zeros(6))), state]
    tanh = schema.RNNOptionsT(fusedActivationFunction=schema.ActivationFunctionType.TANH)
    build.save(
        "model.tflite", {"x": x}, {"y": build.op("RNN", operands, build.tensor([4, 6]), tanh)}
    )
    arrays = {f"c{n}_x": x for n, x in enumerate(X)}
    np.savez(
        "reference.npz", **arrays, **{f"c{n}_y": np.tanh(x @ weight.T) for n, x in enumerate(X)}
    )
    assert check(graph="model.tflite").returncode == 0


def test_an_output_whose_size_follows_the_values():
    build = Tflite()
    x = build.tensor([4, 20])
    above = build.op("GREATER", [x, build.constant([1.0])], build.tensor([4, 20], "bool"))
    places = build.op("WHERE", [above], build.tensor([1, 2], "int64", shapeSignature=[-1, 2]))
    build.save("model.tflite", {"x": x}, {"y": places})
    for limit, code in ((1.0, 0), (1.5, 1)):
        found = {f"c{n}_y": np.argwhere(x > limit) for n, x in enumerate(X)}
        np.savez("reference.npz", **found, **{f"c{n}_x": x for n, x in enumerate(X)})
        assert check(graph="model.tflite").returncode == code


def test_a_signature_that_was_not_checked_is_named_in_the_verdict():
    model = schema.ModelT.InitFromPackedBuf(doubling().read_bytes(), 0)
    model.signatureDefs.append(
        schema.SignatureDefT(
            model.signatureDefs[0].inputs, model.signatureDefs[0].outputs, "decode"
        )
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    Path("model.tflite").write_bytes(builder.Output())
    record(output_names=["y"])
    result = check("--signature=serving_default", graph="model.tflite")
    assert result.returncode == 0 and "not checked: signature decode" in last_line(result)
