"""What a release offers and stores, gathered in one way from any checkout.

To pin a release, run this file with that release's checkout:

    PYTHONPATH=<checkout>/lib:<checkout>/scripts:<checkout>/tests python <this> <checkout> <name>
"""

import argparse
import hashlib
import inspect
import json
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np

from support.frontier import CELLS, token_rows, write_rows
from support.graphs import random_values, save_graph, value
from support.heads import seeded_head
from support.row_rig import Rig

PINS = Path(__file__).resolve().parents[1] / "released"
_CASES = "--reference=reference.npz"
_HEAD = "--graph=head/head.onnx --activations=head/held_out.npz"
# Each is run in the folder that `write_inputs` fills, in this order, with the report it writes.
COMMANDS = {
    "results/check.json": f"check_graph.py --graph=net.onnx {_CASES} --threads=1",
    "results/probe.json": f"probe_placement.py --graph=net.onnx {_CASES} --provider=cpu",
    "results/locate.json": f"locate_fault.py --graph=faulty.onnx --baseline=net.onnx {_CASES}",
    "results/quantize.json": "quantize_graph.py --graph=net.onnx --output=int8.onnx "
    "--search=search.npz --held-out=reference.npz",
    "graph_bundle.bundling.json": "bundle_head.py --graph=net.onnx --activations=reference.npz "
    "--validation-report=results/probe.json --output-dir=graph_bundle --provider=cpu "
    "--checkpoint-revision=1",
    "classifier/validation/fp32.json": "check_variant.py fp32 --root=classifier --threads=1",
    "row/results/cpu_check_L16.json": "check_row.py --root=row --tflite=row.tflite "
    "--model=row/model --threads=1",
    "head/head.export.json": "export_head.py --model=head/model --output=head/head.onnx "
    "--calibration=head/calibration.npz --held-out=head/held_out.npz",
    "results/head.json": f"probe_placement.py {_HEAD} --provider=cpu",
    "head_bundle.bundling.json": f"bundle_head.py {_HEAD} --validation-report=results/head.json "
    "--output-dir=head_bundle --provider=cpu",
    "private/pilot_manifest.json": "plan_pilot.py --trace=trace.jsonl --private-root=private "
    f"--pool-size=8 {' '.join(CELLS)}",
    "public/manifest.json": "prepare_fixtures.py --pilot-manifest=private/pilot_manifest.json "
    "--source-windows=private/source_windows.json --source-window-id=w0 --private-root=private "
    "--expect-cells=2 --output=public --public-manifest=public/manifest.json",
}
OTHER_REPORTS = (
    "row/results/cpu_check_L16_part1.json",
    "graph_bundle/manifest.json",
    "head_bundle/manifest.json",
)
# Under these, the keys are a graph's own names.
_NAMED = {"operators", "weights", "packages", "providers"}


def write_inputs(folder):
    import torch
    from onnx import helper

    import edgeproof

    def sha256_file(path):
        return hashlib.sha256(path.read_bytes()).hexdigest()

    weight = random_values(16, 3)

    class Net(torch.nn.Module):
        def forward(self, x):
            return {"logits": torch.tanh(x) @ torch.from_numpy(weight)}

    nodes = [
        helper.make_node("Tanh", ["x"], ["t"], "tanh"),
        helper.make_node("MatMul", ["t", "w"], ["logits"], "head"),
    ]
    ends = [value("x", "f4", ["n", 16])], [value("logits", "f4", ["n", 3])]
    for name, gain in (("net", 1), ("classifier/onnx/model", 1), ("faulty", 1.5)):
        save_graph(folder / f"{name}.onnx", nodes, *ends, {"w": weight * np.float32(gain)})
    for seed, name in enumerate(("reference", "search", "classifier/validation/reference")):
        x = torch.from_numpy(random_values(2, 4, 16, seed=seed + 1))
        edgeproof.record_reference(Net(), {"a": x[0], "b": x[1]}, folder / f"{name}.npz")
    validation = folder / "classifier/validation"
    (validation / "fixtures.json").write_text("[]")
    index = {
        "cases": [{"id": case, "shape": [4, 16]} for case in "ab"],
        "reference_npz_sha256": sha256_file(validation / "reference.npz"),
        "fixtures_sha256": sha256_file(validation / "fixtures.json"),
    }
    (validation / "reference.json").write_text(json.dumps(index))
    Rig(folder / "row")
    seeded_head(folder / "head", hidden=16, vocabulary=64, rows=(64, 4))
    write_rows(folder / "trace.jsonl", token_rows())


