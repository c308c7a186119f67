"""Reach a Dask cluster, and call the functions of `worker.py` on its workers."""

import asyncio
import hashlib
import os
import pickle
import threading
import uuid
import warnings
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Any

from edgeproof.errors import StepError, first_line, require
from edgeproof.kit import pack_code
from edgeproof.storage.temporary import temporary_folder

PATIENCE_S = 10  # a worker that is silent for longer may be frozen, and is passed over
_CALL = "__import__('importlib').import_module('edgeproof.running.cluster.worker').call(request)"


class Link:
    def __init__(self, address: str, threads: int, stack: ExitStack) -> None:
        self.dask = require("distributed", "cluster")
        from edgeproof.running.cluster.plugin import Kit

        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="distributed")  # `call` compares the versions
        kind, _, count = address.partition(":")
        target: Any = address
        if kind == "local" and (count.isdecimal() or not count):
            workers = int(count or max((os.cpu_count() or 1) // threads, 2))
            target = stack.enter_context(_local_cluster(self.dask, workers, stack))
        try:
            self.client = self.dask.Client(target, timeout=15, set_as_default=False)
        except (OSError, ValueError) as error:
            raise StepError(
                f"no Dask scheduler answers at {address} ({first_line(error)}). Start one, or "
                "give `local`."
            ) from error
        stack.callback(self.client.close, timeout=2)
        archive = pack_code()
        self._kit = Kit(hashlib.sha256(archive).hexdigest()[:16], archive)
        installing = threading.Thread(target=self._install, daemon=True)
        installing.start()
        installing.join(PATIENCE_S)

    def _install(self) -> None:
        with suppress(Exception):  # a worker that lacks the code says so when it is called
            self.client.register_plugin(self._kit)

    def workers(self) -> set[str]:
        """Those that run, and whose heartbeat is as recent as the others'."""
        try:
            listed = self.client.sync(self.client.scheduler.identity, callback_timeout=15)[
                "workers"
            ]
        except (OSError, TimeoutError, AttributeError, RuntimeError) as error:
            raise StepError("the Dask scheduler is gone. Start it, and run this again.") from error
        seen = {
            address: w["last_seen"] for address, w in listed.items() if w["status"] == "running"
        }
        return {address for address in seen if seen[address] > max(seen.values()) - PATIENCE_S}

    def _scope(self, *call: Any) -> dict[str, bytes]:
        return {"request": pickle.dumps((self._kit.digest, self.dask.__version__, *call), 4)}

    def submit(self, workers: Collection[str], *call: Any) -> Any:
        """A future. Dask picks the worker, and another one if that dies."""
        key = f"edgeproof-{uuid.uuid4().hex}"  # never Dask's memory of an equal call
        return self.client.submit(eval, _CALL, self._scope(*call), key=key, workers=list(workers))

    def ask(self, worker: str, timeout: float, *call: Any) -> dict[str, Any]:
        """Call on that very worker. Whatever goes wrong comes back as the reply's `error`."""
        arguments = asyncio.to_thread, eval, _CALL, self._scope(*call)
        try:
            return self.client.run(*arguments, workers=[worker], callback_timeout=timeout)[worker]
        except Exception as error:  # Dask raises its own kinds for a lost worker
            return {"error": first_line(error)}


def _local_cluster(distributed: Any, workers: int, stack: ExitStack) -> Any:
    """Dask runs whatever it receives, so every port, the HTTP ones too, stays on loopback."""
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        local_directory=str(stack.enter_context(temporary_folder())),
        memory_limit=0,
        silence_logs="CRITICAL",
    )
