#!/usr/bin/env python3
"""Name the PyTorch module and the nodes at which a failing graph goes wrong.

The graph's tensors, with the rounding taken out, are compared with those of the model: --model, or
the one that record_reference kept. With --baseline, an ONNX graph of the same model that passes,
the blame is proven instead: the baseline's nodes replace the culprits, and the gates must then
hold. For the prefill graph of cpu-check, the layers are compared.

Exit 0 means that the fault is found or that nothing diverges, not that the graph passes.
"""

import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags, machine
from edgeproof.backends.options import RunOptions
from edgeproof.compare.cases import OutputOptions
from edgeproof.compare.limits import Limits
from edgeproof.errors import StepError, require
from edgeproof.running.loop import open_graph
from edgeproof.steps import files
from edgeproof.steps.report import LOCATED
from edgeproof.steps.step import Step
from edgeproof.storage.folders import Origin
from flows.check.checking import is_decoder
from flows.references.recorded import record_for
from flows.row.reports import prefill_reports


def is_prefill(args: Namespace) -> bool:
    if not args.graph:
        return True
    if args.reference:
        return False
    checked = (args.root / str(report.get("tflite")) for report in prefill_reports(args.root))
    return any(path.resolve() == args.graph.resolve() for path in checked)


def is_plain(args: Namespace) -> bool:
    if args.baseline or is_prefill(args):
        return False
    return not is_decoder(args.graph, args.reference, args.signature)


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("--graph", type=files.read, help="the graph that fails")
    parser.add_argument("--baseline", type=files.read, help="an ONNX graph that passes")
    flags.add_model_or_reference(parser)
    parser.add_argument("--report", type=files.written, help="default: results/<graph>/locate.json")
    parser.add_argument(
        "--precision", choices=flags.PRECISION_NAMES, help="default: inferred, and marked so"
    )
    parser.add_argument("--threads", type=flags.positive, help="threads for ONNX Runtime")
    parser.add_argument("--signature", help="of a .tflite that has several")
    flags.add_gates(parser)
    flags.add_provider(parser)
    args = parser.parse()

    folder = args.root / "results"
    if args.graph and not args.report:
        folder = Origin.of_graph(args.graph, args.root).folder(args.root, args.name)
    with Step("locate_fault", args.report or folder / "locate.json", args.root) as step:
        threads = args.threads or machine.default_threads(4)
        options = RunOptions.from_flags(args, threads)
        if not options.is_this_cpu and not is_plain(args):
            raise StepError(
                "only a graph with no KV cache and no BASELINE= is compared on another processor, "
                "as only there one call shows each operator. Leave PROVIDER= and EMULATE= out."
            )
        if not args.baseline and is_prefill(args):
            from flows.row.layers import locate_layer

            locate_layer(step, args.graph, args.model, args.precision)
        elif not args.baseline and is_decoder(args.graph, args.reference, args.signature):
            from flows.locate.decoder import locate_in_decoder

            locate_in_decoder(step, args, threads)
        elif not args.baseline:
            from flows.locate.modules import locate_module

            locate_module(step, args, options)
        elif not args.graph:
            raise StepError("GRAPH= is missing. Give the ONNX graph that fails.")
        else:
            step.input(args.graph)
            require("onnx_ir", "onnx-tools")
            from flows.locate.baseline import locate_node

            locate_node(
                step,
                args.graph,
                args.baseline,
                args.reference or record_for(step, open_graph(step, args.graph), args),
                partial(Limits.from_flags, flags=args),
                args.precision,
                RunOptions(threads),
                OutputOptions.from_flags(args),
            )
        if step.fields.get("modules") or step.fields.get("culprits"):
            step.word_on_pass = LOCATED
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
