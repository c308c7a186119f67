#!/usr/bin/env python3
"""Export an image encoder to a fixed-shape ONNX graph, and check it against PyTorch on the CPU.

The encoder is a Cosmos CI checkpoint (.safetensors), or a transformers vision model's id or folder.
Prints a JSON summary.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.steps import files
from edgeproof.steps.step import Step
from flows.presets.encoder import check, models


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument(
        "--encoder", type=files.model, default="microsoft/resnet-50", help="default: %(default)s"
    )
    parser.add_argument("--output", type=files.written, required=True, help="the .onnx to write")
    parser.add_argument("--fixtures", type=files.written, required=True, help="the .npz to write")
    parser.add_argument("--report", type=files.written, required=True)
    parser.add_argument(
        "--source", type=files.read, help="Cosmos code to run (default: the installed vllm-omni's)"
    )
    parser.add_argument("--optimize", action="store_true", help="let the exporter fold nodes")
    args = parser.parse()

    with Step("export_encoder", args.report, args.root) as step:
        check.start_report(step)
        encoder = models.find(args.encoder, args.source)
        check.export_and_check(
            step, args.encoder, encoder, args.output, args.fixtures, args.optimize
        )
    step.fields.update(step.closing_fields(step))
    step.print_summary("status", "export_s", "cpu_parity", "artifact")
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
