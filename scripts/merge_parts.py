#!/usr/bin/env python3
"""Judge the latest prefill check again from its stored results, and write the merged report.

It runs nothing but a quantized graph's proof. check_row.py does the same after its last case.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from flows.row import reports
from flows.row.checking import judge_again, store_of


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("--length", type=flags.positive, help="L (default: the latest check's)")
    parser.add_argument("--model", help="a hub id or a folder (default: the check's)")
    args = parser.parse()

    found = reports.prefill_reports(args.root, args.length)
    length = args.length or (found[0].get("L") if found else None) or "unknown"
    with reports.MergedStep("merge_parts", args.root, length) as step:
        judge_again(step, store_of(args.root, found), args.model, None)
    step.print_summary(*reports.SUMMARY_KEYS)
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
