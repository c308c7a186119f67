"""Users' own texts, from JSONL, a JSON list, CSV or TSV, or one text a line."""

import csv
import io
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from edgeproof.console import say
from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from edgeproof.storage.files import existing_file
from edgeproof.storage.store import refuse_repeated_ids
from flows.inputs.tables import Header, cells_of, folded

MAX_BYTES = 256 << 20
TEXT_KEYS = ("text", "sentence", "prompt", "content")
CHAT_KEYS = ("messages", "conversations", "conversation", "turns")
PAIR_KEYS = (
    ("text", "textpair"), ("query", "passage"), ("query", "document"), ("query", "text"),
    ("question", "context"), ("premise", "hypothesis"), ("sentence1", "sentence2"),
)  # fmt: skip
LABEL_KEYS = ("label", "labels", "class", "target", "nertags", "tags", "score")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}

Messages = list[dict[str, str]]
_BY_SUFFIX = {".csv": ",;\t|", ".tsv": "\t,;|", ".json": "", ".jsonl": "", ".ndjson": ""}
_JSON = re.compile(r'[\[{][\s\[{]*".*[\]}]', re.DOTALL)
_CELL = '(?:"[^"]*(?:""[^"]*)*"|[^"\n]*)'
_NAME_IT = "TEXT_COLUMN="
_FENCED = re.compile(r"(\s*)```\w*[ \t]*\n(.*\n)```\s*", re.DOTALL)
_TOTAL = re.compile(r"(grand |sub)?(total|sum)s?:?", re.IGNORECASE)
_USUAL_HEADINGS = {"id", "label", "labels", "class", "target", "score", "index"}


@dataclass(frozen=True)
class Text:
    id: str
    text: str
    messages: Messages | None = None  # of a chat, whose text is then its contents
    second: str | None = None  # of a pair
    label: Any = None  # as it is stored
    unread: tuple[str, ...] = field(default=(), compare=False)  # its record's other headings


@dataclass(frozen=True)
class _Wanted:
    """The folded names under which a record's text, or its two texts, may stand."""

    keys: Sequence[str]
    pairs: Sequence[tuple[str, str]]

    def among(self, names: Container[str]) -> tuple[str, ...]:
        pair = next((keys for keys in self.pairs if keys[0] in names and keys[1] in names), ())
        return pair or tuple(key for key in self.keys if key in names)[:1]


def read_texts(
    path: Path, chats: bool = False, pairs: bool = False, column: str | None = None
) -> list[Text]:
    """Empty rows are passed over. A text with no id is named by its place among the texts."""
    if existing_file(path).stat().st_size > MAX_BYTES:
        raise StepError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Give a sample of it.")
    try:
        content = path.read_text(encoding="utf-8-sig")
        if "\0" in content:
            raise UnicodeError
    except UnicodeError:
        raise StepError(f"{path} is not UTF-8 text. Save it as UTF-8 (or CSV UTF-8).") from None
    if fenced := _FENCED.fullmatch(content):  # as copied from a chat; its lines keep their numbers
        content = "\n" * (fenced[1].count("\n") + 1) + fenced[2]
    wanted = _Wanted([folded(column)], ()) if column else _Wanted(TEXT_KEYS, PAIR_KEYS * pairs)
    separators = _BY_SUFFIX.get(path.suffix.lower())
    if separators is None and not _JSON.fullmatch(content.strip()):
        separators = _separators_if_a_table(content, wanted) or (
            _BY_SUFFIX[".tsv"] if column else None
        )
        kept = list(_table(content, path, wanted, separators) if separators else _lines(content))
    else:
        kept = list(
            _table(content, path, wanted, separators)
            if separators
            else _json(content, path, wanted)
        )
    if not kept:
        raise StepError(f"{path} holds no text. Give at least one record.")
    if not chats and any(text.messages for text in kept):
        raise StepError(f"{path} holds chats, which only decode-check takes. Give texts.")
    texts = [replace(text, id=text.id or f"r{place:04d}") for place, text in enumerate(kept, 1)]
    refuse_repeated_ids((text.id for text in texts), path)
    return texts


def _lines(content: str) -> Iterator[Text]:
    # Not splitlines(): a text may hold U+2028.
    return (Text("", line.strip()) for line in content.split("\n") if line.strip())


