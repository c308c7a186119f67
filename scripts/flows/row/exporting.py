"""Export a prefill graph: litert-torch converts its structure, and the weights are written in."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from edgeproof.backends.registry import read_graph
from edgeproof.console import chatter_to, say
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.files import relative, temporary_sibling
from edgeproof.storage.keys import content_key
from flows.row import gates, records, structure
from flows.row.converting import convert_placeholders
from flows.row.model_io import ModelIO, PrefillShape
from flows.row.preflight import refuse_unless_exportable, refuse_without_room
from flows.row.torch_model import weights_key
from flows.row.wrapper_check import check_wrapper
from flows.sources import checkpoints
from flows.sources.weights import DecoderWeights

EXPORTED = ("fp32", "fp16", "int8")


def default_output(root: Path, name: str, length: int, precision: str) -> Path:
    return root / "cache" / "graphs" / name / f"row_L{length}_{precision}.tflite"


def export_row(
    step: Step, model: str, length: int, precision: str, output: Path, reference: Path | None
) -> None:
    refuse_unless_exportable(step, model)
    source = checkpoints.resolve(model, step.root)
    step.subject = source.subject(step, precision=precision, length=length)
    folder, recorded = records.Folder.of(step.root, reference), None
    if reference or folder.listing.exists():
        recorded = records.read_records(step, length, folder)
    _Export(step, source, length, recorded).write(precision, output)

    graph = read_graph(output)
    step.checks += [
        Check("length", PrefillShape.of(graph).length, "==", length),
        gates.weights_check(graph, precision),
    ]
    step.fields.update(
        tflite=relative(output, step.root),
        tflite_bytes=output.stat().st_size,
        L=length,
        precision=precision,
        revision=source.revision,
    )
    step.notes.append("The graph has not run yet; check_row.py qualifies it.")


class _Export:
    """The converter is slow, so it runs once for each structure, on placeholders for the weights.
    Any checkpoint of that structure is then written into the stored result."""

    def __init__(
        self, step: Step, source: checkpoints.Source, length: int, recorded: records.Records | None
    ) -> None:
        self._step, self._source, self._length, self._recorded = step, source, length, recorded
        self._io = ModelIO(source.folder)
        self._structure_file = structure.stored_at(step.root, self._io.config, length)
        self._structure_key = self._structure_file.name.partition("-")[2]
        self._weights_key = weights_key(step, source)
        self._made_from = {"structure": self._structure_key, "model": self._weights_key}
        self._wrapper_is_checked = False

    def write(self, precision: str, output: Path) -> None:
        step = self._step

        def build() -> tuple[list[Path], None]:
            refuse_without_room(step, self._io.config, self._length, precision, output)
            slots = self._weight_slots(scratch_beside=output)
            say(f"writing the weights of {self._source.name} into the graph")
            weights = DecoderWeights(self._source.folder)
            structure.fill(self._structure_file, slots, weights, precision, output)
            return [output], None

        if self._must_check_wrapper_now():
            self._check_wrapper()
        to = relative(output, step.root)
        step.cached(content_key(**self._made_from, precision=precision, to=to), build)

    def _must_check_wrapper_now(self) -> bool:
        """If the records are of other weights, or a stored check makes it free. In any other case
        it waits for a conversion, so that a stored structure spares us loading PyTorch."""
        if not self._recorded:
            return False
        is_of_other_weights = self._recorded.weights_key != self._weights_key
        has_a_stored_check = self._recorded.folder.torch_check.exists()
        return is_of_other_weights or has_a_stored_check

    def _check_wrapper(self) -> None:
        if self._recorded and not self._wrapper_is_checked:
            self._wrapper_is_checked = True
            check_wrapper(
                self._step, self._source, self._io, self._recorded, self._length, self._made_from
            )

    def _weight_slots(self, scratch_beside: Path) -> list[structure.Slot]:
        """Where each weight goes in the structure, which is converted first if it is not stored."""
        step, source, length = self._step, self._source, self._length

        def convert_structure() -> tuple[list[Path], Any]:
            self._check_wrapper()
            say(f"exporting {source.name} at L={length}; the converter's output is in {step.log()}")
            two_ropes = len(self._io.ropes) > 1
            with chatter_to(step.log()), temporary_sibling(scratch_beside) as converted:
                placeholders = convert_placeholders(source, length, two_ropes, converted)
                slots = structure.strip(converted, placeholders, self._structure_file)
            return [self._structure_file], list(map(asdict, slots))

        key = content_key(structure=self._structure_key)
        return [
            structure.Slot(**slot) for slot in step.cached(key, convert_structure, quietly=True)
        ]
