"""Our verdicts and Polygraphy's, on real models: sound, and with planted faults.

Both judge the same outputs of the same graphs. `EDGEPROOF_CORPUS` names a folder in which the
graphs, which take 6 GB, are kept for the next run.
"""

import os
import random
import shutil
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import corpus
import faults
import numpy as np
from measure import Result, cost
from polygraphy.comparator import CompareFunc, IterationResult
from polygraphy.logger import G_LOGGER

from edgeproof.console import say
from edgeproof.storage.store import Store
from support.steps import command, read_report

LARGE = 10  # times the noise: a fault that moves the output so far must be called a bug
FAULTS_IN_A_GRAPH = 4
TOLERANCES = [10 ** (power / 4) for power in range(-24, 9)]


@dataclass
class Verdict:
    model: str
    graph: str
    fault: str  # empty for a sound graph
    finding: str
    excess: float
    moved: float  # by the fault, as a multiple of the sound graph's noise
    passes_at_defaults: bool  # in Polygraphy
    least_tolerance: float  # at which Polygraphy passes it
    proven: bool

    @property
    def is_caught(self):
        return self.finding in ("bug", "approximated")

    @property
    def precision(self):
        return self.graph.partition(".")[0]


def check(graph, precision, reference, root):
    """The report, and the graph's outputs as our check stored them."""
    shutil.rmtree(root / "cache", ignore_errors=True)
    flags = f"--graph={graph}", f"--reference={reference}", f"--precision={precision}"
    cost(
        command("check_graph.py", *flags, "--threads=1", "--report=report.json"), root, expect=None
    )
    report = read_report(root / "report.json")
    assert report["edgeproof"]["verdict"] in ("pass", "fail"), report["edgeproof"]["message"]
    rows = Store.under(root, report["edgeproof"]["key"]).outputs_folder
    return report, np.stack([np.load(rows / f"{case['id']}.npy") for case in report["cases"]])


def polygraphy_passes(expected, got, **tolerances):
    compare = CompareFunc.simple(**tolerances)
    return all(compare(IterationResult({"y": got}), IterationResult({"y": expected})).values())


def least_tolerance(expected, got):
    """With `atol` and `rtol` alike. Polygraphy confirms the one that is worked out here."""
    needed = (np.abs(got - expected) / (1 + np.abs(expected))).max()
    return next(
        (t for t in TOLERANCES if t >= needed and polygraphy_passes(expected, got, atol=t, rtol=t)),
        np.inf,
    )


def judge_model(name, folder, root):
    output, reference = corpus.MODELS[name].output, folder / "reference.npz"
    arrays = np.load(reference)
    expected, masks = (
        [arrays[key] for key in arrays if key.endswith(tensor)] for tensor in (output, "_mask")
    )
    expected = np.stack(expected)
    real = np.stack(masks).astype(bool) if masks and expected.ndim > 3 else ...
    root.mkdir()
    for graph in sorted([*folder.glob("*.onnx"), *folder.glob("*.tflite")]):
        faulty = root / f"faulty{graph.suffix}"
        seed = f"{name} {graph.name.replace('fp16', 'fp32')}"  # so that both get the same faults
        kinds = random.Random(seed).sample(faults.KINDS, len(faults.KINDS))
        kinds.sort(key=lambda kind: kind != "scaled by 1.05" or not graph.stem.startswith("int"))
        planted = (kind for kind in kinds if faults.plant(kind, graph, faulty))
        for fault in chain([""], islice(planted, FAULTS_IN_A_GRAPH)):
            report, got = check(faulty if fault else graph, graph.stem, reference, root)
            measured = report["rounding"]["outputs"].get(output, {})
            if not fault:
                sound = got
                noise = rms(expected[real]) * 10 ** (-measured["noise_snr_db"] / 20)
            verdict = Verdict(
                name,
                graph.name,
                fault,
                report["edgeproof"]["finding"],
                measured.get("excess") or np.nan,
                rms((got - sound)[real]) / noise,
                polygraphy_passes(expected, got),
                least_tolerance(expected, got),
                report.get("proof", {}).get("proven", False),
            )
            say(
                f"{name} {graph.name} {fault or 'sound'}: {verdict.finding}, excess "
                f"{verdict.excess:.2f}, moved {verdict.moved:.1f}; {report['edgeproof']['message']}"
            )
            yield verdict


