"""Temporary names that say which process owns them, so that a later run can remove what it left.

Each process also lists, in the system's temporary folder, the folders in which it made some.
"""

import atexit
import hashlib
import os
import platform
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

# The owner is absent from the names of format 1.
_NAME = re.compile(r"\.(?:([0-9a-f]{8})-(\d{1,9})-)?[0-9a-f]{12}\.partial(\..*)?")
_LIST = ".edgeproof-folders"
_FORSAKEN_AFTER_S = 86400  # where its owner cannot be asked, as on a disk that machines share


@cache
def _machine() -> str:
    """All processes with this name have their ids from one pool."""
    pool = Path("/proc/self/ns/pid")
    name = platform.node() + (os.readlink(pool) if pool.is_symlink() else "")
    return hashlib.sha256(name.encode()).hexdigest()[:8]


def _name(suffix: str) -> str:
    return f".{_machine()}-{os.getpid()}-{os.urandom(6).hex()}.partial{suffix}"


def _is_forsaken(path: Path) -> bool:
    if not (found := _NAME.fullmatch(path.name)):
        return False
    if found[1] == _machine() and find_spec("psutil"):
        return not __import__("psutil").pid_exists(int(found[2]))
    if found[1] == _machine() and sys.platform != "win32":  # there, signal 0 is Ctrl-C
        try:
            os.kill(int(found[2]), 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False
    return time.time() - path.lstat().st_mtime > _FORSAKEN_AFTER_S


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def sweep(folder: Path | None = None) -> None:
    """Remove what dead processes left there; with no folder, wherever they listed one."""
    with suppress(OSError):
        place = folder or Path(tempfile.gettempdir())
        for name in (name for name in os.listdir(place) if ".partial" in name):
            with suppress(OSError, ValueError):
                if _is_forsaken(path := place / name):
                    listed = path.read_bytes() if not folder and name.endswith(_LIST) else b""
                    for other in filter(None, listed.split(b"\0")):
                        sweep(Path(os.fsdecode(other)))
                    remove(path)


@cache
def _own_list() -> Path:
    path = Path(tempfile.gettempdir(), _name(_LIST))
    atexit.register(remove, path)
    return path


@cache
def _enter(folder: str) -> None:
    sweep(Path(folder))
    with suppress(OSError):
        descriptor = os.open(_own_list(), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        with open(descriptor, "wb") as listed:
            listed.write(os.fsencode(folder) + b"\0")


@contextmanager
def temporary_path(folder: Path, suffix: str = "") -> Iterator[Path]:
    """A name in `folder`. What gets it lasts until the block ends."""
    folder.mkdir(parents=True, exist_ok=True)
    _enter(os.path.abspath(folder))
    try:
        yield (path := folder / _name(suffix))
    finally:
        remove(path)


@contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[Path]:
    with temporary_path(parent or Path(tempfile.gettempdir())) as folder:
        folder.mkdir(0o700)
        yield folder
