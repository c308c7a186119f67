#!/usr/bin/env python3
"""Verify a bundle: hash its files, and judge its gates again from the evidence in it.

Nothing is written into the bundle. Without --run it needs only Python.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.steps import files
from edgeproof.steps.step import Step
from flows.bundle.verifying import verify


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("bundle", type=files.read, metavar="DIR")
    parser.add_argument("--run", action="store_true", help="replay the example on this host's CPU")
    args = parser.parse()

    with Step("verify_bundle", None, args.root) as step:
        verify(step, args.bundle, args.run)
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
