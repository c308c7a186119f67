"""Azure's LLM inference traces: a CSV of clock times and lengths."""

import io
import re
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from pathlib import Path

from edgeproof.errors import StepError
from flows.frontier.rows import Row, read_lines
from flows.inputs.tables import Header

COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_NAMES = [column.lower() for column in COLUMNS]
# fromisoformat would drop the seventh digit of a fraction, and takes no slashes.
_TIME = re.compile(
    r"(\d{4}[-/]\d\d[-/]\d\d[ T]\d\d:\d\d:\d\d)(?:[.,](\d{1,9}))? ?(?:Z|UTC|([+-]\d\d:\d\d))?", re.A
)
# Not 4.000, which may be four thousand.
_COUNT = re.compile(r"-?\d{1,9}([.,]00?|([.,]\d{1,15})?[eE]\+?0{0,2}\d)?", re.A)


def lines_of(path: Path) -> Iterator[str]:
    """A spreadsheet may end lines with CR alone."""
    return (part for line in read_lines(path) for part in io.StringIO(line, newline=""))


def find_header(lines: Iterator[str]) -> Header | None:
    return Header.find(lines, set(_NAMES).issubset)


def read(path: Path) -> Iterator[Row]:
    earliest = min((time for _, time, _, _ in _records(path)), default=0)
    for index, (where, time, context, generated) in enumerate(_records(path)):
        seconds = (time - earliest) / 10**9
        fields = {"timestamp": seconds, "input_length": context, "output_length": generated}
        yield Row(fields, index, where)


def _records(path: Path) -> Iterator[tuple[str, int, int, int]]:
    lines = lines_of(path)
    if not (header := find_header(lines)):
        raise StepError(f"{path.name} has no header {','.join(COLUMNS)}. Add it as the first line.")
    for where, cells in header.rows(lines, path.name, _NAMES):
        try:
            counts = [_count(cells[column.lower()], column) for column in COLUMNS[1:]]
            yield where, _nanoseconds(cells["timestamp"]), counts[0], counts[1]
        except ValueError as error:
            raise StepError(f"{where}: {error}. Fix or remove that row.") from None


def _nanoseconds(text: str) -> int:
    try:
        if not (match := _TIME.fullmatch(text)):
            raise ValueError
        second = datetime.fromisoformat(match[1].replace("/", "-") + (match[3] or "+00:00"))
    except ValueError:
        raise ValueError("'TIMESTAMP' must be a time like 2023-11-16 18:15:46.6805900") from None
    return int(second.timestamp()) * 10**9 + int((match[2] or "").ljust(9, "0"))


def _count(text: str, column: str) -> int:
    if not _COUNT.fullmatch(text) or (number := Decimal(text.replace(",", "."))) % 1:
        raise ValueError(f"{column!r} must be a whole number, with no thousands separator")
    return int(number)
