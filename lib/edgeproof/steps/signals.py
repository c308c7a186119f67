"""Make Ctrl-C and SIGTERM stop a step, whichever library's code they arrive in."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_AGAIN_AFTER_S = 0.5


class Stop:
    """Raises KeyboardInterrupt, and again until the step ends: a finalizer, a callback of the
    garbage collector or a bare `except` swallows it."""

    def __init__(self) -> None:
        self.asked = False
        self.ended = threading.Event()

    def _handle(self, *_: Any) -> None:
        if not self.asked:
            self.asked = True
            threading.Thread(target=self._insist, daemon=True).start()
        error = sys.exc_info()[1]
        while error and not isinstance(error, KeyboardInterrupt):
            error = error.__context__
        if not (error or self.ended.is_set()):  # else it is cleaning up already
            raise KeyboardInterrupt

    def _insist(self) -> None:
        while not self.ended.wait(_AGAIN_AFTER_S):
            _thread.interrupt_main(signal.SIGTERM)

    @contextmanager
    def listening(self) -> Iterator[None]:
        def unless_ours(lost: Any) -> None:
            if not isinstance(lost.exc_value, KeyboardInterrupt):
                before(lost)

        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                own = signal.getsignal(signal.SIGINT) is signal.default_int_handler
                for number in (signal.SIGTERM, *[signal.SIGINT] * own):
                    undo.callback(signal.signal, number, signal.signal(number, self._handle))
                undo.callback(setattr, sys, "unraisablehook", before := sys.unraisablehook)
                sys.unraisablehook = unless_ours
            undo.callback(self.ended.set)
            yield
