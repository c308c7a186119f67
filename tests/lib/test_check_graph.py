"""check_graph.py from end to end, on real runtimes."""

import io
import os
import signal
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from onnx import TensorProto, helper

from support.graphs import random_values, save_graph, table_graph, table_reference, value
from support.interrupt import DISK_FULL, run_interrupted
from support.row_rig import Tflite
from support.ssh_host import wait_until
from support.steps import command, failed_checks, last_line, read_report, run_script, verdict

TABLE = random_values(6, 2, 20)
FLAGS = "--graph=model.onnx", "--reference=reference.npz", "--report=report.json"


def check(*more):
    return run_script("check_graph.py", *FLAGS, *more)


@pytest.fixture
def sound():
    table_graph("model.onnx", external=True, y=TABLE)
    table_reference("reference.npz", y=TABLE)


def test_a_changed_weight_file_replaces_the_pass_and_names_the_case(sound):
    assert check().returncode == 0
    report = read_report("report.json")
    assert (report["graph"]["weights"], report["graph"]["opset"]) == (
        {"float32": 240},
        {"ai.onnx": 21},
    )
    assert [control["rejected"] for control in report["edgeproof"]["controls"]] == [True, True]

    wrong = TABLE.copy()
    wrong[4] *= 1.01
    Path("model.onnx.data").write_bytes(wrong.tobytes())
    result = check()
    assert (result.returncode, verdict("report.json")) == (1, "fail")
    assert "case c4" in last_line(result) and "make locate GRAPH=model.onnx" in result.stderr


def cut(name):
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size // 2])


def without(name):
    arrays = dict(np.load("reference.npz"))
    np.savez("reference.npz", **{key: array for key, array in arrays.items() if key != name})


def with_array(name, array):
    np.savez("reference.npz", **{**np.load("reference.npz"), name: array})


def weights_at(location):
    model = onnx.load("model.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    Path("model.onnx").write_bytes(model.SerializeToString())


def announce(shape):
    without("c0_y")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    with zipfile.ZipFile("reference.npz", "a") as archive:
        archive.writestr("c0_y.npy", header.getvalue())


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


BAD_INPUTS = {
    "no_arrays": (lambda: np.savez("reference.npz"), "holds no arrays"),
    "nan": (lambda: with_array("c3_y", TABLE[3] * np.nan), "reference itself has NaN"),
    "no_output": (lambda: without("c5_y"), "case 'c5' lacks c5_y"),
    "no_input": (lambda: without("c5_index"), "case 'c5' lacks c5_index"),
    "cut_graph": (lambda: cut("model.onnx"), "model.onnx is cut short"),
    "cut_reference": (lambda: cut("reference.npz"), "reference.npz is cut short"),
    "no_weights": (lambda: os.remove("model.onnx.data"), "model.onnx.data does not exist"),
    "cut_weights": (lambda: cut("model.onnx.data"), "cannot load model.onnx"),
    "raw_bytes": (lambda: with_array("c0_y", np.zeros(2, "V2")), "bfloat16 as float32"),
    "pickle": (lambda: with_array("c0_y", np.array([Trap()])), "never loaded"),
    "escape": (lambda: weights_at("../secret"), "not a plain relative path"),
    "huge": (lambda: announce((10**6, 10**6)), "is over 4 GiB"),
    "hollow": (lambda: announce((10**4, 10**4)), "cut short"),
    "input_shape": (lambda: with_array("c1_index", [1, 1]), "has the shape [2]"),
    "input_type": (lambda: with_array("c1_index", 1.5), "does not fit the graph's int64"),
    "refused_feed": (lambda: with_array("c1_index", 99), "case 'c1': cannot run"),
}


@pytest.mark.parametrize("corrupt, reason", BAD_INPUTS.values(), ids=BAD_INPUTS)
def test_bad_input_is_refused_in_one_line(sound, corrupt, reason):
    Path("report.json").write_text('{"edgeproof": {"verdict": "pass"}}')
    corrupt()
    result = check()
    assert result.returncode == 2 and reason in last_line(result)
    assert verdict("report.json") == "error" and not Path("unpickled").exists()


@pytest.mark.parametrize("extra", ["z", "other_y"])
def test_an_output_that_the_graph_lacks_fails_unless_it_is_excluded(sound, extra):
    table_reference("reference.npz", y=TABLE, **{extra: TABLE})
    assert check().returncode == 1
    assert failed_checks("report.json") == ["reference_tensors_not_in_graph"]
    assert check("--exclude", extra).returncode == 0


def test_an_output_that_the_reference_lacks_is_refused_unless_it_is_excluded(sound):
    table_graph("model.onnx", y=TABLE, z=TABLE)
    assert check().returncode == 2
    assert "not compared: z" in check("--exclude", "z").stderr and verdict("report.json") == "pass"


def test_a_full_disk_leaves_no_report(sound):
    assert check().returncode == 0
    result = run_interrupted(DISK_FULL, 1, "check_graph.py", *FLAGS, part="report.json")
    assert result.returncode == 2 and "report.json: No space left" in last_line(result)
    assert not Path("report.json").exists()


def test_no_row_is_stored_once_the_graph_has_changed_under_the_runtime(sound):
    many = random_values(400, 2, 4200)  # too large to be packed, so each is a file
    table_graph("model.onnx", y=many)
    table_reference("reference.npz", y=many)
    with subprocess.Popen(command("check_graph.py", *FLAGS), stderr=subprocess.PIPE) as run:
        wait_until(lambda: list(Path("cache").glob("rows/*/entries/rows/[!.]*")))
        run.send_signal(signal.SIGSTOP)
        stored = len(list(Path("cache").glob("rows/*/entries/rows/[!.]*")))
        table_graph("model.onnx", y=-many)
        run.send_signal(signal.SIGCONT)
        assert b"model.onnx changed" in run.stderr.read()
    assert run.returncode == 2
    assert len(list(Path("cache").glob("rows/*/entries/rows/[!.]*"))) <= stored + 1


def test_a_changed_input_is_run_again_and_a_deadline_is_no_pass(sound):
    assert check("--deadline-s=0.001").returncode == 3 and verdict("report.json") == "incomplete"
    assert check().returncode == 0
    with_array("c0_index", 1)
    assert check().returncode == 1


def test_a_provider_must_be_there_and_do_the_work(sound):
    assert "no provider CUDA" in last_line(check("--provider=CUDA"))
    assert check("--provider=AzureExecutionProvider").returncode == 1
    assert "node_events_on_target" in failed_checks("report.json")


def test_gates_too_loose_to_fail_are_caught_by_the_control(sound):
    result = check("--min-row-snr-db=-100", "--max-relative-error=1e9", "--meaning=y=values")
    assert result.returncode == 1 and "corrupted output y was not rejected" in last_line(result)
    assert read_report("report.json")["gates"]["min_row_snr_db"] == -100


def test_a_reference_that_cannot_tell_inputs_apart_fails_the_control():
    same = np.ones((6, 20), "f4")
    table_graph("model.onnx", y=same)
    table_reference("reference.npz", y=same)
    result = check()
    assert result.returncode == 1 and "cannot tell wrong inputs" in last_line(result)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, bool])
