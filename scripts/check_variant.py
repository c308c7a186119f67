#!/usr/bin/env python3
"""Check one ONNX variant of a text classifier against its recorded PyTorch logits.

Reads ROOT/onnx/ and ROOT/validation/, and writes ROOT/validation/VARIANT.json.
A pass shows agreement, not task accuracy.
"""

import sys
from argparse import Namespace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.backends.options import RunOptions
from edgeproof.running.workers import Schedule
from edgeproof.steps.files import Files
from edgeproof.steps.step import Step
from flows.presets.classifier.check import THREADS, check_variant
from flows.presets.classifier.folder import GRAPH_NAMES, Folder
from flows.references.recorded import send_proof


def declare(args: Namespace, declared: Files) -> None:
    folder = Folder(args.root)
    declared.report = folder.report(args.variant)
    declared.reads += [folder.graph(args.variant), folder.fixtures, folder.index, folder.reference]
    send_proof(args, declared, folder.graph(args.variant), folder.reference)


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("variant", choices=list(GRAPH_NAMES), help="the graph to check")
    flags.add_fp16(parser)
    flags.add_schedule(parser)
    args = parser.parse(declare)

    folder, options = Folder(args.root), RunOptions(args.threads or THREADS)
    with Step("check_variant", folder.report(args.variant), args.root) as step:
        check_variant(
            step, folder, args.variant, options, Schedule.from_flags(args), args.fp16_on_cpu
        )
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
