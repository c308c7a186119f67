"""Azure's LLM inference traces: a CSV of clock times and lengths."""

import csv
import io
import re
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from pathlib import Path

from edgeproof.errors import StepError
from flows.frontier.rows import Row, read_lines

COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_NAMES = [column.lower() for column in COLUMNS]
_LINES_ABOVE_HEADER = 20
# Python 3.10's fromisoformat takes neither seven fraction digits nor Z.
_TIME = re.compile(
    r"(\d{4}[-/]\d\d[-/]\d\d[ T]\d\d:\d\d:\d\d)(?:[.,](\d{1,9}))? ?(?:Z|UTC|([+-]\d\d:\d\d))?", re.A
)
_COUNT = re.compile(r"(-?\d{1,9})(\.0)?", re.A)


def lines_of(path: Path) -> Iterator[str]:
    """A spreadsheet may end lines with CR alone."""
    return (part for line in read_lines(path) for part in io.StringIO(line, newline=""))


def find_header(lines: Iterator[str]) -> tuple[int, str, list[str]] | None:
    """The header's line number, separator and names; `lines` goes on below it."""
    for number, line in enumerate(islice(lines, _LINES_ABOVE_HEADER), 1):
        if not line.lstrip().startswith("{"):  # a prompt may quote the header
            for separator in ",;\t|":
                names = [cell.strip().strip('"').lower() for cell in line.split(separator)]
                if set(_NAMES) <= set(names):
                    return number, separator, names
    return None


def read(path: Path) -> Iterator[Row]:
    earliest = min((time for _, time, _, _ in _records(path)), default=0)
    for index, (where, time, context, generated) in enumerate(_records(path)):
        seconds = (time - earliest) / 10**9
        fields = {"timestamp": seconds, "input_length": context, "output_length": generated}
        yield Row(fields, index, where)


def _records(path: Path) -> Iterator[tuple[str, int, int, int]]:
    lines = lines_of(path)
    if not (found := find_header(lines)):
        raise StepError(f"{path.name} has no header {','.join(COLUMNS)}. Add it as the first line.")
    above, separator, header = found
    if any(header.count(name) > 1 for name in _NAMES):
        raise StepError(f"{path.name}, line {above}: a column is repeated. Remove one of the two.")
    places = [header.index(name) for name in _NAMES]
    table = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for record in table:
            cells = [cell.strip() for cell in record]
            if any(cells[len(header) :]):
                raise csv.Error("there are more cells than headings")
            cells += [""] * (len(header) - len(cells))
            time, context, generated = (cells[place] for place in places)
            if any(cells) and time.lower() != _NAMES[0]:  # joined files repeat the header
                yield (
                    f"{path.name}, line {above + table.line_num}",
                    _nanoseconds(time),
                    _count(context, COLUMNS[1]),
                    _count(generated, COLUMNS[2]),
                )
    except csv.Error as error:
        raise StepError(
            f"{path.name}, line {above + table.line_num}: {error}. Mend or remove that row."
        ) from None


def _nanoseconds(text: str) -> int:
    try:
        if not (match := _TIME.fullmatch(text)):
            raise ValueError
        second = datetime.fromisoformat(match[1].replace("/", "-") + (match[3] or "+00:00"))
    except ValueError:
        raise csv.Error("'TIMESTAMP' must be a time like 2023-11-16 18:15:46.6805900") from None
    return int(second.timestamp()) * 10**9 + int((match[2] or "").ljust(9, "0"))


def _count(text: str, column: str) -> int:
    if not (match := _COUNT.fullmatch(text)):
        raise csv.Error(f"{column!r} must be a whole number, in plain digits")
    return int(match[1])
