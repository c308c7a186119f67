"""Run a script that sends itself a signal just before its n-th rename of a finished file."""

import subprocess
import sys

from support.steps import REPO

_LAUNCHER = """
import os, runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
signal, countdown, part = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
def watch(event, arguments):
    global countdown
    if event == "os.rename" and part in str(arguments[1]):
        countdown -= 1
        if countdown == 0 and signal:
            os.kill(os.getpid(), signal)
        elif countdown == 0:
            raise OSError(28, "No space left on device")
sys.argv = sys.argv[4:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
sys.addaudithook(watch)
runpy.run_path(sys.argv[0], run_name="__main__")
"""
DISK_FULL = 0  # in place of a signal


def run_interrupted(signal, at, script, *arguments, part="entries"):
    """`part` picks the files that count: by default the entries that commit rows."""
    words = [int(signal), at, part, REPO / "scripts" / script, *arguments]
    result = subprocess.run(
        [sys.executable, "-c", _LAUNCHER, *map(str, words)],
        capture_output=True,
        encoding="utf-8",
        timeout=120,
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result
