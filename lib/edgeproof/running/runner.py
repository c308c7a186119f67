"""Run a graph in a child process, since runtimes segfault on bad files and compilers hang."""

import re
import signal
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import CPU_PROVIDER
from edgeproof.backends.registry import backend_of
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.running.emulator import Emulator
from edgeproof.running.runtime_process import RuntimeProcess, SpareProcess
from edgeproof.storage.arrays import Arrays

DEFAULT_TIME_LIMIT_S = 1800.0
_MOST_IDLE_BYTES = 160 << 20  # a runtime keeps much of what it has freed
_FATAL_LINE = re.compile(r"Assertion failed|Check failed|Fatal|FATAL|terminate called")

# With the outputs of the run before it that become further inputs, and the names of those.
BatchedFeed = tuple[Arrays, Mapping[str, str]]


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
    `profiled_runs` runs, and the footprint with `finish()`. With `spare`, small graphs take turns
    in one process, so that footprint may not be the graph's own.
    """

    def __init__(
        self,
        graph: Graph,
        options: RunOptions,
        log: Path,
        time_limit_s: float = DEFAULT_TIME_LIMIT_S,
        profiled_runs: int = 1,
        disk: Path | None = None,
        spare: SpareProcess | None = None,
    ) -> None:
        self._options, self._time_limit_s = options, time_limit_s
        self._profiled_runs, self._runtime = profiled_runs, backend_of(graph).name
        # Packed weights go there, and the system's own folder may be in memory.
        needs_disk = graph.is_large or options.weights_in_place
        disk = (disk or log.parent).resolve() if needs_disk else None
        self._spare = spare if _leaves_no_state(options) and not needs_disk else None
        self._is_idle = False
        log.parent.mkdir(parents=True, exist_ok=True)
        used = self._spare.take(self._runtime) if self._spare else None
        self._process = used or RuntimeProcess(log, disk, _emulator(graph, options))
        try:
            self.load(graph, log)
        except BaseException:
            self._process.close()
            raise

    def load(self, graph: Graph, log: Path) -> None:
        """After `finish`, the child can take another graph: its memory is mapped already."""
        self._graph, self._log, self._runs_to_profile = graph, log, self._profiled_runs
        self._is_idle = False
        log.touch()
        self.facts: dict[str, Any] = self._ask("load", "load", graph, self._options, log)

    def run(self, feed: Arrays) -> Result:
        result = Result(*self._ask("run", "run", feed))
        self._runs_to_profile -= 1
        if not self._runs_to_profile:
            self.facts.update(self._ask("profile", "end_profile"))
        return result

    @property
    def is_profiling(self) -> bool:
        return self._runs_to_profile > 0

    def run_some(self, feeds: list[BatchedFeed]) -> list[Result]:
        """In one exchange, which takes longer than a small graph's run. It gives the results of
        the first feed or more. Call it only once the profiled runs are done."""
        return [Result(*result) for result in self._ask("run", "run_some", feeds)]

    def finish(self) -> dict[str, Any]:
        self.facts.update(self._ask("finish", "finish"))
        self._is_idle = True
        return self.facts

    def close(self) -> None:
        if self._spare and self._is_idle and self._takes_little_memory():
            self._spare.keep(self._runtime, self._process)
        else:
            self._process.close()

    def _takes_little_memory(self) -> bool:
        memory = self.facts["memory_end"]
        return 0 < (memory["rss"] or memory.get("peak_rss") or 0) < _MOST_IDLE_BYTES

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        try:
            if self._spare and not (failure or self._is_idle):
                with suppress(StepError):  # its work is done
                    self.finish()
        finally:
            self.close()

    def _ask(self, action: str, method: str, *arguments: Any) -> Any:
        """Call that method of the child's session. Messages name the `action`."""
        try:
            reply = self._process.ask((method, arguments), self._time_limit_s)
        except TimeoutError:
            raise RuntimeDied(
                f"the runtime did not {action} {self._graph.path} within {self._time_limit_s:g} s"
                f"{self._last_words()}. See {self._log}, or raise --time-limit-s."
            ) from None
        if reply is None:
            code = self._process.child.wait()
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

    def _last_words(self) -> str:
        line = fatal_line(self._log.read_text(encoding="utf-8", errors="replace"))
        return f": {line}" if line else ""


def _emulator(graph: Graph, options: RunOptions) -> Emulator | None:
    if not options.emulate:
        return None
    return Emulator(Path(options.emulator), options.emulate, backend_of(graph))


def _leaves_no_state(options: RunOptions) -> bool:
    """A provider keeps one, and a session option may set the processor's own flags."""
    is_plain = not (options.emulate or options.engine or options.session_config)
    return is_plain and options.provider == CPU_PROVIDER


def fatal_line(log: str) -> str | None:
    """The line in which native code gave up, if it wrote one."""
    for line in log.splitlines():
        if found := _FATAL_LINE.search(line):
            return line[found.start() :].strip()[:300]
    return None
