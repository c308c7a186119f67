#!/usr/bin/env python3
"""Verify a bundle: hash its files, and judge its gates again from the evidence in it.

Nothing is written into the bundle. Without --run and --public-key it needs only Python.
"""

import sys
from argparse import Namespace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags, machine
from edgeproof.backends.options import RunOptions, processor_name
from edgeproof.steps import files
from edgeproof.steps.step import Step
from edgeproof.storage.folders import Origin, report_in
from flows.bundle.verifying import verify
from flows.models import DEFAULT_MODEL


def folder_of(args: Namespace) -> Path:
    origin = Origin.of_model(args.model or DEFAULT_MODEL, args.root)
    if args.graph:
        origin = Origin.of_graph(args.graph, args.root)
    return Path(args.bundle or origin.folder(args.root, args.name, claim=False) / "bundle")


def is_run(args: Namespace) -> bool:
    """A processor or an option that is named asks for it too."""
    return bool(args.run) or RunOptions.from_flags(args, 1) != RunOptions(1)


def report_of(args: Namespace) -> Path | None:
    """A run on this host is new evidence. Its report never lies inside the bundle."""
    if not (args.report or is_run(args)):
        return None
    folder = folder_of(args).resolve()
    stem = f"{folder.parent.name}_{folder.name}"
    path = args.report or report_in(args.root / "results" / "verified", stem, processor_name(args))
    return None if path.resolve().is_relative_to(folder) else path


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument(
        "bundle", type=files.read, metavar="DIR", nargs="?", help="default: by --graph or --model"
    )
    parser.add_argument("--graph", type=files.read, help="which the bundle must hold")
    parser.add_argument("--model", help="of which it must be; alone, that of its output head")
    flags.add_name(parser)
    parser.add_argument("--run", action="store_true", help="replay the example on this host")
    parser.add_argument(
        "--report", type=files.written, help="default, with --run: under results/verified/"
    )
    parser.add_argument("--public-key", type=files.read, help="demand its signature, in DIR.sig")
    flags.add_provider(parser)
    args = parser.parse()

    options = None
    with Step("verify_bundle", report_of(args), args.root) as step:
        if is_run(args):
            options = RunOptions.from_flags(args, machine.default_threads(4))
        verify(step, folder_of(args), options, args.public_key, args.graph, args.model)
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
