"""Which of a band's requests a cell serves, and the hashes that prove it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flows.frontier.rows import read_rows, utf8

MAX_INPUT_LENGTH = 8192
POOL_SIZE = 512
COMPANION_TP = 4
TIME_SCALE = 0.1
HASH_KEYS = ("request_id_order_sha256", "arrival_order_sha256", "input_length_order_sha256")


@dataclass(frozen=True, slots=True)
class Request:
    """A row without its prompt."""

    timestamp: float
    row_index: int
    sampling_u: float
    input_length: int
    output_length: int
    identifier: str
    session: str

    @property
    def arrival(self) -> str:
        return f"{self.timestamp * TIME_SCALE:.12f}"  # dividing by 10 gives other digits


@dataclass(frozen=True)
class Band:
    rows: int
    retained: list[Request]

    @classmethod
    def read(cls, path: Path) -> "Band":
        rows, retained = 0, []
        for row in read_rows(path):
            rows += 1
            if 0 <= (length := row.count("input_length")) <= MAX_INPUT_LENGTH:
                request = Request(
                    row.timestamp(),
                    row.index,
                    row.sampling_u(),
                    length,
                    row.count("output_length"),
                    row.identifier(),
                    row.session(),
                )
                retained.append(request)
        return cls(rows, sorted(retained, key=lambda r: (r.timestamp, r.row_index)))

    def pool(self, tp: int, size: int) -> list[Request]:
        count = len(self.retained)
        if tp == COMPANION_TP or count < size:
            return self.retained
        return [self.retained[i * count // size] for i in range(size)]

    def select(self, tp: int, pool_size: int, anchor: float) -> list[Request]:
        return [request for request in self.pool(tp, pool_size) if request.sampling_u <= anchor]


def evidence(selected: Sequence[Request]) -> dict[str, Any]:
    """What a pilot manifest records of a selection: the count, then the three order hashes."""
    columns = (
        [request.identifier for request in selected],
        [request.arrival for request in selected],
        [str(request.input_length) for request in selected],
    )
    hashes = [hashlib.sha256(utf8("\n".join(column))).hexdigest() for column in columns]
    return {"selected_count": len(selected), **dict(zip(HASH_KEYS, hashes, strict=True))}
