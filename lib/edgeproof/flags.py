"""Command-line flags that several scripts share. Nothing heavy is imported: --help is instant."""

import argparse
import math
import re
from pathlib import Path
from typing import Any

from edgeproof.backends.processors import CPU_PROVIDER, DEVICE_TYPES
from edgeproof.compare import limits
from edgeproof.graphs import precision
from edgeproof.graphs.state import NONE
from edgeproof.steps.files import Parser, model, read, written

PRECISION_NAMES = tuple(precision.PRECISIONS)
GOALS = ("speed", "memory", "size")


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number")
    return value


def seconds(text: str) -> float:
    if (value := finite(text)) < 0:
        raise argparse.ArgumentTypeError(f"{text!r} is a negative time")
    return value


def pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def pairs(text: str) -> list[tuple[str, str]]:
    """A value may hold spaces, as paths do: the next pair starts at the next `word=`."""
    return [pair(part) for part in re.split(r"\s+(?=[\w.]+=)", text.strip())]


def parser(description: str | None) -> Parser:
    """A script's parser, with the --root that nearly every step has."""
    made = Parser(description)
    made.add_argument(
        "--root", type=written, default=Path(), help="holds results/, logs/ and cache/ (default: .)"
    )
    return made


def add_schedule(to: argparse.ArgumentParser) -> None:
    """The flags of `workers.Schedule.from_flags`, and --threads."""
    group = to.add_argument_group("running")
    group.add_argument("--threads", type=positive, help="threads for the runtime")
    group.add_argument("--deadline-s", type=seconds, help="start no case after this; exit 3")
    group.add_argument("--time-limit-s", type=seconds, help="for one load or case (default: 1800)")
    group.add_argument("--cluster", help="a Dask scheduler's address, `local` or `local:N`")
    group.add_argument("--stall-s", type=seconds, help="for a cluster's next result (default: 300)")
    add_restored(group)


def add_restored(to: Any) -> None:
    """A host has no model, so it is sent the graph with the model's weights put back."""
    to.add_argument("--restored", type=read, help=argparse.SUPPRESS)


def add_emulate(to: Any) -> None:
    to.add_argument(
        "--emulate", type=str.lower, metavar="CPU", help="an Arm CPU under QEMU, as cortex-a76"
    )


def add_provider(
    to: argparse.ArgumentParser, default: str | None = CPU_PROVIDER, can_emulate: bool = True
) -> None:
    """The flags of `RunOptions.from_flags`."""
    group = to.add_argument_group("the processor")
    if can_emulate:
        add_emulate(group)
    group.add_argument(
        "--provider", default=default, help="an ONNX execution provider, or LiteRT's gpu or npu"
    )
    group.add_argument("--ep-dir", help="the provider's plugin library, or its folder")
    group.add_argument("--device-type", type=str.upper, choices=DEVICE_TYPES, help="of a provider")
    _add_key_values(group, "--provider-option")
    _add_key_values(group, "--session-option")


def _add_key_values(to: Any, flag: str) -> None:
    """The flag takes one pair each time. Its plural takes several at once, as Make gives them."""
    single = to.add_argument(flag, type=pair, action="append", default=[], metavar="KEY=VALUE")
    to.add_argument(
        f"{flag}s", type=pairs, action="extend", dest=single.dest, metavar="'KEY=VALUE ...'"
    )


def add_name(to: argparse.ArgumentParser) -> None:
    to.add_argument("--name", help="the folder under results/ (default: after its source)")


def add_model_or_reference(to: argparse.ArgumentParser) -> None:
    """What a graph is compared with."""
    to.add_argument("--model", type=model, help="a hub id, a folder or FILE.py:FUNCTION")
    to.add_argument("--inputs", type=read, help="texts, pairs, or a folder of images or audio")
    to.add_argument("--reference", type=read, help="recorded inputs and outputs")
    add_text_column(to)
    add_name(to)


def add_text_column(to: argparse.ArgumentParser) -> None:
    to.add_argument("--text-column", help="the column or key of the texts, if it has no usual name")


def add_fp16(to: argparse.ArgumentParser) -> None:
    to.add_argument(
        "--fp16-on-cpu", action="store_true", help="it ships to a CPU: do not look for overflow"
    )


def add_host(to: argparse.ArgumentParser, required: bool) -> None:
    """The flags of `hosts.ssh.Host.from_flags`."""
    to.add_argument("--host", required=required, help="a name that ssh knows")
    to.add_argument("--python", default="python3", help="the host's interpreter")
    to.add_argument(
        "--dir", default="edgeproof-host", help="our folder there, from the home folder"
    )
    to.add_argument("--setup", help="a command for its shell, such as `conda activate npu`")
    to.add_argument("--ssh-config", type=read, help="instead of ~/.ssh/config")


def add_limits(to: argparse.ArgumentParser, helps: dict[str, str]) -> None:
    group = to.add_argument_group("gates (the defaults follow the precision)")
    for name, text in helps.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=finite, metavar="X", help=text)


def add_task_limits(to: argparse.ArgumentParser) -> None:
    """The flags of `Limits.from_flags`."""
    add_limits(to, limits.FLAGS)
    # `qualify` tells its steps how many graphs the held-out samples have judged, counting this one,
    # and whether the graph is half of an encoder-decoder.
    to.add_argument("--candidate", type=positive, help=argparse.SUPPRESS)
    to.add_argument("--integer-only", action="store_true", help="no tensor may be a float")
    to.add_argument("--one-of-a-pair", action="store_true", help=argparse.SUPPRESS)


def add_tuned(to: argparse.ArgumentParser) -> None:
    to.add_argument(
        "--tuned", action="store_true", help="a tool moved the weights on purpose, as GPTQ does"
    )


def add_gates(to: argparse.ArgumentParser) -> None:
    """The flags of `Limits.from_flags` and of `OutputOptions.from_flags`."""
    add_task_limits(to)
    add_outputs(to)


def _state(text: str) -> list[tuple[str, str]]:
    return list(NONE.items()) if text.strip().lower() == "none" else pairs(text)


def add_state(to: Any) -> None:
    to.add_argument(
        "--state",
        type=_state,
        action="extend",
        default=[],
        metavar="'OUTPUT=INPUT ...'",
        help="of a stream, or none",
    )


def add_outputs(to: argparse.ArgumentParser) -> None:
    group = to.add_argument_group("outputs")
    repeated_pair: dict[str, Any] = {"type": pair, "action": "append", "default": []}
    group.add_argument(
        "--meaning",
        **repeated_pair,
        metavar="OUTPUT=KIND",
        help="such as y=logits,axis=1,valid=attention_mask",
    )
    group.add_argument(
        "--sizes",
        type=pairs,
        action="extend",
        default=[],
        metavar="'AXIS=16..64 ...'",
        help="that matter",
    )
    add_state(group)
    group.add_argument("--logits", nargs="*", metavar="OUTPUT", help="the outputs that are logits")
    group.add_argument(
        "--exclude",
        nargs="+",
        action="extend",
        default=[],
        metavar="OUTPUT",
        help="or a pattern: 'present.*'",
    )
    group.add_argument(
        "--rename", **repeated_pair, metavar="GRAPH=STORED", help="a tensor's name in the reference"
    )