def rms(values):
    return float(np.sqrt(np.square(values, dtype=np.float64).mean()))


def kind_of(verdict):
    if not verdict.fault:
        return "sound"
    return "smaller faults" if verdict.moved < LARGE else "large faults"


def best_tolerances(verdicts):
    """For each precision, the one with the fewest mistakes on sound graphs and on large faults."""

    def mistakes(precision, tolerance):
        judged = [
            v for v in verdicts if v.precision == precision and kind_of(v) != "smaller faults"
        ]
        return sum((v.least_tolerance <= tolerance) == bool(v.fault) for v in judged)

    precisions = {verdict.precision for verdict in verdicts}
    return {p: min(TOLERANCES, key=lambda t: mistakes(p, t)) for p in precisions}


def table(verdicts, tolerances):
    groups = defaultdict(list)
    for verdict in verdicts:
        groups[verdict.precision, kind_of(verdict)].append(verdict)
    lines = [
        "| Precision | Graphs | Count | Excess | Pass | Too coarse | Bug "
        "| Polygraphy passes: at its defaults | At the best tolerance |",
        "|---" * 9 + "|",
    ]
    for precision in ("fp32", "fp16", "int8", "int4"):
        for kind in ("sound", "large faults", "smaller faults"):
            if not (group := groups[precision, kind]):
                continue
            findings, excess = [v.finding for v in group], [v.excess for v in group]
            cells = [
                precision,
                kind,
                len(group),
                f"{np.nanmin(excess):.2g} to {np.nanmax(excess):.2g}",
                *(findings.count(finding) for finding in ("same", "too_coarse")),
                sum(v.is_caught for v in group),
                sum(v.passes_at_defaults for v in group),
                f"{sum(v.least_tolerance <= tolerances[precision] for v in group)} "
                f"(at {tolerances[precision]:.2g})",
            ]
            lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def run(root):
    kept = Path(os.environ.get("EDGEPROOF_CORPUS", root / "corpus"))

    def build_and_judge(name):
        cost([sys.executable, corpus.__file__, name, kept / name])
        return list(judge_model(name, kept / name, root / name))

    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    with ThreadPoolExecutor(2) as pool:
        verdicts = list(chain.from_iterable(pool.map(build_and_judge, corpus.MODELS)))
    for held_out, title in ((False, "on which the limits were set"), (True, "that were held out")):
        half = [v for v in verdicts if corpus.MODELS[v.model].held_out == held_out]
        # Polygraphy gets the tolerances that are best for the very graphs that it is judged on.
        print(f"The models {title}:\n\n{table(half, best_tolerances(half))}\n")

    sound = [v for v in verdicts if not v.fault]
    fp32 = [v for v in sound if v.precision == "fp32"]
    large = [v for v in verdicts if kind_of(v) == "large faults"]
    quantized = [v for v in verdicts if v.precision.startswith("int")]
    rounded, faulty = ([v for v in quantized if bool(v.fault) == side] for side in (False, True))
    bugs = {(v.model, v.graph, v.fault) for v in verdicts if v.is_caught}
    in_fp16 = (v for v in verdicts if v.precision == "fp16")
    shown = [v for v in in_fp16 if (v.model, v.graph.replace("16", "32"), v.fault) in bugs]
    for title, group, wrong in (
        ("Sound int8 and int4 graphs not proven / all", rounded, lambda v: not v.proven),
        (
            "Faulty int8 and int4 graphs not called a bug / all",
            faulty,
            lambda v: not v.is_caught,
        ),
        ("Faults that show in fp32, and pass in fp16 / all", shown, lambda v: not v.is_caught),
        ("Sound fp32 graphs that fail / all", fp32, lambda v: v.finding != "same"),
        ("Sound graphs called a bug / all", sound, lambda v: v.is_caught),
        ("Large faults not called a bug / all", large, lambda v: not v.is_caught),
    ):
        yield Result(title, sum(map(wrong, group)), len(group), "graphs", "<=", 0)
