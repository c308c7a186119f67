"""Record a transformers sequence classifier in PyTorch, and write its fp32 and fp16 graphs."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare import metrics
from edgeproof.console import chatter_to, say
from edgeproof.errors import StepError, require
from edgeproof.graphs import read_graph
from edgeproof.recording import Recorder
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import ArrayFile
from edgeproof.storage.files import sha256_file
from flows.classifier.cases import Case, Sample, batches, split
from flows.classifier.folder import GRAPH_NAMES, Folder
from flows.models import onnx_export
from flows.models.hub import Source
from flows.models.loading import load_model, load_tokenizer
from flows.models.onnx_export import EXTRA
from flows.models.texts import Text
from flows.onnx_tools import files

UNSURE_BELOW = 0.95
_LONGEST_TEXT = 2048
_LENGTH_IF_UNSTATED = 512

Built = tuple[list[Path], dict[str, Any]]


class Classifier:
    """The model and its tokenizer, each loaded once there is work for it."""

    def __init__(self, source: Source, log: Path) -> None:
        self.source, self.log = source, log

    @cached_property
    def model(self) -> Any:
        with chatter_to(self.log):
            return load_model(self.source, "AutoModelForSequenceClassification")

    @cached_property
    def module(self) -> Any:
        """The model as the graph will be: two tensors in, logits out."""
        torch = require("torch", EXTRA)

        class Logits(torch.nn.Module):  # type: ignore[name-defined]
            def forward(self, input_ids: Any, attention_mask: Any) -> Any:
                return self.model(input_ids=input_ids, attention_mask=attention_mask).logits

        module = Logits()
        module.model = self.model
        return module

    @cached_property
    def tokenizer(self) -> Any:
        with chatter_to(self.log):
            return load_tokenizer(self.source)

    @cached_property
    def longest(self) -> int:
        positions = getattr(self.model.config, "max_position_embeddings", None) or -1
        embeddings = getattr(self.model.base_model, "embeddings", None)
        # RoBERTa and its kin count positions from just past the padding id.
        reserved = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        positions -= 0 if reserved is None else reserved + 1
        stated = positions if positions > 0 else _LENGTH_IF_UNSTATED
        return int(min(stated, self.tokenizer.model_max_length, _LONGEST_TEXT))

    def feed(self, case: Case) -> dict[str, np.ndarray]:
        # A decoder finds its last token by the id in its config, so that one comes first.
        ids = (getattr(self.model.config, "pad_token_id", None), self.tokenizer.pad_token_id)
        if (padding := next((found for found in ids if found is not None), None)) is None:
            raise StepError(
                f"{self.source.name} has no padding token. Set pad_token_id in its config."
            )
        tokens = np.full((len(case.samples), case.length), padding, np.int64)
        mask = np.zeros_like(tokens)
        for row, sample in enumerate(case.samples):
            count = len(sample.tokens)
            place = slice(-count, None) if self.tokenizer.padding_side == "left" else slice(count)
            tokens[row, place], mask[row, place] = sample.tokens, 1
        return {"input_ids": tokens, "attention_mask": mask}

    @cached_property
    def recorder(self) -> Recorder:
        return Recorder(self.module, output_names=["logits"], meanings={"logits": "logits"})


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
    torch, recorder = require("torch", EXTRA), classifier.recorder
    feeds = {c.id: {k: torch.from_numpy(v) for k, v in classifier.feed(c).items()} for c in cases}
    say(f"recording {len(cases)} cases in {path.name}")
    with chatter_to(classifier.log):
        recorder.write(feeds, path)
    with ArrayFile(path) as arrays:
        logits = np.concatenate([arrays[f"{case.id}_logits"] for case in cases])
    if logits.shape[1] == 1:  # a lone logit stands against 0
        logits = np.hstack([np.zeros_like(logits), logits])
    return int((metrics.softmax(logits).max(1) < UNSURE_BELOW).sum())


def write_graphs(classifier: Classifier, folder: Folder) -> Built:
    torch, module = require("torch", EXTRA), classifier.module
    # Padded, and with no size of 1, so that the trace takes no short cut for either.
    tokens = classifier.tokenizer("a short text")["input_ids"][: classifier.longest - 2]
    sample = Sample(Text("example", ""), tuple(tokens))
    feed = classifier.feed(Case("example", [sample, sample], len(tokens) + 2))
    example = {name: torch.from_numpy(values) for name, values in feed.items()}
    _withdraw_verdicts(folder)
    say("exporting the fp32 and fp16 graphs")
    with chatter_to(classifier.log):
        axes = {0: "batch", 1: "length"}
        program = onnx_export.export(module, example, "logits", optimize=True, dynamic_axes=axes)
        files.save(program.model_proto, folder.graph("fp32"))
        files.save(_halved(program.model_proto), folder.graph("fp16"))
    return [file for name in ("fp32", "fp16") for file in read_graph(folder.graph(name)).files], {}


def _halved(model: Any) -> Any:
    converter = require("onnxruntime.transformers.float16", EXTRA)
    # The exporter has typed every value already, and inference fails past 2 GiB.
    model = converter.convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True)
    # The converter appends its casts, out of order.
    require("onnxruntime.transformers.onnx_model", EXTRA).OnnxModel(model).topological_sort()
    return model


def _withdraw_verdicts(folder: Folder) -> None:
    """They speak of files that are about to be replaced."""
    for name in (*GRAPH_NAMES, "quantize"):
        folder.report(name).unlink(missing_ok=True)
