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
_WITHOUT_REPLAY = _WITHOUT.replace(
    "Workload.is_provable = False",
    "from edgeproof.proof import replaying as r; r.Replayer.replay = lambda *_: r.Replay()",
)
_WITHOUT_SIZES = _WITHOUT.replace(
    "Workload.is_provable = False",
    "from edgeproof.recording.unseen import Unseen; Unseen.write = lambda *_: {}",
)
_PATHS = {"PYTHONPATH": f"{corpus.REPO / 'lib'}:{corpus.REPO / 'scripts'}"}
_AGAINST = {
    "on four cases": "--reference=reference.npz",
    "against its model": f"--model={corpus.MODELS['minilm'].name}",
}


def from_nothing(words, folder):
    """But for a reference that is already recorded."""
    for stored in ("rows", "proofs"):
        shutil.rmtree(folder / "cache" / stored, ignore_errors=True)
    return cost(words, folder, None, _PATHS).wall_s


def other_sizes(folder):
    """From nothing, so with the recording of their cases. The graph has free axes."""
    model = corpus.MODELS["minilm"].name
    cost(command("export_model.py", f"--model={model}", "--name=free"), folder)
    (graph,) = (folder / "results" / "free").rglob("*fp32.onnx")
    check, seconds = command("check_graph.py", f"--graph={graph}", f"--model={model}"), []
    for words in (check, [sys.executable, "-c", _WITHOUT_SIZES, *check[1:]]):
        for recorded in folder.rglob("recorded_reference*.npz"):
            recorded.unlink()
        seconds.append(from_nothing(words, folder))
    return Result("MiniLM's check, time / no other sizes", *seconds, "s", "<=", 1.25)


def run(folder):
    yield other_sizes(folder)
    cost([sys.executable, corpus.__file__, "minilm", folder])
    for graph in ("int8.onnx", "int4.onnx", "int8.tflite"):
        for what, flag in _AGAINST.items():
            check = command("check_graph.py", f"--graph={graph}", f"--precision={graph[:4]}")
            check += [flag, "--report=r.json"]
            cost(check, folder, None)
            plain = from_nothing([sys.executable, "-c", _WITHOUT, *check[1:]], folder)
            unreplayed = from_nothing([sys.executable, "-c", _WITHOUT_REPLAY, *check[1:]], folder)
            first = from_nothing(check, folder)
            assert read_report(folder / "r.json")["proof"]["proven"]
            yield Result(f"MiniLM's {graph} {what}, time / no proof", first, plain, "s", "<=", 2)
            if graph.startswith("int8") and "model" in what:
                title = f"MiniLM's {graph} {what}, time / no replay"
                yield Result(title, first, unreplayed, "s", "<=", 1.2)
        again = cost(check, folder, None).wall_s
        yield Result(f"MiniLM's {graph} again, time / the first", again, first, "s", "<", 1)
