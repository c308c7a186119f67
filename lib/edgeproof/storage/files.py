"""Hashing, and writing so that a file or folder appears whole or not at all."""

import hashlib
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO

from edgeproof.console import say
from edgeproof.errors import StepError
from edgeproof.storage.temporary import temporary_path


def sha256_file(path: Path) -> str:
    digest = hashlib.sha256()
    block = memoryview(bytearray(1 << 18))
    with path.open("rb", buffering=0) as stream:
        while count := stream.readinto(block):
            digest.update(block[:count])
    return digest.hexdigest()


def _fingerprint(path: Path) -> tuple[int, ...]:
    stat = path.stat()
    return stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns


@dataclass(frozen=True)
class HashedFile:
    path: Path
    sha256: str
    bytes: int
    fingerprint: tuple[int, ...] = field(repr=False, compare=False)

    @classmethod
    def of(cls, path: Path) -> "HashedFile":
        before = _fingerprint(path)
        return cls(path, sha256_file(path), before[0], before)

    def is_untouched(self) -> bool:
        return _fingerprint(self.path) == self.fingerprint

    def unchanged(self) -> bool:
        """Whether the file still has these bytes. Hashes again only if it was touched."""
        with suppress(OSError):
            if self.is_untouched():
                return True
        return self.path.is_file() and sha256_file(self.path) == self.sha256

    def describe(self, base: Path) -> dict[str, Any]:
        return {"path": relative(self.path, base), "sha256": self.sha256, "bytes": self.bytes}


def relative(path: Path, base: Path = Path()) -> str:
    """`path` as seen from `base`, with forward slashes; only its name if on another drive."""
    try:
        return Path(os.path.relpath(path.parent.resolve() / path.name, base.resolve())).as_posix()
    except ValueError:
        return path.name


def existing_file(path: Path, remedy: str = "Check the path.") -> Path:
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise StepError(f"{path} {problem}. {remedy}")
    return path


def inside(folder: Path, name: str, named_by: Path) -> Path:
    """The file that another file names, which must not lead out of `folder`, even by a link."""
    plain = name and not set(name) & set("\\:\0") and not PureWindowsPath(name).root
    if plain and ".." not in name.split("/"):
        path = folder / name
        if Path(os.path.realpath(path)).is_relative_to(folder.resolve()):
            return path
    raise StepError(
        f"{named_by} names {name!r}, which is not a plain relative path inside its folder. "
        "Put a real copy of that file in the folder."
    )


def weight_file(graph: Path, name: str) -> Path:
    """The file that a graph names. In the hub's cache both are links, into one other folder."""
    link = graph.parent / name
    if graph.is_symlink() and link.name == name and link.resolve().parent == graph.resolve().parent:
        return link
    return inside(graph.parent, name, graph)


def temporary_sibling(path: Path) -> AbstractContextManager[Path]:
    """A name beside `path`, whose file lasts until the block ends."""
    return temporary_path(path.parent, path.suffix)


@contextmanager
def _named_as(path: Path, partial: Path) -> Iterator[None]:
    """An error in writing names the user's file: not ours, and not the source of a copy."""
    try:
        yield
    except OSError as error:
        failed = Path(os.fsdecode(error.filename2 or error.filename or partial))
        if not failed.is_relative_to(partial):
            raise
        named = path / failed.relative_to(partial)
        raise OSError(error.errno, error.strerror or str(error), str(named)) from error


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A temporary name for a library to write to; it becomes `path` if the block succeeds."""
    with temporary_sibling(path) as partial, _named_as(path, partial):
        yield partial
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        os.replace(partial, path)


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    with atomic_path(path) as partial, partial.open("wb") as stream:
        yield stream


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_file(path) as stream:
        stream.write(content)


@contextmanager
def atomic_folder(path: Path, keep_in: Path | None = None) -> Iterator[Path]:
    """An empty folder that replaces `path`, whole, if the block succeeds."""
    path = path.resolve()
    replaced = path.with_name(f".{path.name}.replaced")
    if replaced.exists() and not path.exists():  # an earlier run died between the two renames
        replaced.rename(path)
    with temporary_sibling(path) as partial, _named_as(path, partial):
        partial.mkdir()
        yield partial
        shutil.rmtree(replaced, ignore_errors=True)
        if path.exists():
            path.rename(replaced)
        partial.rename(path)
        if keep_in:
            keep_in.parent.mkdir(parents=True, exist_ok=True)
            replaced.rename(keep_in)
        shutil.rmtree(replaced, ignore_errors=True)


def move_aside(path: Path, label: str) -> None:
    """Keep an outdated report or log, in the folder `earlier` beside it."""
    kept = path.parent / "earlier" / f"{path.stem}.{label}{path.suffix}"
    try:
        kept.parent.mkdir(exist_ok=True)
        os.replace(path, kept)
    except OSError:  # a full disk: an outdated pass that stays in place is the greater harm
        path.unlink()


def discard(path: Path, mark: bytes) -> None:
    """Make room for a new file. The old one is deleted only if it holds `mark`, as ours do."""
    if path.is_file() and path.stat().st_size and mark not in path.read_bytes():
        move_aside(path, sha256_file(path)[:12])
        say(f"{path} was not written by edgeproof, so it is now in {path.parent / 'earlier'}")
    path.unlink(missing_ok=True)


@contextmanager
def exclusive(path: Path, wait: bool = True) -> Iterator[None]:
    """Wait until no other run works on `path`. The system frees the lock if its holder dies.

    SQLite supplies the lock, as it does so on every system and a check host installs nothing.
    """
    lock = path.with_name(f".{path.name}.lock")
    lock.parent.mkdir(parents=True, exist_ok=True)
    lock.touch()
    try:
        database = sqlite3.connect(lock, timeout=0.2, isolation_level=None)
    except sqlite3.Error as error:
        raise StepError(f"cannot lock {lock}: {error}. Delete it.") from error
    with closing(database):
        announced = False
        while True:
            try:
                database.execute("PRAGMA journal_mode = OFF")
                database.execute("BEGIN EXCLUSIVE")
                break
            except sqlite3.Error as error:
                if type(error) is sqlite3.DatabaseError and lock.stat().st_size:
                    lock.write_bytes(b"")  # it is damaged, and a sound one holds nothing
                    continue
                if "locked" not in str(error):
                    raise StepError(f"cannot lock {lock}: {error}. Delete it.") from error
                if not wait:
                    raise StepError(f"another run works on {path}. Wait until it ends.") from error
                if not announced:
                    say(f"waiting for another run that works on {path}")
                announced = True
        yield
