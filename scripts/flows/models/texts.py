"""Users' own texts, from JSONL, a JSON list, CSV or TSV, or one text a line."""

import csv
import io
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from edgeproof.storage.files import existing_file
from edgeproof.storage.store import refuse_repeated_ids
from edgeproof.storage.tables import Header

MAX_BYTES = 256 << 20
TEXT_KEYS = ("text", "sentence", "prompt", "content")
CHAT_KEYS = ("messages", "conversations", "conversation", "turns")
PAIR_KEYS = (
    ("text", "text_pair"), ("query", "passage"), ("query", "document"), ("query", "text"),
    ("question", "context"), ("premise", "hypothesis"), ("sentence1", "sentence2"),
)  # fmt: skip
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}

Messages = list[dict[str, str]]
Pairs = Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Text:
    id: str
    text: str
    messages: Messages | None = None  # of a chat, whose text is then its contents
    second: str | None = None  # of a pair


def read_texts(path: Path, chats: bool = False, pairs: bool = False) -> list[Text]:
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
    found = readers.get(path.suffix.lower(), _lines)(content, path, PAIR_KEYS if pairs else ())
    kept = [text for text in found if text.text.strip()]
    if not kept:
        raise StepError(f"{path} holds no text. Give at least one record.")
    if not chats and any(text.messages for text in kept):
        raise StepError(f"{path} holds chats, which only decode-check takes. Give texts.")
    texts = [replace(text, id=text.id or f"r{place:04d}") for place, text in enumerate(kept, 1)]
    refuse_repeated_ids((text.id for text in texts), path)
    return texts


def _lines(content: str, path: Path, pairs: Pairs) -> Iterator[Text]:
    if content.lstrip().startswith('{"') and content.rstrip().endswith("}"):
        raise StepError(
            f"{path} looks like JSON Lines. Name it .jsonl, so that it is read as such."
        )
    # Not splitlines(): a text may hold U+2028.
    return (Text("", line.strip()) for line in content.split("\n"))


def _json(content: str, path: Path, pairs: Pairs) -> Iterator[Text]:
    if content.lstrip().startswith("[") and not re.match(r"\s*\[.*\]\s*\n\s*\[", content):
        records = strict_json.parse(content, path)
        one_chat = all(isinstance(record, dict) and "role" in record for record in records)
        for place, record in enumerate([records] if one_chat and records else records, 1):
            yield _record(record, f"{path}, item {place}", pairs)
        return
    for number, line in enumerate(content.split("\n"), 1):
        if line.strip():
            where = f"{path}, line {number}"
            yield _record(strict_json.parse(line, where), where, pairs)


def _pair(names: Container[str], pairs: Pairs) -> tuple[str, str] | None:
    return next((keys for keys in pairs if keys[0] in names and keys[1] in names), None)


def _record(record: Any, where: str, pairs: Pairs) -> Text:
    if pairs and isinstance(record, list) and [*map(type, record)] == [str, str]:
        record = dict(zip(pairs[0], record, strict=True))
    fields = _fields({"messages": record} if isinstance(record, list) else record)
    text = next((fields[key] for key in TEXT_KEYS if key in fields), None)
    name, messages = fields.get("id"), None
    if key := next(
        (key for key in (*CHAT_KEYS, "prompt") if isinstance(fields.get(key), list)), None
    ):
        # MT-Bench's turns are all the user's, and only the first can be asked with no answer.
        messages = [_message(turn, where) for turn in fields[key][: 1 if key == "turns" else None]]
        text = "\n".join(message["content"] for message in messages)
    first, second = _pair(fields, pairs) or ("", "")
    text, other = (fields[first], fields[second]) if first else (text, "")
    if not isinstance(text, str) or not isinstance(other, str):
        raise StepError(f"{where} has no text. Put a string under one of: {', '.join(TEXT_KEYS)}.")
    if isinstance(name, dict | list):
        raise StepError(f"{where}: the id must be a string or a number. Fix it, or leave it out.")
    if any("\ud800" <= character <= "\udfff" for character in f"{name}{text}{other}"):
        raise StepError(f"{where} holds half of a surrogate pair. Fix or remove that character.")
    return Text("" if name is None else str(name).strip(), text, messages, other if first else None)


def _fields(record: Any) -> dict[str, Any]:
    record = {"text": record} if isinstance(record, str) else record
    return {k.strip().lower(): v for k, v in record.items()} if isinstance(record, dict) else {}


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


def _table(content: str, path: Path, pairs: Pairs) -> Iterator[Text]:
    csv.field_size_limit(MAX_BYTES)
    lines = io.StringIO(content)
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    if not (
        header := Header.find(
            lines, lambda names: names & {*TEXT_KEYS} or _pair(names, pairs), separators
        )
    ):
        raise StepError(
            f"{path} has no header with a text column. Name one {' or '.join(TEXT_KEYS)}."
        )
    column, second = _pair(header.names, pairs) or (
        next(k for k in TEXT_KEYS if k in header.names),
        "",
    )
    for where, cells in header.rows(lines, path, (*TEXT_KEYS, "id", column, second or column)):
        if not cells[column]:
            raise StepError(f"{where}: the {column} cell is empty. Fix or remove that row.")
        yield Text(cells.get("id", ""), cells[column], second=cells[second] if second else None)
