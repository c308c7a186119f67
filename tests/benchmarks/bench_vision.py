"""A user's own classifiers in int8, beside NNCF and ai-edge-quantizer at their defaults.

`IMAGENET` names a folder with one picture for each class. The peers are calibrated on our search
pictures, and every graph is scored on the others by code that is not the product's.
"""

import re
import runpy
import shutil
import sys

import numpy as np
import onnx
import quantizers
import twins
from measure import Result, cost, public_file, qualified, speed_up

from flows.toolchains.litert.examples.load import load as load_tflite
from flows.toolchains.onnx.examples.load import load as load_onnx
from flows.toolchains.onnx.recipes.with_nncf import (
    nncf_without_telemetry,
    with_unsigned_activations,
)
from support.steps import REPO, read_report

PEERS_CALIBRATE_ON = 300  # pictures, which is NNCF's default
TEN_MINUTES = 600


class Pictures:
    def __init__(self):
        pixels, labels = runpy.run_path(str(twins.NETS))["labelled"]()
        feeds = [{"pixels": picture.numpy()} for picture in pixels]
        self.search = feeds[1::3][:PEERS_CALIBRATE_ON]
        self.held_out = [
            pair for n, pair in enumerate(zip(feeds, labels, strict=True)) if n % 3 != 1
        ]

    def right(self, graph):
        """For each held-out picture, whether that graph gives its label."""
        run = (load_tflite if graph.suffix == ".tflite" else load_onnx)(str(graph))
        return np.array([run(feed)["logits"].argmax() == label for feed, label in self.held_out])


def searched(folder, name, title, limit_s, *words):
    """Both variants, with their graphs' paths, and the time of the search beside its limit."""
    variants = qualified(folder, name, *words)
    for variant in variants:
        variant["graph"] = folder / "results" / name / variant["graph"]
    manifest = read_report(folder / "results" / name / variants[1]["bundle"] / "manifest.json")
    assert manifest["metadata"]["claims"]["proven"]
    log = (folder / "logs" / "qualify_model.log").read_text("utf-8")
    seconds = float(re.findall(r"pass: quantize_graph: .* ([\d.]+) s\]", log)[-1])
    return *variants, Result(f"{title}, search time / its limit", seconds, limit_s, "s", "<=", 1)


def of_fp32(title, floats, int8):
    sizes = int8["bytes"] / 1e6, floats["bytes"] / 1e6
    return Result(f"{title}, size / fp32", *sizes, "MB", "<=", 0.35)


def drops(pictures, floats, **graphs):
    """In points, by the graphs' names."""
    in_float = pictures.right(floats["graph"]).mean()
    found = {name: 100 * (in_float - pictures.right(path).mean()) for name, path in graphs.items()}
    print(f"fp32 accuracy {100 * in_float:.2f}; drops:", {n: f"{x:.2f}" for n, x in found.items()})
    return found


def mobilenet_on_onnx(folder, pictures):
    title, words = "MobileNetV3 on ONNX", ("MODEL=nets.py:mobilenet", "MAX_DROP=2")
    floats, int8, time = searched(folder, "onnx", title, TEN_MINUTES, *words)
    yield from (time, of_fp32(title, floats, int8))
    nncf, peers = nncf_without_telemetry(), {}
    for preset in nncf.QuantizationPreset:
        made = nncf.quantize(
            onnx.load(floats["graph"]), nncf.Dataset(pictures.search), preset=preset
        )
        made = with_unsigned_activations(made)  # or onnxruntime would not load it
        onnx.save(made, peers.setdefault(preset.value, folder / f"{preset.value}.onnx"))
    found = drops(pictures, floats, ours=int8["graph"], **peers)
    assert np.isclose(found["ours"], int8["drop"])
    allowed = min(found[preset] for preset in peers) + np.ptp(int8["drop_interval"]) / 2
    name = f"{title}, drop / NNCF's better one plus half our interval"
    yield Result(name, found["ours"], allowed, "points", "<=", 1)


def mobilenet_on_litert(folder, pictures):
    title = "MobileNetV3 on LiteRT"
    words = "MODEL=nets.py:mobilenet", "MAX_DROP=2", "RUNTIME=litert", "INTEGER_ONLY=1"
    floats, int8, time = searched(folder, "litert", title, TEN_MINUTES, *words)
    yield from (time, of_fp32(title, floats, int8))
    quantizers.with_ai_edge_quantizer(str(floats["graph"]), pictures.search, folder / "peer.tflite")
    found = drops(pictures, floats, ours=int8["graph"], peer=folder / "peer.tflite")
    assert np.isclose(found["ours"], int8["drop"])
    yield Result(f"{title}, drop / static_wi8_ai8's", *found.values(), "points", "<", 1)


def resnet(folder, pictures):
    words = "MODEL=nets.py:resnet18", "MAX_DROP=1"
    floats, int8, time = searched(folder, "resnet", "ResNet-18", TEN_MINUTES, *words)
    yield from (time, speed_up("ResNet-18", floats, int8, 1.5))


def digits(folder):
    """The tutorial's model."""
    tutorial = (REPO / "docs" / "tutorial.md").read_text("utf-8")
    (folder / "model.py").write_text(re.search(r"```python\n(.*?)```", tutorial, re.S)[1])
    cost([sys.executable, "model.py"], folder)
    for runtime, more in (("onnx", []), ("litert", ["INTEGER_ONLY=1"])):
        words = "MODEL=model.py:build", "MAX_DROP=1", f"RUNTIME={runtime}", *more
        yield searched(folder, f"digits_{runtime}", f"A digit CNN, {runtime}", 30, *words)[-1]


def run(folder):
    yield from digits(folder)
    if public_file("IMAGENET") and twins.NETS.exists():
        shutil.copyfile(twins.NETS, folder / "nets.py")
        pictures = Pictures()
        for part in (mobilenet_on_onnx, mobilenet_on_litert, resnet):
            yield from part(folder, pictures)
