"""The ways in which a step ends early. Each message names the cause and the way out."""

import difflib
import importlib
import sys
from collections.abc import Iterable
from types import ModuleType

from edgeproof import machine
from edgeproof.kit import IS_INSTALLED, KIT


class StepError(Exception):
    """Bad input, or the step could not run: verdict `error`."""


class GateFailure(Exception):
    """A gate failed so that nothing further can be measured: verdict `fail`."""


class Incomplete(Exception):
    """Work remains, and another run will go on with it: verdict `incomplete`."""


def install_advice(package: str, extra: str) -> str:
    """No extra goes over a vendor's onnxruntime: pip would put the plain one in its place."""
    if machine.onnxruntime_build()[0] == "onnxruntime":
        project = "edgeproof" if IS_INSTALLED else str(KIT)
        return f'Run `{sys.executable} -m pip install "{project}[{extra}]"`.'
    kept = f"numpy=={machine.package_version('numpy')}"
    return f"Run `python -m pip install {package} {kept}`, which leaves this onnxruntime as it is."


def missing_extra(package: str, extra: str) -> StepError:
    return StepError(
        f"{package} is not installed for this Python. {install_advice(package, extra)}"
    )


def require(module: str, extra: str) -> ModuleType:
    """Import an optional package, or name the extra that brings it."""
    try:
        return sys.modules.get(module) or importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(error.name or module, extra) from error


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests what a misspelt word was meant to be; or nothing."""
    by_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_case, 1)
    return f" Did you mean {by_case[close[0]]}?" if close else ""


def first_line(error: BaseException | str, limit: int = 400) -> str:
    """A library's message, cut to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:limit].rstrip(".") if lines else type(error).__name__
