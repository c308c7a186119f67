"""Run a step so that its report, logs and messages give nothing private away."""

import io
import os
import re
import stat
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import TextIO

from edgeproof.errors import StepError
from edgeproof.steps.step import Step
from edgeproof.storage.files import write_bytes
from flows.frontier.tokens import torch_hidden

_ABSOLUTE_FOLDER = r"(?:[A-Za-z]:)?[/\\](?:[^\s/\\]+[/\\])+"


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def same_file(one: Path, other: Path) -> bool:
    return real(one) == real(other) or (one.exists() and other.exists() and one.samefile(other))


def within(path: Path, folder: Path) -> bool:
    return any(same_file(parent, folder) for parent in (real(path), *real(path).parents))


class Messages(io.TextIOBase):
    """Standard error without folders: the library's messages name files by their paths."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._folders: set[str] = set()

    def hide(self, *paths: Path | None) -> None:
        for path in filter(None, paths):
            for form in (path, path.absolute(), real(path)):
                self._folders.update(f"{f}{os.sep}" for f in (form, *form.parents) if f.name)

    def write(self, text: str) -> int:
        known = [re.escape(folder) for folder in sorted(self._folders, key=len, reverse=True)]
        folder = "|".join([*known, _ABSOLUTE_FOLDER])
        self._stream.write(re.sub(rf"(?<![\w.:/\\-])(?:{folder})", "", text))
        return len(text)

    def flush(self) -> None:
        self._stream.flush()


def run_step(
    name: str,
    root: Path,
    work: Callable[[Step, Messages], None],
    paths: Iterable[Path | None],
    output: Path | None = None,
    public_manifest: Path | None = None,
    withdraw: Callable[[], None] = lambda: None,
) -> Step:
    """`withdraw` takes away an older result. It runs first, even if `root` cannot be used."""
    messages = Messages(sys.stderr)
    messages.hide(root, output, public_manifest, *paths)
    refusal: Exception | None = None
    try:
        _make_root(root, output, public_manifest)
    except (StepError, OSError) as error:
        refusal = error
    report = None if refusal else root / f"{name}.report.json"
    with redirect_stderr(messages), Step(name, report, root) as step:
        withdraw()
        if refusal:
            raise refusal
        with _details_kept_private(step), torch_hidden():
            work(step, messages)
    return step


def _make_root(root: Path, output: Path | None, public_manifest: Path | None) -> None:
    if output and within(root, output):
        raise StepError("--private-root lies inside --output, which is public. Move one of them.")
    for flag, path in (("--output", output), ("--public-manifest", public_manifest)):
        if path and within(path, root):
            raise StepError(f"{flag} lies inside --private-root. Keep public files apart from it.")
    if root.exists() and (not root.is_dir() or root.stat().st_mode & stat.S_ISVTX):
        raise StepError("--private-root is a file or a shared folder. Give a folder of its own.")
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    root.chmod(0o700)


@contextmanager
def _details_kept_private(step: Step) -> Iterator[None]:
    """Another library's message may quote a prompt, so only the private log gets it."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        ours = isinstance(error, StepError)
        if ours and not error.__cause__:
            raise
        log = step.log(f"{step.name}.traceback.log")
        write_bytes(log, traceback.format_exc().encode(errors="backslashreplace"))
        cause = str(error) if ours else f"unexpected {type(error).__name__}."
        raise StepError(f"{cause} Details: {log.name} in the private root's logs.") from None
