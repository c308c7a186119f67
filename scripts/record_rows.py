#!/usr/bin/env python3
"""Record the unmodified transformers model, in fp32, on a set of records.

Writes ROOT/ref/ and ROOT/fixtures/red_arms.json, which the next recording replaces.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.steps import files
from flows.models import DEFAULT_MODEL
from flows.row.recording import record_rows
from flows.row.reports import SharedStep


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument(
        "--model", type=files.model, default=DEFAULT_MODEL, help="a hub id or a folder"
    )
    parser.add_argument("--length", type=flags.positive, default=1024, help="the graph's L")
    parser.add_argument("--records", type=files.read, help="texts: JSONL, CSV, or one a line")
    parser.add_argument(
        "--keep-in", type=files.written, help="a folder that also gets it, for --reference"
    )
    flags.add_text_column(parser)
    args = parser.parse()

    with SharedStep("record_rows", args.root / "results" / "record_rows.json", args.root) as step:
        record_rows(step, args.model, args.records, args.length, args.keep_in, args.text_column)
    step.print_summary("model", "revision", "records")
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
