"""Where a local path lies in the step's folder on a host, and where what it makes comes home."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

_OUTSIDE = "outside"


@dataclass(frozen=True)
class Mirror:
    base: Path  # the absolute local folder that the host's work folder stands for
    root: Path  # the step's --root, at or under `base`
    host: str

    @classmethod
    def of(cls, root: Path, host: str) -> "Mirror":
        root = Path(os.path.abspath(root))
        return cls(Path.cwd() if root.is_relative_to(Path.cwd()) else root, root, host)

    def there(self, path: Path) -> str:
        path = Path(os.path.abspath(path))
        if path.is_relative_to(self.base):
            return path.relative_to(self.base).as_posix()
        return PurePosixPath(_OUTSIDE, *path.parts[1:]).as_posix()

    def home(self, name: str) -> Path:
        """Into results/<host>/, logs/<host>/ or cache/<host>/."""
        parts, root = PurePosixPath(name).parts, PurePosixPath(self.there(self.root)).parts
        kind, at = "results", len(root)
        if parts[:at] == root and parts[at : at + 1] in (("logs",), ("cache",)):
            kind, parts = parts[at], parts[:at] + parts[at + 1 :]
        return self.base.joinpath(
            kind, self.host, *(parts[1:] if parts[:1] == ("results",) else parts)
        )
