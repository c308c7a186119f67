"""Write a graph so that it and its weight file appear whole, or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgeproof.storage.temporary import temporary_folder


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A stand-in for `path`, under the same name, since a graph names its weight file.

    If the block succeeds, all that was written there moves beside `path`, the graph last.
    """
    with temporary_folder(path.parent) as folder:
        yield folder / path.name
        for file in sorted(folder.iterdir(), key=lambda file: file.name == path.name):
            file.replace(path.with_name(file.name))
