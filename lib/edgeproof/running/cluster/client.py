"""Spread the check loop's runs over Dask workers, with as many under way as there are workers."""

import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from itertools import chain, islice
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import backend_of
from edgeproof.console import say
from edgeproof.errors import StepError, first_line
from edgeproof.graphs import Graph
from edgeproof.running.cluster.link import PATIENCE_S, Link
from edgeproof.running.cluster.worker import pack, unlike, unpack
from edgeproof.running.runner import Result, RunRefused
from edgeproof.running.workers import Outcome, Run, Schedule, Session
from edgeproof.storage.files import HashedFile, relative, write_bytes
from edgeproof.storage.keys import content_key

_CHUNK_BYTES = 32 << 20


class ClusterWorkers:
    def __init__(
        self, graph: Graph, files: Sequence[HashedFile], options: RunOptions, schedule: Schedule
    ) -> None:
        self._original, self._options, self._schedule = (graph, files), options, schedule
        self._failed: dict[str, str] = {}  # workers that get no further run, and why
        self._progressed = time.monotonic()
        with ExitStack() as stack:
            self._link = Link(schedule.cluster or "", options.threads, stack)
            self.identity = self._common_identity(backend_of(graph).name)
            self._stack = stack.pop_all()
        self.switch_to(graph)

    def _common_identity(self, backend: str) -> dict[str, Any]:
        found: dict[str, dict[str, Any]] = {}
        while not found:
            time.sleep(0.02)
            for worker in self._usable():
                reply = self._ask(worker, PATIENCE_S, "hello", backend, asdict(self._options))
                found |= {worker: reply["identity"]} if reply else {}
        (first, identity), *others = found.items()
        for worker, other in others:
            if other != identity:
                raise StepError(
                    f"the workers {first} and {worker} {unlike(identity, other)}, and their "
                    "results must not merge. Give each kind its own cluster."
                )
        return identity

    def _usable(self) -> set[str]:
        """The workers that can take a run. Gives up if all have failed, or if nothing moves."""
        present, stall_s = self._link.workers(), self._schedule.stall_s
        if present and present <= self._failed.keys():
            raise StepError(self._failed[min(present)])
        usable = present - self._failed.keys()
        if time.monotonic() - self._progressed > stall_s:
            raise StepError(
                f"the cluster made no progress for {stall_s:g} s, with {len(usable)} workers. "
                "Start workers of this Dask version or raise --stall-s, and run it again to go on."
            )
        return usable

    def _ask(self, worker: str, timeout: float, *call: Any) -> dict[str, Any]:
        return self._accepted({**self._link.ask(worker, timeout, *call), "worker": worker})

    def _accepted(self, reply: dict[str, Any]) -> dict[str, Any]:
        """Empty if it tells of a failure."""
        self._progressed = time.monotonic()
        if "error" not in reply:
            return reply
        self._failed[reply["worker"]] = f"the worker {reply['worker']} failed: {reply['error']}"
        say(f"{self._failed[reply['worker']]}; it gets no further run")
        return {}

    def free_memory(self) -> None:
        """The workers hold none of this machine's."""

    def switch_to(self, graph: Graph) -> None:
        original, files = self._original
        self._copy = "" if graph.path == original.path else uuid.uuid4().hex  # its folder there
        files = [HashedFile.of(file) for file in graph.files] if self._copy else files
        folder = self._copy or content_key(files=files)[:16]
        self._files = {f"{folder}/{relative(f.path, graph.path.parent)}": f for f in files}
        self._sessions: dict[str, Session] = {}
        self._load = {
            "token": uuid.uuid4().hex,
            "copy": self._copy,
            "identity": self.identity,
            "backend": backend_of(graph).name,
            "files": {name: file.sha256 for name, file in self._files.items()},
            "signature": graph.signature,
            "options": asdict(self._options),
            "time_limit_s": self._schedule.time_limit_s,
        }

    def compute(self, runs: Iterable[Run], begin: Callable[[], Session]) -> Iterator[Outcome]:
        link, fresh, again = self._link, iter(runs), deque[Run]()
        finished = link.dask.as_completed(
            loop=link.client.loop, with_results=True, raise_errors=False
        )
        under_way: dict[Any, Run] = {}
        before: set[str] = set()
        outcomes: list[Outcome] = []
        self._progressed = time.monotonic()
        while True:
            usable = self._usable()
            if before - usable:  # Dask would wait minutes for a worker that has frozen
                safe = set(chain(*link.client.processing(list(usable)).values())) if usable else ()
                again.extend(under_way.pop(f) for f in list(under_way) if f.key not in safe)
            before, room = usable, max(len(usable) - len(under_way), 0)
            waiting = (again.popleft() for _ in range(len(again)))
            for run in islice(chain(waiting, fresh), room):
                under_way[future := link.submit(usable, "run", self._load, pack(run.feed()))] = run
                finished.add(future)
            yield from outcomes  # after handing out, so that workers run while results are stored
            if usable and not under_way:
                return
            with finished.thread_condition:
                finished.thread_condition.wait_for(finished.has_ready, 0.5)
            outcomes = []
            for future, reply in finished.next_batch(block=False):
                if future in under_way:
                    outcome = self._outcome(run := under_way.pop(future), reply, begin)
                    outcomes += [outcome] if outcome else []
                    again += [] if outcome else [run]

    def _outcome(self, run: Run, reply: Any, begin: Callable[[], Session]) -> Outcome | None:
        """None if the run is to be handed out again."""
        if not isinstance(reply, dict):  # as from a worker that joined with no numpy
            if all(self._ask(w, PATIENCE_S, "unload", "") for w in self._usable()):
                cause = first_line(reply[1] if isinstance(reply, tuple) else reply)
                raise StepError(f"the cluster lost a run ({cause}). Run it again to go on.")
            return None
        worker = reply["worker"]
        for name in reply.get("lacks", ()):
            self._send(worker, name)
        if not self._accepted(reply) or "lacks" in reply:
            return None
        session = self._sessions[worker] = self._sessions.get(worker) or begin()
        if "refused" in reply:
            return run, RunRefused(reply["refused"]), session
        if "worker" not in session.facts:
            session.facts.update(reply["facts"], worker=worker)
            write_bytes(session.log, reply["log"])
        return run, Result(unpack(reply["outputs"]), *reply["seconds"]), session

    def _send(self, worker: str, name: str) -> None:
        file, token, timeout = self._files[name], uuid.uuid4().hex, self._schedule.stall_s
        # It may have come meanwhile, by way of a worker that shares the disk.
        if self._ask(worker, timeout, "holds", name, file.sha256).get("holds", True):
            return
        with file.path.open("rb") as stream:
            for _ in range(0, file.bytes or 1, _CHUNK_BYTES):
                if not self._ask(worker, timeout, "append", token, stream.read(_CHUNK_BYTES)):
                    return
        self._ask(worker, timeout, "accept", token, name, file.sha256)

    def finish(self) -> None:
        for worker in self._link.workers():
            reply = self._link.ask(worker, PATIENCE_S, "unload", self._load["token"], self._copy)
            if worker in self._sessions:
                self._sessions[worker].facts.update(reply.get("facts", {}))

    def close(self) -> None:
        with suppress(OSError, TimeoutError):
            self._stack.close()
