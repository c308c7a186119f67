#!/usr/bin/env python3
"""Record a language model in transformers, for check_decode.py on a machine with no torch.

Writes ROOT/results/<model>/decode_reference_<key>.npz, unless that is there.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.backends.registry import read_decoder
from edgeproof.steps import files
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import ArrayFile
from edgeproof.storage.folders import Origin
from flows.decode.options import add_reference_flags
from flows.decode.recording import record_if_missing
from flows.decode.reference import DecodeReference, Plan, model_name
from flows.models import DEFAULT_MODEL


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("--graph", type=files.read, help="whose cache sets the context")
    add_reference_flags(parser)
    args = parser.parse()

    origin = Origin.of_model(args.model or DEFAULT_MODEL, args.root)
    folder = origin.folder(args.root, model_name(args))
    with Step("record_decode", folder / "record_decode.json", args.root) as step:
        plan = Plan.of(args, args.graph and read_decoder(args.graph))
        step.subject = plan.source.subject(step)
        record_if_missing(step, plan)
        reference = DecodeReference(step.hold(ArrayFile(step.output(plan.path).path)))
        step.checks.append(Check("cases", len(reference.cases), ">", len(plan.windows)))
        step.fields.update(reference=plan.path, context=plan.context)
    step.print_summary("reference", "context")
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
