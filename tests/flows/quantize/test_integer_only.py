"""Graphs of integers only, with operators that ai-edge-quantizer would leave in float."""

from pathlib import Path

import pytest
import torch
from torch import nn

from edgeproof import record_reference
from edgeproof.backends.litert.editing import TfliteEditor
from edgeproof.backends.registry import read_graph
from flows.toolchains.litert import litert_export
from support.steps import last_line, read_report, run_script

pytestmark = pytest.mark.slow


class Around(nn.Module):
    """Each function works on a convolution's channels, and gives one output."""

    def __init__(self, functions):
        super().__init__()
        torch.manual_seed(0)
        self.functions, self.prelu = functions, nn.PReLU(8)
        self.convs = nn.ModuleList(nn.Conv2d(3, 8, 3) for _ in functions)

    def forward(self, x):
        pairs = zip(self.functions, self.convs, strict=True)
        return {f"y{n}": function(self, conv(x)) for n, (function, conv) in enumerate(pairs)}


def in_integers(precision, *functions):
    model, cases = Around(functions).eval(), list(torch.randn(60, 1, 3, 8, 8))
    meanings = {f"y{n}": "values" for n in range(len(functions))}
    record_reference(model, cases, "ref.npz", meanings=meanings)
    litert_export.export(model, {"x": cases[0]}, Path("g.tflite"))
    files = "--graph=g.tflite", "--reference=ref.npz", "--output=q.tflite", "--report=r.json"
    wanted = f"--precision={precision}", "--integer-only", "--max-drop=10"
    return run_script("quantize_graph.py", *files, *wanted), read_report("r.json")


IN_16_BITS = (
    lambda _, x: nn.functional.leaky_relu(x, 0.2),
    lambda _, x: x.abs(),
    lambda _, x: nn.functional.relu6(x.tanh()),
    lambda _, x: x.amax((2, 3)),
    lambda _, x: x.clamp(-0.5, 0.7),
)
IN_8_BITS = (
    lambda net, x: net.prelu(x),
    lambda _, x: (9 * x).mean((2, 3)).log_softmax(1),
    lambda _, x: nn.functional.elu(x),
    lambda _, x: nn.functional.hardtanh(x.abs() - x.tanh()),
    lambda _, x: nn.functional.pixel_shuffle(x, 2),
)


@pytest.mark.parametrize(
    ("precision", "functions"), [("int8", IN_16_BITS + IN_8_BITS), ("a16w8", IN_16_BITS)]
)
def test_they_compute_on_integers_and_are_proven(precision, functions):
    result, report = in_integers(precision, *functions)
    assert result.returncode == 0 and report["proof"]["proven"], result.stderr
    editor = TfliteEditor(read_graph(Path("q.tflite")))
    names = set(map(editor.name_of, editor.subgraph.operators))
    assert {"LEAKY_RELU", "REDUCE_MAX"} <= names and not editor.operators_on_floats()


def test_an_operator_with_no_integer_kernel_is_named_and_is_no_bug():
    result, report = in_integers("int8", lambda _, x: x.sin())
    assert result.returncode == 1 and report["edgeproof"]["finding"] == "no_recipe"
    assert "SIN" in last_line(result) and "INTEGER_ONLY out" in result.stderr
