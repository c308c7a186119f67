#!/usr/bin/env python3
"""Prove where an ONNX graph runs: judge its numbers, and count its nodes by provider.

A provider that falls back to the CPU still gives good numbers, so that is a failure here.
The default provider is vitisai. It needs only numpy and onnxruntime.
"""

import sys
from argparse import Namespace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags, machine
from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import NPU
from edgeproof.backends.registry import backend_of, read_graph
from edgeproof.compare.cases import OutputOptions
from edgeproof.errors import StepError
from edgeproof.proof.proving import send_restored
from edgeproof.proof.restoring import Weights
from edgeproof.running.loop import open_graph
from edgeproof.running.workers import Schedule
from edgeproof.steps import files
from edgeproof.steps.step import Step
from flows.bundle.withdrawing import withdraw_disproved
from flows.head.originals import originals_of
from flows.probe.run import choose_target, probe
from flows.probe.workloads import HeadRows, Probed, ReferenceCases
from flows.references.recorded import send_proof, weight_files


def declare(args: Namespace, declared: files.Files) -> None:
    declared.leave_out("--model")
    declared.reads = [args.graph, args.reference or args.activations]
    if args.reference:
        send_proof(args, declared, args.graph, args.reference, args.model)
    elif args.model and args.prepare:
        graph = read_graph(args.graph)
        originals = originals_of(args.root, graph, args.model)
        send_restored(declared, graph, Weights.of(args.graph, {}, [originals]))


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("--graph", type=files.read, required=True)
    rows = parser.add_mutually_exclusive_group(required=True)
    rows.add_argument("--activations", type=files.read, help="for an output head")
    rows.add_argument("--reference", type=files.read, help="for any graph, or encoder fixtures")
    parser.add_argument("--model", type=files.model, help="whose weights prove the graph")
    parser.add_argument("--report", type=files.written, required=True)
    flags.add_provider(parser, default=None, can_emulate=False)
    flags.add_fp16(parser)
    flags.add_tuned(parser)
    parser.add_argument(
        "--cpu-if-no-npu", action="store_true", help="if no provider is named, and none is there"
    )
    parser.add_argument(
        "--precision", choices=flags.PRECISION_NAMES, help="default: inferred, and marked so"
    )
    parser.add_argument("--threads", type=flags.positive, default=machine.default_threads(4))
    parser.add_argument("--time-limit-s", type=flags.seconds, default=600, help="a load or a case")
    flags.add_outputs(parser)
    flags.add_restored(parser)
    args = parser.parse(declare)
    if args.precision and args.activations:
        parser.error("a head's gates are fixed: --precision goes with --reference")

    with Step("probe_placement", args.report, args.root) as step:
        graph = open_graph(step, args.graph)
        if graph.format != "onnx":
            raise StepError(f"{args.graph} is no ONNX graph. Check it with check_graph.py.")
        step.subject["model"] = args.graph.name
        work: Probed
        if args.activations:
            work = HeadRows(step, graph, args.activations, args.model, bool(args.restored))
        else:
            outputs = OutputOptions.from_flags(args)
            work = ReferenceCases(step, graph, args.reference, args.precision, outputs, args.tuned)
            reference = work.work.reference
            reference.weight_files = weight_files(step, args.model, reference)
        schedule = Schedule(time_limit_s=args.time_limit_s, restored=args.restored)
        asked = backend_of(graph).fit(RunOptions.from_flags(args, args.threads, NPU))
        target = choose_target(asked, args.cpu_if_no_npu and not args.provider)
        probe(step, graph, work, target, schedule, args.fp16_on_cpu)
    withdraw_disproved(args.root, step.report)
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
