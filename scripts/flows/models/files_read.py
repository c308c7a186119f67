"""Which of the user's files a piece of their code imports or reads."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from edgeproof.backends.registry import SUFFIXES
from edgeproof.errors import require
from edgeproof.kit import LIBRARY, SCRIPTS

# A data set may have more or larger files, but it counts through the cases that are made of it.
_MOST_FILES, _MOST_BYTES = 64, 4 << 30
_SYSTEM_FOLDERS = ("/dev", "/etc", "/proc", "/sys")
_watchers: list["FilesRead"] = []


class FilesRead:
    def __init__(self) -> None:
        self._read: set[Path] = set()
        self._written: set[Path] = set()

    def note(self, file: Any, is_written: bool = False) -> None:
        if isinstance(file, str | bytes | os.PathLike):  # and not a descriptor
            path = Path(os.path.abspath(os.fsdecode(file)))
            (self._written if is_written else self._read).add(path)

    @contextmanager
    def watching(self) -> Iterator[None]:
        from unittest.mock import patch  # slow to import, for a check that runs no user's code

        _listen_for_opened_files()
        library = require("safetensors.torch", "torch")
        native_open = library.safe_open

        def noted_open(filename: Any, *arguments: Any, **keywords: Any) -> Any:
            self.note(filename)  # Python does not see the files that native code opens
            return native_open(filename, *arguments, **keywords)

        modules_before = set(sys.modules)
        _watchers.append(self)
        try:
            # A compiled copy would be taken for a source of the same size and second.
            with patch.object(sys, "dont_write_bytecode", True):  # noqa: SIM117
                with patch.object(library, "safe_open", noted_open):
                    yield
        finally:
            _watchers.remove(self)
        for name in sys.modules.keys() - modules_before:
            self.note(getattr(sys.modules[name], "__dict__", {}).get("__file__"))

    def files(self) -> list[Path]:
        """All of the code, and the largest of the rest."""
        checkpoints = {path.parent for path in self._read if path.name == "config.json"}
        weights = {file for folder in checkpoints for file in folder.glob("*.safetensors")}
        own = sorted(filter(_is_the_users, (self._read | weights) - self._written))
        data = [path for path in own if path.suffix != ".py" and path.stat().st_size <= _MOST_BYTES]
        data.sort(key=lambda path: -path.stat().st_size)
        return [path for path in own if path.suffix == ".py"] + data[:_MOST_FILES]


@cache
def _listen_for_opened_files() -> None:
    """Once, as such a hook cannot be removed."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            file, _, flags = arguments
            for watcher in _watchers:
                watcher.note(file, is_written=bool(flags & (os.O_WRONLY | os.O_RDWR)))

    sys.addaudithook(hook)


def _is_the_users(path: Path) -> bool:
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    others = [*installed, *_SYSTEM_FOLDERS, str(LIBRARY), str(SCRIPTS)]
    if any(path.is_relative_to(folder) for folder in others):
        return False
    # A report must name one graph only.
    return path.suffix.lower() not in (".pyc", *SUFFIXES) and path.is_file()
