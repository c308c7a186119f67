"""The installed `edgeproof` command: the Makefile, or one script, in the user's own folder."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from edgeproof.console import say


def kit() -> Path:
    """The folder that holds Makefile, scripts/ and lib/: inside a wheel, or the checkout."""
    package = Path(__file__).resolve().parent
    return package / "kit" if (package / "kit").is_dir() else package.parents[1]


def main() -> int:
    arguments = sys.argv[1:]
    if arguments and arguments[0].endswith(".py"):
        script = kit() / "scripts" / arguments[0]
        if not script.is_file():
            known = ", ".join(sorted(path.name for path in script.parent.glob("*.py")))
            say(f"error: there is no script {arguments[0]}. Choose one of: {known}.")
            return 2
        command = [sys.executable, str(script), *arguments[1:]]
    elif make := shutil.which("make"):
        targets = ["help"] if arguments in (["-h"], ["--help"]) else arguments
        command = [make, "-f", str(kit() / "Makefile"), f"PYTHON={sys.executable}", *targets]
    else:
        say("error: targets need GNU Make. Install it, or run one step: edgeproof check_graph.py")
        return 2
    if sys.platform != "win32":
        os.execv(command[0], command)  # so that signals reach the step itself
    signal.signal(signal.SIGINT, lambda *_: None)  # the step gets Ctrl-C too, and reports it
    return subprocess.run(command).returncode
