#!/usr/bin/env python3
"""Export a transformers model, check and measure each variant, and bundle those that pass.

Writes ROOT/results/<model>/qualify.json and qualify.md. Exit 0 means that fp32 passes, that no
variant has a bug, and that each one that --variant names is bundled.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.compare.limits import BUDGET_FLAGS
from edgeproof.errors import StepError
from edgeproof.steps import files
from edgeproof.steps.step import Step
from flows.qualify import tables
from flows.qualify.options import add_model_flags, folder_of
from flows.qualify.place import name_of
from flows.qualify.qualifying import VARIANTS, qualify
from flows.toolchains.registry import unknown_recipe


def main() -> int:
    parser = flags.parser(__doc__)
    add_model_flags(parser)
    parser.add_argument(
        "--variant",
        nargs="+",
        choices=VARIANTS,
        help="default: fp16 int8, or a16w8 int8 for an NPU. fp32 is always checked",
    )
    parser.add_argument(
        "--goal", choices=flags.GOALS, default="speed", help="of a quantized variant"
    )
    parser.add_argument("--threads", type=flags.positive, help="threads for the runtime")
    parser.add_argument("--int8-recipe", nargs="+", default=[], help="in place of the search")
    parser.add_argument("--sign-key", type=files.written, help="to sign each bundle with")
    flags.add_fp16(parser)
    flags.add_provider(parser)
    flags.add_host(parser, required=False)
    flags.add_limits(parser, BUDGET_FLAGS)
    flags.add_gates(parser)
    args = parser.parse()

    folder = folder_of(args, name_of(args))
    mistyped = unknown_recipe(args.int8_recipe, "int8", args.runtime)
    if mistyped and folder.summary.exists():  # the last run's results stand
        parser.refuse(mistyped)
    tables.make_room(folder)
    with Step("qualify_model", folder.summary, args.root) as step:
        if mistyped:
            raise StepError(mistyped)
        qualify(step, args, folder)
    step.print_summary("variants")
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
