#!/usr/bin/env python3
"""Compare every output of an .onnx or .tflite graph with a recorded reference.

The reference is an .npz or .safetensors file of <case>_<tensor> arrays (bare tensor names for one
case), or a folder of ONNX's test_data_set_N folders.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags, machine
from edgeproof.compare.precision import Limits
from edgeproof.compare.reference import OutputOptions
from edgeproof.running.graph_check import run_check
from edgeproof.running.workers import Schedule
from edgeproof.runtimes.options import RunOptions
from edgeproof.steps import files
from edgeproof.steps.step import Step


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("--graph", type=files.read, required=True)
    parser.add_argument("--reference", type=files.read, required=True)
    parser.add_argument("--report", type=files.written, required=True)
    parser.add_argument("--precision", choices=flags.PRECISIONS, default="fp32")
    parser.add_argument("--signature", help="of a .tflite that has several")
    flags.add_provider(parser)
    flags.add_fp16(parser)
    flags.add_gates(parser)
    flags.add_schedule(parser)
    args = parser.parse()

    with Step("check_graph", args.report, args.root) as step:
        run_check(
            step,
            args.graph,
            args.reference,
            Limits.from_flags(args.precision, args),
            RunOptions.from_flags(args, args.threads or machine.default_threads(4)),
            Schedule.from_flags(args),
            OutputOptions.from_flags(args),
            args.signature,
            args.fp16_on_cpu,
        )
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
