"""Where the check loop's runs are computed: here, or on a cluster (`cluster/`)."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import CPU_PROVIDER
from edgeproof.backends.registry import backend_of
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.running.identity import runtime_identity
from edgeproof.running.runner import (
    DEFAULT_TIME_LIMIT_S,
    BatchedFeed,
    Result,
    Runner,
    RunRefused,
)
from edgeproof.running.runtime_process import SpareProcess
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.store import CaseKey

DEFAULT_STALL_S = 300.0
# After this many runs in a row, each of them that quick, the rest go to the runner in batches.
_QUICK_RUNS, _QUICK_S = 64, 1e-3
_BATCH_RUNS, _BATCH_BYTES = 64, 1 << 18


@dataclass(frozen=True)
class Schedule:
    """Where and for how long cases run. None of it can change a result."""

    deadline_s: float | None = None
    time_limit_s: float = DEFAULT_TIME_LIMIT_S
    cluster: str | None = None
    stall_s: float = DEFAULT_STALL_S
    profiled_runs: int = 1  # of each load; they show the placement
    restored: Path | None = None  # a proof's graph, made where the model's weights are

    @classmethod
    def from_flags(cls, flags: Namespace) -> "Schedule":
        time_limit_s = flags.time_limit_s or DEFAULT_TIME_LIMIT_S
        stall_s = flags.stall_s or DEFAULT_STALL_S
        return cls(flags.deadline_s, time_limit_s, flags.cluster, stall_s, restored=flags.restored)

    def after(self, seconds: float) -> "Schedule":
        """With what is then left of the deadline. A first run is always made."""
        if not self.deadline_s:
            return self
        return replace(self, deadline_s=max(self.deadline_s - seconds, 1e-9))


@dataclass(frozen=True)
class Follows:
    """Of a step of a stream, whose feed is read from the stored result of the step before."""

    before: CaseKey
    state: Mapping[str, str]  # output -> input; empty if it must be converted on the way
    other_inputs: Callable[[], Arrays]


@dataclass(frozen=True)
class Run:
    """One call of the graph. `split` cuts its outputs into those of each case."""

    keys: list[CaseKey]
    feed: Callable[[], Arrays]
    split: Callable[[Arrays], list[Arrays]] = lambda outputs: [outputs]
    measure: Callable[[Arrays], dict[str, Any]] = lambda outputs: {}  # kept with each case
    follows: Follows | None = None


@dataclass
class Session:
    """One load of the graph. Whoever runs it fills in `facts` before its first result."""

    number: int
    log: Path
    facts: dict[str, Any]


Outcome = tuple[Run, Result | RunRefused, Session]


class Workers(Protocol):
    identity: dict[str, Any]

    def compute(self, runs: Iterable[Run], begin: Callable[[], Session]) -> Iterator[Outcome]:
        """Yield each run's outcome, in any order. `runs` is drawn from only as work can start."""

    def finish(self) -> None:
        """Unload the graph, and add to each session's facts what is known only at its end."""

    def free_memory(self) -> None:
        """After `finish`: give back this machine's, unless the graph took little."""

    def switch_to(self, graph: Graph) -> None:
        """After `finish`: compute further runs on this one."""

    def close(self) -> None: ...


class LocalWorker:
    def __init__(
        self,
        graph: Graph,
        options: RunOptions,
        schedule: Schedule,
        disk: Path,
        spare: SpareProcess | None = None,
    ) -> None:
        self.identity = runtime_identity(backend_of(graph), options)
        self._graph, self._options, self._schedule = graph, options, schedule
        self._disk, self._spare = disk, spare
        self._runner: Runner | None = None
        self._session: Session | None = None

    def compute(self, runs: Iterable[Run], begin: Callable[[], Session]) -> Iterator[Outcome]:
        runs, quick = iter(runs), 0
        for run in runs:
            feed = run.feed()
            if not (self._runner and self._session):
                session = begin()
                self._runner, self._session = self._load(session.log), session
            result = run_once(self._runner, feed, self._session.facts)
            yield run, result, self._session
            quick = quick + 1 if _is_quick(result) else 0
            if quick >= _QUICK_RUNS and not self._runner.is_profiling:
                yield from _while_they_are_quick(self._runner, runs, self._session)
                quick = 0

    def _load(self, log: Path) -> Runner:
        if self._runner and self._options.provider == CPU_PROVIDER:  # others keep a state
            self._runner.load(self._graph, log)
            return self._runner
        self.close()
        limits = self._schedule.time_limit_s, self._schedule.profiled_runs
        return Runner(self._graph, self._options, log, *limits, self._disk, self._spare)

    def finish(self) -> None:
        session, self._session = self._session, None
        if self._runner and session:
            try:
                session.facts.update(self._runner.finish())
            except StepError:
                self.close()
                raise

    def free_memory(self) -> None:
        self.close()

    def switch_to(self, graph: Graph) -> None:
        self._graph = graph

    def close(self) -> None:
        if self._runner:
            self._runner.close()
        self._runner = None


def _is_quick(result: Result | RunRefused) -> bool:
    return isinstance(result, Result) and result.seconds_with_copies < _QUICK_S


def _while_they_are_quick(
    runner: Runner, runs: Iterator[Run], session: Session
) -> Iterator[Outcome]:
    waiting: list[Run] = []  # drawn from `runs`, and not yet done
    are_quick = True
    while batch := _next_batch(waiting, runs if are_quick else iter(())):
        try:
            results: Sequence[Result | RunRefused] = runner.run_some(batch)
        except RunRefused as refusal:
            results = [refusal]
        for run, result in zip(waiting, results, strict=False):
            yield run, result, session
        del waiting[: len(results)]
        are_quick = 2 * sum(map(_is_quick, results)) >= len(results)


def _next_batch(waiting: list[Run], runs: Iterator[Run]) -> list[BatchedFeed]:
    """Of the first runs that are `waiting`, to which it adds those that it draws."""
    batch: list[BatchedFeed] = []
    size = 0
    while len(batch) < _BATCH_RUNS and size <= _BATCH_BYTES:
        if len(batch) == len(waiting):
            if not (drawn := next(runs, None)):
                break
            waiting.append(drawn)
        run = waiting[len(batch)]
        if not (batch and run.follows):
            batch.append((run.feed(), {}))
        elif run.follows.state and run.follows.before in waiting[len(batch) - 1].keys:
            batch.append((run.follows.other_inputs(), run.follows.state))
        else:  # its feed is known only once the runs before it are stored
            break
        size += sum(values.nbytes for values in batch[-1][0].values())
    return batch


def run_once(runner: Runner, feed: Arrays, facts: dict[str, Any]) -> Result | RunRefused:
    """Run a feed. After a session's profiled runs, `facts` holds its placement: a case is never
    stored without the evidence of where it ran."""
    try:
        result = runner.run(feed)
    except RunRefused as refusal:
        return refusal
    facts.update(runner.facts)
    return result
