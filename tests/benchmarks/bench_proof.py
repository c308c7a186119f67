"""What the proof adds to a check of MiniLM, and what a second check keeps of it."""

import shutil
import sys

import corpus
from measure import Result, cost

from support.steps import command, read_report

# The same check, with no proof.
_WITHOUT = (
    "import runpy, sys; sys.argv.pop(0); sys.path[:0] = [sys.argv[0] + '/..'];"
    "from edgeproof.running.workload import Workload; Workload.is_provable = False;"
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def run(folder):
    cost([sys.executable, corpus.__file__, "minilm", folder])
    scripts = {"PYTHONPATH": f"{corpus.REPO / 'lib'}:{corpus.REPO / 'scripts'}"}
    for graph in ("int8.onnx", "int4.onnx", "int8.tflite"):
        check = command("check_graph.py", f"--graph={graph}", f"--precision={graph[:4]}")
        check += ["--reference=reference.npz", "--report=r.json"]
        plain = cost([sys.executable, "-c", _WITHOUT, *check[1:]], folder, None, scripts)
        shutil.rmtree(folder / "cache")
        first, again = (cost(check, folder, None) for _ in range(2))
        assert read_report(folder / "r.json")["proof"]["proven"]
        name = f"The check of MiniLM's {graph}"
        yield Result(f"{name}: time, against no proof", first.wall_s, plain.wall_s, "s", "<=", 2)
        yield Result(
            f"{name} again: time, against the first", again.wall_s, first.wall_s, "s", "<", 1
        )
