"""Seeded checkpoints that hold only a head, their activations, and profiles to order."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeproof.steps.step import Step
from edgeproof.storage.files import sha256_file
from flows.head.export import export_head
from flows.head.gates import RECIPES

EPSILON = 1e-6
CPU = "CPUExecutionProvider"


def save_safetensors(path, tensors, bfloat16=False):
    header, arrays, offset = {}, [], 0
    for name, values in tensors.items():
        stored = (values.view(np.uint32) >> 16).astype(np.uint16) if bfloat16 else values
        span = [offset, offset + stored.nbytes]
        dtype = "BF16" if bfloat16 else "F32"
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": span}
        arrays.append(stored)
        offset = span[1]
    text = json.dumps(header).encode()
    with Path(path).open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for stored in arrays:
            stored.tofile(stream)


@dataclass
class Head:
    folder: Path
    gain: np.ndarray
    matrix: np.ndarray  # [vocabulary, hidden]

    def __post_init__(self):
        self.model, self.graph = self.folder / "model", self.folder / "head.onnx"
        self.calibration = self.folder / "calibration.npz"
        self.held_out = self.folder / "held_out.npz"

    def logits(self, x):
        normed = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + EPSILON) * self.gain
        return (normed.astype(np.float32) @ self.matrix.T).astype(np.float32)

    def save_activations(self, path, x):
        x = np.asarray(x, np.float32)
        np.savez(path, x=x[:, None, None], hidden_out=self.logits(x)[:, None])
        return path

    def export_flags(self):
        files = ["--calibration", self.calibration, "--held-out", self.held_out]
        return ["--model", self.model, *files, "--output", self.graph]

    def export(self, recipes=RECIPES, shard_columns=256):
        with Step("export_head", self.folder / "export.json", self.folder) as step:
            paths = self.calibration, self.held_out, self.graph
            export_head(step, str(self.model), *paths, recipes, shard_columns)
        return step


def seeded_head(folder, hidden=32, vocabulary=700, outlier=False, rows=(256, 8), seed=0):
    """Spark's tensor names: tied, in bfloat16, over two files.

    The weights are uniform, which one int8 scale serves well; with an `outlier` it does not.
    """
    random = np.random.default_rng(seed)
    matrix = random.random((vocabulary, hidden), np.float32)
    matrix -= 0.5
    matrix *= np.float32(4 / hidden**0.5)
    if outlier:
        matrix[::100, 0] = 60 / hidden**0.5
    gain = random.uniform(0.5, 1.5, hidden).astype(np.float32)
    for values in (matrix, gain):
        values.view(np.uint32)[...] &= 0xFFFF0000
    head = Head(Path(folder), gain, matrix)
    head.model.mkdir(parents=True)
    (head.model / "config.json").write_text(json.dumps({"rms_norm_eps": EPSILON}))
    parts = {"model.embedding.weight": matrix, "model.norm.weight": gain}
    files = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate(parts, 1)}
    for name, file in files.items():
        save_safetensors(head.model / file, {name: parts[name]}, bfloat16=True)
    (head.model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for path, count in zip((head.calibration, head.held_out), rows, strict=True):
        head.save_activations(path, 20 * random.standard_normal((count, hidden)))
    return head


def users_report(graph, activations, **changes):
    """What a user's own probe writes for a head that ran on the NPU."""
    row = {"snr_db": 55.5, "max_abs_diff": 0.3, "top1_match": True, "finite": True}
    return {
        "composite_with_norm": True,
        "quantization": "opset 21, MinMax on four activations",
        "quantized_sha256": sha256_file(Path(graph)),
        "calibration_sha256": sha256_file(Path(activations)),
        "session_providers": ["vitisai", CPU],
        "npu_node_events": 4,
        "cpu_node_events": 28,
        "npu_rows": [{**row, "index": index} for index in range(4)],
        **changes,
    }


def node_event(provider, operator, microseconds, inputs=(), output=(), name="node"):
    details = {
        "provider": provider,
        "op_name": operator,
        "input_type_shape": [{"float": list(shape)} for shape in inputs],
        "output_type_shape": [{"float": list(output)}],
    }
    return {"cat": "Node", "name": f"{name}_kernel_time", "dur": microseconds, "args": details}


def profile_events(*runs):
    return [event for run in runs for event in [*run, {"cat": "Session", "name": "model_run"}]]
