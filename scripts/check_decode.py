#!/usr/bin/env python3
"""Check a language model's graph with its KV cache: that decoding equals its own prefill, that its
tokens are those of transformers, and that its package gives the same in the real engine.

The graph is a .tflite or .litertlm with prefill and decode signatures, an ONNX decoder with past
and present tensors, or an onnxruntime-genai folder. A missing reference is recorded first.
"""

import sys
from argparse import Namespace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.backends.registry import read_decoder
from edgeproof.compare.limits import BUDGET_FLAGS, FLAGS
from edgeproof.proof.proving import send_restored
from edgeproof.proof.restoring import Weights
from edgeproof.steps import files
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import ArrayFile
from edgeproof.storage.files import existing_file
from flows.bundle.withdrawing import withdraw_disproved
from flows.decode.checking import check_decode
from flows.decode.options import add_reference_flags, report_path
from flows.decode.recording import record_if_missing
from flows.decode.reference import DecodeReference, Plan
from flows.references.recorded import send_recipe, weight_files


def declare(args: Namespace, declared: files.Files) -> None:
    """A host gets the graph, its package and the reference, and nothing of the model."""
    declared.report = declared.flags["--report"] = report_path(args)
    decoder = read_decoder(args.graph)
    reference = args.reference or Plan.of(args, decoder).path
    if args.prepare and not args.reference:
        with Step("record_decode", None, args.root).as_helper() as step:
            record_if_missing(step, Plan.of(args, decoder))
    declared.flags["--reference"] = existing_file(reference, "Make it with record_decode.py.")
    declared.flags["--graph"] = decoder.graph.path
    declared.reads = [*decoder.files, reference]
    if args.prepare:
        with Step("restore", None, args.root).as_helper() as step:
            about = DecodeReference(step.hold(ArrayFile(reference))).about
            given = weight_files(step, args.model)
            send_restored(declared, decoder.graph, Weights.of(reference, about, given))
            send_recipe(step, declared, decoder.graph)
    declared.leave_out("--model")


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("--graph", type=files.read, required=True)
    parser.add_argument(
        "--report",
        type=files.written,
        help="default: results/<model or graph>/decode_<runtime>_<precision>.json",
    )
    parser.add_argument(
        "--precision", choices=flags.PRECISION_NAMES, help="default: the graph's own"
    )
    flags.add_provider(parser)
    flags.add_fp16(parser)
    flags.add_tuned(parser)
    parser.add_argument("--reference", type=files.read, help="from record_decode.py, in place of:")
    add_reference_flags(parser)
    flags.add_limits(parser, {n: FLAGS[n] for n in ("max_drop", "max_excess")} | BUDGET_FLAGS)
    flags.add_schedule(parser)
    args = parser.parse(declare)

    with Step("check_decode", report_path(args), args.root) as step:
        check_decode(step, args)
    withdraw_disproved(args.root, step.report)
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
