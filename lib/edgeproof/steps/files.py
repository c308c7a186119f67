"""What a script reads and writes, as its own flags declare it.

`--list-files` prints that and runs nothing. It is how a step is sent to a host.
"""

import argparse
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from edgeproof import advice
from edgeproof.console import leave_exit_code, say
from edgeproof.errors import StepError
from edgeproof.storage import strict_json


def written(text: str) -> Path:
    """The type of a flag that names an output. Make passes `~` on as it is."""
    return Path(text).expanduser() if text.startswith(("~/", "~\\")) else Path(text)


def read(text: str) -> Path:
    """The type of a flag that names an input: a file, or a folder with all that it holds."""
    return written(text)


def model(text: str) -> str:
    """The type of a flag that names a hub id, or else an input."""
    return text


@dataclass
class Files:
    root: Any = Path()
    report: Any = None
    reads: list[Any] = field(default_factory=list)
    flags: dict[str, Any] = field(default_factory=dict)  # those that hold a path; "" is a bare one
    flags_from_root: dict[str, Any] = field(default_factory=dict)  # which count from --root
    keys_from_root: list[str] = field(default_factory=list)  # the report's keys that do
    subject: dict[str, str] = field(default_factory=dict)  # as it is known here, and not there
    modules: list[str] = field(default_factory=list)  # needed beside numpy and the runtime
    rounds_fp16: bool = False  # it runs a copy of an fp16 graph that really rounds
    error: str | None = None  # why the list is not whole
    left_out: list[str] = field(default_factory=list)  # flags that a host does not get

    def leave_out(self, *flags: str) -> None:
        self.left_out += flags
        self.flags = {flag: path for flag, path in self.flags.items() if flag not in flags}


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None) -> None:
        raw = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, formatter_class=raw)
        self.add_argument(
            "--list-files", action="store_true", help="print what it would read and write, as JSON"
        )

        self.add_argument(
            "--prepare",
            action="store_true",
            help="with --list-files: first do what needs the model",
        )

    def parse(self, implied: Callable[[Any, Files], None] | None = None) -> argparse.Namespace:
        """`implied` adds the files that no flag names."""
        args = self.parse_args()
        advice.note_script(self._option_string_actions)
        if threads := getattr(args, "threads", None):  # PyTorch reads these as it loads
            os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads))
        if args.list_files:
            files = self._named_files(args)
            try:
                if implied:
                    implied(args, files)
            except StepError as error:
                files.error = str(error)
            print(strict_json.encode(asdict(files)).decode(), end="")
            self.exit()
        return args

    def refuse(self, message: str) -> NoReturn:
        """For a command that is wrong in itself: it leaves every earlier result as it is."""
        say(f"error: {advice.in_the_users_words(message)}")
        leave_exit_code(2)
        self.exit(2)

    def _named_files(self, args: argparse.Namespace) -> Files:
        given = vars(args)
        files = Files(given.get("root", Path()), given.get("report"))
        files.modules += ["distributed"] if given.get("cluster") else []
        files.rounds_fp16 = given.get("fp16_on_cpu") is False
        for action in self._actions:
            value = given.get(action.dest)
            if action.type is model and value and written(value).exists():
                value = written(value)
            if isinstance(value, Path):
                files.flags[next(iter(action.option_strings), "")] = value
                files.reads += [] if action.type is written else [value]
        return files
