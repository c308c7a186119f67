#!/usr/bin/env python3
"""Export any transformers model in fp32, as the architecture that it names, and record PyTorch.

Writes ROOT/results/<model>/qualify_<runtime>/. A third of the inputs go to search.npz, on which a
recipe is chosen, and the rest are held out in reference.npz. The graphs have not run yet.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.steps.step import Step
from flows.models.parts import FEW_SAMPLES, Wanted
from flows.qualify.exporting import export_model
from flows.qualify.options import FIXED_LENGTH, add_model_flags, folder_of
from flows.toolchains.registry import TOOLCHAINS


def main() -> int:
    parser = flags.parser(__doc__)
    add_model_flags(parser)
    flags.add_state(parser)
    parser.add_argument("--fixed", action="store_true", help="fixed shapes in ONNX too")
    parser.add_argument("--few", action="store_true", help="fewer built-in texts, for a slow place")
    parser.add_argument(
        "--place", default="", help="where it will be checked: ends the folder's name"
    )
    args = parser.parse()

    folder = folder_of(args, args.place)
    fixed = args.fixed or TOOLCHAINS[args.runtime].fixes_shapes
    wanted = Wanted(
        args.inputs,
        args.text_column,
        fixed,
        length=(args.length or FIXED_LENGTH) if fixed else None,
        most=FEW_SAMPLES if args.few else None,
        together=True,
        state=dict(args.state),
    )
    with Step("export_model", folder.report("export"), args.root) as step:
        export_model(step, args.model, wanted, folder)
    step.print_summary("task", "parts", "samples")
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
