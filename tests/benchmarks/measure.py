"""What every benchmark shares: the cost of a command, and a ratio beside its target."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from edgeproof.console import say
from edgeproof.steps.gates import Check
from flows.figures.table import as_text
from flows.figures.variants import Variant
from support.steps import REPO, make_command, read_report

LAST_RELEASE = "71285d9"
EARLIER_RELEASE = "dc56f86"  # its int4 was plain, and its speech decoders had no cache
# With compiled modules cached, as they are from a user's second run on.
AS_FOR_A_USER = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float  # of the command and its children
    peak_mb: float  # the largest sum of their resident memory, sampled every 20 ms
    anonymous_mb: float  # the same without mapped files, which the system can drop and read again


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
    before, started, peak, anonymous = os.times(), time.perf_counter(), 0, 0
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
                held = [member.memory_info() for member in family]
                peak = max(peak, sum(own.rss for own in held))
                anonymous = max(anonymous, sum(own.rss - getattr(own, "shared", 0) for own in held))
            time.sleep(0.02)
        wall, after = time.perf_counter() - started, os.times()
        if expect is not None and process.returncode != expect:
            output.seek(0)
            tail = output.read().decode(errors="replace")[-3000:]
            raise RuntimeError(f"{command} exited with {process.returncode}:\n{tail}")
    return Cost(wall, sum(after[2:4]) - sum(before[2:4]), peak / 1e6, anonymous / 1e6)


def released_kit(folder, release=LAST_RELEASE):
    """The code of that release, unpacked into `folder`."""
    if not (kit := folder / release).is_dir():
        kit.mkdir()
        archive = subprocess.check_output(["git", "archive", release], cwd=REPO)
        subprocess.run(["tar", "-x"], input=archive, cwd=kit, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", "lib", "scripts"], cwd=kit)
    return kit


def released_make(folder, *arguments, release=LAST_RELEASE):
    """The command of that release's Makefile."""
    makefile = str(released_kit(folder, release) / "Makefile")
    return [word.replace(str(REPO / "Makefile"), makefile) for word in make_command(*arguments)]


def qualified(folder, name, *words):
    """The fp32 and the int8 variant, as `make qualify` reports them. Prints their table."""
    cost(make_command("qualify", f"NAME={name}", "VARIANT=int8", *words), folder)
    variants = read_report(folder / "results" / name / "qualify.json")["variants"]
    print(name, *as_text(list(map(Variant.read, variants))), "", sep="\n", flush=True)
    return variants


def speed_up(name, floats, int8, target):
    times = int8["latency_ms"], floats["latency_ms"]
    return Result(f"{name} in int8, speed-up on fp32", *times, "ms", ">=", target)


def public_file(variable):
    """The file or folder that this variable names; or None, with a word on what is skipped."""
    if os.path.exists(path := os.environ.get(variable, "")):
        return Path(path).resolve()
    say(f"skipped: a benchmark needs {variable}, as docs/benchmarks.md says")
    return None
