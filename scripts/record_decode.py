#!/usr/bin/env python3
"""Record a language model in transformers, for check_decode.py on a machine with no torch.

Writes ROOT/results/<model>/decode_reference_<key>.npz, unless that is there.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.compare.gates import Check
from edgeproof.graphs.kv_cache import read_decoder
from edgeproof.steps import files
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import ArrayFile
from flows.decode.options import add_reference_flags
from flows.decode.recording import record_if_missing
from flows.decode.reference import DecodeReference, Plan
from flows.models.hub import folder_name


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("--graph", type=files.read, help="whose cache sets the context")
    add_reference_flags(parser)
    args = parser.parse()

    report = args.root / "results" / folder_name(args.model) / "record_decode.json"
    with Step("record_decode", report, args.root) as step:
        plan = Plan.of(args, args.graph and read_decoder(args.graph))
        step.subject = {"model": plan.source.name}
        record_if_missing(step, plan)
        reference = DecodeReference(step.hold(ArrayFile(step.output(plan.path).path)))
        step.checks.append(Check("cases", len(reference.cases), ">", len(plan.windows)))
        step.fields.update(reference=plan.path, context=plan.context)
    step.print_summary("reference", "context")
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
