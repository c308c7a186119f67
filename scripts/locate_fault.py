#!/usr/bin/env python3
"""Name the node or the layer at which a failing graph goes wrong.

With --baseline, an ONNX graph of the same model that passes, the blame is proven: the baseline's
nodes replace the culprits, and the gates must then hold. Without it, the layers of the prefill
graph that failed its check are compared with PyTorch's.

Exit 0 means that the fault is found or that nothing diverges, not that the graph passes.
"""

import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags, machine
from edgeproof.compare.precision import Limits
from edgeproof.compare.reference import OutputOptions
from edgeproof.errors import StepError, require
from edgeproof.runtimes.options import RunOptions
from edgeproof.steps import files
from edgeproof.steps.step import Step
from edgeproof.storage.folders import Origin


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("--graph", type=files.read, help="the graph that fails")
    parser.add_argument("--baseline", type=files.read, help="an ONNX graph that passes")
    flags.add_model_or_reference(parser)
    parser.add_argument("--report", type=files.written, help="default: results/<graph>/locate.json")
    parser.add_argument(
        "--precision", choices=flags.PRECISIONS, help="default: inferred, and marked so"
    )
    parser.add_argument("--threads", type=flags.positive, help="threads for ONNX Runtime")
    flags.add_gates(parser)
    args = parser.parse()

    folder = args.root / "results"
    if args.graph and not args.report:
        folder = Origin.of_graph(args.graph, args.root).folder(args.root, args.name)
    with Step("locate_fault", args.report or folder / "locate.json", args.root) as step:
        if not args.baseline and (not args.graph or args.graph.suffix.lower() == ".tflite"):
            from flows.row.layers import locate_layer

            locate_layer(step, args.graph, args.model, args.precision)
        elif absent := [
            name for name in ("graph", "baseline", "reference") if not vars(args)[name]
        ]:
            raise StepError(
                f"--{absent[0]} ({absent[0].upper()}=) is missing. Give the ONNX graph that fails, "
                "a baseline that passes, and the reference of the check."
            )
        else:
            step.input(args.graph)
            require("onnx_ir", "onnx-tools")
            from flows.locate.proof import locate_node

            locate_node(
                step,
                args.graph,
                args.baseline,
                args.reference,
                partial(Limits.from_flags, flags=args),
                args.precision,
                RunOptions(args.threads or machine.default_threads(4)),
                OutputOptions.from_flags(args),
            )
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
