#!/usr/bin/env python3
"""Build the checkout's .venv from pinned versions, with the extras that a target needs."""

import argparse
import subprocess
import sys
from pathlib import Path

KIT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(KIT / "lib"))

if sys.version_info < (3, 10):  # noqa: UP036 - the system's python3 starts this script
    sys.exit("error: edgeproof needs Python 3.10 or newer as `python3`, or PYTHON=<interpreter>.")

from edgeproof.console import say
from edgeproof.storage.files import exclusive
from edgeproof.storage.keys import content_key

VENV = KIT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
PINS = KIT / "constraints.txt"
LOG = KIT / "logs" / "setup_venv.log"
TORCH_EXTRAS = {
    "torch",
    "litert-export",
    "litert-decode",
    "onnx-export",
    "onnx-decode",
    "qualify",
    "all",
    "dev",
}
TORCH_CPU_BUILDS = "https://download.pytorch.org/whl/cpu"


def run(*command: str | Path) -> bool:
    with LOG.open("ab") as log:
        return subprocess.run(command, stdout=log, stderr=log, cwd=KIT).returncode == 0


def pip_install(*arguments: str) -> bool:
    return run(PYTHON, "-m", "pip", "install", "--constraint", PINS.name, *arguments)


def install(extras: list[str]) -> bool:
    usable = PYTHON.exists() and run(PYTHON, "-m", "pip", "--version")
    if not usable and not run(sys.executable, "-m", "venv", VENV):
        return False
    # On Linux the default torch brings gigabytes of CUDA. A wheel that pip's settings offer
    # locally comes first, then PyTorch's CPU build; failing both, the default one will do.
    if sys.platform == "linux" and TORCH_EXTRAS.intersection(extras):
        torch = ["--no-deps", "torch"]
        _ = pip_install("--no-index", *torch) or pip_install("-i", TORCH_CPU_BUILDS, *torch)
    return pip_install("--editable", f".[{','.join(extras)}]" if extras else ".")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*", help="extras of pyproject.toml")
    extras = parser.parse_args().extras

    key = content_key(pins=PINS, project=KIT / "pyproject.toml")[:12]
    stamps = [VENV / f"installed-{extra}-{key}" for extra in ["base", *extras]]
    with exclusive(VENV / "setup"):
        if PYTHON.exists() and all(stamp.exists() for stamp in stamps):
            return 0
        say(f"setting up {VENV} ({', '.join(extras) or 'base'}); pip's output is in {LOG}")
        LOG.parent.mkdir(exist_ok=True)
        if not install(extras):
            say(f"error: the installation failed. See {LOG}, or give PYTHON=<interpreter>.")
            return 2
        for stamp in stamps:
            stamp.touch()
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
