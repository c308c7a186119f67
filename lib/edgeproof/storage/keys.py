"""Content keys: equal keys mean that the work would give the same result."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from edgeproof.kit import LIBRARY, SCRIPTS
from edgeproof.storage.files import HashedFile, sha256_file


@cache
def type_name(dtype: Any) -> str:
    """NumPy is slow to name a type."""
    return str(dtype)


def _content(value: Any) -> Any:
    if hasattr(value, "tobytes"):
        return [type_name(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, HashedFile):
        return value.sha256
    if isinstance(value, Path):
        return sha256_file(value)
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    raise TypeError(f"a {type(value).__name__} cannot be part of a key")


_ENCODER = json.JSONEncoder(sort_keys=True, default=_content)


def content_key(**parts: Any) -> str:
    """A digest of plain data, arrays and files. A file counts by its bytes, never by its name."""
    return hashlib.sha256(_ENCODER.encode(parts).encode()).hexdigest()


def named(files: Iterable[HashedFile], folder: Path) -> dict[str, str]:
    """The files of a folder, for a key. There, a file's name decides whether it is loaded."""
    return {file.path.relative_to(folder).as_posix(): file.sha256 for file in files}


def digest_of(files: Mapping[str, str]) -> str:
    """One SHA-256 for some named files: of a single file, its own."""
    return next(iter(files.values())) if len(files) == 1 else content_key(files=files)


@cache
def code_key() -> str:
    """Of the library and the scripts, whole: a list of the files that matter would go stale."""
    return content_key(
        code=[
            {path.relative_to(folder).as_posix(): path for path in folder.rglob("*.py")}
            for folder in (LIBRARY, SCRIPTS)
        ]
    )
