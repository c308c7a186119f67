"""Say advice in the words of the command that the user typed.

Messages are written in Make's words, such as `make locate GRAPH=g.onnx` and MAX_DROP=. They are
put into the user's own only as they are shown.
"""

import os
import re
import shlex
from collections.abc import Collection

from edgeproof.kit import IS_INSTALLED

# The Makefile and the `edgeproof` command set this. It is empty for a script that runs alone.
TYPED = "EDGEPROOF_TYPED"
MAKE, COMMAND_WITH_VARIABLES, COMMAND_WITH_FLAGS = "make", "variables", "flags"
SWITCHES = ("FP16_ON_CPU", "INTEGER_ONLY", "TUNED")  # as flags, these take no value
_OWN_FLAGS = {"L": "--length", "DEADLINE": "--deadline-s"}
_NO_FLAG = ("ARGS", "PYTHON", "SETUP_PYTHON", "CLUSTER", "CHECK_ON", "LD_LIBRARY_PATH")

_VALUE = r"""(?:'[^']*'|"[^"]*"|[^\s`'"])*"""
_COMMAND = re.compile(rf"(?:(?<=`)|(?<=next: ))make ([a-z-]+)((?: [A-Z][A-Z_0-9]*={_VALUE})*)")
# Not the placeholder of a flag, as in --rename GRAPH=STORED, nor a part of a path.
_VARIABLE = re.compile(
    r"(?<![\w/='.-])(?<!--rename )(?<!--meaning )([A-Z][A-Z_0-9]*)=(1\b|(?=[\w<'/~]))?"
)
_FLAG = re.compile(r"(?<![\w(-])--[a-z][a-z0-9-]+")
_flags_of_the_script: set[str] = set()


def flag_of(variable: str) -> str:
    return _OWN_FLAGS.get(variable, f"--{variable.lower().replace('_', '-')}")


def note_script(flags: Collection[str]) -> None:
    _flags_of_the_script.update(flags)


def in_the_users_words(text: str) -> str:
    typed = os.environ.get(TYPED, "")
    if typed == MAKE:
        return text
    parts, end = [], 0
    for command in _COMMAND.finditer(text):
        parts += [_variables_as_flags(text[end : command.start()], typed), _command(command, typed)]
        end = command.end()
    return "".join([*parts, _variables_as_flags(text[end:], typed)])


def how_to_give_flags(text: str) -> str:
    """For a user of Make, where `text` advises a flag that has no variable; or nothing."""
    flags = [flag for flag in _FLAG.findall(text) if flag in _flags_of_the_script]
    if os.environ.get(TYPED) != MAKE or not flags or "ARGS=" in text:
        return ""
    return f"With make, a flag goes in ARGS, as in ARGS='{flags[0]} ...'."


def _command(command: re.Match[str], typed: str) -> str:
    if not (typed or IS_INSTALLED):  # a script of a clone, whose Makefile is at hand
        return command[0]
    target, variables = command.groups()
    if typed == COMMAND_WITH_VARIABLES:
        return f"edgeproof {target}{variables}"
    words = [f"edgeproof {target}"]
    for name, value in re.findall(rf" ([A-Z][A-Z_0-9]*)=({_VALUE})", variables):
        words += shlex.split(value) if name == "ARGS" else [flag_of(name), value]
    return " ".join(filter(None, words))


def _variables_as_flags(text: str, typed: str) -> str:
    def as_a_flag(variable: re.Match[str]) -> str:
        name, value = variable.groups()
        if name in _NO_FLAG or name.endswith("_HOST"):
            return variable[0]
        if typed != COMMAND_WITH_FLAGS and flag_of(name) not in _flags_of_the_script:
            return variable[0]
        if value is None or name in SWITCHES:
            return flag_of(name)
        return f"{flag_of(name)} {value}"

    return text if typed == COMMAND_WITH_VARIABLES else _VARIABLE.sub(as_a_flag, text)
