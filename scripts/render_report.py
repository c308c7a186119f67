#!/usr/bin/env python3
"""Show every report under ROOT/results on one page.

Writes report.html, junit.xml and report.md there. Exit 0 means that they are written, whatever
verdicts they show.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.console import chatter_to
from edgeproof.errors import StepError, require
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.files import discard, write_bytes
from flows.page.runs import read_runs
from flows.page.table import Table


def main() -> int:
    args = flags.parser(__doc__).parse_args()
    results = args.root / "results"
    paths = [results / name for name in ("report.html", "junit.xml", "report.md")]

    with Step("render_report", None, args.root) as step:
        for path in paths:  # an old page must not outlive a failure to make the new one
            discard(path, b"| Model | Precision |" if path.suffix == ".md" else b"edgeproof")
        if not (runs := read_runs(results)):
            raise StepError(f"{results} holds no report. Run a check first, such as `make check`.")
        table = Table.of(runs)
        with chatter_to(step.log()):
            require("jinja2", "report")
            require("matplotlib", "report")
            from flows.page import formats
            from flows.page.shipping import shipments

            page = formats.html(runs, table, shipments(results))
            texts = page, formats.junit(runs), formats.markdown(table)
        for path, text in zip(paths, texts, strict=True):
            write_bytes(path, text.encode())
        step.checks.append(Check("reports_shown", len(runs), ">", 0))
        step.message_on_pass = f"{paths[0]} is written. It shows: {table.tally}"
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
