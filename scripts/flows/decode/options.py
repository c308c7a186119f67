"""The flags that say what a reference holds, which recording and checking must agree on."""

import argparse

from edgeproof import flags
from edgeproof.steps import files
from flows.models.families import DEFAULT_MODEL


def add_reference_flags(to: argparse.ArgumentParser) -> None:
    group = to.add_argument_group("the reference")
    group.add_argument("--model", default=DEFAULT_MODEL, help="a hub id or a folder")
    group.add_argument(
        "--records", type=files.read, help="chats or texts: JSONL, JSON, CSV or lines"
    )
    group.add_argument(
        "--context", type=flags.positive, help="tokens (default: a fixed cache's, or at most 2048)"
    )
    group.add_argument(
        "--steps", type=flags.positive, help="of those, how many are decoded singly (default: 512)"
    )
    flags.add_text_column(to)
