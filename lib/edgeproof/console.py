"""Standard error is for people; standard output stays free for programs."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

_LOG_LINE_EVERY_S = 10.0


def say(message: str) -> None:
    # Users' ids and names pass through here, and must not be able to steer a terminal.
    text = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in message)
    print(text, file=sys.stderr, flush=True)


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], object]]:
    """Yield `advance(count)`: a bar with the time left on a terminal, plain lines elsewhere.

    With no label, nothing is shown.
    """
    if label and sys.stderr.isatty() and find_spec("tqdm"):
        from tqdm import tqdm

        with tqdm(desc=label, total=total, initial=done, leave=False, smoothing=0) as bar:
            yield bar.update
        return

    started = printed = time.monotonic()
    count = done

    def advance(step: int) -> None:
        nonlocal count, printed
        count += step
        now = time.monotonic()
        if label and step and (count >= total or now - printed >= _LOG_LINE_EVERY_S):
            left = (now - started) / (count - done) * (total - count)
            say(f"{label}: {count}/{total}" + (f", about {left:.0f} s left" if left > 0 else ""))
            printed = now

    yield advance


@contextmanager
def chatter_to(log: Path) -> Iterator[None]:
    """Send all that libraries print, from Python or from native code, to `log`.

    Only they are silenced: `say` and `progress` must be used outside the block.
    """
    log.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    sys.stderr.flush()
    saved = os.dup(1), os.dup(2)
    with log.open("ab") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
        try:
            yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            for descriptor, original in enumerate(saved, start=1):
                os.dup2(original, descriptor)
                os.close(original)
