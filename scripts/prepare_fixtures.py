#!/usr/bin/env python3
"""Rebuild a pilot run's requests as prompt-free fixtures for the Frontier simulator.

Prints one JSON line. Exit 0 is PASS; 1 is STOP, with every file written; 2 is bad input.
"""

import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.console import for_programs
from edgeproof.steps import files
from edgeproof.steps.report import EXIT_CODES


def main() -> int:
    parser = files.Parser(__doc__)
    add = parser.add_argument
    add("--pilot-manifest", type=files.read, required=True, help="the selections to reproduce")
    add("--source-windows", type=files.read, required=True, help="lists the traces")
    add("--source-window-id", required=True)
    add(
        "--private-root",
        type=files.written,
        required=True,
        help="receives prompts and absolute paths",
    )
    add("--band-root", type=files.read, help="holds the pilot's own low1.jsonl and high1.jsonl")
    add("--output", type=files.written, required=True, help="receives fixtures/ and configs/")
    add("--public-manifest", type=files.written, required=True)
    add(
        "--phase6-raw-root", type=files.read, help="holds CELL/opprof/*.jsonl; wins over num_blocks"
    )
    add(
        "--tokenizer",
        type=files.model,
        help="a folder, or a hub id that is cached; never downloaded",
    )
    for recorded in ("--frontier-root", "--cache-dir", "--replayserve-root"):
        add(recorded, type=files.written, help="only recorded")
    add("--calibration", type=files.read, help='a scale for each tp, as in {"1": 0.93}')
    add("--expect-cells", type=flags.positive, default=6)
    add("--model", default="meta-llama/Llama-2-7b-hf", help="Frontier's name for it")
    add("--device", default="a100", help="Frontier's name for it")
    args = parser.parse()

    os.environ["HF_HUB_OFFLINE"] = "1"  # read when the hub's client is imported
    from flows.frontier import prepare

    exit_code, summary = prepare.run(args)
    if summary and not for_programs(json.dumps(summary, sort_keys=True) + "\n"):
        return exit_code or EXIT_CODES["error"]
    return exit_code


if __name__ == "__main__":
    raise SystemExit(main())