def _separators_if_a_table(content: str, wanted: _Wanted) -> str | None:
    """Excel names a table .txt. But a line of prose may well start with "Text, "."""
    lines = [line for line in islice(io.StringIO(content), 200) if line.strip()]
    if header := Header.find(iter(lines), wanted.among, _BY_SUFFIX[".tsv"]):
        widths = [len(cells_of(line, header.separator)) for line in lines[header.line :]]
        if len(header.names) == 1:
            return "\t" if header.line == 1 else None
        # Prose has a space after its commas, and a program that writes a table does not.
        spaced = f"{header.separator} " in lines[header.line - 1]
        if spaced and wanted.keys is TEXT_KEYS and _USUAL_HEADINGS.isdisjoint(header.names):
            return "\t" if header.separator == "\t" else None
        if header.separator == "\t" or 2 * widths.count(len(header.names)) > len(widths):
            return header.separator
    return "\t" if len(lines) > 1 and all("\t" in line.strip() for line in lines) else None


def _json(content: str, path: Path, wanted: _Wanted) -> Iterator[Text]:
    if content.lstrip().startswith("[") and not re.match(r"\s*\[.*\]\s*\n\s*\[", content):
        records = strict_json.parse(content, path, allow_nan=True)
        one_chat = all(isinstance(record, dict) and "role" in record for record in records)
        for place, record in enumerate([records] if one_chat and records else records, 1):
            yield _record(record, f"{path}, item {place}", wanted)
        return
    for number, line in enumerate(content.split("\n"), 1):
        if line.strip():
            where = f"{path}, line {number}"
            yield _record(strict_json.parse(line, where, allow_nan=True), where, wanted)


def _record(record: Any, where: str, wanted: _Wanted) -> Text:
    fields = _named_fields(record, wanted)
    keys = wanted.among(fields)
    _refuse_repeated_keys(record, (*keys, *LABEL_KEYS), where)
    text = fields[keys[0]] if keys else None
    second = fields[keys[1]] if keys[1:] else ""
    if (messages := _chat(fields, where, wanted)) is not None:
        text = "\n".join(message["content"] for message in messages)
    if not (isinstance(text, str) and isinstance(second, str)):
        raise StepError(
            f"{where} has no text under {' or '.join(wanted.keys)} (its keys: "
            f"{_listed(fields)}). Put a string there, or name its key with {_NAME_IT}."
        )
    if not text.strip() or (keys[1:] and not second.strip()):
        raise StepError(f"{where}: the text is empty. Fix or remove that record.")
    name = _id(fields, where)
    if any("\ud800" <= character <= "\udfff" for character in f"{name}{text}{second}"):
        raise StepError(f"{where} holds half of a surrogate pair. Fix or remove that character.")
    return Text(name, text, messages, second or None, _label(fields, keys), _unread(fields, keys))


def _named_fields(record: Any, wanted: _Wanted) -> dict[str, Any]:
    """A bare list is a pair of texts, or else a chat."""
    if isinstance(record, list):
        if wanted.pairs and list(map(type, record)) == [str, str]:
            return _fields(dict(zip(wanted.pairs[0], record, strict=True)))
        return _fields({"messages": record})
    fields = _fields(record)
    words = fields.get("tokens", fields.get("words"))  # as tagged sentences are stored
    if isinstance(words, list) and set(map(type, words)) == {str} and not wanted.among(fields):
        return {**fields, "text": " ".join(words)}
    return fields


def _chat(fields: dict[str, Any], where: str, wanted: _Wanted) -> list[dict[str, str]] | None:
    for key in (*CHAT_KEYS, "prompt") if wanted.keys is TEXT_KEYS else wanted.keys:
        if isinstance(turns := fields.get(key), list):
            # MT-Bench's turns are all the user's, and only the first can be asked with no answer.
            return [_message(turn, where) for turn in (turns[:1] if key == "turns" else turns)]
    return None


def _id(fields: dict[str, Any], where: str) -> str:
    name = fields.get("id")
    if isinstance(name, dict | list):
        raise StepError(f"{where}: the id must be a string or a number. Fix it, or leave it out.")
    is_missing = name is None or name != name  # pandas writes NaN for a missing one
    return "" if is_missing else str(name).strip()


def _label(fields: dict[str, Any], of_the_text: Container[str]) -> Any:
    key = next((key for key in LABEL_KEYS if key in fields and key not in of_the_text), None)
    label = fields.get(key or "")
    return None if label != label else label  # NaN, as pandas writes a missing one


