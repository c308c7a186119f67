#!/usr/bin/env python3
"""Export a text classifier to ONNX in fp32 and fp16, and record its PyTorch logits.

Writes ROOT/onnx/ and ROOT/validation/. A third of the texts go to search.npz, on which the export
is tried and an int8 recipe is chosen. The rest are held out in reference.npz for check_variant.py.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.steps import files
from edgeproof.steps.step import Step
from flows.models.feeds import SENTENCES
from flows.models.parts import Wanted
from flows.presets.classifier.export import export_classifier
from flows.presets.classifier.folder import Folder

DEFAULT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument(
        "--model", type=files.model, default=DEFAULT_MODEL, help="a hub id or a folder"
    )
    parser.add_argument(
        "--texts", type=files.read, default=SENTENCES, help=".txt, .csv, .tsv, .json or .jsonl"
    )
    flags.add_fp16(parser)
    flags.add_text_column(parser)
    args = parser.parse()

    folder = Folder(args.root)
    with Step("export_classifier", folder.report("export"), args.root) as step:
        wanted = Wanted(step.input(args.texts).path, args.text_column)
        export_classifier(step, args.model, wanted, folder, args.fp16_on_cpu)
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
