"""Pass a role's selected rows through the token gates, and keep only their block keys."""

from array import array
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.storage.files import atomic_file
from flows.frontier.blocks import KeyMaker, Keys
from flows.frontier.rows import Row, read_rows
from flows.frontier.tokens import ID_BYTES, Encoder

GATES = ("length", "hash_ids", "positive")
_ENTRY = np.dtype([("row", "i8"), ("blocks", "i8"), ("text", "?")])


@dataclass
class Gates:
    results: dict[str, dict[str, Any]] = field(
        default_factory=lambda: {g: {"status": "pass", "checked": 0, "failed": 0} for g in GATES}
    )
    first_failure: str = ""

    def judge(self, gate: str, held: bool, row: Row) -> bool:
        result = self.results[gate]
        result["checked"] += 1
        if not held:
            result.update(status="fail", failed=result["failed"] + 1)
            self.first_failure = self.first_failure or f"{row.where} fails the {gate} gate"
        return held


def reduce_rows(band: Path, selected: Container[int], encoder: Encoder, store: Path) -> Gates:
    """Write the keys of the selected rows to `store`, as they come. No prompt is held."""
    gates, maker, entries = Gates(), KeyMaker(), []
    with atomic_file(store) as stream:
        for row, ids in encoder.encode(read_rows(band, selected)):
            keys = _gated_keys(row, ids, gates, maker)
            entries.append((row.index, 0 if keys is None else len(keys), ids is not None))
            if keys is not None:
                stream.write(keys.tobytes())
    with atomic_file(index_of(store)) as stream:
        stream.write(np.array(entries, _ENTRY).tobytes())
    return gates


def index_of(store: Path) -> Path:
    return store.with_suffix(".index")


def _gated_keys(row: Row, ids: bytes | None, gates: Gates, maker: KeyMaker) -> Keys | None:
    """None where the row has lengths only, or fails a gate."""
    length, content = row.count("input_length"), row.content_field()
    positive = gates.judge("positive", min(length, row.count("output_length")) >= 1, row)
    if content == "prompt_token_ids":
        ids = array("I", row.token_ids()).tobytes()
    if ids is not None and gates.judge("length", len(ids) // ID_BYTES == length, row) and positive:
        return maker.of_tokens(ids)
    if content == "hash_ids":
        hashes, tokens = row.hash_ids(), row.hash_block_tokens()
        if gates.judge("hash_ids", len(hashes) == -(-length // tokens), row) and positive:
            return maker.of_hash_ids(hashes, tokens, length)
    return None


@dataclass(frozen=True)
class Prompts:
    """What `reduce_rows` kept, by row index. A row with lengths only has no keys."""

    keys: dict[int, Keys]
    with_text: set[int]

    @classmethod
    def read(cls, store: Path) -> "Prompts":
        entries = np.fromfile(index_of(store), _ENTRY)
        keys = np.split(np.fromfile(store, np.uint64), np.cumsum(entries["blocks"]))[:-1]
        by_row = dict(zip(entries["row"].tolist(), keys, strict=True))
        return cls(by_row, set(entries["row"][entries["text"]].tolist()))