def run(checkout, folder, report):
    script, *flags = COMMANDS[report].split()
    flags += [f"--report={report}"] if report.startswith("results/") else []
    words = [sys.executable, checkout / "scripts" / script, *flags]
    result = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def key_paths(document, path=""):
    """Each key, as `a.b[].c`."""
    if isinstance(document, list):
        return {found for item in document for found in key_paths(item, f"{path}[]")}
    if not isinstance(document, dict) or path.rpartition(".")[2] in _NAMED:
        return set()
    inner = (key_paths(item, f"{path}.{key}") | {f"{path}.{key}"} for key, item in document.items())
    return set().union(*inner)


def flags_of(script):
    """Each flag's default, choices, number of values, and whether it is required."""
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse,
        mock.patch.object(sys, "path", list(sys.path)),
    ):
        parse.side_effect = SystemExit
        try:
            runpy.run_path(str(script))["main"]()
        except SystemExit:
            (parser,) = parse.call_args.args
    described = {}
    for action in parser._actions:
        # These follow the machine, or the place of the checkout.
        varies = action.dest == "threads" or Path(str(action.default)).is_absolute()
        described[(action.option_strings or [action.dest])[-1]] = {
            "default": None if varies else str(action.default),
            "choices": list(action.choices or ()),
            "nargs": action.nargs,
            "required": action.required,
        }
    return described


def make_surface(checkout):
    """The targets, and the default of each variable, from Make's own database."""
    words = ["make", "--no-builtin-variables", "-pn", "-f", checkout / "Makefile", "help"]
    with tempfile.TemporaryDirectory() as empty:
        database = subprocess.run(words, cwd=empty, capture_output=True, text=True).stdout
    variables = re.findall(r"^# makefile \(from .*\n([A-Z][A-Z_]*) = ?(.*)", database, re.M)
    return {
        "targets": sorted(re.search(r"^\.PHONY: (.*)", database, re.M)[1].split()),
        "variables": {name: text for name, text in sorted(variables) if "MAKE" not in name},
    }


def public_calls():
    import edgeproof

    return {
        name: [
            [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(getattr(edgeproof, name)).parameters.values()
        ]
        for name in edgeproof.__all__
    }


def manual_words(checkout):
    """The words of the manual's code spans and blocks."""
    pages = (
        page.read_text("utf-8") for page in [checkout / "README.md", *checkout.glob("docs/*.md")]
    )
    code = " ".join(span for page in pages for span in re.findall(r"```.*?```|`[^`]+`", page, re.S))
    return sorted(set(re.findall(r"[\w-]+(?:\.py)?", code)))


def pin(checkout, name):
    folder = Path(tempfile.mkdtemp())
    write_inputs(folder)
    for report in COMMANDS:
        run(checkout, folder, report)
    surface = {
        "scripts": {path.name: flags_of(path) for path in sorted(checkout.glob("scripts/*.py"))},
        "make": make_surface(checkout),
        "calls": public_calls(),
        "manual": manual_words(checkout),
    }
    lines = [f" {json.dumps(key)}: {json.dumps(item)}" for key, item in surface["scripts"].items()]
    rest = json.dumps({key: surface[key] for key in ("make", "calls", "manual")})[1:]
    (PINS / f"{name}.json").write_text('{"scripts": {\n' + ",\n".join(lines) + f"\n}},\n{rest}\n")
    with zipfile.ZipFile(PINS / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(folder.rglob("[!.]*")):
            # Logs and the private list of outputs hold paths of the machine that wrote them.
            if path.is_file() and not {"logs", "prepared.private.json"} & set(path.parts):
                archive.write(path, path.relative_to(folder))
    shutil.rmtree(folder)


if __name__ == "__main__":
    pin(Path(sys.argv[1]).resolve(), sys.argv[2])
