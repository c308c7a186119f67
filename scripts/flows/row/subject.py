"""What a prefill check is about: one graph, the model around it, and the records."""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from edgeproof.backends.registry import read_graph
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.graphs.precision import PRECISIONS
from edgeproof.proof.proving import send_restored
from edgeproof.proof.restoring import Weights
from edgeproof.running.loop import open_graph
from edgeproof.running.workers import Run
from edgeproof.steps.files import Files
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.folders import Origin
from edgeproof.storage.store import CaseKey
from flows.models import DEFAULT_MODEL
from flows.row.model_io import ModelIO, PrefillShape
from flows.row.records import (
    FLOAT64_RUNS,
    Folder,
    Record,
    Records,
    read_records,
    recorded_model,
)
from flows.sources import checkpoints


def precision_in_name(graph: Path) -> str:
    """Never taken from the weights: a file quantized by mistake must not get the looser gates."""
    words = graph.stem.lower().replace("-", "_").split("_")
    return next((name for name in reversed(PRECISIONS) if name in words), "fp32")


@dataclass(frozen=True)
class Subject:
    graph: Graph
    shape: PrefillShape
    source: checkpoints.Source
    io: ModelIO
    records: Records
    precision: str

    @classmethod
    def open(
        cls,
        step: Step,
        path: Path,
        model: str | None,
        precision: str | None,
        reference: Path | None,
    ) -> "Subject":
        graph = open_graph(step, path)
        shape = PrefillShape.of(graph)
        records = read_records(step, shape.length, Folder.of(step.root, reference))
        source, io = open_model(step, model, records)
        io.refuse_misfit(shape, path)
        precision = precision or precision_in_name(path)
        step.subject = source.subject(step, precision=precision, length=shape.length)
        return cls(graph, shape, source, io, records, precision)

    def key(self, record: Record) -> CaseKey:
        return CaseKey(record.name, self.io.input_key(record.ids))

    def control(self) -> tuple[Record, Run]:
        """A run that is wrong on purpose, and the record that it must be told apart from.

        A wrong rope is the finer test, but one token cannot show it, nor need a coarser gate.
        """
        fitting = self.records.fitting
        record = max(fitting, key=lambda record: min(len(record.ids), 64))
        fine = self.precision == "fp32" and len(record.ids) > 1
        ids = record.ids if fine else [(token + 1) % self.io.vocabulary for token in record.ids]

        def feed() -> dict:
            arrays = self.io.feed(self.shape, [ids])
            return {k: -v if fine and k.startswith("sin") else v for k, v in arrays.items()}

        key = CaseKey(
            "sin_negated" if fine else "wrong_tokens", self.io.input_key(ids), control=True
        )
        return record, Run([key], feed, lambda out: [{"hidden": out["hidden"][0, : len(ids)]}])


def open_model(
    step: Step, model: str | None, records: Records
) -> tuple[checkpoints.Source, ModelIO]:
    source = checkpoints.resolve(model or records.model or DEFAULT_MODEL, step.root)
    io = ModelIO(source.folder)
    for file in io.files:
        step.input(file)
    for record in [*records.fitting, *(arm.base for arm in records.red_arms)]:
        options = [token for question in record.questions for token in question.token_ids or ()]
        if max(record.ids + options) >= io.vocabulary:
            raise StepError(
                f"{records.folder.listing}: record {record.id!r} has tokens that "
                f"{source.name} lacks. Give the model of this reference with --model."
            )
    return source, io


def declare_records(args: Namespace, files: Files, flag: str, judged: Path) -> None:
    """Of the model, a check reads only the config and the shards with the embeddings and head."""
    folder = Folder.of(args.root, args.reference)
    listing = strict_json.read(folder.listing, "Make it with record_rows.py.")
    model = args.model or recorded_model(args.root, listing) or DEFAULT_MODEL
    source = checkpoints.resolve(model, args.root)
    made = [folder.path, folder.red_arms, folder.torch_check, args.root / FLOAT64_RUNS]
    files.reads += [judged, *ModelIO(source.folder).files, *filter(Path.exists, made)]
    files.flags["--model"] = source.folder
    files.subject = {"model": source.name, "source": Origin.of_model(model, args.root).id}
    files.flags_from_root[flag] = judged
    if args.prepare and "restored" in args:
        graph = read_graph(judged)
        if graph.inferred_precision != "fp32":  # which alone needs no proof
            send_restored(files, graph, Weights.of(judged, {}, source.weight_files))
    files.keys_from_root += ["tflite", "hidden_dir", "runtime_log", "reference"]
