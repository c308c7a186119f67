#!/usr/bin/env python3
"""Build the checkout's .venv from pinned versions, with the extras that a target needs."""

from __future__ import annotations  # the system's python3 starts this script

import argparse
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

KIT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(KIT / "lib"))

VENV = KIT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
PINS = KIT / "constraints.txt"
LOG = KIT / "logs" / "setup_venv.log"
MINORS = (11, 12, 13)  # some pinned packages have no wheel for a later Python
CONVERTER_EXTRAS = {"litert-export", "litert-decode", "all", "dev"}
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
NO_CPU_BUILD = (
    f"note: {TORCH_CPU_BUILDS} gave no CPU build of torch, so the default one is installed, with "
    "several GB of CUDA libraries. To avoid that, stop this, and give an environment as PYTHON=."
)


def run_with_another_python() -> int:
    """macOS ships 3.9 as `python3`, and others 3.14, with a fitting one often beside it."""
    names = [str(PYTHON), *(f"python3.{minor}" for minor in MINORS)]
    for found in filter(None, map(shutil.which, names)):
        fits = f"import sys; sys.exit(sys.version_info[1] not in {MINORS})"
        if subprocess.run([found, "-c", fits], capture_output=True).returncode == 0:
            return subprocess.run([found, *sys.argv]).returncode
    print(
        f"error: this is Python {platform.python_version()}, and Make's own environment needs 3.11 "
        "to 3.13. Install one, and give it as SETUP_PYTHON=<interpreter>.",
        file=sys.stderr,
    )
    return 2


def lacks_wheels(extras: list[str], system: str, machine: str, macos: str) -> str:
    if system == "Darwin" and extras and (machine != "arm64" or int(macos.split(".")[0]) < 14):
        return "the pinned packages need macOS 14 on Apple silicon. Give your own, with PYTHON="
    converts = system == "Darwin" or (system, machine) == ("Linux", "x86_64")
    if CONVERTER_EXTRAS.intersection(extras) and not converts:
        return (
            f"LiteRT's converter has no build for {system} on {machine}. Export on Linux x86-64 or "
            "a Mac, and check here as its lab host, or with `make check`"
        )
    return ""


def run(*command: str | Path) -> bool:
    with LOG.open("ab") as log:
        return subprocess.run(command, stdout=log, stderr=log, cwd=KIT).returncode == 0


def pip_install(*arguments: str) -> bool:
    return run(PYTHON, "-m", "pip", "install", "--constraint", PINS.name, *arguments)


def included(extras: set[str]) -> set[str]:
    """With those that they bring, so that no later target runs pip for one of them."""
    project = (KIT / "pyproject.toml").read_text(encoding="utf-8")
    brings = dict(re.findall(r'^([\w-]+) = \[\s*"edgeproof\[(.*?)\]"', project, re.MULTILINE))
    more = {name for extra in extras & brings.keys() for name in brings[extra].split(",")}
    return extras if more <= extras else included(extras | more)


def install(extras: list[str]) -> bool:
    usable = PYTHON.exists() and run(PYTHON, "-m", "pip", "--version")
    if not usable and not run(sys.executable, "-m", "venv", VENV):
        return False
    # On Linux the default torch brings gigabytes of CUDA. A wheel that pip's settings offer
    # locally comes first, and then PyTorch's CPU build.
    if sys.platform == "linux" and TORCH_EXTRAS.intersection(extras):
        torch = ["--no-deps", "torch"]
        if not (pip_install("--no-index", *torch) or pip_install("-i", TORCH_CPU_BUILDS, *torch)):
            print(NO_CPU_BUILD, file=sys.stderr)
    return pip_install("--editable", f".[{','.join(extras)}]" if extras else ".")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*", help="extras of pyproject.toml")
    extras = parser.parse_args().extras
    if sys.version_info[1] not in MINORS:
        return run_with_another_python()
    from edgeproof.console import say
    from edgeproof.storage.files import exclusive
    from edgeproof.storage.keys import content_key

    if lack := lacks_wheels(extras, platform.system(), platform.machine(), platform.mac_ver()[0]):
        say(f"error: {lack}.")
        return 2
    key = content_key(pins=PINS, project=KIT / "pyproject.toml")[:12]
    stamps = [VENV / f"installed-{extra}-{key}" for extra in sorted(included({"base", *extras}))]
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
