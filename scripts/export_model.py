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
from flows.qualify.exporting import export_model
from flows.qualify.options import FIXED_LENGTH, add_model_flags, folder_of


def main() -> int:
    parser = flags.parser(__doc__)
    add_model_flags(parser)
    args = parser.parse()

    folder = folder_of(args)
    with Step("export_model", folder.report("export"), args.root) as step:
        export_model(
            step, args.model, args.inputs, args.length or FIXED_LENGTH, folder, args.text_column
        )
    step.print_summary("task", "parts", "samples")
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
