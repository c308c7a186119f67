"""A bundle's manifest: no name that it accepts may lead out of the folder."""

import os
from pathlib import Path

from edgeproof.storage import strict_json
from flows.bundle.folder import Manifest

_FOLDER = Path(__file__).resolve().parent / "no such bundle"
_MANIFEST = {
    "schema_version": 1,
    "component": "head_amd_npu",
    "files": dict.fromkeys(["graph.onnx", "inputs.npz", "weights/0.data"], "0" * 64),
    "metadata": {"graph_file": "graph.onnx", "example_inputs_file": "inputs.npz"},
}
SEEDS = [strict_json.encode(_MANIFEST, indent=None)]


def one_input(data: bytes) -> None:
    manifest = Manifest.parse(strict_json.parse(data, "manifest"), _FOLDER / "manifest.json")
    for name in manifest.files:
        assert _FOLDER in Path(os.path.normpath(_FOLDER / name)).parents, name
