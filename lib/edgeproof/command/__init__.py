"""The installed `edgeproof` command: a target or one script, in the user's own folder."""

import argparse
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from edgeproof import advice
from edgeproof.advice import SWITCHES, flag_of
from edgeproof.command import targets
from edgeproof.console import EXIT_CODE_FILE, for_programs, say
from edgeproof.errors import StepError, nearest
from edgeproof.kit import KIT, SCRIPTS
from edgeproof.running.children import hand_over
from edgeproof.storage.temporary import temporary_folder
from edgeproof.version import __version__

# These targets are one script each, so they need no Make.
_SCRIPTS = {
    "check": "check_graph.py",
    "qualify": "qualify_model.py",
    "verify": "verify_bundle.py",
    "locate": "locate_fault.py",
    "report": "render_report.py",
}
_LISTS = ("VARIANT", "INT8_RECIPE")
_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)


def main() -> int:
    try:
        return _run(sys.argv[1:])
    except StepError as error:
        say(f"error: {error}")
        return 2


def _run(words: list[str]) -> int:
    known = targets.descriptions()
    if words in ([], ["-h"], ["--help"], ["help"]):
        for_programs(_overview(known))
        return 0
    if words == ["--version"]:
        for_programs(f"edgeproof {__version__}\n")
        return 0
    if words[0].endswith(".py") and "=" not in words[0]:
        scripts = sorted(path.name for path in SCRIPTS.glob("*.py"))
        if words[0] not in scripts:
            raise StepError(f"there is no script {words[0]}. Choose one of: {', '.join(scripts)}.")
        os.environ[advice.TYPED] = advice.COMMAND_WITH_FLAGS
        return hand_over([sys.executable, SCRIPTS / words[0], *words[1:]])
    target = next((word for word in words if not _VARIABLE.fullmatch(word)), "")
    if target not in known:
        raise StepError(
            f"there is no target {target!r}.{nearest(target, known)} See `edgeproof --help`."
        )
    words.remove(target)
    uses_variables = any(word.partition("=")[0] in targets.VARIABLES for word in words)
    typed = advice.COMMAND_WITH_VARIABLES if uses_variables else advice.COMMAND_WITH_FLAGS
    os.environ[advice.TYPED] = typed
    goals, variables, flags = _parse(target, words, known)
    needs_make = goals[1:] or Path("local.mk").exists() or _names_a_host(variables)
    if target not in _SCRIPTS or needs_make:
        return _make(goals, variables, flags)
    targets.refuse_unread(goals, list(variables), (), ("MAC", "NPU"))
    python = variables.get("PYTHON") or sys.executable
    return hand_over([python, SCRIPTS / _SCRIPTS[target], *script_flags(target, variables), *flags])


def _names_a_host(variables: dict[str, str]) -> bool:
    return any(name.endswith(("_HOST", "_EP_DIR")) and text for name, text in variables.items())


def _overview(known: dict[str, str]) -> str:
    listed = "".join(f"  {name:<15}{text.partition(': ')[0]}\n" for name, text in known.items())
    return (
        "usage: edgeproof TARGET [--flag VALUE | VARIABLE=VALUE]...\n"
        "       edgeproof SCRIPT.py [FLAGS]\n\n"
        "Prove that a converted graph is still the same model, and ran where you meant it to.\n\n"
        f"targets:\n{listed}\n"
        "`edgeproof TARGET --help` lists what a target takes, and --version gives the version.\n"
        "The exit code is 0 for a pass, 1 for a failure, 2 for an error and 3 if work remains.\n"
    )


def _parse(
    target: str, words: list[str], known: dict[str, str]
) -> tuple[list[str], dict[str, str], list[str]]:
    """The targets, their variables, and the flags that are the script's own."""
    script = (
        f"{_SCRIPTS[target]}: see `edgeproof {_SCRIPTS[target]} --help`"
        if target in _SCRIPTS
        else "its main script"
    )
    parser = argparse.ArgumentParser(
        f"edgeproof {target}",
        description=known[target].partition(": ")[0] + ".",
        epilog=f"Any other flag goes to {script}.",
        allow_abbrev=False,
    )
    for name in (*targets.read_by(target), "THREADS"):
        form: dict = {"nargs": "+"} if name in _LISTS else {}
        form = {"action": "store_const", "const": "1"} if name in SWITCHES else form
        if name != "ARGS":
            told = f"{targets.VARIABLES[name]} (or {name}=)"
            parser.add_argument(flag_of(name), dest=name, help=told, **form)
    goals, variables, rest = [target], dict[str, str](), list[str]()
    for word in words:
        pair = _VARIABLE.fullmatch(word)
        is_a_value = bool(rest) and rest[-1].startswith("-") and "=" not in rest[-1]
        if pair and (pair[1] in targets.VARIABLES or not is_a_value):
            variables[pair[1]] = pair[2]
        elif word in known and not rest:
            goals.append(word)
        else:
            rest.append(word)
    given, flags = parser.parse_known_args(rest)
    for name, value in vars(given).items():
        if value is not None:
            variables[name] = " ".join(value) if isinstance(value, list) else value
    return goals, variables, flags


def script_flags(target: str, variables: dict[str, str]) -> list[str]:
    """What the Makefile's one line for that target gives its script."""
    taken = targets.read_by(target)
    taken += {"check": ["THREADS", "CLUSTER"], "verify": [], "report": []}.get(target, ["THREADS"])
    flags = []
    for name in taken:
        if not (value := variables.get(name)) or name == "ARGS":
            continue
        if name == "BUNDLE":
            flags.append(value)
        elif name in _LISTS:
            flags += [flag_of(name), *value.split()]
        elif name in SWITCHES:
            flags += [flag_of(name)] if value != "0" else []
        else:
            flags.append(f"{flag_of(name)}={value}")
    return flags + shlex.split(variables.get("ARGS", ""))


def _make(goals: list[str], variables: dict[str, str], flags: list[str]) -> int:
    if not (make := shutil.which("make")):
        raise StepError(
            f"GNU Make is not installed. {', '.join(_SCRIPTS)} run without it, but for lab hosts "
            "and local.mk. Install it, or run the scripts one by one: edgeproof SCRIPT.py."
        )
    if flags:
        variables["ARGS"] = f"{variables.get('ARGS', '')} {shlex.join(flags)}".strip()
    settings = [f"{name}={text}" for name, text in {"PYTHON": sys.executable, **variables}.items()]
    with temporary_folder() as folder:
        env = {**os.environ, EXIT_CODE_FILE: str(left := folder / "code")}
        child = subprocess.Popen([make, "-f", KIT / "Makefile", *settings, *goals], env=env)
        signal.signal(signal.SIGINT, lambda *_: None)  # the step gets Ctrl-C too, and reports it
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        if not child.wait():
            return 0
        return (int(left.read_text()) if left.exists() else 0) or 2
