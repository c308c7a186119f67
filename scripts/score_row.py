#!/usr/bin/env python3
"""Judge a folder of <id>__<arm>.npy hidden states, the model's own head included.

Writes results/score_<TAG>.json.
"""

import sys
from argparse import Namespace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.steps import files
from edgeproof.steps.step import Step
from edgeproof.storage.store import file_stem
from flows.row.checking import score_folder
from flows.row.reports import SUMMARY_KEYS
from flows.row.subject import declare_records


def report_of(args: Namespace) -> Path:
    return args.root / "results" / f"score_{file_stem(args.tag)}.json"


def declare(args: Namespace, declared: files.Files) -> None:
    declared.report = report_of(args)
    declare_records(args, declared, "--hidden-dir", args.root / args.hidden_dir)


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("--hidden-dir", type=files.written, required=True, help="relative to ROOT")
    parser.add_argument("--tag", required=True, help="names the report")
    parser.add_argument("--model", help="a hub id or a folder (default: the reference's)")
    parser.add_argument(
        "--precision", choices=flags.PRECISION_NAMES, help="default: the check's, or fp32"
    )
    parser.add_argument(
        "--length", type=flags.positive, help="longer records are listed as skipped"
    )
    parser.add_argument(
        "--reference", type=files.read, help="its folder (default: the check's, or ROOT/ref)"
    )
    args = parser.parse(declare)

    with Step("score_row", report_of(args), args.root) as step:
        score_folder(
            step,
            args.root / args.hidden_dir,
            args.model,
            args.precision,
            args.length,
            args.reference,
        )
    step.print_summary(*SUMMARY_KEYS)
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
