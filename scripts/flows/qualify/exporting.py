"""Record any model, and write its fp32 graphs into the folder of `make qualify`."""

from pathlib import Path
from typing import Any

from edgeproof.compare.gates import Check
from edgeproof.graphs import read_graph
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from flows.models import exporting, tasks
from flows.models.parts import Wanted
from flows.models.pretrained import Pretrained
from flows.qualify.folder import Folder

_FLOAT64_CASES = 6


def export_model(
    step: Step, given: str, inputs: Path | None, length: int, folder: Folder, column: str | None
) -> None:
    model, fixed = exporting.open_model(step, given), folder.runtime == "litert"
    step.subject = model.source.subject(step, precision="fp32")
    if isinstance(model, Pretrained) and model.task is tasks.CAUSAL:
        raise tasks.qualify_instead(model.source, "model of one pass")
    model.source.take_folder(step)
    wanted = Wanted(inputs, column, fixed, length=length if fixed else None)
    key = exporting.key_of(step, model, wanted, str(folder.own))
    facts = step.cached(key, lambda: _build(step, model, wanted, folder))
    step.notes.append(f"The task is {model.task.name}; {facts['samples']} samples are held out.")
    step.fields.update(
        facts, revision=model.source.revision, task=model.task.name, runtime=folder.runtime
    )
    step.checks.append(Check("held_out_samples", facts["samples"], ">", 0))
    if not inputs and isinstance(model, Pretrained):
        kind = f"synthetic {facts['medium']}" if facts["medium"] else "made-up film reviews"
        step.notes.append(
            f"The inputs are built in ({kind}). They show that a conversion is sound, but little "
            "of what rounding costs on your data: give INPUTS=."
        )
    if fixed:
        shapes = [
            f"{n} {list(t.shape or ())}"
            for part in facts["parts"]
            for n, t in read_graph(folder.graph(part, "fp32")).inputs.items()
        ]
        step.notes.append(f"The shapes are fixed: {', '.join(shapes)}.")
    step.fields["public_notes"] = list(step.notes)  # those that follow may name the user's files
    step.notes += facts["input_notes"]


def _build(
    step: Step, model: exporting.Model, wanted: Wanted, folder: Folder
) -> tuple[list[Path], dict[str, Any]]:
    written, about = [], exporting.about(step, model, folder.reference(""))
    with exporting.running(model):
        for part in (parts := exporting.parts_of(model, wanted)):
            search, reference = folder.search(part.name), folder.reference(part.name)
            exporting.record(part, part.feeds.search, search, about, float64=1)
            exporting.record(part, part.feeds.held_out, reference, about, _FLOAT64_CASES)
            written += [search, reference]
            if "transcripts" in part.facts:
                strict_json.write(folder.transcripts, part.facts["transcripts"])
                written.append(folder.transcripts)
    for part in parts:
        written += exporting.write_graph(part, folder.graph(part.name, "fp32"), model.log)
    return written, {
        "parts": [part.name for part in parts],
        "samples": parts[0].feeds.samples,
        "medium": getattr(model, "medium", None),
        "input_notes": parts[0].feeds.notes,
    }
