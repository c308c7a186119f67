"""`make bundle GRAPH= REFERENCE=`, and `verify --run` on what it packs."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from edgeproof.storage import strict_json
from edgeproof.storage.files import sha256_file
from support.graphs import random_values, table_graph, table_reference
from support.networks import SECOND, network, network_reference
from support.row_rig import Tflite
from support.steps import read_report, run_make


def onnx_graph(gain=1.0):
    network_reference("reference.npz")
    return network("my net.onnx", second=gain * SECOND, external=True)


def litert_graph(gain=1.0):
    build, x = Tflite(), random_values(4, 20)
    np.savez("reference.npz", x=x, y=np.float32(0.3) * x)
    given = build.tensor(x.shape)
    made = build.op("MUL", [given, build.constant([0.3 * gain])], build.tensor(x.shape))
    return build.save("my net.tflite", {"x": given}, {"y": made})


@pytest.mark.parametrize("write", [onnx_graph, litert_graph])
@pytest.mark.slow
def test_the_named_graph_is_bundled_only_if_it_passes_and_its_outputs_are_replayed(write):
    variables, folder = (
        (f"GRAPH={write(1.01)}", "REFERENCE=reference.npz"),
        Path("results/my net/bundle"),
    )
    assert run_make("bundle", *variables).returncode and not folder.exists()

    graph = write()
    assert run_make("bundle", *variables).returncode == 0
    manifest = read_report(folder / "manifest.json")
    assert manifest["files"][f"graph{graph.suffix}"] == sha256_file(graph)
    assert manifest["metadata"]["claims"]["npu_placement_measured"] is False
    assert run_make("verify", variables[0], "ARGS=--run").returncode == 0

    np.savez(folder / "inputs.npz", x=-np.load(folder / "inputs.npz")["x"])
    manifest["files"]["inputs.npz"] = sha256_file(folder / "inputs.npz")
    strict_json.write(folder / "manifest.json", manifest)
    result = run_make("verify", variables[0], "ARGS=--run")
    assert result.returncode and "replay_snr_db" in result.stderr


def test_two_weight_files_of_the_same_bytes_each_keep_their_name():
    twins = dict.fromkeys(("first", "second"), random_values(6, 2, 20))
    table_reference("reference.npz", **twins)
    apart = {"save_as_external_data": True, "all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(onnx.load(table_graph("twins.onnx", **twins)), "twins.onnx", **apart)
    assert run_make("bundle", "GRAPH=twins.onnx", "REFERENCE=reference.npz").returncode == 0
    assert {"first.table", "second.table"} <= {
        f.name for f in Path("results/twins/bundle").iterdir()
    }
    assert run_make("verify", "GRAPH=twins.onnx").returncode == 0
