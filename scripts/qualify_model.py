#!/usr/bin/env python3
"""Export a transformers model, check and measure each variant, and bundle those that pass.

Writes ROOT/results/<model>/qualify.json and qualify.md. Exit 0 means that fp32 passes and that no
variant has a bug. One that is only too coarse is shown as such, and is not bundled.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.steps.step import Step
from flows.qualify.options import add_model_flags, folder_of
from flows.qualify.qualifying import qualify

VARIANTS = ("fp32", "fp16", "int8", "int4")


def main() -> int:
    parser = flags.parser(__doc__)
    add_model_flags(parser)
    parser.add_argument(
        "--variant",
        nargs="+",
        choices=VARIANTS,
        default=VARIANTS[:3],
        help="fp32 is always checked",
    )
    parser.add_argument(
        "--goal", choices=flags.GOALS, default="speed", help="of a quantized variant"
    )
    parser.add_argument("--threads", type=flags.positive, help="threads for the runtime")
    flags.add_fp16(parser)
    args = parser.parse()

    folder = folder_of(args)
    with Step("qualify_model", folder.model / "qualify.json", args.root) as step:
        qualify(step, args, folder)
    step.print_summary("variants")
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
