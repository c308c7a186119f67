#!/usr/bin/env python3
"""Export a model's final norm and output projection as an A16W8 ONNX graph.

The graph is judged on the CPU, on the held-out rows. The report is OUTPUT's name with .export.json.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.steps import files
from edgeproof.steps.step import Step
from flows.head.checkpoint import SHARD_COLUMNS
from flows.head.export import export_head
from flows.head.gates import RECIPES


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("--model", type=files.model, required=True, help="a folder or a hub id")
    parser.add_argument("--calibration", type=files.read, required=True, help="activations")
    parser.add_argument("--held-out", type=files.read, required=True, help="other activations")
    parser.add_argument("--output", type=files.written, required=True, help="an .onnx file")
    parser.add_argument(
        "--recipe", type=str.lower, choices=RECIPES, help="default: the first of them that holds"
    )
    parser.add_argument("--shard-columns", type=flags.positive, default=SHARD_COLUMNS)
    args = parser.parse()

    report = args.output.parent / f"{args.output.stem}.export.json"
    with Step("export_head", report, args.root) as step:
        export_head(
            step,
            args.model,
            args.calibration,
            args.held_out,
            args.output,
            [args.recipe] if args.recipe else RECIPES,
            args.shard_columns,
        )
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
