"""Our verdicts and Polygraphy's on what other people's quantizers make of real models.

`IMAGENET` names a folder with one picture for each class. `EDGEPROOF_CORPUS` names one in which
the tools' environments and the graphs are kept for the next run.
"""

import os
import sys
import sysconfig
import venv
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import quantizers
import twins
from ai_edge_litert.interpreter import Interpreter
from bench_verdicts import TOLERANCES, check, least_tolerance, polygraphy_passes
from measure import Result, cost
from polygraphy.logger import G_LOGGER

from edgeproof.console import say
from support.steps import REPO

# What each installs beside our own packages, what it reads, and what it writes.
TOOLS = {
    "onnxruntime": ("", ".onnx", ".onnx"),
    "nncf": ("nncf", ".onnx", ".onnx"),
    "quark": ("amd-quark", ".onnx", ".onnx"),
    "aimet": ("aimet-onnx", ".onnx", ".onnx"),
    "ai-edge-quantizer": ("", ".tflite", ".tflite"),
    "pt2e": ("", ".pt2", ".tflite"),
}
NO_TELEMETRY = {"NNCF_CI": "1", "CI": "true", "DO_NOT_TRACK": "1", "ORT_DISABLE_TELEMETRY": "1"}
PATHS = {"PYTHONPATH": os.pathsep.join(str(REPO / folder) for folder in ("lib", "tests"))}


@dataclass
class Verdict:
    tool: str
    model: str
    is_sound: bool
    finding: str
    proven: bool
    passes_at_defaults: bool  # in Polygraphy
    least_tolerance: float  # at which Polygraphy passes it


def python_for(tool, kept):
    """Its environment sees ours behind its own, so that PyTorch is not installed again."""
    if not (package := TOOLS[tool][0]):
        return sys.executable
    folder = kept / "environments" / tool
    python = folder / "bin" / "python"
    if not (folder / "installed").exists():
        venv.create(folder, with_pip=True)
        (own,) = folder.glob("lib/python*/site-packages")
        (own / "ours.pth").write_text(sysconfig.get_path("purelib"))
        cost([python, "-m", "pip", "install", package])
        (folder / "installed").touch()
    return python


def quantized(tool, folder, twin, kept):
    _, reads, writes = TOOLS[tool]
    target = folder / f"{tool}_{twin}{writes}"
    if not target.exists():
        partial = target.with_stem("partial")
        given = tool, folder / f"{twin}{reads}", folder / "calibration.npz", partial
        cost([python_for(tool, kept), quantizers.__file__, *given], folder, env=NO_TELEMETRY)
        partial.rename(target)
    return target


def has_a_fault_of_its_tool(graph):
    """Though nothing was planted in it. LiteRT reads the file here, and no code of ours."""
    if graph.suffix != ".tflite":
        return False
    interpreter = Interpreter(str(graph))
    scales = [t["quantization_parameters"]["scales"] for t in interpreter.get_tensor_details()]

    def inputs_of(kind):
        return (op["inputs"] for op in interpreter._get_ops_details() if op["op_name"] == kind)

    def is_the_same_number(*places):
        with suppress(ValueError):  # it is computed
            first, second = (interpreter.get_tensor(n) * scales[n] for n in places)
            return first.size == second.size == 1 and first == second
        return False

    # The kernels scale a bias by the input's and the weight's scales, whatever it states.
    biases = (
        np.allclose(scales[x] * scales[w], scales[b], 0.01, 0) for x, w, b in inputs_of("CONV_2D")
    )
    lost_masks = (is_the_same_number(kept, masked) for _, kept, masked in inputs_of("SELECT_V2"))
    return not all(biases) or any(lost_masks)


def judge_model(name, kept, root):
    folder = kept / "converters" / name
    if not (folder / "calibration.npz").exists():
        cost([sys.executable, twins.__file__, name, folder], env=PATHS)
    arrays = np.load(folder / "reference.npz")
    expected = np.stack([arrays[key] for key in arrays if key.endswith(("logits", "hidden_state"))])
    for tool, twin in product(TOOLS, twins.TWINS):
        graph = quantized(tool, folder, twin, kept)
        report, got = check(graph, "int8", folder / "reference.npz", root)
        is_sound = twin == "sound" and not has_a_fault_of_its_tool(graph)
        finding, proof = report["edgeproof"]["finding"], report["proof"]
        say(f"{name} by {tool}, {twin}: {finding}; {proof}")
        polygraphy = polygraphy_passes(expected, got), least_tolerance(expected, got)
        yield Verdict(tool, name, is_sound, finding, proof["proven"], *polygraphy)


def table(verdicts):
    """Polygraphy gets the tolerance that is best for the very graphs that it is judged on."""

    def mistakes(tolerance):
        return sum((v.least_tolerance <= tolerance) != v.is_sound for v in verdicts)

    best = min(TOLERANCES, key=mistakes)
    lines = [
        "| Tool | Sound graphs proven | Faulty graphs called a bug "
        "| Polygraphy passes, sound and faulty: at its defaults "
        f"| At the best tolerance ({best:.2g}) |",
        "|---" * 5 + "|",
    ]
    for tool in TOOLS:
        sound, faulty = (
            [v for v in verdicts if (v.tool, v.is_sound) == (tool, s)] for s in (True, False)
        )
        cells = [
            tool,
            f"{sum(v.proven for v in sound)} of {len(sound)}",
            f"{sum(v.finding == 'bug' for v in faulty)} of {len(faulty)}",
            " and ".join(str(sum(v.passes_at_defaults for v in side)) for side in (sound, faulty)),
            " and ".join(
                str(sum(v.least_tolerance <= best for v in side)) for side in (sound, faulty)
            ),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def run(root):
    if not (twins.NETS.exists() and any(Path(os.environ.get("IMAGENET", root)).glob("*.JPEG"))):
        say("converters is skipped: IMAGENET has no pictures, or EDGEPROOF_TEST_DATA no nets.py")
        return
    kept = Path(os.environ.get("EDGEPROOF_CORPUS", root / "corpus"))
    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    verdicts = [v for name in twins.FAULTY_MODULES for v in judge_model(name, kept, root)]
    print(f"{table(verdicts)}\n")
    sound, faulty = ([v for v in verdicts if v.is_sound == side] for side in (True, False))
    unproven, missed = sum(not v.proven for v in sound), sum(v.finding != "bug" for v in faulty)
    yield Result(
        "Other tools' sound graphs not proven / all", unproven, len(sound), "graphs", "<=", 0
    )
    yield Result(
        "Their faulty graphs not called a bug / all", missed, len(faulty), "graphs", "<=", 0
    )
