"""A step over ssh beside the same step here, and two Dask workers beside one."""

import shutil

import numpy as np
from measure import Result, cost
from onnx import helper

from support.dask_lab import dask_lab
from support.graphs import random_values, save_graph, value
from support.row_rig import Rig
from support.ssh_host import ssh_lab
from support.steps import command

REPEATS = 3
WIDTH, LAYERS, CASES = 512, 400, 40


def run(folder):
    yield remote_overhead(folder)
    yield two_workers(folder)


def remote_overhead(folder):
    rig, lab_folder = Rig(folder / "rig"), folder / "lab"
    lab_folder.mkdir()
    with ssh_lab(lab_folder) as lab:
        step = "check_row.py", *rig.arguments
        host = "--host=mac", "--ssh-config", lab.config, "--python", lab.python
        here, there = (
            min(cost(words, rig.root).wall_s for _ in range(1 + REPEATS))
            for words in (command(*step), command("run_remote.py", *host, "--", *step))
        )
    return Result("Remote step, added time / 3 s", there - here, 3, "s", "<", 1)


def two_workers(folder):
    """Timed from the first committed row to the last, which leaves the start-up out."""
    names = ["x", *(f"h{n}" for n in range(1, LAYERS)), "y"]
    nodes = [
        helper.make_node("MatMul", [a, "w"], [b]) for a, b in zip(names, names[1:], strict=False)
    ]
    turn = np.linalg.qr(random_values(WIDTH, WIDTH))[0]
    save_graph(
        folder / "g.onnx", nodes, [value("x", "f4", [256, WIDTH])], [value("y", "f4")], {"w": turn}
    )
    whole = np.linalg.matrix_power(turn.astype("f8"), LAYERS)
    inputs = {f"c{n}_x": random_values(256, WIDTH, seed=n) for n in range(CASES)}
    outputs = {f"{name[:-1]}y": (x @ whole).astype("f4") for name, x in inputs.items()}
    np.savez(folder / "r.npz", **inputs, **outputs)

    step = command("check_graph.py", "--graph=g.onnx", "--reference=r.npz", "--report=r.json")
    seconds = []
    with dask_lab(folder) as lab:
        for name in ("one", "two"):
            lab.add_workers(folder / name)
            shutil.rmtree(folder / "cache", ignore_errors=True)
            cost([*step, "--threads=1", "--cluster", lab.address], folder)
            ends = sorted(p.stat().st_mtime for p in folder.glob("cache/rows/*/entries/rows/*"))
            seconds.append(ends[-1] - ends[len(lab.workers) - 1])
            seconds[-1] *= CASES / (CASES - len(lab.workers))  # the first rows were not timed
    return Result("Two workers, speed-up on one", seconds[1], seconds[0], "s", ">=", 1.7)
