"""JSON that every parser reads alike: no NaN, no Infinity, no repeated key."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any, TypeVar

from edgeproof.errors import StepError, first_line
from edgeproof.storage.files import existing_file, write_bytes

MAX_BYTES = 256 << 20
MAX_DEPTH = 100

T = TypeVar("T")


def plain(value: Any) -> Any:
    """`value` in JSON's own types. A number that is not finite becomes null."""
    if type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Path):
        return value.as_posix()
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def encode(value: Any, *, sort_keys: bool = False, indent: int | None = 2) -> bytes:
    text = json.dumps(plain(value), allow_nan=False, sort_keys=sort_keys, indent=indent)
    return text.encode() + b"\n"


def write(path: Path, value: Any, *, sort_keys: bool = False, indent: int | None = 2) -> None:
    write_bytes(path, encode(value, sort_keys=sort_keys, indent=indent))


def _checksum(document: Any) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:16]


def write_cached(path: Path, document: dict[str, Any]) -> None:
    write(path, {**(stored := plain(document)), "checksum": _checksum(stored)})


def read_cached(path: Path, *keys: str) -> dict[str, Any]:
    """A file of cache/, exactly as it was written. One of format 1 has no checksum, and must
    have those keys. Catch the error, and compute it again."""
    remedy = "Run its step again."
    if isinstance(document := read(path, remedy), dict):
        checksum = document.pop("checksum", None)
        if checksum == _checksum(document) if checksum else keys and document.keys() >= {*keys}:
            return document
    raise StepError(f"{path} is damaged. {remedy}")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key[:80]!r} is repeated")
        result[key] = value
    return result


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        groups = [item.values() if isinstance(item, dict) else item for item in level]
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
        if not level:
            return False
    return True


def parse(content: bytes | str, source: object, allow_nan: bool = False) -> Any:
    """Parse one document. `source` names it in an error: a path, or a path and a line.

    Python and pandas write NaN into users' data, mostly in fields that we do not read.
    """
    number = float if allow_nan else _finite
    try:
        value = json.loads(
            content, parse_float=_finite, parse_constant=number, object_pairs_hook=_unique
        )
        if isinstance(value, dict | list) and _too_deep(value):
            raise RecursionError
    except RecursionError:
        raise StepError(f"{source} is nested deeper than {MAX_DEPTH} levels. Flatten it.") from None
    except ValueError as error:
        raise StepError(
            f"{source} is not valid JSON ({first_line(error)}). Fix it, or make it again."
        ) from None
    return value


def read(path: Path, remedy: str = "Check the path.") -> Any:
    if existing_file(path, remedy).stat().st_size > MAX_BYTES:
        raise StepError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for JSON. Split it.")
    return parse(path.read_bytes(), path)


_KINDS: dict[type, str] = {
    dict: "an object",
    list: "a list",
    str: "text",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
}


def field(document: Any, key: str, kind: type[T], source: object) -> T:
    """`document[key]`, of exactly that JSON type: true is not 1, and "false" is not false."""
    if not isinstance(document, dict):
        raise StepError(f"{source}: expected an object with the key {key!r}. Fix the file.")
    if key not in document:
        raise StepError(f"{source}: the key {key!r} is missing. Add it, or make the file again.")
    value = document[key]
    if kind is float and type(value) is int and value.bit_length() < 1000:
        value = float(value)
    if type(value) is not kind:
        raise StepError(f"{source}: {key!r} must be {_KINDS[kind]}. Fix the file.")
    return value
