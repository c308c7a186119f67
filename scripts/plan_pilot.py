#!/usr/bin/env python3
"""Write a pilot manifest for a trace that no hardware pilot has run, for prepare_fixtures.py.

The private root receives the bands, source_windows.json and pilot_manifest.json.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.steps import files
from flows.frontier import plan
from flows.frontier.formats import FORMATS
from flows.frontier.selection import POOL_SIZE


def cell(text: str) -> tuple[int, ...]:
    if text.count(":") != 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not TP:MNS:NUM_BLOCKS, as in 2:64:32768")
    return tuple(map(flags.positive, text.split(":")))


def anchor(text: str) -> float:
    if not 0 <= (value := flags.finite(text)) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not from 0 to 1")
    return value


def main() -> int:
    parser = files.Parser(__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--trace", type=files.read)
    source.add_argument("--sample", action="store_true", help="use the built-in workload")
    add = parser.add_argument
    add("--format", type=str.lower, choices=FORMATS, default="native")
    add("--private-root", type=files.written, required=True, help="receives all files; mode 0700")
    add(
        "--tokenizer", type=files.model, help="a folder or hub id, for text without an input_length"
    )
    add("--window-id", default="w0")
    add("--cell", type=cell, action="append", metavar="TP:MNS:NUM_BLOCKS", help="default: six")
    add("--low-anchor", type=anchor, default=0.25, help="the share of low1 to select")
    add("--high-anchor", type=anchor, default=0.75, help="the share of high1 to select")
    add("--pool-size", type=flags.positive, default=POOL_SIZE, help="for cells whose TP is not 4")
    return plan.run(parser.parse())


if __name__ == "__main__":
    raise SystemExit(main())
