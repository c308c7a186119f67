"""Record a transformers sequence classifier in PyTorch, and write its fp32 and fp16 graphs."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare import metrics
from edgeproof.console import chatter_to, say
from edgeproof.graphs import read_graph
from edgeproof.recording import Recorder
from edgeproof.runtimes.options import RunOptions
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import ArrayFile
from edgeproof.storage.files import sha256_file
from flows.classifier.folder import GRAPH_NAMES, Folder
from flows.models import onnx_export, tasks
from flows.models.batches import Case, Sample, batches, split
from flows.models.fp16 import write_fp16
from flows.models.hub import Source
from flows.models.pretrained import Pretrained
from flows.models.texts import Text
from flows.onnx_tools import files

UNSURE_BELOW = 0.95

Built = tuple[list[Path], dict[str, Any]]


class Classifier(Pretrained):
    def __init__(self, source: Source, log: Path) -> None:
        super().__init__(source, log)
        if self.task is not tasks.SEQUENCES:
            raise tasks.qualify_instead(source, "classifier of single texts")

    def feed(self, case: Case) -> dict[str, Any]:
        """A single text has no token types."""
        given = self.tokenized([sample.text.text for sample in case.samples], None, case.length)
        return {name: given[name] for name in ("input_ids", "attention_mask")}

    @cached_property
    def recorder(self) -> Recorder:
        return Recorder(self.module, meanings=self.task.meanings)


def record(classifier: Classifier, texts: Sequence[Text], origin: Path, folder: Folder) -> Built:
    longest = classifier.longest
    encoded = classifier.tokenizer([t.text for t in texts], truncation=True, max_length=longest)
    samples = [Sample(t, tuple(ids)) for t, ids in zip(texts, encoded["input_ids"], strict=True)]
    search, held_out = split(samples, origin)
    cases = list(batches(held_out, "case", longest))
    _withdraw_verdicts(folder)
    _write_cases(classifier, list(batches(search, "search", longest)), folder.search)
    unsure = _write_cases(classifier, cases, folder.reference)
    fixtures = [
        {
            "id": case.id,
            "length": case.length,
            "texts": [{"id": s.text.id, "text": s.text.text} for s in case.samples],
        }
        for case in cases
    ]
    strict_json.write(folder.fixtures, {"cases": fixtures})
    index = {
        "model": classifier.source.name,
        "revision": classifier.source.revision,
        "cases": [{"id": case.id, "shape": [len(case.samples), case.length]} for case in cases],
        "reference_npz_sha256": sha256_file(folder.reference),
        "fixtures_sha256": sha256_file(folder.fixtures),
    }
    strict_json.write(folder.index, index)
    counts = {
        "search": len(search),
        "held_out": len(held_out),
        "held_out_unsure": unsure,
        "repeats_dropped": len(texts) - len(search) - len(held_out),
        "at_length_limit": sum(len(sample.tokens) == longest for sample in samples),
    }
    return [folder.search, folder.reference, folder.fixtures, folder.index], counts


def _write_cases(classifier: Classifier, cases: Sequence[Case], path: Path) -> int:
    """Returns the number of texts that the model is unsure of."""
    recorder, feeds = classifier.recorder, {case.id: classifier.feed(case) for case in cases}
    say(f"recording {len(cases)} cases in {path.name}")
    with chatter_to(classifier.log):
        recorder.write(feeds, path)
    with ArrayFile(path) as arrays:
        logits = np.concatenate([arrays[f"{case.id}_logits"] for case in cases])
    if logits.shape[1] == 1:  # a lone logit stands against 0
        logits = np.hstack([np.zeros_like(logits), logits])
    return int((metrics.softmax(logits).max(1) < UNSURE_BELOW).sum())


def write_graph(classifier: Classifier, folder: Folder) -> Built:
    # Padded, and with no size of 1, so that the trace takes no short cut for either.
    tokens = classifier.tokenizer("a short text")["input_ids"][: classifier.longest - 2]
    sample = Sample(Text("example", "a short text"), tuple(tokens))
    example, module = (
        classifier.feed(Case("example", [sample, sample], len(tokens) + 2)),
        classifier.module,
    )
    _withdraw_verdicts(folder)
    say("exporting the fp32 graph")
    with chatter_to(classifier.log):
        axes = {name: {0: "batch", 1: "length"} for name in example}
        program = onnx_export.export(module, example, ["logits"], optimize=True, dynamic_axes=axes)
        files.save(program.model_proto, folder.graph("fp32"))
    return list(read_graph(folder.graph("fp32")).files), {}


def write_halved(step: Step, folder: Folder, references: list[Path], options: RunOptions) -> Built:
    folder.report("fp16").unlink(missing_ok=True)
    kept = write_fp16(step, folder.graph("fp32"), folder.graph("fp16"), references, options)
    return list(read_graph(folder.graph("fp16")).files), {"fp32_nodes": kept}


def _withdraw_verdicts(folder: Folder) -> None:
    """They speak of files that are about to be replaced."""
    for name in (*GRAPH_NAMES, "quantize"):
        folder.report(name).unlink(missing_ok=True)
