"""Native trace rows, read one at a time. No error quotes a value: every value is private."""

import hashlib
import json
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from flows.frontier import BLOCK_TOKENS

MAX_LINE_BYTES = 16 << 20
MAX_COUNT = 2**31 - 1
CONTENT_FIELDS = {"prompt_token_ids": list, "messages": list, "prompt": str, "hash_ids": list}
_READ = {
    *CONTENT_FIELDS, "chat_id", "hash_block_tokens", "id", "input_length", "output_length",
    "parent_chat_id", "request_id", "sampling_u", "session_id", "timestamp", "tools", "traj",
}  # fmt: skip


@dataclass(slots=True)
class Row:
    fields: dict[str, Any]
    index: int
    where: str  # the file's name and the line, for errors
    size: int = 0  # of its line, in characters

    def error(self, field: str, need: str) -> StepError:
        problem = "is missing; it must be" if self.fields.get(field) is None else "must be"
        return StepError(f"{self.where}: {field!r} {problem} {need}. Fix or remove that row.")

    def has(self, field: str) -> bool:
        return self.fields.get(field) is not None

    def count(self, field: str) -> int:
        """Zero and below are let through: retention and the gates judge those."""
        value = whole(self.fields.get(field))
        if type(value) is not int or abs(value) > MAX_COUNT:
            raise self.error(field, "a whole number of tokens below 2^31, without quotes")
        return value

    def timestamp(self) -> float:
        value: Any = self.fields.get("timestamp")
        if type(value) not in (int, float) or not 0 <= value < 1e300:
            raise self.error("timestamp", "a number, at least 0, without quotes")
        return float(value)

    def key(self, field: str) -> str:
        if type(self.fields.get(field)) not in (str, int, float):
            raise self.error(field, "text or a number")
        return str(whole(self.fields[field]))

    def session(self) -> str:
        return self.key("session_id") if self.has("session_id") else f"row:{self.index}"

    def sampling_u(self) -> float:
        if not self.has("sampling_u"):
            return session_u(self.session())
        value = self.fields["sampling_u"]
        if type(value) not in (int, float) or not 0 <= value <= 1:
            raise self.error("sampling_u", "a number from 0 to 1, without quotes")
        return float(value)

    def identifier(self) -> str:
        return str(self.fields.get("request_id") or self.fields.get("id") or self.index)

    def content_field(self) -> str | None:
        """The field that holds the prompt; None for a row with lengths only."""
        for field, kind in CONTENT_FIELDS.items():
            if self.has(field):
                if not isinstance(self.fields[field], kind):
                    raise self.error(field, "a list" if kind is list else "text")
                return field
        return None

    def has_text(self) -> bool:
        return self.content_field() in ("messages", "prompt")

    def token_ids(self) -> list[int]:
        ids = _list_of({int}, self.fields["prompt_token_ids"])
        if ids is None or min(ids, default=0) < 0 or max(ids, default=0) > MAX_COUNT:
            raise self.error("prompt_token_ids", f"a list of whole numbers from 0 to {MAX_COUNT}")
        return ids

    def hash_ids(self) -> list[int | str]:
        if (ids := _list_of({int, str}, self.fields["hash_ids"])) is None:
            raise self.error("hash_ids", "a list of whole numbers or strings")
        return ids

    def hash_block_tokens(self) -> int:
        if not self.has("hash_block_tokens"):
            return BLOCK_TOKENS
        tokens = self.count("hash_block_tokens")
        if tokens < 1 or tokens % BLOCK_TOKENS:
            raise self.error("hash_block_tokens", f"a positive multiple of {BLOCK_TOKENS}")
        return tokens


def whole(value: Any) -> Any:
    """Data-frame tools write 7 as 7.0. From 2^53 on, such a number has lost digits."""
    exact = type(value) is float and value.is_integer() and abs(value) < 2**53
    return int(value) if exact else value


def _list_of(kinds: set[type], values: list[Any]) -> list[Any] | None:
    if not set(map(type, values)) <= kinds:
        values = list(map(whole, values))
        return values if set(map(type, values)) <= kinds else None
    return values


def utf8(text: str) -> bytes:
    """JSON can spell half of a surrogate pair, and an id that holds one is still an id."""
    return text.encode(errors="surrogatepass")


def session_u(session: str) -> float:
    return (int.from_bytes(hashlib.sha256(utf8(session)).digest()[:8], "big") >> 11) / 2**53


def read_lines(path: Path) -> Iterator[str]:
    """Split on newline alone, as text may hold U+2028."""
    with path.open("rb") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES + 1), b""), 1):
            if len(line) > MAX_LINE_BYTES:
                raise StepError(
                    f"{path.name}, line {number} is over the limit of {MAX_LINE_BYTES >> 20} MiB. "
                    "Write one request a line."
                )
            try:
                if b"\0" in line:
                    raise UnicodeError
                yield line.decode("utf-8-sig")
            except UnicodeError:
                raise StepError(
                    f"{path.name}, line {number} is not UTF-8 text. Save the file as plain UTF-8."
                ) from None


def _parse(content: str | bytes, where: str) -> Any:
    try:
        return strict_json.parse(content, where, allow_nan=True)
    except StepError as error:
        # The repeated key may be part of a prompt.
        message = re.sub(r"the key .* is repeated", "a key is repeated", str(error))
        raise StepError(
            f"{message} Each line must be one JSON object, and end in LF or CRLF."
        ) from None


def _request(value: Any, where: str, may_hold_nan: bool) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise StepError(f"{where} is not a JSON object. Write one object a line (JSON Lines).")
    for field in sorted(_READ & value.keys()) if may_hold_nan else ():
        try:
            json.dumps(value[field], allow_nan=False)
        except ValueError:
            raise StepError(f"{where}: {field!r} is not a finite number. Fix that row.") from None
    return strict_json.plain(value) if may_hold_nan else value


def parse_object(line: str, where: str) -> dict[str, Any]:
    return _request(_parse(line, where), where, "NaN" in line or "Infinity" in line)


def is_json_array(path: Path) -> bool:
    with path.open("rb") as stream:
        return bool(re.match(rb"(\xef\xbb\xbf)?\s*\[\s*\{", stream.read(4096)))


def read_rows(path: Path, only: Container[int] | None = None) -> Iterator[Row]:
    """Blank lines are skipped, but counted."""
    name = path.name
    if is_json_array(path):
        if path.stat().st_size > strict_json.MAX_BYTES:
            raise StepError(
                f"{name} is one JSON array of over {strict_json.MAX_BYTES >> 20} MiB. Write one "
                "request a line, as `jq -c '.[]'` does."
            )
        for index, item in enumerate(_parse(path.read_bytes(), name)):
            where = f"{name}, item {index + 1}"
            yield Row(_request(item, where, True), index, where, len(json.dumps(item)))
        return
    for index, line in enumerate(read_lines(path)):
        if (only is None or index in only) and line.strip():
            where = f"{name}, line {index + 1}"
            yield Row(parse_object(line, where), index, where, len(line))
