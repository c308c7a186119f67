#!/usr/bin/env python3
"""Export a language model with its KV cache: by litert-torch's export_hf as model.litertlm, or by
onnxruntime-genai's builder as model.onnx with its config and tokenizer."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.steps import files
from edgeproof.steps.step import Step
from edgeproof.storage.folders import Origin
from flows.decode.exporting import EXPORTED_PRECISIONS, export_decode
from flows.inputs.texts import read_texts
from flows.models import DEFAULT_MODEL
from flows.toolchains.registry import TOOLCHAINS


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument(
        "--model", type=files.model, default=DEFAULT_MODEL, help="a hub id or a folder"
    )
    parser.add_argument("--runtime", choices=list(TOOLCHAINS), default="litert")
    parser.add_argument("--precision", choices=EXPORTED_PRECISIONS, default="int8")
    parser.add_argument(
        "--length", type=flags.positive, default=1024, help="slots of LiteRT's cache"
    )
    parser.add_argument("--output-dir", type=files.written, help="default: under cache/graphs/")
    parser.add_argument("--records", type=files.read, help="chats or texts: int4 is tuned on some")
    flags.add_text_column(parser)
    flags.add_name(parser)
    args = parser.parse()

    own = Origin.of_model(args.model, args.root).folder(args.root, args.name)
    stem = f"decode_{args.runtime}_{args.precision}"
    folder = args.output_dir or args.root / "cache" / "graphs" / own.name / stem
    with Step("export_decode", own / f"export_{stem}.json", args.root) as step:
        records = read_texts(args.records, True, column=args.text_column) if args.records else []
        export_decode(step, args.model, args.runtime, args.precision, args.length, folder, records)
    step.print_summary("graph", "runtime", "precision", "slots")
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
