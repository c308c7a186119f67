"""Standard error is for people; standard output stays free for programs."""

import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

EXIT_CODE_FILE = "EDGEPROOF_EXIT_CODE_FILE"
_LOG_LINE_EVERY_S = 10.0
_kept_streams: list[TextIO] = []  # the real standard error, while `chatter_to` has taken its place


def _console() -> TextIO:
    return _kept_streams[0] if _kept_streams else sys.stderr


def say(message: str) -> None:
    # Users' ids and names pass through here, and must not be able to steer a terminal.
    text = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in message)
    _write(_console(), text + "\n")


def leave_exit_code(code: int) -> None:
    """For the `edgeproof` command, as Make turns every failure into its own 2."""
    if path := os.environ.get(EXIT_CODE_FILE):
        with suppress(OSError):
            Path(path).write_text(str(code), encoding="ascii")


def excerpt(text: str, limit: int = 80) -> str:
    """The start of a user's text, on one line."""
    line = " ".join(text.split())
    return line if len(line) <= limit else f"{line[:limit]}..."


def for_programs(text: str) -> bool:
    """Write to standard output, in ASCII. Returns whether that could be done."""
    if error := _write(sys.stdout, text.encode("ascii", "backslashreplace").decode()):
        say(f"error: standard output: {error.strerror}. The verdict above stands; run it again.")
    return not error


def _write(stream: TextIO, text: str) -> OSError | None:
    try:
        print(text, end="", file=stream, flush=True)
    except OSError as error:  # a full disk or a closed pipe, at which Python's exit would fail too
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        return error
    return None


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], object]]:
    """Yield `advance(count)`: a bar with the time left on a terminal, plain lines elsewhere.

    With no label, nothing is shown; nor is a line, for work that ends within seconds.
    """
    if label and _console().isatty() and find_spec("tqdm"):
        from tqdm import tqdm

        with tqdm(None, label, total, False, _console(), initial=done, smoothing=0) as bar:
            yield bar.update
        return

    started = printed = time.monotonic()
    count = done

    def advance(step: int) -> None:
        nonlocal count, printed
        count += step
        now = time.monotonic()
        is_due = now - printed >= _LOG_LINE_EVERY_S or (count >= total and printed > started)
        if label and step and is_due:
            left = (now - started) / (count - done) * (total - count)
            say(f"{label}: {count}/{total}" + (f", about {left:.0f} s left" if left > 0 else ""))
            printed = now

    yield advance


@contextmanager
def chatter_to(log: Path) -> Iterator[None]:
    """Send all that libraries print, from Python or from native code, to `log`.

    `say` and `progress` still reach the user.
    """
    log.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    sys.stderr.flush()
    with ExitStack() as undo, log.open("ab") as stream:
        kept = open(os.dup(2), "w", encoding=sys.stderr.encoding, errors="backslashreplace")  # noqa: SIM115
        _kept_streams.append(undo.enter_context(kept))
        undo.callback(_kept_streams.pop)
        for descriptor, redirect in ((1, redirect_stdout), (2, redirect_stderr)):
            undo.callback(os.close, original := os.dup(descriptor))
            undo.callback(os.dup2, original, descriptor)
            os.dup2(stream.fileno(), descriptor)
            # Python's own stream may be a Windows console's, which cannot write to a file, or have
            # a narrow code page. This one stays open, as a library's logger may keep it.
            raw = io.FileIO(descriptor, "w", closefd=False)
            text = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
            undo.enter_context(redirect(text))
        yield
