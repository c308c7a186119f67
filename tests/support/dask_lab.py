"""A real Dask scheduler and workers on loopback, each worker with a folder of its own."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from support.ssh_host import free_port, wait_until

_LOOPBACK = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


class DaskLab:
    def __init__(self, folder, stack):
        self._folder, self._stack, self.workers = folder, stack, []
        port = free_port()
        self.address = f"tcp://127.0.0.1:{port}"
        self._start("scheduler", "dask_scheduler", "--port", port)
        wait_until(lambda: "Scheduler at" in self._log("scheduler"))

    def add_workers(self, *folders, env=None):
        first = len(self.workers)
        for folder in folders:
            flags = "--nthreads=1", "--no-nanny", "--death-timeout=20", "--local-directory"
            name = f"worker{len(self.workers)}"
            worker = self._start(name, "dask_worker", self.address, *flags, folder, env=env)
            self.workers.append(worker)
        for number in range(first, len(self.workers)):
            wait_until(lambda n=number: "Registered to" in self._log(f"worker{n}"))

    def _log(self, name):
        return (self._folder / f"{name}.log").read_text()

    def _start(self, name, program, *arguments, env=None):
        words = [
            sys.executable,
            "-m",
            f"distributed.cli.{program}",
            *_LOOPBACK,
            *map(str, arguments),
        ]
        with (self._folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(words, stderr=log, env={**os.environ, **(env or {})})
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process


@contextmanager
def dask_lab(folder):
    with ExitStack() as stack:
        yield DaskLab(folder, stack)
