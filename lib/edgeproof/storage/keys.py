"""Content keys: equal keys mean that the work would give the same result."""

import hashlib
import json
from pathlib import Path
from typing import Any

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
