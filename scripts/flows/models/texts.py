"""Users' own texts, from JSONL, a JSON list, CSV or TSV, or one text a line."""

import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from edgeproof.storage.files import existing_file
from edgeproof.storage.store import refuse_repeated_ids

MAX_BYTES = 256 << 20
TEXT_KEYS = ("text", "sentence", "prompt", "content")
_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 20


@dataclass(frozen=True)
class Text:
    id: str
    text: str


def read_texts(path: Path) -> list[Text]:
    """Empty rows are passed over. A text with no id is named by its place among the texts."""
    if existing_file(path).stat().st_size > MAX_BYTES:
        raise StepError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Give a sample of it.")
    try:
        content = path.read_text(encoding="utf-8-sig")
        if "\0" in content:
            raise UnicodeError
    except UnicodeError:
        raise StepError(f"{path} is not UTF-8 text. Save it as UTF-8 (or CSV UTF-8).") from None
    readers = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _table, ".tsv": _table}
    found = readers.get(path.suffix.lower(), _lines)(content, path)
    kept = [(name, text) for name, text in found if text.strip()]
    if not kept:
        raise StepError(f"{path} holds no text. Give at least one record.")
    texts = [Text(name or f"r{place:04d}", text) for place, (name, text) in enumerate(kept, 1)]
    refuse_repeated_ids((text.id for text in texts), path)
    return texts


def _lines(content: str, path: Path) -> Iterator[tuple[str, str]]:
    if content.lstrip().startswith('{"') and content.rstrip().endswith("}"):
        raise StepError(
            f"{path} looks like JSON Lines. Name it .jsonl, so that it is read as such."
        )
    # Not splitlines(): a text may hold U+2028.
    return (("", line.strip()) for line in content.split("\n"))


def _json(content: str, path: Path) -> Iterator[tuple[str, str]]:
    if content.lstrip().startswith("["):
        for place, record in enumerate(strict_json.parse(content, path), 1):
            yield _record(record, f"{path}, item {place}")
        return
    for number, line in enumerate(content.split("\n"), 1):
        if line.strip():
            where = f"{path}, line {number}"
            yield _record(strict_json.parse(line, where), where)


def _record(record: Any, where: str) -> tuple[str, str]:
    record = {"text": record} if isinstance(record, str) else record
    fields = {k.strip().lower(): v for k, v in record.items()} if isinstance(record, dict) else {}
    text = next((fields[key] for key in TEXT_KEYS if key in fields), None)
    name = fields.get("id")
    if not isinstance(text, str):
        raise StepError(f"{where} has no text. Put a string under one of: {', '.join(TEXT_KEYS)}.")
    if isinstance(name, dict | list):
        raise StepError(f"{where}: the id must be a string or a number. Mend it, or leave it out.")
    if any("\ud800" <= character <= "\udfff" for character in f"{name}{text}"):
        raise StepError(f"{where} holds half of a surrogate pair. Mend or remove that character.")
    return "" if name is None else str(name).strip(), text


def _table(content: str, path: Path) -> Iterator[tuple[str, str]]:
    csv.field_size_limit(MAX_BYTES)
    lines = io.StringIO(content)
    above, separator, header = _find_header(lines, path)
    column = next(header.index(key) for key in TEXT_KEYS if key in header)
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise csv.Error(f"{len(row)} cells under {len(header)} headings")
            cells += [""] * (len(header) - len(cells))
            if [cell.lower() for cell in cells] == header:  # two files were joined
                continue
            if any(cells) and not cells[column]:
                raise csv.Error(f"the {header[column]} cell is empty")
            yield cells[header.index("id")] if "id" in header else "", cells[column]
    except csv.Error as error:
        raise StepError(
            f"{path}, line {above + rows.line_num}: {error}. Mend or remove that row; a text that "
            f"holds {separator!r} or a quote goes in double quotes."
        ) from None


def _find_header(lines: io.StringIO, path: Path) -> tuple[int, str, list[str]]:
    """The first line that names a text column, under whichever separator shows that name."""
    separators = "\t" + _SEPARATORS if path.suffix.lower() == ".tsv" else _SEPARATORS
    for number in range(1, _LINES_ABOVE_HEADER + 1):
        line = lines.readline()
        for separator in separators:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            header = [cell.strip().lower() for cell in cells]
            if twice := [key for key in (*TEXT_KEYS, "id") if header.count(key) > 1]:
                raise StepError(f"{path}, line {number}: two columns are {twice[0]!r}. Rename one.")
            if set(header) & set(TEXT_KEYS):
                return number, separator, header
    raise StepError(f"{path} has no header with a text column. Name one {' or '.join(TEXT_KEYS)}.")
