"""Finished cases on disk, under the key of the graph, the runtime and its options.

    <key>/store.json        what the key stands for
    <key>/rows/<id>.npy     a case's first output; further ones are <id>@1.npy and so on
    <key>/controls/...      the same for runs that are wrong on purpose
    <key>/entries/...       per case: its input's key, its outputs' hashes, its session and times
    <key>/packs/*.npz       in place of those three, many small cases in each file
    <key>/sessions/<n>.json per load of the graph: placement, time and memory

An entry is written last, so it commits the case. Nothing here is a verdict.
"""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import Arrays, SmallArrays, read_npy
from edgeproof.storage.files import atomic_file, sha256_file
from edgeproof.storage.packs import MOST_BYTES_OF_A_CASE, Packs

_UNSAFE = re.compile(
    r'[\x00-\x1f<>:"/\\|?*%@]|^\.|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$))', re.I
)
_UNUSABLE = (StepError, OSError, LookupError, TypeError, AttributeError)


def file_stem(name: str) -> str:
    """A user's id as one file name that every system accepts; plain ids stay as they are."""
    stem = _UNSAFE.sub(lambda found: "%" + found[0].encode().hex(), name)
    raw = stem.encode(errors="backslashreplace")
    if len(raw) > 180:
        return f"{raw[:120].decode(errors='ignore')}%{hashlib.sha256(raw).hexdigest()[:32]}"
    return raw.decode()


def refuse_repeated_ids(ids: Iterable[str], source: object) -> None:
    """Ids name files, and macOS and Windows take `A` and `a` for one name."""
    seen: set[str] = set()
    for name in ids:
        folded = unicodedata.normalize("NFC", name).casefold()
        if folded in seen:
            raise StepError(
                f"{source}: the id {name!r} occurs twice (letter case aside). Give each its own id."
            )
        seen.add(folded)


@dataclass(frozen=True)
class CaseKey:
    """One result to be had. It counts as stored only if it came from inputs with this key."""

    id: str
    input_key: str
    control: bool = False


Commit = Callable[[CaseKey, Arrays, dict[str, Any]], None]  # with its outputs, and its facts


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.outputs_folder, self._entries_folder = folder / "rows", folder / "entries"
        self._small, self._packs = SmallArrays(), Packs(folder / "packs")
        self._sessions: dict[int, dict[str, Any]] = {}

    @classmethod
    def under(cls, root: Path, key: str) -> "Store":
        return cls(root / "cache" / "rows" / key[:20])

    def header(self) -> dict[str, Any]:
        return strict_json.read_cached(
            self.folder / "store.json", "graph_sha256", "identity", "options"
        )

    def write_header(self, header: dict[str, Any]) -> None:
        strict_json.write_cached(self.folder / "store.json", header)

    def entry(self, key: CaseKey) -> dict[str, Any] | None:
        """What was stored with a case; None unless it is whole, and its session's evidence too."""
        with suppress(*_UNUSABLE):
            entry = self._packs.entry(key.id, key.input_key, key.control) or self._own_entry(key)
            if entry and "load_seconds" in self.session(entry["session"]):
                return entry
        return None

    def _own_entry(self, key: CaseKey) -> dict[str, Any] | None:
        if not self._entries_folder.is_dir():
            return None
        entry = strict_json.read_cached(self._entry_path(key), "seconds", "rows_in_run")
        hashes = [sha256_file(self._output_path(key, n)) for n in range(len(entry["outputs"]))]
        is_that_case = (entry["id"], entry["input_key"]) == (key.id, key.input_key)
        return entry if is_that_case and hashes == list(entry["outputs"].values()) else None

    def outputs(self, key: CaseKey, entry: dict[str, Any]) -> Arrays:
        if "pack" in entry:
            return self._packs.outputs(entry)

        def read(index: int) -> np.ndarray:
            return read_npy(self._output_path(key, index))

        hashes = enumerate(entry["outputs"].items())
        return {name: self._small.get(sha256, partial(read, n)) for n, (name, sha256) in hashes}

    def read(self, key: CaseKey) -> Arrays | None:
        entry = self.entry(key)
        return self.outputs(key, entry) if entry else None

    def commit(self, key: CaseKey, outputs: Arrays, facts: dict[str, Any]) -> None:
        hashes = {}
        for index, (name, array) in enumerate(outputs.items()):
            path = self._output_path(key, index)
            with atomic_file(path) as stream:
                np.save(stream, array, allow_pickle=False)
            hashes[name] = sha256_file(path)
        entry = {"id": key.id, "input_key": key.input_key, "outputs": hashes, **facts}
        strict_json.write_cached(self._entry_path(key), entry)

    @contextmanager
    def packing(self) -> Iterator[Commit]:
        """Gives a `commit` that puts small cases into packs. A kill loses seconds of work."""

        def commit(key: CaseKey, outputs: Arrays, facts: dict[str, Any]) -> None:
            if sum(values.nbytes for values in outputs.values()) > MOST_BYTES_OF_A_CASE:
                self.commit(key, outputs, facts)
            else:
                self._packs.add({**vars(key), **strict_json.plain(facts)}, outputs)

        try:
            yield commit
        finally:
            self._packs.write()

    def session_numbers(self) -> list[int]:
        names = [path.stem for path in (self.folder / "sessions").glob("[0-9]*.json")]
        return sorted(int(name) for name in names if name.isdecimal())

    def sessions(self) -> dict[int, dict[str, Any]]:
        """Those that can still be read; the cases of any other count as missing."""
        readable = {}
        for number in self.session_numbers():
            with suppress(*_UNUSABLE):
                readable[number] = self.session(number)
        return readable

    def session(self, number: int) -> dict[str, Any]:
        if number not in self._sessions:
            facts = strict_json.read_cached(path := self._session_path(number), "log", "started_at")
            if "memory_after_compile" in facts and not facts.keys() & {"placement", "provider"}:
                raise StepError(f"{path} does not say where its cases ran. Run the check again.")
            self._sessions[number] = facts
        return self._sessions[number]

    def write_session(self, number: int, facts: dict[str, Any]) -> None:
        strict_json.write_cached(self._session_path(number), facts)
        self._sessions[number] = strict_json.plain(facts)

    def _session_path(self, number: int) -> Path:
        return self.folder / "sessions" / f"{number:d}.json"

    def _entry_path(self, key: CaseKey) -> Path:
        return self._entries_folder / self._kind(key) / f"{file_stem(key.id)}.json"

    def _output_path(self, key: CaseKey, index: int) -> Path:
        suffix = f"@{index}" if index else ""
        return self.folder / self._kind(key) / f"{file_stem(key.id)}{suffix}.npy"

    @staticmethod
    def _kind(key: CaseKey) -> str:
        return "controls" if key.control else "rows"
