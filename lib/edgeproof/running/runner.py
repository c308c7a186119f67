"""Run a graph in a child process, since runtimes segfault on bad files and compilers hang."""

import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import backend_of
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.running.children import child_process
from edgeproof.running.emulator import Emulator
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.temporary import temporary_folder

DEFAULT_TIME_LIMIT_S = 1800.0
_FITS_A_PIPE = 4096  # bytes, on every system
_FATAL_LINE = re.compile(r"Assertion failed|Check failed|Fatal|FATAL|terminate called")


class RunRefused(StepError):
    """The runtime raised an error for one feed. The child lives on."""


class RuntimeDied(StepError):
    """It crashed, or was stopped at the time limit."""


@dataclass(frozen=True)
class Result:
    outputs: Arrays
    seconds: float  # inside the runtime's own call
    seconds_with_copies: float


class Runner:
    """One loaded graph. All that the runtime prints goes to `log`.

    `facts` describes the load: seconds, tensors and memory. The placement joins them after
    `profiled_runs` runs, and the footprint with `finish()`.
    """

    def __init__(
        self,
        graph: Graph,
        options: RunOptions,
        log: Path,
        time_limit_s: float = DEFAULT_TIME_LIMIT_S,
        profiled_runs: int = 1,
        disk: Path | None = None,
    ) -> None:
        self._options, self._time_limit_s = options, time_limit_s
        self._profiled_runs = profiled_runs
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # Packed weights go there, and the system's own folder may be in memory.
        needs_disk = graph.is_large or options.weights_in_place
        disk = (disk or log.parent).resolve() if needs_disk else None
        log.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack, log.open("wb") as stream:
            temp = str(stack.enter_context(temporary_folder(disk)))
            env = {**os.environ, **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), temp)}
            env["PYTHONIOENCODING"] = "utf-8:backslashreplace"  # the log's, under any code page
            env["OPENBLAS_NUM_THREADS"] = "1"  # the child does no algebra, and idle threads spin
            env.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")  # page faults slow a load
            python = [sys.executable]
            if options.emulate:
                arm = Emulator(Path(options.emulator), options.emulate, backend_of(graph))
                python, env = arm.python(env)
            command = [*python, str(Path(__file__).with_name("child.py"))]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stream}
            self._child = stack.enter_context(child_process(command, env=env, **pipes))
            threading.Thread(target=self._receive, daemon=True).start()
            self.load(graph, log)
            self._cleanup = stack.pop_all()

    def load(self, graph: Graph, log: Path) -> None:
        """After `finish`, the child can take another graph: its memory is mapped already."""
        self._graph, self._log, self._runs_to_profile = graph, log, self._profiled_runs
        log.touch()
        self.facts: dict[str, Any] = self._ask("load", graph, self._options, log)

    def run(self, feed: Arrays) -> Result:
        result = Result(*self._ask("run", feed))
        self._runs_to_profile -= 1
        if not self._runs_to_profile:
            self.facts.update(self._ask("end_profile"))
        return result

    @property
    def is_profiling(self) -> bool:
        return self._runs_to_profile > 0

    def run_some(self, feeds: list[Arrays]) -> list[Result]:
        """In one exchange, which takes longer than a small graph's run. It gives the results of
        the first feed or more. Call it only once the profiled runs are done."""
        return [Result(*result) for result in self._ask("run_some", feeds)]

    def finish(self) -> dict[str, Any]:
        self.facts.update(self._ask("finish"))
        return self.facts

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The pickles pass only between this process and the child that it started.
    def _send(self, request: bytes) -> None:
        assert self._child.stdin
        with suppress(OSError, ValueError):  # `_ask` reports a child that has died
            self._child.stdin.write(request)
            self._child.stdin.flush()

    def _receive(self) -> None:
        assert self._child.stdout
        with self._child.stdout as stream, suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self._replies.put(pickle.load(stream))
        self._replies.put(None)

    def _ask(self, action: str, *arguments: Any) -> Any:
        request = pickle.dumps((action, arguments), protocol=5)
        if len(request) <= _FITS_A_PIPE:
            self._send(request)
        else:  # a child that hangs would block the write past the time limit
            threading.Thread(target=self._send, args=(request,), daemon=True).start()
        action = action.removesuffix("_some")  # as the messages say it
        reply = self._await(action)
        if reply is None:
            self._replies.put(None)  # for any later request, which would wait for the time limit
            code = self._child.wait()
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            fix = "check the file and the free memory"
            if not self._options.on_cpu:
                fix = "if the graph passes with no PROVIDER, suspect the provider or its memory"
            raise RuntimeDied(
                f"the runtime crashed ({how}) as it tried to {action} {self._graph.path}"
                f"{self._last_words()}. See {self._log}; {fix}."
            )
        succeeded, value = reply
        if not succeeded:
            kind = RunRefused if action == "run" else StepError
            raise kind(f"cannot {action} {self._graph.path}: {value}. See {self._log}.")
        return value

    def _await(self, action: str) -> Any:
        deadline = time.monotonic() + self._time_limit_s
        while time.monotonic() < deadline:
            with suppress(queue.Empty):  # short waits, as Windows cannot interrupt a long one
                return self._replies.get(timeout=0.2)
        self._child.kill()
        raise RuntimeDied(
            f"the runtime did not {action} {self._graph.path} within {self._time_limit_s:g} s"
            f"{self._last_words()}. See {self._log}, or raise --time-limit-s."
        )

    def _last_words(self) -> str:
        line = fatal_line(self._log.read_text(encoding="utf-8", errors="replace"))
        return f": {line}" if line else ""


def fatal_line(log: str) -> str | None:
    """The line in which native code gave up, if it wrote one."""
    for line in log.splitlines():
        if found := _FATAL_LINE.search(line):
            return line[found.start() :].strip()[:300]
    return None
