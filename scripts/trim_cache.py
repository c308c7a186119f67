#!/usr/bin/env python3
"""Show what ROOT/cache holds, and remove what no current report in ROOT/results needs.

All that goes can be computed again. It refuses while another step is running.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.steps.step import Step
from flows.cache.trimming import InUse, clean, hold_every_lock, trim
from flows.page.runs import read_runs


def what_reports_need(root: Path, dry_run: bool) -> InUse:
    in_use = InUse()
    # A preview must not cost the minutes that hashing a large graph takes.
    for run in read_runs(root / "results", by_size=dry_run):
        if run.state != "stale":
            in_use.add((run.folder / file.path for file in run.files), run.keys)
            in_use.is_recording |= (run.step, run.state) == ("record_rows", "incomplete")
    return in_use


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("--dry-run", action="store_true", help="only show it")
    parser.add_argument("--all", action="store_true", help="all that we wrote, and our logs too")
    args = parser.parse()
    if args.all and args.dry_run:
        parser.error("--dry-run shows what trimming would free, and does not go with --all")

    with Step("trim_cache", None, args.root) as step:
        if not args.dry_run:
            hold_every_lock(step)
        if args.all:
            clean(step)
        else:
            trim(step, what_reports_need(args.root, args.dry_run), args.dry_run)
    step.print_summary(*step.fields)
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
