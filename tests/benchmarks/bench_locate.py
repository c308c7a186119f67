"""locate on DistilBERT with one corrupted MatMul, beside Polygraphy's two ways to find it."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
from measure import Result, cost

from support.faulty import plant_in_a_matmul
from support.steps import command, read_report

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_PEER_CASE = (16, 8)  # batch and length


def run(folder):
    cost(command("export_classifier.py", "--model", MODEL, "--root", folder))
    yield from compare(folder / "onnx/model.onnx", folder / "validation/reference.npz", folder)


def compare(baseline, whole_reference, folder):
    graph = folder / "faulty.onnx"
    planted = plant_in_a_matmul(baseline, graph, seed=0)
    # Polygraphy folds one input shape into the graph to reduce it, so both get that one case.
    with np.load(whole_reference) as arrays:
        ids = next(n for n in arrays if n.endswith("_input_ids") and arrays[n].shape == _PEER_CASE)
        case = ids.removesuffix("input_ids")
        tensors = {n.removeprefix(case): arrays[n] for n in arrays if n.startswith(case)}
    np.savez(folder / "one_case.npz", **tensors)

    ours = cost(
        command("locate_fault.py", "--graph", graph, "--baseline", baseline)
        + ["--reference", "one_case.npz", "--report", "locate.json"],
        cwd=folder,
    )
    assert read_report(folder / "locate.json")["culprits"] == [planted]

    alone = cost(
        command("locate_fault.py", "--graph", graph, "--model", MODEL)
        + ["--reference", "one_case.npz", "--report", "alone.json"],
        cwd=folder,
    )
    assert planted in read_report(folder / "alone.json")["culprits"]
    yield Result(
        "locate with no baseline: time, against one", alone.wall_s, ours.wall_s, "s", "<=", 1
    )

    marked, reduced = _polygraphy(graph, baseline, tensors, folder)
    name = "locate on DistilBERT"
    yield Result(f"{name}: time, against `debug reduce`", ours.wall_s, reduced.wall_s, "s", ">=", 5)
    yield Result(
        f"{name}: memory, against `mark all`", ours.peak_mb, marked.peak_mb, "MB", "<", 0.5
    )


def _polygraphy(graph, baseline, tensors, folder):
    from polygraphy.json import save_json

    tool = [sys.executable, shutil.which("polygraphy", path=Path(sys.executable).parent)]
    feed = {name: values for name, values in tensors.items() if name != "logits"}
    save_json([feed], str(folder / "inputs.json"))
    marked = ["--onnxrt", "--onnx-outputs", "mark", "all", "--load-inputs", "inputs.json"]
    limits = ["--load-outputs", "golden.json", "--atol", "1e-3", "--rtol", "1e-3"]
    shapes = [f"{name}:{json.dumps(v.shape, separators=(',', ':'))}" for name, v in feed.items()]

    # Recording the baseline's tensors is not counted against the peer.
    cost([*tool, "run", baseline, *marked, "--save-outputs", "golden.json"], cwd=folder)
    all_marked = cost([*tool, "run", graph, *marked, *limits], cwd=folder, expect=1)
    check = [*tool, "run", "polygraphy_debug.onnx", "--onnxrt", "--load-inputs", "inputs.json"]
    reduced = cost(
        [*tool, "debug", "reduce", graph, "-o", "reduced.onnx", "--mode=bisect"]
        + ["--no-reduce-inputs", "--load-inputs", "inputs.json", "--model-input-shapes", *shapes]
        + ["--check", *check, *limits],
        cwd=folder,
    )
    last = onnx.load(folder / "reduced.onnx").graph.node[-1].name
    print(f"locate: Polygraphy's reduced graph ends at {last}", file=sys.stderr)
    return all_marked, reduced
