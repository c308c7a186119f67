"""A damaged file in cache/ is computed again, whichever it is."""

from pathlib import Path

import pytest

from edgeproof.storage.sealed import kept_folder
from support.own_models import write_graph, write_model
from support.steps import read_report, run_make

DAMAGES = {
    "zeros": lambda content: content[: len(content) // 2] + bytes(len(content) - len(content) // 2),
    "a bit": lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
    "empty": lambda content: b"",
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_kept_folder_is_filled_again_only_if_it_is_damaged(damage):
    fills = []

    def fill(folder):
        fills.append(folder)
        (folder / "weights").write_bytes(bytes(range(1, 99)))

    weights = kept_folder(kept_folder(Path("kept"), fill), fill) / "weights"
    weights.write_bytes(DAMAGES[damage](weights.read_bytes()))
    kept_folder(Path("kept"), fill)
    assert len(fills) == 2 and weights.read_bytes() == bytes(range(1, 99))


@pytest.mark.slow
@pytest.mark.parametrize("kinds", [(".json",), (".npy", ".onnx", ".data", ".safetensors")])
def test_a_search_publishes_the_same_graph_from_a_damaged_cache(kinds):
    write_model("x @ first", cases="torch.randn(9, 20, 16)")
    write_graph([("MatMul", ["x", "first"], "y")])
    words = "quantize", "GRAPH=g.onnx", "MODEL=model.py:build", "GOAL=size", "MAX_DROP=10"
    assert not run_make(*words).returncode
    published = (graph := Path("results/g/g_int8.onnx")).read_bytes()
    for damage in DAMAGES.values():
        files = [path for path in Path("cache").rglob("*") if path.suffix in kinds]
        assert len(files) > 20
        for path in (path for path in files if path.stat().st_size > 9):
            path.write_bytes(damage(path.read_bytes()))
        assert not run_make(*words).returncode and graph.read_bytes() == published
        assert read_report("results/g/quantize_int8.json")["proof"]["proven"]
