#!/usr/bin/env python3
"""Compare every output of an .onnx or .tflite graph with its model, or with a recorded reference.

With --model alone, the reference is recorded first, in the graph's shapes, and a decoder with a KV
cache goes to check_decode.py. A reference is an .npz or .safetensors file of <case>_<tensor> arrays
(bare tensor names for one case), or a folder of ONNX's test_data_set_N folders.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.kit import SCRIPTS
from edgeproof.running.children import hand_over
from edgeproof.steps import files
from edgeproof.steps.step import Step
from flows.bundle.withdrawing import withdraw_disproved
from flows.check.checking import check, declare, is_decoder, report_path


def is_for_decode_check() -> bool:
    """Asked before the flags are read, as that script has others."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag, kind in (("--graph", files.read), ("--reference", files.read), ("--signature", str)):
        parser.add_argument(flag, type=kind)
    known = parser.parse_known_args()[0]
    return bool(known.graph) and is_decoder(known.graph, known.reference, known.signature)


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("--graph", type=files.read, required=True)
    flags.add_model_or_reference(parser)
    parser.add_argument(
        "--report", type=files.written, help="default: results/<graph>/check_<precision>.json"
    )
    parser.add_argument(
        "--precision",
        choices=flags.PRECISION_NAMES,
        help="default: fp32; with no --reference, its own",
    )
    parser.add_argument("--signature", help="of a .tflite that has several")
    parser.add_argument("--measure-cost", action="store_true", help="its latency and memory too")
    flags.add_provider(parser)
    flags.add_fp16(parser)
    flags.add_tuned(parser)
    flags.add_gates(parser)
    flags.add_schedule(parser)
    for flag in ("--context", "--steps"):
        parser.add_argument(flag, type=flags.positive, help="only for a decoder with a KV cache")
    if is_for_decode_check():
        return hand_over([sys.executable, SCRIPTS / "check_decode.py", *sys.argv[1:]])
    args = parser.parse(declare)
    if args.context or args.steps:
        parser.refuse(f"{args.graph} has no KV cache. Leave CONTEXT= and STEPS= out.")

    with Step("check_graph", report_path(args), args.root) as step:
        check(step, args)
    withdraw_disproved(args.root, step.report)
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
