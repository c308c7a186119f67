"""A folder of cache/ that is used again only while each of its files is as it was written."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from edgeproof.storage.files import atomic_folder, exclusive, sha256_file

_SEAL = ".sealed.json"


def kept_folder(folder: Path, fill: Callable[[Path], object]) -> Path:
    """Call `fill` on an empty folder that then takes its place, unless `folder` is intact."""
    with exclusive(folder):
        if not _is_intact(folder):
            with atomic_folder(folder) as partial:
                fill(partial)
                seal(partial)
    return folder


def seal(folder: Path) -> None:
    """Take its files as they are now."""
    strict_json.write_cached(folder / _SEAL, {"files": _hashes(folder)})


def _is_intact(folder: Path) -> bool:
    with suppress(StepError, OSError):
        return bool(strict_json.read_cached(folder / _SEAL)["files"] == _hashes(folder))
    return False


def _hashes(folder: Path) -> dict[str, str]:
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): sha256_file(path) for path in files}
