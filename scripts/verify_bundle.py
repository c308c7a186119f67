#!/usr/bin/env python3
"""Verify a bundle: hash its files, and judge its gates again from the evidence in it.

Nothing is written into the bundle. Without --run and --public-key it needs only Python.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags, machine
from edgeproof.backends.options import RunOptions
from edgeproof.steps import files
from edgeproof.steps.step import Step
from edgeproof.storage.folders import Origin
from flows.bundle.verifying import verify
from flows.models import DEFAULT_MODEL


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument(
        "bundle", type=files.read, metavar="DIR", nargs="?", help="default: by --graph or --model"
    )
    parser.add_argument("--graph", type=files.read, help="which the bundle must hold")
    parser.add_argument("--model", help="of which it must be; alone, that of its output head")
    flags.add_name(parser)
    parser.add_argument("--run", action="store_true", help="replay the example on this host")
    parser.add_argument("--public-key", type=files.read, help="demand its signature, in DIR.sig")
    flags.add_provider(parser)
    args = parser.parse()

    with Step("verify_bundle", None, args.root) as step:
        options = RunOptions.from_flags(args, machine.default_threads(4))
        run = args.run or options != RunOptions(options.threads)
        origin = Origin.of_model(args.model or DEFAULT_MODEL, args.root)
        if args.graph:
            origin = Origin.of_graph(args.graph, args.root)
        folder = args.bundle or origin.folder(args.root, args.name, claim=False) / "bundle"
        verify(step, folder, options if run else None, args.public_key, args.graph, args.model)
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
