"""The one check loop: run each case that is not yet stored under this key, and commit it."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, nullcontext, suppress
from datetime import UTC, datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import read_graph
from edgeproof.console import progress
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.graphs.copies import Copy
from edgeproof.graphs.graph import DECODE_ADVICE
from edgeproof.graphs.kv_cache import has_cache
from edgeproof.running.runner import Result, RunRefused
from edgeproof.running.runtime_process import SpareProcess
from edgeproof.running.workers import LocalWorker, Run, Schedule, Session, Workers
from edgeproof.steps import unreal
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.files import HashedFile, exclusive
from edgeproof.storage.keys import content_key
from edgeproof.storage.store import CaseKey, Commit, Store

_FEWEST_TO_PACK = 64  # runs


def open_graph(step: Step, path: Path, signature: str | None = None) -> Graph:
    """Read a graph, and hash it and its weight files as inputs of the step."""
    step.input(path)
    graph = read_graph(path, signature)
    for file in graph.external_files:
        step.input(file)
    step.advice = DECODE_ADVICE if has_cache(graph) else ""
    return graph


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class _WrittenCopy(NamedTuple):
    copy: Copy
    folder: Path
    graph: Future[Graph]


class StoredCases:
    """The cases of a graph and of its nudged copies, as far as they are stored. It runs nothing."""

    stopped_at_deadline = False

    def __init__(self, graph: Graph, store: Store) -> None:
        self.graph, self.store = graph, store

    @cached_property
    def _stores_of_copies(self) -> Callable[[str], Store]:
        return cache(lambda name: Store(self.store.folder / "noise" / name))

    def store_of(self, nudge: Copy | None) -> Store:
        return self._stores_of_copies(nudge.name) if nudge else self.store

    def missing(self, keys: Sequence[CaseKey], nudge: Copy | None = None) -> list[CaseKey]:
        store = self.store_of(nudge)
        return [key for key in keys if store.entry(key) is None]

    def run(
        self,
        runs: Sequence[Run],
        label: str = "cases",
        skip_refused: bool = False,
        nudge: Copy | None = None,
    ) -> None:
        """Compute what is missing. With stored cases alone, it stays missing."""

    def prepare(self, nudge: Copy) -> None:
        """Say which copy will run next, so that it can be written meanwhile."""


class CheckLoop(StoredCases):
    """Use it in a `with` block. The graph is loaded only once a case needs it.

    Without `keep`, every case is computed anew, and lasts only until the step ends. A graph that
    the step made for its own use comes with its files, as `aside`: the report is not about it.
    Many small cases share a file, unless other programs need a `file_for_each_case`.
    """

    def __init__(
        self,
        step: Step,
        graph: Graph,
        options: RunOptions,
        schedule: Schedule | None = None,
        log_name: Callable[[int], str] | None = None,
        keep: bool = True,
        aside: Sequence[HashedFile] = (),
        file_for_each_case: bool = False,
    ) -> None:
        self._started = time.monotonic()
        self.graph, self._step, self.options, self._keep = graph, step, options, keep
        self.schedule = schedule or Schedule()
        self._log_name = log_name or (lambda n: f"{step.name}_{self.key[:8]}_{n}.runtime.log")
        self._is_aside, self._file_for_each_case = bool(aside), file_for_each_case
        self._files: list[HashedFile] = []  # the hashes of a graph whose cases are kept
        if keep:
            self._files = list(aside or map(step.input, graph.files))
        self._sessions: list[tuple[Store, Session]] = []
        self._loaded: Copy | None = None
        self._on_disk: _WrittenCopy | None = None
        self._runs_started = 0

    def __enter__(self) -> "CheckLoop":
        with ExitStack() as stack:
            stack.callback(self._remove_copy)
            self._writer = stack.enter_context(ThreadPoolExecutor(1))
            self._workers = stack.enter_context(closing(self._start_workers()))
            self._open_store(stack)
            self._cleanup = stack.pop_all()
        return self

    def _open_store(self, stack: ExitStack) -> None:
        header = {
            "graph_sha256": [file.sha256 for file in self._files],
            "signature": self.graph.signature,
            "identity": self._workers.identity,
            "options": self.options.describe(),
        }
        self.key = content_key(**header)
        if self._is_aside:  # the step may have locked the store of that very graph
            self.key = content_key(**header, aside=True)
        if self._keep:
            self.store = Store.under(self._step.root, self.key)
            stack.enter_context(exclusive(self.store.folder))
            self._step.stores.append(self.key)
        else:
            self.store = Store(self._step.scratch())
        self.store.write_header({"key": self.key, **header})
        if self._is_aside:
            return
        describe_runtime(self._step, self.store)
        if self._keep:
            self._step.key = self.key

    @property
    def sessions(self) -> list[Session]:
        """The loads of the graph itself that this loop made."""
        return [session for store, session in self._sessions if store is self.store]

    def _start_workers(self) -> Workers:
        if not self.schedule.cluster:
            spare, disk = self._step.shared(SpareProcess), self._step.root / "cache"
            if self._keep and not self._is_aside:  # the report gives this graph's own memory
                spare.close()
            return LocalWorker(self.graph, self.options, self.schedule, disk, spare)
        from edgeproof.running.cluster.client import ClusterWorkers

        return ClusterWorkers(self.graph, self._files, self.options, self.schedule)

    def run(
        self,
        runs: Sequence[Run],
        label: str = "cases",
        skip_refused: bool = False,
        nudge: Copy | None = None,
    ) -> None:
        """Run and commit until the deadline, on the graph or on its copy `nudge`.

        A feed that the graph's runtime refuses is an error, unless `skip_refused` is set.
        """
        if not runs or self._is_late():
            return
        loaded = None if nudge and nudge.inputs_only else nudge  # None is the graph itself
        self._load(loaded)
        store, sessions_written = self.store_of(nudge), set()
        outcomes = self._workers.compute(self._in_time(runs), lambda: self._begin_session(loaded))
        is_packed = len(runs) >= _FEWEST_TO_PACK and not self._file_for_each_case
        committing = store.packing() if is_packed else nullcontext(store.commit)
        with progress(label, len(runs)) as advance, committing as commit:
            for run, result, session in outcomes:
                advance(1)
                if isinstance(result, RunRefused) and not nudge:
                    if skip_refused:
                        continue
                    raise RunRefused(f"case {run.keys[0].id!r}: {result}")
                self._confirm_graph()
                if session.number not in sessions_written:
                    session.facts.setdefault("load_seconds", None)  # if its first run was refused
                    store.write_session(session.number, session.facts)
                    sessions_written.add(session.number)
                _commit(commit, run, result, session)

    def _load(self, copy: Copy | None) -> None:
        """One graph is in memory, and one copy on disk, at a time."""
        if copy == self._loaded:
            return
        self.unload()
        graph = self.graph
        if copy:
            self.prepare(copy)
            assert self._on_disk
            graph = self._on_disk.graph.result()
        self._workers.switch_to(graph)
        self._loaded = copy

    def unload(self) -> None:
        with suppress(StepError):  # the cases are safe; only the footprint is missed
            self._workers.finish()

    def make_room(self) -> None:
        """For another loop's graph, so that one is in memory at a time."""
        self.unload()
        self._workers.free_memory()

    def prepare(self, nudge: Copy) -> None:
        if self._on_disk and self._on_disk.copy == nudge:
            return
        self._remove_copy()
        folder = self._step.scratch()
        self._on_disk = _WrittenCopy(nudge, folder, self._writer.submit(nudge.write, folder))

    def _remove_copy(self) -> None:
        if self._on_disk:
            wait([self._on_disk.graph])
            shutil.rmtree(self._on_disk.folder, ignore_errors=True)

    def _confirm_graph(self) -> None:
        """Runtimes map the file, so a case computed after it changed belongs to no key."""
        for file in self._files:
            if not file.unchanged():
                raise StepError(f"{file.path} changed while the step ran. Run it again.")

    def _is_late(self) -> bool:
        deadline = self.schedule.deadline_s
        if deadline is None:
            return False
        if deadline > 0 and not self._runs_started:
            return False  # however short the deadline, each invocation gets one run further
        if time.monotonic() - self._started >= deadline:
            self.stopped_at_deadline = True
        return self.stopped_at_deadline

    def _in_time(self, runs: Sequence[Run]) -> Iterator[Run]:
        for run in runs:
            if self._is_late():
                return
            self._runs_started += 1
            yield run

    def _begin_session(self, loaded: Copy | None) -> Session:
        store = self.store_of(loaded)
        ours = (session.number for held, session in self._sessions if held.folder == store.folder)
        number = max([*store.session_numbers(), *ours], default=0) + 1
        name = f"{self._step.name}_{self.key[:8]}_nudged.log" if loaded else self._log_name(number)
        session = Session(number, self._step.log(name), {"started_at": _now(), "log": name})
        self._sessions.append((store, session))
        return session

    def __exit__(self, kind: type | None, error: BaseException | None, trace: object) -> None:
        with self._cleanup:
            if error is None:
                self.unload()
            for store, session in self._sessions:
                session.facts.update(
                    finished_at=_now(),
                    seconds_wall=time.monotonic() - self._started,
                    stopped_at_deadline=self.stopped_at_deadline,
                    error=str(error) if isinstance(error, Exception) else None,
                )
                with suppress(OSError):
                    store.write_session(session.number, session.facts)


def _commit(commit: Commit, run: Run, result: Result | RunRefused, session: Session) -> None:
    """A case that a copy refuses is stored with no outputs, so that it is not tried again."""
    facts: dict[str, Any] = {"session": session.number, "rows_in_run": len(run.keys)}
    outputs: list[Arrays] = [{} for _ in run.keys]
    if isinstance(result, Result):
        outputs = run.split(result.outputs)
        facts.update(seconds=result.seconds, seconds_with_copies=result.seconds_with_copies)
        facts.update(run.measure(result.outputs))
    for key, arrays in zip(run.keys, outputs, strict=True):
        commit(key, arrays, facts)


def describe_runtime(step: Step, store: Store) -> None:
    """Put into the report the runtime and processor that computed the store's cases."""
    header = store.header()
    identity = header["identity"]
    step.env.update(
        cpu=identity["cpu"],
        packages={identity["runtime"]: identity["version"]},
        threads=header["options"]["threads"],
        **unreal.marks(identity),
    )
