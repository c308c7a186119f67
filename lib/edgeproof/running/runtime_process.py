"""The child process in which a runtime runs, and the pipes to it."""

import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from edgeproof.running.children import child_process
from edgeproof.running.emulator import Emulator
from edgeproof.storage.temporary import temporary_folder

_FITS_A_PIPE = 4096  # bytes, on every system


# The pickles pass only between this process and the child that it started.
class RuntimeProcess:
    """Its temporary folder lies in `disk`, or else in the system's."""

    def __init__(self, log: Path, disk: Path | None, emulator: Emulator | None) -> None:
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with ExitStack() as stack, log.open("wb") as stream:
            temp = str(stack.enter_context(temporary_folder(disk)))
            env = {**os.environ, **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), temp)}
            env["PYTHONIOENCODING"] = "utf-8:backslashreplace"  # the log's, under any code page
            env["OPENBLAS_NUM_THREADS"] = "1"  # the child does no algebra, and idle threads spin
            env.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")  # page faults slow a load
            python, env = emulator.python(env) if emulator else ([sys.executable], env)
            command = [*python, str(Path(__file__).with_name("child.py"))]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stream}
            self.child = stack.enter_context(child_process(command, env=env, **pipes))
            threading.Thread(target=self._receive, daemon=True).start()
            self._cleanup = stack.pop_all()

    def ask(self, request: tuple[str, Any], time_limit_s: float) -> Any:
        """The reply; or None, if the child has died. Raises `TimeoutError`, and then ends it."""
        pickled = pickle.dumps(request, protocol=5)
        if len(pickled) <= _FITS_A_PIPE:
            self._send(pickled)
        else:  # a child that hangs would block the write past the time limit
            threading.Thread(target=self._send, args=(pickled,), daemon=True).start()
        deadline = time.monotonic() + time_limit_s
        while time.monotonic() < deadline:
            with suppress(queue.Empty):  # short waits, as Windows cannot interrupt a long one
                reply = self._replies.get(timeout=0.2)
                if reply is None:  # for any later request, which would wait for the time limit
                    self._replies.put(None)
                return reply
        self.child.kill()
        raise TimeoutError

    def close(self) -> None:
        self._cleanup.close()

    def _send(self, request: bytes) -> None:
        assert self.child.stdin
        with suppress(OSError, ValueError):  # `ask` reports a child that has died
            self.child.stdin.write(request)
            self.child.stdin.flush()

    def _receive(self) -> None:
        assert self.child.stdout
        with self.child.stdout as stream, suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self._replies.put(pickle.load(stream))
        self._replies.put(None)


class SpareProcess:
    """Keeps one idle process for the next graph, as to start one takes longer than a small graph's
    whole check."""

    def __init__(self) -> None:
        self._idle: dict[str, RuntimeProcess] = {}  # by the runtime that it has imported

    def keep(self, runtime: str, process: RuntimeProcess) -> None:
        self.close()
        self._idle[runtime] = process

    def take(self, runtime: str) -> RuntimeProcess | None:
        return self._idle.pop(runtime, None)

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[1].close()

    def __enter__(self) -> "SpareProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
