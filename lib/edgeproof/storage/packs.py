"""The outputs of many small cases in one file, as a file for each would cost more than its run.

A pack is an .npz of two arrays of bytes: `values`, and in JSON the `entries` that point into it.
It appears whole or not at all, and one that is damaged holds no case.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import StepError
from edgeproof.storage.arrays import ArrayFile, Arrays, write_arrays
from edgeproof.storage.keys import content_key

Entry = dict[str, Any]
MOST_BYTES_OF_A_CASE = 1 << 15
_MOST_BYTES, _MOST_SECONDS = 2 << 20, 2.0  # that wait to be written


class Packs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._waiting: list[Entry] = []
        self._values, self._waiting_since = bytearray(), 0.0
        self._values_of: Callable[[str], bytes] = lru_cache(2)(self._read_values)

    @cached_property
    def _entries(self) -> dict[tuple[str, str, bool], Entry]:
        found: dict[tuple[str, str, bool], Entry] = {}
        for path in sorted(self._folder.glob("[!.]*.npz")):
            with suppress(StepError, OSError, LookupError, TypeError, ValueError):
                self._values_of(path.name)  # so that its checksum is tested
                with ArrayFile(path) as pack:
                    entries = json.loads(pack["entries"].tobytes())
                found |= {_key_of(entry): entry | {"pack": path.name} for entry in entries}
        return found

    def entry(self, case: str, input_key: str, control: bool) -> Entry | None:
        return self._entries.get((case, input_key, control))

    def outputs(self, entry: Entry) -> Arrays:
        values = self._values_of(entry["pack"]) if entry["pack"] else self._values
        return {
            name: np.ndarray(shape, dtype, values, start).copy()
            for name, (dtype, shape, start) in entry["outputs"].items()
        }

    def add(self, entry: Entry, outputs: Arrays) -> None:
        """It can be read at once, and is on the disk within seconds, or after `write`."""
        if not self._waiting:
            self._waiting_since = time.monotonic()
        places = {}
        for name, values in outputs.items():
            places[name] = values.dtype.str, values.shape, len(self._values)
            self._values += values.tobytes()
        self._waiting.append(entry := entry | {"outputs": places, "pack": ""})
        self._entries[_key_of(entry)] = entry
        is_due = time.monotonic() - self._waiting_since > _MOST_SECONDS
        if is_due or len(self._values) > _MOST_BYTES:
            self.write()

    def write(self) -> None:
        if not self._waiting:
            return
        parts = {"entries": json.dumps(self._waiting).encode(), "values": bytes(self._values)}
        path = self._folder / f"{content_key(**parts)[:20]}.npz"
        write_arrays(path, ((name, np.frombuffer(x, np.uint8)) for name, x in parts.items()))
        for entry in self._waiting:
            entry["pack"] = path.name
        self._waiting, self._values = [], bytearray()

    def _read_values(self, name: str) -> bytes:
        with ArrayFile(self._folder / name) as pack:
            return pack["values"].tobytes()


def _key_of(entry: Entry) -> tuple[str, str, bool]:
    return entry["id"], entry["input_key"], entry["control"]
