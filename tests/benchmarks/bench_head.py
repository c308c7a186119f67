"""A head of Spark's size: the export's memory, and verifying beside plain hashing."""

import subprocess
import sys
import time

from measure import AS_FOR_A_USER, Result, cost

from support.heads import seeded_head
from support.steps import command

HASH = """
import hashlib, os, sys
for entry in os.scandir(sys.argv[1]):
    digest = hashlib.sha256()
    with open(entry.path, "rb") as stream:
        while block := stream.read(1 << 18):
            digest.update(block)
"""


def fastest(commands, folder, rounds=9):
    """Taken in turns, and timed directly: `cost` polls too coarsely for so short a run."""
    times = [[] for _ in commands]
    for _ in range(rounds):
        for words, taken in zip(commands, times, strict=True):
            started = time.perf_counter()
            subprocess.run(words, cwd=folder, env=AS_FOR_A_USER, check=True, capture_output=True)
            taken.append(time.perf_counter() - started)
    return [min(taken) for taken in times]


def run(folder):
    # The outlier makes the export try both recipes, which is its most costly path.
    head = seeded_head(folder, 2048, 131072, outlier=True, rows=(256, 256))
    weights_mb, head.matrix = head.matrix.nbytes / 1e6, None
    peak_mb = cost(command("export_head.py", *head.export_flags()), folder).peak_mb
    yield Result("Spark-size head export: peak memory / weights", peak_mb, weights_mb, "MB", "<", 3)

    files = ["--graph", head.graph, "--activations", head.held_out, "--cpu-if-no-npu"]
    cost(command("probe_placement.py", *files, "--report", "probe.json"), folder)
    bundling = ["--validation-report", "probe.json", "--output-dir", "bundle"]
    cost(command("bundle_head.py", *files, *bundling), folder)
    peers = [command("verify_bundle.py", "bundle"), [sys.executable, "-c", HASH, "bundle"]]
    yield Result("verify its bundle / hash its files", *fastest(peers, folder), "s", "<=", 1.2)
