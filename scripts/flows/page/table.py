"""The verdicts by model, precision and host."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from edgeproof.graphs.precision import PRECISIONS
from flows.page.run import STATES, Run

WORDS = {**{state: state for state in STATES}, "located": "fault located"}
_PRECISIONS = (*PRECISIONS, "a16w8")


@dataclass(frozen=True)
class Cell:
    runs: list[Run]

    @property
    def state(self) -> str:
        """That of its worst run: one pass beside a failure is no pass."""
        return min((run.state for run in self.runs), key=STATES.index, default="done")


@dataclass(frozen=True)
class Table:
    hosts: list[str]
    rows: dict[tuple[str, str], list[Cell]]  # by model and precision, a cell for each host
    tally: str

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Table":
        current = [run for run in runs if not (run.superseded or run.was_refused)]
        shown = [run for run in current if run.counts]
        places: dict[tuple[str, str, str], list[Run]] = defaultdict(list)
        for run in shown:
            places[run.model, run.precision, run.host].append(run)
        subjects = _subjects(current, shown)
        hosts = sorted({run.host for run in current} or {"local"}, key=lambda h: (h != "local", h))
        rows = {
            (model, precision): [Cell(places[model, precision, host]) for host in hosts]
            for model, precision in sorted(subjects, key=_place)
        }
        counts = Counter(run.state for run in shown)
        tally = ", ".join(f"{counts[s]} {WORDS[s]}" for s in STATES if counts[s])
        return cls(hosts, rows, tally or "no graph has been checked")


def _subjects(current: Sequence[Run], shown: Sequence[Run]) -> set[tuple[str, str]]:
    """A model that was only exported so far gets a row too, which says "not checked"."""
    checked_models = {run.model for run in shown}
    checked_files = {file.sha256 for run in shown for file in run.files}
    only_exported = [
        run
        for run in current
        if run.model not in checked_models
        and checked_files.isdisjoint(file.sha256 for file in run.files)
    ]
    return {(run.model, run.precision) for run in (*shown, *only_exported)}


def _place(subject: tuple[str, str]) -> tuple[str, int, str]:
    model, precision = subject
    return model.lower(), (*_PRECISIONS, precision).index(precision), precision
