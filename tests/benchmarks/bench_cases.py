"""Many cases of a graph that runs in microseconds, beside the last release on a twentieth."""

import shutil

from measure import LAST_RELEASE, Result, cost, released_make

from edgeproof.console import say
from support.steps import PUBLIC_DATA, make_command, read_report

STREAM = PUBLIC_DATA / "cases" / "unseen" / "stream_state_stalls_sound"
CHECK = "check", "GRAPH=model.onnx", "MODEL=model.py:build", "MAX_DROP=5"
ROUNDS = 2


def checked(folder, frames, command):
    """From the model's own code to a proven graph, with nothing stored beforehand."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name in ("model.onnx", "weights.safetensors"):
        shutil.copyfile(STREAM / name, folder / name)
    code = (STREAM / "model.py").read_text("utf-8")
    (folder / "model.py").write_text(code.replace("def build", f"FRAMES = {frames}\ndef build"))
    spent = cost(command, folder)
    report = read_report(folder / "results/model/check_int8.json")
    assert report["proof"]["proven"] and len(report["cases"]) == frames
    return spent


def run(root):
    if not STREAM.is_dir():
        say(f"cases is skipped: EDGEPROOF_TEST_DATA has no {STREAM.name}")
        return
    rounds = [
        (
            checked(root / "now", 10_000, make_command(*CHECK)).wall_s,
            checked(root / "then", 500, released_make(root, *CHECK)).wall_s,
        )
        for _ in range(ROUNDS)
    ]
    name = f"10,000 small cases, time / 500 at {LAST_RELEASE}"
    yield Result(name, *map(min, zip(*rounds, strict=True)), "s", "<=", 1)
