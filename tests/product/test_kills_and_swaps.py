"""Kill a check at random, and swap its graph in between: no wrong pass, and no lost case."""

import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import decoders
from support.graphs import random_values, save_graph, value
from support.interrupt import run_interrupted
from support.steps import run_script, verdict


def any_graph(half):
    """In fp16 the fault is an overflow, which only the last of the runs shows."""
    kind, x = "e" if half else "f", (4 + random_values(4, 8, 16) / 2).astype("e").astype("f")
    np.savez("reference.npz", **{f"c{n}_{t}": row for n, row in enumerate(x) for t in "xy"})
    nodes = [
        onnx.helper.make_node("Mul", ["x", "up"], ["s"]),
        onnx.helper.make_node("Div", ["s", "down"], ["y"]),
    ]

    def write(faulty):
        up, down = ((32768, 32768) if half else (2, 2.01)) if faulty else (2, 2)
        weights = {"up": np.array(up, kind), "down": np.array(down, kind)}
        save_graph("net.onnx", nodes, *([value(name, kind, [8, 16])] for name in "xy"), weights)

    precision = "--precision=" + ("fp16" if half else "fp32")
    return write, ("check_graph.py", "--graph=net.onnx", "--reference=reference.npz", precision)


def decoder():
    model = decoders.save_chat_model("chat")
    sound = decoders.export(model, "onnx", "fp32", Path("export"))
    reference = decoders.record(model, Path("recorded"), "--context=64")

    def write(faulty):
        shutil.copytree(sound.parent, "graph", dirs_exist_ok=True)
        for file in Path("graph").glob("*.data") if faulty else ():
            weights = np.memmap(file, "f", "r+")
            weights[: len(weights) // 2] *= 1.02
            weights.flush()

    return write, ("check_decode.py", "--graph=graph", f"--reference={reference}", "--threads=1")


@pytest.mark.sweep("[check")
@pytest.mark.slow
@pytest.mark.parametrize("target", ["check", "check in fp16", "decode-check"])
def test_no_kill_or_swap_gives_a_wrong_pass_or_loses_a_case(target):
    write, words = decoder() if target == "decode-check" else any_graph("fp16" in target)
    random, report = np.random.default_rng(0), Path("r.json")
    for faulty in (False, True, True, False):
        write(faulty)
        run_interrupted(
            signal.SIGKILL, random.integers(1, 40), *words, "--report=r.json", part="cache"
        )
        assert not (faulty and report.exists() and verdict(report) == "pass")
    committed = {path: path.read_bytes() for path in Path().glob("cache/**/entries/rows/[!.]*")}
    for faulty in (False, True):
        write(faulty)
        assert run_script(*words, "--report=r.json").returncode == faulty
    assert committed and all(path.read_bytes() == entry for path, entry in committed.items())
    assert not list(Path().rglob("*.partial*"))
