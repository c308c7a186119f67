"""The classifier check on DistilBERT, beside a bare onnxruntime loop and `polygraphy run`.

All three run the same cases, with the runtime's default of one thread a core, and compare logits.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import psutil
from measure import Result, cost
from polygraphy.comparator import IterationResult, RunResults
from polygraphy.json import save_json

from edgeproof.storage import strict_json
from edgeproof.storage.arrays import write_arrays
from edgeproof.storage.files import sha256_file
from flows.presets.classifier.folder import Folder
from support.steps import command

INPUTS = ("input_ids", "attention_mask")
REPEATS = 3
BARE_LOOP = """
import json, numpy as np, onnxruntime
session = onnxruntime.InferenceSession("onnx/model.onnx")
arrays = np.load("validation/reference.npz")
for case in json.load(open("validation/reference.json"))["cases"]:
    feed = {name: arrays[f"{case['id']}_{name}"] for name in ("input_ids", "attention_mask")}
    assert np.abs(session.run(None, feed)[0] - arrays[f"{case['id']}_logits"]).max() < 1e-3
"""
POLYGRAPHY = (
    "run onnx/model.onnx --onnxrt --load-inputs inputs.json --load-outputs outputs.json "
    "--atol 1e-3 --rtol 0"
)


def write_for_polygraphy(folder, cases, arrays):
    feeds = [{name: arrays[f"{case['id']}_{name}"] for name in INPUTS} for case in cases]
    save_json(feeds, str(folder.root / "inputs.json"))
    results = RunResults()
    results["torch"] = [IterationResult({"logits": arrays[f"{c['id']}_logits"]}) for c in cases]
    results.save(str(folder.root / "outputs.json"))


def repeat_cases(folder, index, arrays, times):
    copies = [(f"n{n}{name}", values) for n in range(times) for name, values in arrays.items()]
    write_arrays(folder.reference, copies)
    cases = [{**case, "id": f"n{n}{case['id']}"} for n in range(times) for case in index["cases"]]
    digest = sha256_file(folder.reference)
    strict_json.write(folder.index, {**index, "cases": cases, "reference_npz_sha256": digest})


def check(folder):
    shutil.rmtree(folder.root / "cache" / "rows", ignore_errors=True)
    threads = psutil.cpu_count(logical=False)
    return cost(command("check_variant.py", "fp32", "--threads", threads), folder.root)


def run(root):
    folder = Folder(root)
    cost(command("export_classifier.py"), root)
    index, arrays = strict_json.read(folder.index), dict(np.load(folder.reference))
    write_for_polygraphy(folder, index["cases"], arrays)
    polygraphy = [Path(sys.executable).with_name("polygraphy"), *POLYGRAPHY.split()]

    rounds = [
        (check(folder), cost([sys.executable, "-c", BARE_LOOP], root), cost(polygraphy, root))
        for _ in range(REPEATS)
    ]
    ours, bare, peer = (min(costs, key=lambda c: c.cpu_s) for costs in zip(*rounds, strict=True))
    yield Result("ONNX check, CPU time / bare loop", ours.cpu_s, bare.cpu_s, "s", "<=", 1.5)
    yield Result("ONNX check, time / Polygraphy", ours.wall_s, peer.wall_s, "s", "<", 1)
    yield Result("ONNX check, memory / Polygraphy", ours.peak_mb, peer.peak_mb, "MB", "<", 1)

    repeat_cases(folder, index, arrays, times=10)
    large = check(folder)
    yield Result("ONNX check, memory at 10x cases", large.peak_mb, ours.peak_mb, "MB", "<=", 1.1)