def test_a_reference_of_zeros_passes_with_a_warning(dtype):
    table_graph("model.onnx", y=np.zeros_like(TABLE, dtype))
    table_reference("reference.npz", y=np.zeros_like(TABLE, dtype))
    result = check()
    assert result.returncode == 0 and "all zeros" in result.stderr


def test_case_names_stay_names(tmp_path):
    table_graph("model.onnx", y=TABLE)
    names = ["../../../../../out", "con", "<b>\x1b[2J", "é" * 200]
    arrays = {f"{name}_index": n for n, name in enumerate(names)}
    np.savez("reference.npz", **arrays, **{f"{name}_y": TABLE[n] for n, name in enumerate(names)})
    result = check()
    assert result.returncode == 0 and "\x1b" not in result.stderr
    assert len(list(Path("cache").glob("rows/*/rows/*.npy"))) == 4 and not Path("out.npy").exists()


@pytest.mark.parametrize(
    "kind, values",
    [(TensorProto.BFLOAT16, np.float32([1.5, -2.25, 1024])), (TensorProto.STRING, ["a", "béé"])],
)
def test_bare_names_are_one_case_in_types_that_numpy_lacks(kind, values):
    x, y = (helper.make_tensor_value_info(name, kind, ["n"]) for name in "xy")
    save_graph("model.onnx", [helper.make_node("Identity", ["x"], ["y"])], [x], [y])
    np.savez("reference.npz", x=values, y=values)
    assert check("--precision=fp16").returncode == 0
    np.savez("reference.npz", x=values, y=values[::-1])
    assert check("--precision=fp16").returncode == 1


def test_an_input_with_a_default_need_not_be_recorded():
    inputs = [value("x", "f4", [20]), value("gain", "f4", [])]
    nodes = [helper.make_node("Mul", ["x", "gain"], ["y"])]
    save_graph("model.onnx", nodes, inputs, [value("y", "f4")], {"gain": np.float32(2)})
    np.savez("reference.npz", x=TABLE[0, 0], y=2 * TABLE[0, 0])
    assert check().returncode == 0


def test_a_tflite_with_dynamic_shapes_int64_and_a_quantized_output():
    build, dynamic = Tflite(), {"shapeSignature": [-1, 20]}
    steps = schema.QuantizationParametersT(scale=[0.05], zeroPoint=[3])
    ids = build.tensor([1], "int64", shapeSignature=[-1])
    rows = build.op("GATHER", [build.constant(TABLE[:, 0]), ids], build.tensor([1, 20], **dynamic))
    small = build.op(
        "QUANTIZE", [rows], build.tensor([1, 20], "int8", quantization=steps, **dynamic)
    )
    build.save("model.tflite", {"ids": ids}, {"rows": rows, "small": small})
    arrays = {}
    for case, picked in (("one", [2]), ("three", [0, 5, 1])):
        arrays |= {f"{case}_ids": picked, f"{case}_rows": TABLE[picked, 0]}
        arrays[f"{case}_small"] = TABLE[picked, 0]
    np.savez("reference.npz", **arrays)
    assert check("--graph=model.tflite", "--precision=int8").returncode == 0
    assert check("--graph=model.tflite").returncode == 1


def test_a_tflite_that_gives_an_input_back_is_no_bug():
    build = Tflite()
    ids = build.tensor([2], "int64")
    rows = build.op("GATHER", [build.constant(TABLE[:, 0]), ids], build.tensor([2, 20]))
    build.save("model.tflite", {"ids": ids}, {"rows": rows, "kept": ids})
    for kept, code in (([5, 3], 0), ([5, 2], 1)):
        np.savez("reference.npz", ids=[5, 3], rows=TABLE[[5, 3], 0], kept=kept)
        done = check("--graph=model.tflite")
        assert done.returncode == code and "No operator computes kept" in done.stderr
