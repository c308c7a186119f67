"""What a team gets of a bundle: its plain example, its cost beside fp32, and the page on it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from flows.figures.cost import Cost, in_bytes
from flows.figures.table import HEADINGS
from support.graphs import random_values
from support.networks import FIRST, SECOND, network, network_reference
from support.steps import REPO, read_report, run_make, run_script

pytestmark = pytest.mark.slow

TINY = """
import torch
def build():
    return torch.nn.Linear(4, 4), list(torch.randn(60, 5, 4))
"""
# Runs of microseconds would differ by chance.
STEADY_CLOCK = """
from edgeproof.backends.onnx.session import OnnxSession
run = OnnxSession.run
OnnxSession.run = lambda self, feed: (run(self, feed)[0], 0.001)
"""


def bundled(graph, *more):
    done = run_make("bundle", f"GRAPH={graph}", "REFERENCE=reference.npz", *more)
    assert done.returncode == 0
    return done


def in_node(bundle):
    modules = Path(os.environ.get("EDGEPROOF_TEST_TOOLS", "absent"), "web/node_modules")
    if not (shutil.which("node") and modules.is_dir()):
        pytest.skip("node is not on PATH, or EDGEPROOF_TEST_TOOLS has no web/ with onnxruntime-web")
    env = {**os.environ, "NODE_PATH": str(modules)}
    script = REPO / "tests/support/run_example.cjs"
    return subprocess.check_output(["node", script], cwd=bundle, env=env, text=True).strip()


@pytest.mark.parametrize("rows", [8, 500], ids=["whole output", "sampled output"])
def test_the_example_runs_under_onnxruntime_web(rows):
    x = random_values(rows, 32)
    np.savez("reference.npz", x=x, y=np.float32(np.tanh(x @ FIRST) @ SECOND))
    bundled(network("net.onnx"))
    bundle = Path("results/net/bundle")
    (output,) = read_report(bundle / "example/graph.json")["outputs"]
    assert (output["count"] == rows * 24) == (rows == 8) and in_node(bundle) == "y right"
    assert "example/graph.json" in (bundle / "README.md").read_text("utf-8")

    network(bundle / "graph.onnx", second=1.01 * SECOND)
    assert in_node(bundle) == "y wrong"


def test_a_run_of_the_example_is_reported_beside_the_results_and_never_in_the_bundle():
    network_reference("reference.npz")
    bundled(network("net.onnx"))
    assert run_script("verify_bundle.py", "results/net/bundle").returncode == 0
    assert not Path("results/verified").exists()
    assert run_script("verify_bundle.py", "results/net/bundle", "--run").returncode == 0
    block = read_report("results/verified/net_bundle.json")["edgeproof"]
    assert block["verdict"] == "pass" and "replay_snr_db" in {c["name"] for c in block["checks"]}
    for _ in range(2):
        assert (
            run_script("verify_bundle.py", ".", "--run", cwd="results/net/bundle").returncode == 0
        )


def what_to_ship():
    assert run_script("render_report.py").returncode == 0
    page = Path("results/report.html").read_text("utf-8")
    return re.search(r"<main>\s*<h2>What to ship(.*?)<h2>", page, re.S)[1], page


def test_quantize_and_bundle_give_the_table_and_the_page_opens_with_what_to_ship():
    def shipped(second):
        x = random_values(30, 8, 32)
        y = np.float32(np.tanh(x @ FIRST) @ second)
        np.savez(
            "reference.npz",
            **{f"c{n}_{k}": v[n] for k, v in (("x", x), ("y", y)) for n in range(30)},
        )
        given = f"GRAPH={network('net.onnx', second=second)}", "REFERENCE=reference.npz"
        made = run_make("quantize", *given, "GOAL=size", "MAX_DROP=10")
        for done in (made, bundled("results/net/net_int8.onnx", "PRECISION=int8", "MAX_DROP=10")):
            table = re.search(r"  Variant .*\n  fp32 .*\n  int8 \(.*", done.stderr)[0]
            assert all(heading in table for heading in HEADINGS) and " kB " in table
        return what_to_ship()[0]

    first = shipped(SECOND)
    assert "net_int8/bundle" in first and "before" not in first
    assert re.search(r"agreement \d.*% of the fp32 graph.*times as fast as fp32", first, re.S)
    assert "of the fp32 graph" in Path("results/net_int8/bundle/README.md").read_text("utf-8")
    assert re.search(r"bundle before.*agreement from \d.* to \d", shipped(SECOND[::-1]), re.S)

    assert run_make("check", "GRAPH=net.onnx", "REFERENCE=absent.npz").returncode
    Path("results/net_int8/bundle/graph.onnx").write_bytes(b"damaged")
    opening, page = what_to_ship()
    assert "Nothing is bundled" in opening and "Commands that were refused" in page
    assert "error" not in Path("results/report.md").read_text("utf-8")
    assert 'errors="0"' not in Path("results/junit.xml").read_text("utf-8")


def test_a_variant_that_gains_nothing_is_bundled_only_if_it_is_asked_for(monkeypatch):
    Path("tiny.py").write_text(TINY)
    Path("sitecustomize.py").write_text(STEADY_CLOCK)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.getcwd(), str(REPO / "lib")]))
    words = "qualify", "MODEL=tiny.py:build", "MAX_DROP=5"
    assert run_make(*words).returncode == 0
    variants = read_report("results/tiny/qualify.json")["variants"]
    assert [(v["finding"], v["bundle"]) for v in variants[1:]] == [("no_gain", None)] * 2

    done = run_make(*words, "VARIANT=int8")
    assert done.returncode == 0 and "bundled as asked" in done.stderr
    readme = Path("results/tiny/qualify_onnx/bundle_int8/README.md").read_text("utf-8")
    assert "neither smaller nor faster" in readme


def test_what_counts_as_a_gain_and_as_slower():
    fp32 = Cost(latency_ms=10, peak_memory_bytes=100, bytes=100)
    assert not Cost(9, 95, 88).gains_on(fp32) and not Cost(bytes=88).gains_on(fp32)
    assert all(cost.gains_on(fp32) for cost in (Cost(7, 95, 88), Cost(20, 95, 30), Cost(9, 70, 88)))
    assert Cost(20).is_slower_than(fp32) and not Cost(10.5).is_slower_than(fp32)


@pytest.mark.parametrize(
    ("count", "words"),
    [(0, "0 bytes"), (17_340, "17.3 kB"), (999_700, "1 MB"), (2.2e7, "22 MB"), (1.5e9, "1.5 GB")],
)
def test_sizes_are_in_the_unit_that_suits_them(count, words):
    assert in_bytes(count) == words
