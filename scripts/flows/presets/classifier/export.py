"""`onnx-check` as a preset of the one exporter: a text classifier, in a folder of its own form."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof import machine
from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import read_graph
from edgeproof.check import graph_check
from edgeproof.compare import metrics
from edgeproof.compare.limits import CLASSIFIER
from edgeproof.running.loop import open_graph
from edgeproof.running.references import open_reference
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import ArrayFile
from edgeproof.storage.files import sha256_file
from edgeproof.storage.keys import content_key
from flows.inputs.texts import Text
from flows.models import tasks
from flows.models.opening import parts_of, running
from flows.models.parts import Wanted
from flows.models.pretrained import Pretrained
from flows.presets.classifier.folder import GRAPH_NAMES, Folder
from flows.references import recording
from flows.sources import checkpoints
from flows.toolchains.onnx.fp16 import write_fp16
from flows.toolchains.registry import write_graph

_UNSURE_BELOW = 0.95
_TASKS = ("sequence classification", "multi-label classification", "regression")


class Classifier(Pretrained):
    def __init__(self, source: checkpoints.Source, log: Path) -> None:
        super().__init__(source, log)
        architecture = source.config.architecture
        if self.task.name not in _TASKS or not architecture.endswith("SequenceClassification"):
            raise tasks.qualify_instead(source, "classifier of single texts")

    def tokenized(self, texts: Any, length: int) -> dict[str, Any]:
        """A single text has no token types."""
        given = super().tokenized([replace(text, second=None) for text in texts], length)
        return {name: given[name] for name in ("input_ids", "attention_mask")}


def export_classifier(
    step: Step, given: str, wanted: Wanted, folder: Folder, fp16_on_cpu: bool
) -> None:
    model = Classifier(source := checkpoints.resolve(given, step.root), step.log())
    step.subject = source.subject(step, precision="fp32")
    source.take_folder(step)
    key = recording.key_of(step, model, wanted)
    facts = step.cached(key, lambda: _build(step, model, wanted, folder))
    step.fields.update(revision=source.revision, texts=facts["texts"])
    step.notes += [*_describe(facts["texts"]), *facts["notes"]]

    graph = open_graph(step, folder.graph("fp32"))
    search = open_reference(step, folder.search, graph)
    options = RunOptions(machine.default_threads(4))
    graph_check.check_graph(step, graph, search, CLASSIFIER["fp32"], options)
    ranged = [] if fp16_on_cpu else [folder.search, folder.reference]

    def halve() -> tuple[list[Path], dict[str, Any]]:
        folder.report("fp16").unlink(missing_ok=True)
        kept = write_fp16(step, folder.graph("fp32"), folder.graph("fp16"), ranged, options)
        return list(read_graph(folder.graph("fp16")).files), {"fp32_nodes": kept}

    key = content_key(fp32=graph.files, inputs=ranged, converter=machine.onnxruntime_build())
    step.fields |= step.cached(key, halve, quietly=True)


def _build(
    step: Step, model: Classifier, wanted: Wanted, folder: Folder
) -> tuple[list[Path], dict[str, Any]]:
    about = recording.about(step, model, folder.reference)
    with running(model):
        (part,) = parts_of(model, replace(wanted, labelled=False))
        for name in (*GRAPH_NAMES, "quantize"):  # they speak of files that are about to be replaced
            folder.report(name).unlink(missing_ok=True)
        recording.record(part, part.feeds.search, folder.search, about)
        recording.record(part, cases := part.feeds.held_out, folder.reference, about)
    # New texts alone need no new graph.
    made_from = content_key(model=model.source.hashes(step), by=recording.libraries())
    path = folder.graph("fp32")
    step.cached(made_from, lambda: (write_graph(part, path, model.log), {}), quietly=True)

    def listed(text: Text) -> dict[str, str]:
        return {"id": text.id, "text": text.text}

    shapes = {name: list(case.feed["input_ids"].shape) for name, case in cases.items()}
    fixtures = [
        {"id": name, "length": shapes[name][1], "texts": list(map(listed, case.texts))}
        for name, case in cases.items()
    ]
    strict_json.write(folder.fixtures, {"cases": fixtures})
    index = {
        "model": model.name,
        "revision": model.source.revision,
        "cases": [{"id": name, "shape": shape} for name, shape in shapes.items()],
        "reference_npz_sha256": sha256_file(folder.reference),
        "fixtures_sha256": sha256_file(folder.fixtures),
    }
    strict_json.write(folder.index, index)
    counts = {
        "search": sum(len(case.texts) for case in part.feeds.search.values()),
        "held_out": part.feeds.samples,
        "held_out_unsure": _unsure(folder.reference, list(cases)),
    }
    written = [folder.search, folder.reference, folder.fixtures, folder.index]
    return [*written, *read_graph(path).files], {"texts": counts, "notes": part.feeds.notes}


def _unsure(reference: Path, cases: list[str]) -> int:
    with ArrayFile(reference) as arrays:
        logits = np.concatenate([arrays[f"{case}_logits"] for case in cases])
    if logits.shape[1] == 1:  # a lone logit stands against 0
        logits = np.hstack([np.zeros_like(logits), logits])
    return int((metrics.softmax(logits).max(1) < _UNSURE_BELOW).sum())


def _describe(counts: dict[str, int]) -> list[str]:
    held_out, unsure = counts["held_out"], counts["held_out_unsure"]
    notes = [
        f"{held_out} texts are held out, and the model is unsure of {unsure} "
        f"(top probability under {_UNSURE_BELOW})."
    ]
    if unsure * 10 < held_out:
        notes.append("Errors show where the model is unsure: add mixed or neutral texts.")
    return notes
