#!/usr/bin/env python3
"""Write the smallest, fastest or leanest quantized version of a graph that passes the gates.

Candidates are chosen on some cases, and judged in turn on others. Give both sets, or else a model
or one reference, of whose cases a third serve the search. Only a graph that holds is written.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.steps import files
from edgeproof.steps.step import Step
from flows.quantize.quantizing import place_of, quantize


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("--graph", type=files.read, required=True, help="the fp32 graph")
    flags.add_model_or_reference(parser)
    parser.add_argument("--search", type=files.read, help="cases to choose on")
    parser.add_argument("--held-out", type=files.read, help="cases to judge on")
    parser.add_argument("--output", type=files.written, help="default: under results/<graph>/")
    parser.add_argument("--report", type=files.written, help="default: beside that")
    parser.add_argument("--threads", type=flags.positive, help="threads for the runtime")
    parser.add_argument("--precision", choices=("int8", "int4", "a16w8"), default="int8")
    parser.add_argument("--goal", choices=flags.GOALS, default="size")
    parser.add_argument(
        "--int8-recipe", "--recipe", dest="recipe", nargs="+", default=[], help="try only these"
    )
    parser.add_argument("--for-npu", action="store_true", help="QDQ recipes, whatever the provider")
    parser.add_argument("--fp32-report", type=files.read, help="of a check with --measure-cost")
    flags.add_provider(parser)
    flags.add_gates(parser)
    args = parser.parse()

    report = args.report or place_of(args, f"quantize_{args.precision}.json")
    with Step("quantize_graph", report, args.root) as step:
        quantize(step, args)
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
