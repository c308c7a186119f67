"""Child processes that end with their parent, even after kill -9."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

# A process of its own, as a compiler that holds the interpreter's lock stops the child's threads.
# Its input closes when the parent is gone.
_WATCH = """import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
if not os.read(0, 1):
    os.kill(int(sys.argv[1]), 9)"""


@contextmanager
def child_process(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """The child is killed when the block ends, or when this process does."""
    child, watcher = subprocess.Popen(command, **options), None
    try:
        words = [sys.executable, "-I", "-S", "-c", _WATCH, str(child.pid)]
        quiet = subprocess.DEVNULL
        watcher = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
        yield child
    finally:
        for process in filter(None, (child, watcher)):
            process.kill()
            process.wait()
            with suppress(OSError):
                process.stdin.close() if process.stdin else None


def hand_over(command: Sequence[object]) -> int:
    """Let another program take this one's place, so that signals reach it."""
    words = list(map(str, command))
    if sys.platform != "win32":
        os.execv(words[0], words)
    signal.signal(signal.SIGINT, lambda *_: None)  # it gets Ctrl-C too, and reports it
    return subprocess.run(words).returncode