def _unread(fields: Iterable[str], of_the_text: Sequence[str]) -> tuple[str, ...]:
    known = ("", "id", "index", "tokens", "words", *of_the_text, *LABEL_KEYS)
    return tuple(name[:40] for name in fields if name not in known)[:12]


def _refuse_repeated_keys(record: Any, used: Iterable[str], where: str) -> None:
    keys = list(map(folded, record)) if isinstance(record, dict) else []
    if twice := [key for key in used if keys.count(key) > 1]:
        raise StepError(f"{where}: two keys are {twice[0]!r}, letter case aside. Rename one.")


def _fields(record: Any) -> dict[str, Any]:
    record = {"text": record} if isinstance(record, str) else record
    return {folded(k): v for k, v in record.items()} if isinstance(record, dict) else {}


def _message(turn: Any, where: str) -> dict[str, str]:
    """As OpenAI's API or ShareGPT holds it."""
    fields = _fields(turn)
    role = "user" if isinstance(turn, str) else fields.get("role", fields.get("from"))
    content = next((fields[key] for key in ("content", "value", "text") if key in fields), None)
    if isinstance(content, list):
        parts = [_fields(part).get("text") for part in content]
        content = "".join(map(str, parts)) if all(isinstance(p, str) for p in parts) else None
    if not (isinstance(role, str) and isinstance(content, str)):
        raise StepError(f"{where}: each message needs a role, and text as its content. Fix it.")
    return {"role": _ROLES.get(role := role.strip().lower(), role), "content": content}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(name[:40] for name in islice(filter(None, names), 12)) or "none"


def _table(content: str, path: Path, wanted: _Wanted, separators: str) -> Iterator[Text]:
    csv.field_size_limit(MAX_BYTES)
    lines = io.StringIO(content)
    header = Header.find(lines, wanted.among, separators)
    top = list(islice(io.StringIO(content), header.line if header else 20))
    if not header or (wanted.keys is TEXT_KEYS and _is_a_data_row(header, top[:-1], wanted)):
        rows = [list(filter(None, cells_of(line, s))) for line in top for s in separators]
        first = next((row for row in rows if row[1:]), next(filter(None, rows), []))
        raise StepError(
            f"{path} has no header with a column named {' or '.join(wanted.keys)} (its headings: "
            f"{_listed(first)}). Name the column of the texts with {_NAME_IT}, or add a header."
        )
    columns, body = wanted.among(header.names), lines.read()
    quoted = header.separator != "\t" or not _has_bare_quotes(body, len(header.names))
    records = list(header.rows(io.StringIO(body), path, (*columns, "id", *LABEL_KEYS), quoted))
    if len(records) > 1 and _is_a_total(records[-1][1]):
        say(f"note: {records.pop()[0]} is a total, and is not read as a text")
    for where, cells in records:
        if empty := [column for column in columns if not cells[column]]:
            raise StepError(f"{where}: the {empty[0]} cell is empty. Fix or remove that row.")
        second = cells[columns[1]] if columns[1:] else None
        label, unread = _label(cells, columns), _unread(cells, columns)
        yield Text(cells.get("id", ""), cells[columns[0]], None, second, label, unread)


def _is_a_total(cells: dict[str, str]) -> bool:
    """A spreadsheet's last row: that word, and beside it only numbers."""
    words = [cell for cell in cells.values() if re.search(r"[^\W\d]", cell)]
    return len(words) == 1 and bool(_TOTAL.fullmatch(words[0]))


def _is_a_data_row(header: Header, above: list[str], wanted: _Wanted) -> bool:
    """Whether it only happens to hold the word "text": a title above a header is no table."""
    if "id" in header.names or len(wanted.among(header.names)) > 1:
        return False
    rows = [cells_of(line, header.separator) for line in above]
    filled = [sum(map(bool, row)) for row in rows]
    if len(header.names) == 1:
        return len(rows) > 1 and filled[-1] > 0
    wide = (len(row) >= len(header.names) for row in rows)
    return any(count > 1 and is_wide for count, is_wide in zip(filled, wide, strict=True))


def _has_bare_quotes(body: str, columns: int) -> bool:
    """Spreadsheets put a cell that has a quote into quotes. Most other TSV files do not."""
    if columns == 1:
        return not re.fullmatch(rf"(?:{_CELL}\n)*", body + "\n")
    rows = [line.split("\t") for line in body.split("\n") if line.strip()]
    bare = any(not re.fullmatch(_CELL, cell.strip()) for row in rows for cell in row if '"' in cell)
    return bare and all(len(row) == columns for row in rows)
