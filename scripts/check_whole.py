#!/usr/bin/env python3
"""Check a model's two graphs together, as export_model.py wrote them and their references.

An encoder and its decoder must give the outputs of `generate`, and the decoder's cache must hold.
With --second-reference, the graphs are the two towers of CLIP or its like, and each picture must
pick the same text. check_graph.py checks each graph by itself.
"""

import sys
from argparse import Namespace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags, machine
from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import backend_of
from edgeproof.compare.limits import Limits
from edgeproof.running.loop import open_graph
from edgeproof.steps import files
from edgeproof.steps.step import Step
from edgeproof.storage.folders import Origin
from flows.pairs import generation, picks


def declare(args: Namespace, declared: files.Files) -> None:
    declared.modules += [] if args.second_reference else ["tokenizers", "jiwer"]


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument(
        "--graph", type=files.read, required=True, help="of the encoder or pictures"
    )
    parser.add_argument("--second-graph", type=files.read, required=True)
    parser.add_argument("--reference", type=files.read, required=True)
    parser.add_argument("--second-reference", type=files.read, help="of the texts")
    parser.add_argument("--report", type=files.written, required=True)
    parser.add_argument("--precision", choices=flags.PRECISION_NAMES, default="fp32")
    parser.add_argument("--threads", type=flags.positive, help="threads for the runtime")
    flags.add_provider(parser)
    flags.add_task_limits(parser)
    args = parser.parse(declare)

    with Step("check_whole", args.report, args.root) as step:
        graphs = [open_graph(step, path) for path in (args.graph, args.second_graph)]
        parts = picks.PARTS if args.second_reference else generation.PARTS
        hashes = [step.input(graph.path).sha256 for graph in graphs]
        step.fields["parts"], step.advice = dict(zip(parts, hashes, strict=True)), ""
        step.subject = {"model": args.graph.name, "precision": args.precision}
        step.subject["source"] = Origin.of_graph(args.graph, step.root).id
        options = RunOptions.from_flags(args, args.threads or machine.default_threads(4))
        check = picks.check_picks if args.second_reference else generation.check_generation
        limits = Limits.from_flags(args.precision, args)
        check(step, args, graphs, limits, backend_of(graphs[0]).fit(options))
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
