"""Spread the check loop's runs over Dask workers, one run a worker at a time."""

import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from edgeproof.console import say
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.hosts.cluster_link import Link
from edgeproof.hosts.cluster_worker import pack, unpack
from edgeproof.running.runner import Result, RunRefused
from edgeproof.running.workers import Outcome, Run, Schedule, Session
from edgeproof.runtimes.options import RunOptions
from edgeproof.storage.files import HashedFile, write_bytes

_GREETING_S = 10  # for which the first workers are awaited, so that unlike ones are noticed
_OVERDUE_S = 10  # at least, before an idle worker repeats a run that another may be frozen on


@dataclass
class _Worker:
    address: str
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    hello: dict[str, Any] | None = None
    sending: bool = False
    graph: str | None = None  # its name there, once it has arrived
    error: StepError | None = None
    session: Session | None = None
    run: Run | None = None
    reply: dict[str, Any] | None = None
    since: float = 0.0

    def in_background(self, task: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                task()
            except (StepError, OSError) as error:
                self.error = StepError(str(error))

        threading.Thread(target=guarded, daemon=True).start()


class ClusterWorkers:
    def __init__(
        self, graph: Graph, files: Sequence[HashedFile], options: RunOptions, schedule: Schedule
    ) -> None:
        self._graph, self._files, self._stall_s = graph, files, schedule.stall_s
        self._original, self._copy = (graph.path, files), ""  # a copy's own folder there
        self._load = {
            "signature": graph.signature,
            "options": asdict(options),
            "time_limit_s": schedule.time_limit_s,
        }
        self._workers: dict[str, _Worker] = {}
        self._woken = threading.Event()
        self._listed = self._longest_s = 0.0
        with ExitStack() as stack:
            self._link = Link(schedule.cluster or "", options.threads, stack)
            self.identity = self._common_identity()
            self._stack = stack.pop_all()

    def _common_identity(self) -> dict[str, Any]:
        started = time.monotonic()
        while True:
            self._watch()
            workers = self._workers.values()
            hellos = {w.address: w.hello["identity"] for w in workers if w.hello}
            all_heard = all(w.hello or w.error for w in workers)
            if hellos and (all_heard or time.monotonic() - started > _GREETING_S):
                break
            time.sleep(0.02)
        (first, identity), *others = hellos.items()
        for address, other in others:
            if other != identity:
                raise StepError(
                    f"the workers {first} ({_named(identity)}) and {address} ({_named(other)}) "
                    "are unlike, and their rows must not merge. Give each kind its own cluster."
                )
        return identity

    def _watch(self) -> None:
        """Greet new workers, write off those that are gone, and give up if nothing moves."""
        if time.monotonic() - self._listed > 0.5:
            self._listed, present = time.monotonic(), self._link.addresses()
            for address in set(present) - self._workers.keys():
                self._greet(self._workers.setdefault(address, _Worker(address)))
            for address in self._workers.keys() - set(present):
                self._workers[address].error = StepError(f"the worker {address} is gone.")
            failed = [self._workers[address].error for address in present]
            if failed and all(failed):
                raise StepError(str(failed[0]))
        if time.monotonic() - self._link.progressed > self._stall_s:
            alive = sum(not worker.error for worker in self._workers.values())
            raise StepError(
                f"the cluster made no progress for {self._stall_s:g} s, with {alive} workers. "
                "Start workers of this Dask version or raise --stall-s, and run it again to go on."
            )

    def _greet(self, worker: _Worker) -> None:
        def greet() -> None:
            runtime = self._graph.format, self._load["options"]
            worker.hello = self._link.greet(worker.address, self._stall_s, *runtime)

        worker.in_background(greet)

    def _is_ready(self, worker: _Worker) -> bool:
        """The graph travels only once there is a run for it."""
        if worker.hello and not worker.sending and not worker.error:
            worker.sending, hello = True, worker.hello
            if hello["identity"] != self.identity:
                worker.error = StepError(f"the worker {worker.address} is unlike the others.")
                say(f"{worker.error} It gets no rows: it has {_named(hello['identity'])}.")
                return False

            def send() -> None:
                files = hello["disk"], self._files, self._copy
                worker.graph = self._link.send(worker.address, self._stall_s, *files)

            worker.in_background(send)
        return bool(worker.graph) and not worker.error and not worker.run

    def compute(self, runs: Iterable[Run], begin: Callable[[], Session]) -> Iterator[Outcome]:
        fresh = iter(runs)
        waiting: deque[Run] = deque()
        open_runs: dict[int, Run] = {}  # handed out, and not yet yielded
        exhausted, self._link.progressed = False, time.monotonic()

        def draw() -> None:
            nonlocal exhausted
            if not waiting and not exhausted:
                exhausted = (run := next(fresh, None)) is None
                if run:
                    waiting.append(open_runs.setdefault(id(run), run))

        draw()
        while open_runs or not exhausted:
            self._woken.clear()
            self._watch()
            outcomes = []
            for worker in self._workers.values():
                if (run := worker.run) and (worker.error or worker.reply):
                    outcome = self._collect(worker, run, begin)
                    if outcome and open_runs.pop(id(run), None):
                        outcomes.append(outcome)
                    elif id(run) in open_runs:
                        waiting.append(run)
            for worker in filter(self._is_ready, self._workers.values()):
                draw()
                if run := waiting.popleft() if waiting else self._overdue(open_runs):
                    self._hand(worker, run)
            yield from outcomes  # after handing out, so that workers run while rows are stored
            if open_runs:
                self._woken.wait(0.05)
            else:
                draw()

    def _overdue(self, open_runs: dict[int, Run]) -> Run | None:
        latest: dict[int, float] = {}
        for worker in self._workers.values():
            latest[id(worker.run)] = max(worker.since, latest.get(id(worker.run), 0.0))
        cutoff = time.monotonic() - max(_OVERDUE_S, 3 * self._longest_s)
        return next((run for key, run in open_runs.items() if latest.get(key, 0.0) < cutoff), None)

    def _hand(self, worker: _Worker, run: Run) -> None:
        load = {**self._load, "graph": worker.graph}
        future = self._link.submit(worker.address, "run", worker.token, load, pack(run.feed()))
        worker.run, worker.since = run, time.monotonic()

        # Even a finished task's result is fetched from its worker, which may have frozen since.
        def fetch() -> None:
            worker.reply = self._link.result(worker.address, future)
            self._woken.set()

        worker.in_background(fetch)

    def _collect(self, worker: _Worker, run: Run, begin: Callable[[], Session]) -> Outcome | None:
        reply, worker.run, worker.reply = worker.reply, None, None
        if not reply:
            say(f"{worker.error} Its row goes to another worker.")
            return None
        self._longest_s = max(self._longest_s, time.monotonic() - worker.since)
        session = worker.session = worker.session or begin()
        if "refused" in reply:
            return run, RunRefused(reply["refused"]), session
        if reply["facts"]:
            session.facts.update(reply["facts"], worker=worker.address)
            write_bytes(session.log, reply["log"])
        return run, Result(unpack(reply["outputs"]), *reply["seconds"]), session

    def finish(self) -> None:
        idle = [w for w in self._workers.values() if w.graph and not w.error and not w.run]
        for worker in idle:
            with suppress(StepError):
                facts = self._link.call(worker.address, _GREETING_S, "unload", worker.token)
                if worker.session:
                    worker.session.facts.update(facts)
        for worker in idle if self._copy else ():
            with suppress(StepError):
                self._link.call(worker.address, _GREETING_S, "remove", self._copy)

    def switch_to(self, graph: Graph) -> None:
        path, files = self._original
        self._graph, self._copy = graph, "" if graph.path == path else uuid.uuid4().hex
        self._files = [HashedFile.of(file) for file in graph.files] if self._copy else files
        for address, worker in list(self._workers.items()):
            if worker.run:  # it may be frozen, and would then hold up those that share its disk
                worker.error = StepError(f"the worker {address} still owes an earlier row.")
            self._workers[address] = _Worker(address, hello=worker.hello, error=worker.error)
            if not (worker.hello or worker.error):
                self._greet(self._workers[address])

    def close(self) -> None:
        with suppress(OSError, TimeoutError):
            self._stack.close()


def _named(identity: dict[str, Any]) -> str:
    cpu = identity["cpu"]
    words = identity["runtime"], identity["version"], cpu["os"], cpu["machine"], *cpu["features"]
    return " ".join(words)
