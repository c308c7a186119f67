#!/usr/bin/env python3
"""Record a language model's hidden states before its final norm, and the logits that they give.

Writes calibration.npz and held_out.npz, from different texts, and capture.json.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.steps import files
from edgeproof.steps.step import Step
from flows.head.capture import DEFAULT_TEXTS, capture


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("--model", type=files.model, required=True, help="a folder or a hub id")
    parser.add_argument("--output-dir", type=files.written, required=True)
    parser.add_argument("--texts", type=files.read, default=DEFAULT_TEXTS)
    parser.add_argument("--rows", type=flags.positive, default=256, help="for each set")
    flags.add_text_column(parser)
    args = parser.parse()

    with Step("capture_activations", args.output_dir / "capture.json", args.root) as step:
        capture(step, args.model, args.texts, args.output_dir, args.rows, args.text_column)
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
