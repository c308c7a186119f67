"""Tiny models, their quantized graphs, and the check that proves them."""

import copy
import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn

from edgeproof import record_reference
from support.steps import REPO, read_report, run_script

NAMES = {"input_names": ["x"], "output_names": ["y"]}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 96), nn.Linear(96, 64)
        self.act = nn.GELU()

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block(), Block()).eval(), [
        torch.randn(2, 9, 64) for _ in range(6)
    ]


def convolutions(dead=3):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()]
    layers += [nn.Conv2d(16, 16, 3, bias=False), nn.BatchNorm2d(16, eps=3e-3), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Conv2d(16, 8, 3))
    cases = [torch.randn(2, 3, 16, 16) for _ in range(6)]
    for norm in (layers[1], layers[4]):
        nn.init.uniform_(norm.weight, 0.5, 2)
        nn.init.normal_(norm.bias, std=0.3)
    layers[3].weight.data[:dead] *= 1e-15  # dead channels, as trained networks have
    for case in cases:  # in training mode, for the norms' statistics
        model(case)
    return model.eval(), cases


def dynamic(cases):
    quantization.quantize_dynamic("fp32.onnx", "q.onnx", per_channel=True, reduce_range=True)


def static(form, **options):
    def quantize(cases):
        feeds = iter([{"x": case.numpy()} for case in cases])

        class Reader(quantization.CalibrationDataReader):
            def get_next(self):
                return next(feeds, None)

        unsigned = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
        unsigned |= options
        quantization.quantize_static(
            "fp32.onnx", "q.onnx", Reader(), form, per_channel=True, **unsigned
        )

    return quantize


def four_bits(cases):
    quantizer = MatMulNBitsQuantizer(onnx.load("fp32.onnx"), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file("q.onnx")


FORMS = {
    "dynamic": (blocks, dynamic, "int8"),
    "int4": (blocks, four_bits, "int4"),
    "qdq": (convolutions, static(quantization.QuantFormat.QDQ), "int8"),
    "operators": (convolutions, static(quantization.QuantFormat.QOperator), "int8"),
}


def convert(form, fault=None, build=None, **recording):
    usual, quantize, precision = FORMS[form]
    model, cases = (build or usual)()
    record_reference(model, cases, "ref.npz", meanings={"y": "values"}, **NAMES, **recording)
    with torch.no_grad():
        converted = copy.deepcopy(model)
        fault and fault(converted)
    torch.onnx.export(converted, (cases[0],), "fp32.onnx", dynamo=False, **NAMES)
    quantize(cases)
    return precision


def check(precision, *flags, graph="q.onnx", script="check_graph.py"):
    given = f"--graph={graph}", "--reference=ref.npz", f"--precision={precision}"
    code = run_script(script, *given, "--report=r.json", "--threads=1", *flags).returncode
    return code, (report := read_report("r.json"))["edgeproof"]["finding"], report


def check_with(patch_code, *flags, **options):
    """In every process of the check."""
    Path("broken").mkdir()
    Path("broken/sitecustomize.py").write_text(patch_code)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "PYTHONPATH", os.pathsep.join(map(str, [Path("broken").resolve(), REPO / "lib"]))
        )
        return check("int8", "--root=broken", *flags, **options)


def locate(precision, **options):
    code, _, report = check(precision, script="locate_fault.py", **options)
    assert code == 0
    return report


def after_a_convolution(*layers):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 16, 3), *(layer() for layer in layers))
        return model.eval(), [4 * torch.randn(2, 3, 12, 12) for _ in range(6)]

    return build


@contextmanager
def edited(path="q.onnx"):
    """Its graph, and its stored tensors as arrays by name. Both are saved afterwards."""
    model = onnx.load(path)
    stored = {t.name: onnx.numpy_helper.to_array(t).copy() for t in model.graph.initializer}
    yield model.graph, stored
    del model.graph.initializer[:]
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(values), name) for name, values in stored.items()
    )
    onnx.save(model, path)
