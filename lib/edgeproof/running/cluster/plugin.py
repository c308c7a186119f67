"""Gives each Dask worker our code, also one that joins later. It travels as text, so that no worker
or scheduler needs edgeproof installed, and no function is pickled across Python versions."""

import importlib
import io
import sys
import uuid
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import distributed


class Kit(distributed.WorkerPlugin):
    name = "edgeproof"

    def __init__(self, digest: str, archive: bytes) -> None:
        self.digest, self.archive = digest, archive

    def setup(self, worker: Any) -> None:
        """Into the folder that the workers of one host share."""
        kit = Path(worker.local_directory).parent / "edgeproof" / "kit" / self.digest
        if not kit.is_dir():
            partial = kit.with_name(uuid.uuid4().hex)
            zipfile.ZipFile(io.BytesIO(self.archive)).extractall(partial)
            with suppress(OSError):  # a neighbour was first
                partial.rename(kit)
        if self.digest not in getattr(sys.modules.get("edgeproof"), "__file__", ""):
            for loaded in [name for name in sys.modules if name.partition(".")[0] == "edgeproof"]:
                del sys.modules[loaded]
            sys.path.insert(0, str(kit / "lib"))
            importlib.invalidate_caches()

    def __reduce__(self) -> tuple[Any, ...]:
        source = Path(__file__).read_text(encoding="utf-8")
        build = "exec(source, scope := {'__name__': 'kit'}) or scope['Kit'](digest, archive)"
        return eval, (build, {"source": source, **vars(self)})
