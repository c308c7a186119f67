"""Hash a folder's largest file in the background, while the rest of the program is imported.

Importing takes a third as long as hashing a 270 MB graph, so this module imports almost nothing.
"""

import hashlib
import mmap
import os
import threading
from contextlib import suppress
from pathlib import Path


class EarlyHash:
    def __init__(self, folder: Path) -> None:
        self._path: Path | None = None
        self._hashed: tuple[tuple[int, ...], str] | None = None
        with suppress(OSError, ValueError), os.scandir(folder) as entries:
            files = [entry for entry in entries if entry.is_file(follow_symlinks=False)]
            self._path = Path(max(files, key=lambda entry: entry.stat().st_size))
            self._thread = threading.Thread(target=self._hash, args=(self._path,), daemon=True)
            self._thread.start()

    def _hash(self, path: Path) -> None:
        with suppress(OSError, ValueError), path.open("rb") as stream:
            before = _state(path)
            # Mapped, so that one call does it all, and never has to wait for the GIL.
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
                self._hashed = before, hashlib.sha256(content).hexdigest()

    def of(self, path: Path) -> str | None:
        """The file's SHA-256; None if it is another file, or was touched since."""
        if path != self._path:
            return None
        self._thread.join()
        return self._hashed[1] if self._hashed and self._hashed[0] == _state(path) else None


def _state(path: Path) -> tuple[int, ...]:
    stat = path.stat()
    return stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns
