#!/usr/bin/env python3
"""Export a language model's decoder as a LiteRT prefill graph of one fixed length."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.steps import files
from edgeproof.steps.step import Step
from edgeproof.storage.folders import Origin
from flows.inputs.texts import read_texts
from flows.models import DEFAULT_MODEL
from flows.row.exporting import EXPORTED, default_output, export_row
from flows.row.preflight import preflight
from flows.row.reports import SharedStep


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument(
        "--model", type=files.model, default=DEFAULT_MODEL, help="a hub id or a folder"
    )
    parser.add_argument("--length", type=flags.positive, default=1024, help="L, in tokens")
    parser.add_argument("--precision", choices=EXPORTED, default="fp32")
    parser.add_argument("--output", type=files.written, help="default: under ROOT/cache/graphs/")
    parser.add_argument("--reference", type=files.read, help="its folder (default: ROOT/ref)")
    only = parser.add_argument_group("preflight")
    only.add_argument("--preflight", action="store_true", help="only say what cpu-check will take")
    only.add_argument("--records", type=files.read, help="the texts, for the time that it takes")
    only.add_argument(
        "--checked-elsewhere", action="store_true", help="leave out the check's needs"
    )
    flags.add_text_column(parser)
    flags.add_name(parser)
    args = parser.parse()

    graph = args.output
    if not graph:
        name = Origin.of_model(args.model, args.root).folder(args.root, args.name).name
        graph = default_output(args.root, name, args.length, args.precision)
    if args.preflight:
        with Step("preflight", None, args.root) as step:
            preflight(
                step,
                args.model,
                args.length,
                args.precision,
                graph,
                read_texts(args.records, column=args.text_column) if args.records else None,
                not args.checked_elsewhere,
            )
        return step.exit_code
    report = args.root / "results" / f"export_row_L{args.length}.json"
    with SharedStep("export_row", report, args.root) as step:
        export_row(step, args.model, args.length, args.precision, graph, args.reference)
    step.print_summary("tflite", "tflite_bytes", "L", "precision")
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
