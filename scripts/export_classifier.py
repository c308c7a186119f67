#!/usr/bin/env python3
"""Export a text classifier to ONNX in fp32 and fp16, and record its PyTorch logits.

Writes ROOT/onnx/ and ROOT/validation/. A third of the texts go to search.npz, on which the export
is tried and an int8 recipe is chosen. The rest are held out in reference.npz for check_variant.py.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags, machine
from edgeproof.compare.precision import CLASSIFIER
from edgeproof.running import graph_check
from edgeproof.running.loop import open_graph
from edgeproof.running.references import open_reference
from edgeproof.runtimes.options import RunOptions
from edgeproof.steps import files
from edgeproof.steps.step import Step
from edgeproof.storage.keys import content_key
from flows.classifier import export
from flows.classifier.folder import Folder
from flows.models import hub, onnx_export
from flows.models.texts import read_texts

DEFAULT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SAMPLE_TEXTS = Path(__file__).resolve().parent / "samples" / "sentences.txt"


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument(
        "--model", type=files.model, default=DEFAULT_MODEL, help="a hub id or a folder"
    )
    parser.add_argument(
        "--texts", type=files.read, default=SAMPLE_TEXTS, help=".txt, .csv, .tsv, .json or .jsonl"
    )
    flags.add_fp16(parser)
    flags.add_text_column(parser)
    args = parser.parse()

    folder = Folder(args.root)
    with Step("export_classifier", folder.report("export"), args.root) as step:
        step.input(args.texts)
        texts = read_texts(args.texts, column=args.text_column)
        source = hub.resolve(args.model)
        step.subject = {"model": source.name, "precision": "fp32"}
        made_from = content_key(
            model={path.name: step.input(path) for path in source.files()},
            exporter=onnx_export.exporter_identity(),
        )
        classifier = export.Classifier(source, step.log())
        # The reference comes first, from a model that no exporter has touched.
        counts = step.cached(
            content_key(made_from=made_from, name=source.name, texts=[vars(t) for t in texts]),
            lambda: export.record(classifier, texts, args.texts, folder),
        )
        step.cached(
            content_key(made_from=made_from), lambda: export.write_graph(classifier, folder)
        )
        step.fields.update(revision=source.revision, texts=counts)
        step.notes += describe(counts)

        graph = open_graph(step, folder.graph("fp32"))
        search = open_reference(step, folder.search, graph)
        options = RunOptions(machine.default_threads(4))
        graph_check.check_graph(step, graph, search, CLASSIFIER["fp32"], options)
        ranged = [] if args.fp16_on_cpu else [folder.search, folder.reference]
        key = content_key(fp32=graph.files, inputs=ranged, converter=machine.onnxruntime_build())
        step.fields |= step.cached(
            key, lambda: export.write_halved(step, folder, ranged, options), quietly=True
        )
    return step.exit_code


def describe(counts: dict[str, int]) -> list[str]:
    held_out, unsure = counts["held_out"], counts["held_out_unsure"]
    notes = [
        f"{held_out} texts are held out, and the model is unsure of {unsure} "
        f"(top probability under {export.UNSURE_BELOW})."
    ]
    if unsure * 10 < held_out:
        notes.append("Errors show where the model is unsure: add mixed or neutral texts.")
    if repeats := counts["repeats_dropped"]:
        notes.append(f"{repeats} texts have the same tokens as another, and count once.")
    if long := counts["at_length_limit"]:
        notes.append(f"{long} texts reach the length limit, and were cut there.")
    return notes


if __name__ == "__main__":
    raise SystemExit(main())
