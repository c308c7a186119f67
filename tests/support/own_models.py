"""A user's own model in model.py, and graphs of it, small enough to write by hand."""

from pathlib import Path

import numpy as np
from onnx import helper

from support.graphs import random_values, save_graph, value
from support.steps import read_report, run_script

MODEL = "--model=model.py:build"
FIRST, SECOND = random_values(2, 16, 8)


def write_model(forward, arguments="x", cases="torch.randn(6, 4, 16)", above=""):
    """`forward` is an expression of its arguments, and of the matrices `first` and `second`."""
    np.savez("weights.npz", FIRST, SECOND)
    Path("model.py").write_text(f"""
import numpy, torch
{above}

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        stored = numpy.load("weights.npz").values()
        self.first, self.second = (torch.nn.Parameter(torch.tensor(x)) for x in stored)

    def forward(self, {arguments}):
        first, second = self.first, self.second
        return {forward}

def build():
    return Net(), list({cases})
""")


def write_graph(nodes, inputs=("x",), outputs=("y",), path="g.onnx"):
    """Each node is its operator, its inputs and its output. A name alone is a float tensor."""
    made = [helper.make_node(operator, given, [result]) for operator, given, result in nodes]
    ends = [value(x, "f4", ["n", 16]) if isinstance(x, str) else x for x in inputs]
    weights = {"first": FIRST, "second": SECOND}
    save_graph(path, made, ends, [value(name, "f4") for name in outputs], weights)


def check(*flags):
    """The result, and the block of its report."""
    result = run_script("check_graph.py", "--graph=g.onnx", MODEL, "--report=r.json", *flags)
    return result, read_report("r.json")["edgeproof"]
