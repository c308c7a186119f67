"""Run the missing records, several at once where a probe shows that the graph allows this."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import cycle

import numpy as np

from edgeproof.compare import metrics
from edgeproof.console import say
from edgeproof.running.loop import CheckLoop
from edgeproof.running.workers import Run
from edgeproof.running.workload import Workload
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.keys import content_key
from edgeproof.storage.store import CaseKey, Store
from flows.row.cases import RecordCases
from flows.row.records import Record
from flows.row.subject import Subject

MAX_RECORDS_IN_RUN = 64
PROBE_AGREEMENT_DB = 90.0  # the graph against itself, so the same at every precision


class PrefillWork(Workload):
    """Further runs, such as those of nudged copies, are packed if the stored ones were."""

    corrupts_outputs = False  # the perturbed records do that
    inputs_reach_every_sum = True

    def __init__(self, subject: Subject, cases: RecordCases, store: Store) -> None:
        super().__init__(subject.graph, cases)
        self._subject, self._records, self._store = subject, cases.records, store
        self.keys = {case: subject.key(cases.records[case]) for case in self.cases}

    @cached_property
    def _packs(self) -> bool:
        return any(e and e["rows_in_run"] > 1 for e in map(self._store.entry, self.keys.values()))

    def size(self, case: str) -> int:
        return len(self._records[case].ids)

    def runs(self, cases: Sequence[str]) -> list[Run]:
        records = [self._records[case] for case in cases]
        packs = len(records) > 1 and self._packs
        groups = _packed(records, self._subject.shape.length) if packs else [[r] for r in records]
        return [_run(self._subject, group) for group in groups]

    def wrong_runs(self) -> Iterator[tuple[str, str, Run]]:
        record, run = self._subject.control()
        yield run.keys[0].id, record.id, run


def run_records(loop: CheckLoop, subject: Subject, pack: bool) -> None:
    records, length = subject.records.fitting, subject.shape.length
    short = sorted((r for r in records if len(r.ids) <= length // 2), key=lambda r: len(r.ids))
    # The shortest, a middling and a long one always run as they are deployed: alone, and padded.
    unpacked = {r.id: r for r in (short[(len(short) - 1) * n // 2] for n in range(3) if short)}

    def is_done(record: Record) -> bool:
        entry = loop.store.entry(subject.key(record))
        alone = not pack or record.id in unpacked
        return entry is not None and not (alone and entry["rows_in_run"] > 1)

    missing = [record for record in records if not is_done(record)]
    first = [[record] for record in missing if record.id in unpacked]
    rest = [record for record in missing if record.id not in unpacked]
    groups = [[record] for record in rest]
    # The probe costs a run, so packing must save more than one.
    if pack and len(packed := _packed(rest, length)) + 1 < len(groups):
        loop.run([_run(subject, group) for group in first], "single records")
        first = []
        if _allows_packing(loop, subject, list(unpacked.values())):
            groups = packed
    _, control = subject.control()
    controls = [control] if loop.missing(control.keys) else []
    loop.run([*(_run(subject, group) for group in first + groups), *controls])


def _packed(records: Sequence[Record], length: int) -> list[list[Record]]:
    """Fill each run with the longest records that still fit."""
    by_size: dict[int, list[Record]] = {}
    for record in records:
        by_size.setdefault(len(record.ids), []).append(record)
    groups = []
    while by_size:
        group: list[Record] = []
        room = length
        for size in sorted(by_size, reverse=True):
            while size in by_size and size <= room and len(group) < MAX_RECORDS_IN_RUN:
                group.append(by_size[size].pop(0))
                room -= size
                if not by_size[size]:
                    del by_size[size]
        groups.append(group)
    return groups


def _pieces(hidden: np.ndarray, records: Sequence[Record]) -> list[np.ndarray]:
    return np.split(hidden[0], np.cumsum([len(record.ids) for record in records]))[:-1]


def _feed(subject: Subject, records: Sequence[Record]) -> Arrays:
    return subject.io.feed(subject.shape, [record.ids for record in records])


def _run(subject: Subject, records: Sequence[Record]) -> Run:
    return Run(
        [subject.key(record) for record in records],
        lambda: _feed(subject, records),
        lambda outputs: [{"hidden": piece} for piece in _pieces(outputs["hidden"], records)],
        lambda outputs: {"nonfinite_all": int((~np.isfinite(outputs["hidden"])).sum())},
    )


def _allows_packing(loop: CheckLoop, subject: Subject, unpacked: list[Record]) -> bool:
    """Do records that share a run give what they gave alone? The signature does not tell."""
    if not unpacked or loop.missing([subject.key(record) for record in unpacked]):
        return False
    shared: list[Record] = []
    room = subject.shape.length
    for record in cycle(unpacked[::-1]):
        if len(record.ids) > room or len(shared) == MAX_RECORDS_IN_RUN:
            break
        shared.append(record)
        room -= len(record.ids)
    key = content_key(rows=[subject.key(record).input_key for record in shared])
    probe = CaseKey("packing_probe", key, control=True)
    runs = [Run([missing], lambda: _feed(subject, shared)) for missing in loop.missing([probe])]
    loop.run(runs, "packing probe")
    if (together := loop.store.read(probe)) is None:
        return False
    for record, piece in zip(shared, _pieces(together["hidden"], shared), strict=True):
        alone = loop.store.read(subject.key(record))
        if not alone or not metrics.row_snr_db(alone["hidden"], piece).min() >= PROBE_AGREEMENT_DB:
            say("records change when they share a run of this graph, so each runs alone")
            return False
    return True
