"""What ends one of our scripts before its step has begun gets one line too, and no traceback.

An old Python must be able to read this file.
"""

from __future__ import annotations

import atexit
import gc
import os
import sys
from types import TracebackType


def _explain(kind: type, error: BaseException, trace: TracebackType | None) -> None:
    if isinstance(error, KeyboardInterrupt):
        line, code = "incomplete: stopped by a signal. Run it again to go on.", 3
    elif kind.__name__ == "StepError" or isinstance(error, OSError):
        line, code = f"error: {error}", 2
    elif isinstance(error, ModuleNotFoundError):
        way_out = f"Run `{sys.executable} -m pip install {error.name}`, or leave PYTHON= out."
        line, code = f"error: {error.name} is not installed for this Python. {way_out}", 2
    else:  # Python's own code for this, 1, would read as a failed graph
        sys.__excepthook__(kind, error, trace)
        line, code = f"error: {kind.__name__}, outside the step.", 2
    print(line, file=sys.stderr, flush=True)
    os._exit(code)


def guard_a_script() -> None:
    """Does nothing in a user's own program."""
    library = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    kits = os.path.join(library, "kit"), os.path.dirname(os.path.dirname(library))
    script = os.path.realpath(next(iter(getattr(sys, "argv", ())), ""))
    if os.path.dirname(script) in [os.path.join(kit, "scripts") for kit in kits]:
        sys.excepthook = _explain
        # On a busy machine, PyTorch's threads would spin as they wait, and take 40 times as long.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        # A third of the time that torch takes to load and unload goes to collecting no garbage.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
        if sys.version_info < (3, 11):  # noqa: UP036
            print("error: edgeproof needs Python 3.11 or later. Use such a one.", file=sys.stderr)
            sys.exit(2)
