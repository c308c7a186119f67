#!/usr/bin/env python3
"""Run a prefill graph on XNNPACK over the records in ROOT/ref, and judge it against PyTorch.

Each run that works writes results/cpu_check_L<L>_part<k>.json, and the one that ends the work
writes results/cpu_check_L<L>.json. Run it again to go on after a deadline or a kill.
"""

import sys
from argparse import Namespace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags, machine
from edgeproof.backends.options import RunOptions
from edgeproof.running.workers import Schedule
from edgeproof.steps import files
from flows.row import reports
from flows.row.checking import check_row
from flows.row.subject import Subject, declare_records


def declare(args: Namespace, declared: files.Files) -> None:
    graph = args.root / args.tflite
    declared.report = reports.merged_path(args.root, reports.length_of(graph, args.root))
    declare_records(args, declared, "--tflite", graph)


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("--tflite", type=files.written, required=True, help="relative to ROOT")
    parser.add_argument("--model", help="a hub id or a folder (default: the reference's)")
    parser.add_argument(
        "--precision", choices=flags.PRECISION_NAMES, help="default: as in the file's name, or fp32"
    )
    parser.add_argument("--reference", type=files.read, help="its folder (default: ROOT/ref)")
    parser.add_argument("--pack", choices=("0", "1"), default="1", help="0: one record a run")
    flags.add_emulate(parser)
    flags.add_schedule(parser)
    args = parser.parse(declare)

    graph = args.root / args.tflite
    length = reports.length_of(graph, args.root)
    with reports.MergedStep("check_row", args.root, length, args.emulate) as step:
        subject = Subject.open(step, graph, args.model, args.precision, args.reference)
        options = RunOptions(args.threads or machine.default_threads(8)).emulated(args)
        check_row(step, subject, options, Schedule.from_flags(args), args.pack == "1")
    step.print_summary(*reports.SUMMARY_KEYS)
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
