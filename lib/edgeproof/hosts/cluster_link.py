"""Reach Dask workers: connect, call a function on one, and give it our code and the graph."""

import hashlib
import os
import pickle
import tempfile
import threading
import time
import uuid
import warnings
from asyncio import CancelledError
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from edgeproof import machine
from edgeproof.errors import StepError, first_line, require
from edgeproof.hosts.kit import pack_code
from edgeproof.storage.files import HashedFile, relative

_CHUNK_BYTES = 32 << 20
_CONNECT_S = 15

# Tasks are `eval` of this text, so that neither the scheduler nor a worker needs edgeproof
# installed, and no function is pickled across Python versions. Our code is imported by the
# hash of its archive, in the folder that the workers of one host share.
_CALL = """
def call(digest, archive, name, arguments):
    import importlib, io, os, pathlib, pickle, sys, uuid, zipfile, distributed
    shared = pathlib.Path(distributed.get_worker().local_directory).parent
    kit, module = shared / "edgeproof" / "kit" / digest, "edgeproof.hosts.cluster_worker"
    if archive and not kit.is_dir():
        partial = kit.with_name(uuid.uuid4().hex)
        zipfile.ZipFile(io.BytesIO(archive)).extractall(partial)
        try:
            os.rename(partial, kit)
        except OSError:  # a neighbour was first
            pass
    if digest not in getattr(sys.modules.get(module), "__file__", ""):
        for loaded in [m for m in sys.modules if m.partition(".")[0] == "edgeproof"]:
            del sys.modules[loaded]
        sys.path.insert(0, str(kit / "lib"))
        importlib.invalidate_caches()
    try:
        return True, getattr(importlib.import_module(module), name)(*pickle.loads(arguments))
    except Exception as error:
        return False, str(error)
"""
_TASK = "exec(source, scope := {}) or scope['call'](digest, archive, name, arguments)"


class Link:
    def __init__(self, address: str, threads: int, stack: ExitStack) -> None:
        distributed = require("distributed", "cluster")
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="distributed")  # versions are compared below
        kind, _, count = address.partition(":")
        target: Any = address
        if kind == "local" and (count.isdecimal() or not count):
            workers = int(count or max((os.cpu_count() or 1) // threads, 2))
            target = stack.enter_context(_local_cluster(distributed, workers, stack))
        try:
            self._client = distributed.Client(target, timeout=_CONNECT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise StepError(
                f"no Dask scheduler answers at {address} ({first_line(error)}). Start one, or "
                "give `local`."
            ) from error
        stack.callback(self._client.close, timeout=2)
        self._archive = pack_code()
        self._digest = hashlib.sha256(self._archive).hexdigest()[:16]
        self._disks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self.progressed = time.monotonic()

    def addresses(self) -> list[str]:
        client = self._client
        try:
            return list(client.sync(client.scheduler.ncores_running, callback_timeout=_CONNECT_S))
        except (OSError, TimeoutError, AttributeError, RuntimeError) as error:
            raise StepError("the Dask scheduler is gone. Start it, and run this again.") from error

    def submit(self, address: str, name: str, *arguments: Any) -> Any:
        scope = {
            "source": _CALL,
            "digest": self._digest,
            "archive": self._archive if name == "hello" else b"",
            "name": name,
            "arguments": pickle.dumps(arguments, protocol=4),
        }
        key = f"edgeproof-{name}-{uuid.uuid4().hex}"  # never Dask's memory of an equal call
        return self._client.submit(eval, _TASK, scope, key=key, workers=[address])

    def result(self, address: str, future: Any, timeout: float | None = None) -> Any:
        try:
            succeeded, value = future.result(timeout)
        except (
            Exception,
            CancelledError,
        ) as error:  # Dask raises its own kinds for a lost worker or task
            succeeded, value = False, first_line(error)
        if not succeeded:
            raise StepError(f"the worker {address} failed: {value}")
        self.progressed = time.monotonic()
        return value

    def call(self, address: str, timeout: float, name: str, *arguments: Any) -> Any:
        return self.result(address, self.submit(address, name, *arguments), timeout)

    def greet(self, address: str, timeout: float, *runtime: Any) -> dict[str, Any]:
        hello = self.call(address, timeout, "hello", *runtime)
        if hello["distributed"] != (ours := machine.package_version("distributed")):
            raise StepError(
                f"the worker {address} has distributed {hello['distributed']}, and this client "
                f"{ours}. Install one version everywhere."
            )
        return hello

    def send(
        self, address: str, timeout: float, disk: str, files: Sequence[HashedFile], folder: str
    ) -> str:
        """Returns the graph's name there. Workers that share a disk get one copy."""
        folder = (
            folder or hashlib.sha256(" ".join(f.sha256 for f in files).encode()).hexdigest()[:16]
        )
        names = [f"{folder}/{relative(file.path, files[0].path.parent)}" for file in files]
        with self._disks[disk]:
            for name, file in zip(names, files, strict=True):
                if self.call(address, timeout, "holds", name, file.sha256):
                    continue
                token = uuid.uuid4().hex
                with file.path.open("rb") as stream:
                    for offset in range(0, file.bytes or 1, _CHUNK_BYTES):
                        chunk = stream.read(_CHUNK_BYTES)
                        self.call(address, timeout, "append", token, offset, chunk)
                self.call(address, timeout, "accept", token, name, file.sha256)
        return names[0]


def _local_cluster(distributed: Any, workers: int, stack: ExitStack) -> Any:
    """Dask runs whatever it receives, so every port, the HTTP ones too, stays on loopback."""
    folder = tempfile.TemporaryDirectory(prefix="edgeproof-", ignore_cleanup_errors=True)
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        local_directory=stack.enter_context(folder),
        memory_limit=0,
        silence_logs="CRITICAL",
    )
