"""Real reports of tiny checks, to show on the page or to tamper with."""

import json
from pathlib import Path

import numpy as np

from edgeproof.backends.options import RunOptions
from edgeproof.check.graph_check import check_graph
from edgeproof.compare.limits import Limits
from edgeproof.running.loop import open_graph
from edgeproof.running.references import open_reference
from edgeproof.steps.step import Step
from support.graphs import random_values, table_graph


def checked(root, name, wrong=False, case="c0"):
    """Check the graph `name`.onnx under `root`, and return the path of the report."""
    table = random_values(1, 2, 32, seed=len(name))
    graph = table_graph(root / f"{name}.onnx", out=table * (1.5 if wrong else 1 + 1e-6))
    reference = root / f"{name}.npz"
    np.savez(reference, **{f"{case}_index": np.int64(0), f"{case}_out": table[0]})
    with Step("check_graph", root / "results" / f"{name}.json", root) as step:
        opened = open_graph(step, graph)
        cases = open_reference(step, reference, opened)
        check_graph(step, opened, cases, Limits.of("fp32"), RunOptions())
    assert step.verdict == ("fail" if wrong else "pass"), step.message
    return step.report


def rewrite(source, target=None, top=None, **block):
    """Copy a report with other values in its block, or at its top level."""
    document = json.loads(Path(source).read_bytes()) | (top or {})
    document["edgeproof"].update(block)
    target = Path(target or source)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(json.dumps(document))
    return target
