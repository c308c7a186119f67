"""What every benchmark shares: the cost of a command, and a ratio beside its target."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from edgeproof.steps.gates import Check
from support.steps import REPO, make_command

LAST_RELEASE = "dc56f86"
# With compiled modules cached, as they are from a user's second run on.
AS_FOR_A_USER = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float  # of the command and its children
    peak_mb: float  # the largest sum of their resident memory, sampled every 20 ms


@dataclass(frozen=True)
class Result:
    """One line of the table: `ours / peer` against a target, or the inverse for a speed-up."""

    name: str
    ours: float
    peer: float
    unit: str
    comparison: str  # "<=" and "<" judge ours / peer; ">=" judges peer / ours
    target: float

    @property
    def check(self):
        ratio = self.peer / self.ours if self.comparison == ">=" else self.ours / self.peer
        return Check(self.name, ratio, self.comparison, self.target)


def cost(command, cwd=None, expect=0, env=None):
    before, started, peak = os.times(), time.perf_counter(), 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(
            [str(word) for word in command],
            cwd=cwd,
            env={**AS_FOR_A_USER, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        family, listed = [process], 0.0
        while process.poll() is None:
            with suppress(psutil.Error):
                if time.perf_counter() - listed > 0.2:  # listing children costs a few ms
                    family = [process, *process.children(recursive=True)]
                    listed = time.perf_counter()
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.02)
        wall, after = time.perf_counter() - started, os.times()
        if expect is not None and process.returncode != expect:
            output.seek(0)
            tail = output.read().decode(errors="replace")[-3000:]
            raise RuntimeError(f"{command} exited with {process.returncode}:\n{tail}")
    return Cost(wall, sum(after[2:4]) - sum(before[2:4]), peak / 1e6)


def released_make(folder, *arguments):
    """The command of the last release's Makefile, whose code is unpacked into `folder`."""
    if not (kit := folder / LAST_RELEASE).is_dir():
        kit.mkdir()
        archive = subprocess.check_output(["git", "archive", LAST_RELEASE], cwd=REPO)
        subprocess.run(["tar", "-x"], input=archive, cwd=kit, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", "lib", "scripts"], cwd=kit)
    return [
        word.replace(str(REPO / "Makefile"), str(kit / "Makefile"))
        for word in make_command(*arguments)
    ]
