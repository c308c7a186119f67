#!/usr/bin/env python3
"""Write the smallest, fastest or leanest quantized version of a graph that passes the gates.

The recipe is chosen on --search and judged once on --held-out. Both are references, as for
check_graph.py, and may share no input. Nothing is written to --output unless every gate holds.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags, machine
from edgeproof.compare.precision import Limits
from edgeproof.compare.reference import OutputOptions
from edgeproof.runtimes.options import RunOptions
from edgeproof.steps import files
from edgeproof.steps.step import Step
from flows.quantize.publish import Job, quantize


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("--graph", type=files.read, required=True, help="the fp32 graph")
    parser.add_argument("--output", type=files.written, required=True, help="the graph to write")
    parser.add_argument("--search", type=files.read, required=True, help="cases to choose on")
    parser.add_argument("--held-out", type=files.read, required=True, help="cases to judge on")
    parser.add_argument("--report", type=files.written, required=True)
    parser.add_argument("--threads", type=flags.positive, help="threads for the runtime")
    parser.add_argument("--precision", choices=("int8", "int4"), default="int8")
    parser.add_argument("--goal", choices=flags.GOALS, default="size")
    parser.add_argument("--recipe", nargs="+", default=[], help="try only these")
    flags.add_gates(parser)
    args = parser.parse()

    with Step("quantize_graph", args.report, args.root) as step:
        job = Job(
            args.graph,
            args.output,
            args.search,
            args.held_out,
            Limits.from_flags(args.precision, args),
            RunOptions(args.threads or machine.default_threads(4)),
            OutputOptions.from_flags(args),
            args.goal,
            tuple(args.recipe),
        )
        quantize(step, job)
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
