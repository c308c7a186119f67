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
from edgeproof.storage.tables import Header

MAX_BYTES = 256 << 20
TEXT_KEYS = ("text", "sentence", "prompt", "content")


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
        raise StepError(f"{where}: the id must be a string or a number. Fix it, or leave it out.")
    if any("\ud800" <= character <= "\udfff" for character in f"{name}{text}"):
        raise StepError(f"{where} holds half of a surrogate pair. Fix or remove that character.")
    return "" if name is None else str(name).strip(), text


def _table(content: str, path: Path) -> Iterator[tuple[str, str]]:
    csv.field_size_limit(MAX_BYTES)
    lines = io.StringIO(content)
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    if not (header := Header.find(lines, set(TEXT_KEYS).intersection, separators)):
        raise StepError(
            f"{path} has no header with a text column. Name one {' or '.join(TEXT_KEYS)}."
        )
    column = next(key for key in TEXT_KEYS if key in header.names)
    for where, cells in header.rows(lines, path, (*TEXT_KEYS, "id")):
        if not cells[column]:
            raise StepError(f"{where}: the {column} cell is empty. Fix or remove that row.")
        yield cells.get("id", ""), cells[column]
