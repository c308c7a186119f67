"""Content keys: equal keys mean that the work would give the same result."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

from edgeproof.command import kit
from edgeproof.storage.files import HashedFile, sha256_file


def _content(value: Any) -> Any:
    if isinstance(value, HashedFile):
        return value.sha256
    if isinstance(value, Path):
        return sha256_file(value)
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if hasattr(value, "tobytes"):
        return [str(value.dtype), value.shape, _content(value.tobytes())]
    raise TypeError(f"a {type(value).__name__} cannot be part of a key")


def content_key(**parts: Any) -> str:
    """A digest of plain data, arrays and files. A file counts by its bytes, never by its name."""
    text = json.dumps(parts, sort_keys=True, default=_content)
    return hashlib.sha256(text.encode()).hexdigest()


@cache
def code_key() -> str:
    """Of the library and the scripts, whole: a list of the files that matter would go stale."""
    files = [path for folder in ("lib", "scripts") for path in (kit() / folder).rglob("*.py")]
    return content_key(code={path.relative_to(kit()).as_posix(): path for path in files})
