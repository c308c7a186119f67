"""The one check loop: run each row that is not yet stored under this key, and commit it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path

from edgeproof.console import progress
from edgeproof.errors import StepError
from edgeproof.files import exclusive
from edgeproof.graphs import Graph, read_graph
from edgeproof.keys import content_key
from edgeproof.runner import RunOptions, RunRefused
from edgeproof.step import Step
from edgeproof.store import Row, Store
from edgeproof.workers import LocalWorker, Run, Schedule, Session, Workers


def open_graph(step: Step, path: Path, signature: str | None = None) -> Graph:
    """Read a graph, and hash it and its weight files as inputs of the step."""
    step.input(path)
    graph = read_graph(path, signature)
    for file in graph.external_files:
        step.input(file)
    return graph


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


class CheckLoop:
    """Use it in a `with` block. The graph is loaded only once a row needs it."""

    def __init__(
        self,
        step: Step,
        graph: Graph,
        options: RunOptions,
        schedule: Schedule,
        log_name: Callable[[int], str] | None = None,
    ) -> None:
        self._started = time.monotonic()
        self._step, self._graph, self._options, self._schedule = step, graph, options, schedule
        self._log_name = log_name or (lambda n: f"{step.name}_{self.key[:8]}_{n}.runtime.log")
        self._files = [step.input(path) for path in graph.files]
        self._sessions: list[Session] = []
        self._saved: set[int] = set()
        self._runs_started = 0
        self.stopped_at_deadline = False

    def __enter__(self) -> "CheckLoop":
        with ExitStack() as stack:
            self._workers = stack.enter_context(closing(self._start_workers()))
            header = {
                "graph_sha256": [file.sha256 for file in self._files],
                "signature": self._graph.signature,
                "identity": self._workers.identity,
                "options": asdict(self._options),
            }
            self.key = content_key(**header)
            self.store = Store.under(self._step.root, self.key)
            self._step.hold(exclusive(self.store.folder))
            self.store.write_header({"key": self.key, **header})
            describe_runtime(self._step, self.store)
            self._cleanup = stack.pop_all()
        return self

    def _start_workers(self) -> Workers:
        if not self._schedule.cluster:
            return LocalWorker(self._graph, self._options, self._schedule.time_limit_s)
        from edgeproof.hosts.cluster import ClusterWorkers

        return ClusterWorkers(self._graph, self._files, self._options, self._schedule)

    def missing(self, rows: Sequence[Row]) -> list[Row]:
        return [row for row in rows if self.store.entry(row) is None]

    def run(self, runs: Sequence[Run], label: str = "rows", skip_refused: bool = False) -> None:
        """Run and commit until the deadline. A feed that the runtime refuses is an error."""
        with progress(label, len(runs)) as advance:
            for run, result, session in self._workers.compute(self._in_time(runs), self._begin):
                advance(1)
                if isinstance(result, RunRefused):
                    if skip_refused:
                        continue
                    raise StepError(f"row {run.rows[0].id!r}: {result}")
                self._confirm_graph()
                if session.number not in self._saved:
                    self.store.write_session(session.number, session.facts)
                    self._saved.add(session.number)
                facts = {
                    "session": session.number,
                    "seconds": result.seconds,
                    "seconds_with_copies": result.seconds_with_copies,
                    "rows_in_run": len(run.rows),
                    **run.measure(result.outputs),
                }
                for row, outputs in zip(run.rows, run.split(result.outputs), strict=True):
                    self.store.commit(row, outputs, facts)

    def _confirm_graph(self) -> None:
        """Runtimes map the file, so a row computed after it changed belongs to no key."""
        for file in self._files:
            if not file.unchanged():
                raise StepError(f"{file.path} changed while the step ran. Run it again.")

    def _in_time(self, runs: Sequence[Run]) -> Iterator[Run]:
        deadline = self._schedule.deadline_s
        for run in runs:
            # However short the deadline, each invocation gets one run further; 0 runs nothing.
            may_stop = deadline is not None and (self._runs_started or not deadline)
            if may_stop and time.monotonic() - self._started >= (deadline or 0):
                self.stopped_at_deadline = True
                return
            self._runs_started += 1
            yield run

    def _begin(self) -> Session:
        taken = [*self.store.session_numbers(), *(session.number for session in self._sessions)]
        number = max(taken, default=0) + 1
        log = self._step.log(self._log_name(number))
        self._sessions.append(Session(number, log, {"started_at": _now(), "log": log.name}))
        return self._sessions[-1]

    def __exit__(self, kind: type | None, error: BaseException | None, trace: object) -> None:
        with self._cleanup:
            if error is None:
                with suppress(StepError):  # the rows are safe; only the footprint is missed
                    self._workers.finish()
            for session in self._sessions:
                session.facts.update(
                    finished_at=_now(),
                    seconds_wall=time.monotonic() - self._started,
                    stopped_at_deadline=self.stopped_at_deadline,
                    error=str(error) if isinstance(error, Exception) else None,
                )
                with suppress(OSError):
                    self.store.write_session(session.number, session.facts)


def describe_runtime(step: Step, store: Store) -> None:
    """Put into the report the runtime and processor that computed the store's rows."""
    header = store.header()
    identity = header["identity"]
    step.key = header["key"]
    step.env.update(
        cpu=identity["cpu"],
        packages={identity["runtime"]: identity["version"]},
        threads=header["options"]["threads"],
    )
