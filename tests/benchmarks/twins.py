"""A real model's reference and float graphs, sound and with two faults: `twins.py MODEL FOLDER`."""

import copy
import os
import runpy
import sys
from pathlib import Path

import corpus
import numpy as np

from support.steps import PUBLIC_DATA

NETS = PUBLIC_DATA / "cases" / "vision" / "nets.py"
# The module whose matrix is made 5% too large, and the one that loses its bias.
FAULTY_MODULES = {
    "mobilenet": ("blocks.3.1.conv_pwl", "blocks.2.1.bn1"),
    "resnet18": ("layer2.1.conv2", "layer3.0.bn1"),
    "minilm": ("encoder.layer.3.intermediate.dense", "encoder.layer.2.attention.output.dense"),
}
TWINS = ("sound", "scaled", "unbiased")
CHECKED, CALIBRATED = 8, 32  # pictures


def load(name):
    """The module, the cases to check it on, and those to calibrate on."""
    if name == "minilm":
        module, cases = corpus.load(corpus.MODELS[name])
        return module, cases, cases[:-1]
    os.environ["COUNT"] = str(CHECKED + CALIBRATED)
    module, pictures, _ = runpy.run_path(NETS)[name]()
    cases, stride = [{"pixels": picture} for picture in pictures], len(pictures) // CHECKED
    return module, cases[::stride], [case for n, case in enumerate(cases) if n % stride]


def twin_of(module, name, twin):
    module = copy.deepcopy(module)
    scaled, unbiased = (
        next(part for path, part in module.named_modules() if path.endswith(wanted))
        for wanted in FAULTY_MODULES[name]
    )
    if twin == "scaled":
        scaled.weight.data *= 1.05
    if twin == "unbiased":
        unbiased.bias.data.zero_()
    return module


def by_position(module, names):
    """The older exporter, which these tools expect, passes no keywords."""
    import torch

    class ByPosition(torch.nn.Module):
        def forward(self, *inputs):
            return self.module(**dict(zip(names, inputs, strict=True)))

    wrapper = ByPosition().eval()
    wrapper.module = module
    return wrapper


def build(name, folder):
    import litert_torch
    import torch

    import edgeproof

    module, checked, calibrated = load(name)
    example, output = checked[0], "last_hidden_state" if name == "minilm" else "logits"
    folder.mkdir(parents=True, exist_ok=True)
    edgeproof.record_reference(module, checked, folder / "reference.npz")
    for twin in TWINS:
        model = twin_of(module, name, twin)
        names = {"input_names": list(example), "output_names": [output]}
        given = tuple(example.values())
        torch.onnx.export(
            by_position(model, example), given, folder / f"{twin}.onnx", dynamo=False, **names
        )
        litert_torch.convert(model, sample_kwargs=example).export(str(folder / f"{twin}.tflite"))
        torch.export.save(torch.export.export(model, (), example), folder / f"{twin}.pt2")
    stacked = {key: np.stack([case[key] for case in calibrated]) for key in example}
    np.savez(folder / "calibration.npz", **stacked)


if __name__ == "__main__":
    build(sys.argv[1], Path(sys.argv[2]))
