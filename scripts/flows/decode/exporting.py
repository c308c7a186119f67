"""Export a language model with the exporter that its runtime's makers ship."""

from collections.abc import Sequence
from pathlib import Path

from edgeproof import machine
from edgeproof.backends.registry import read_decoder
from edgeproof.console import say
from edgeproof.errors import StepError, first_line
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.files import exclusive
from edgeproof.storage.keys import content_key
from edgeproof.storage.recipes import RecipeRecord
from flows.decode.reference import FITTED
from flows.inputs.texts import Text
from flows.sources import checkpoints
from flows.toolchains.protocol import DecoderExporter, DecoderJob
from flows.toolchains.registry import TOOLCHAINS

EXPORTED_PRECISIONS = ("fp32", "int8", "int4")


def export_decode(
    step: Step,
    model: str,
    runtime: str,
    precision: str,
    length: int,
    folder: Path,
    records: Sequence[Text] = (),
) -> None:
    """int4 is tuned on some of the `records`, beside the model's own samples."""
    records = records[FITTED] if precision == "int4" else []
    source = checkpoints.resolve(model, step.root)
    step.subject = source.subject(step, precision=precision)
    source.refuse_own_code()
    source.take_folder(step)
    toolchain = TOOLCHAINS[runtime]
    exporter, slots = toolchain.decoders, None
    if toolchain.fixes_shapes:
        slots = min(length, source.config.positions or length)
    job = DecoderJob(source, precision, slots, folder / exporter.file_name, records)
    names = *exporter.packages, "torch", "transformers"
    packages = {name: machine.package_version(name) for name in names}
    key = content_key(
        model=source.hashes(step),
        settings=[runtime, precision, slots, str(folder)],
        packages=packages,
        records=[(record.text, record.messages) for record in records],
    )
    exporter.refuse_folder(folder)
    step.hold(exclusive(folder.resolve()))
    step.cached(key, lambda: (_export(step, exporter, job), None))

    graph = read_decoder(job.graph).graph
    if precision != "fp32":
        hashes = [step.output(file).sha256 for file in graph.files]
        RecipeRecord(exporter.recipe(source, precision), None).write(step.root, hashes)
    step.fields.update(graph=job.graph, runtime=runtime, precision=precision, slots=slots)
    step.env["packages"] = packages
    # A builder keeps float weights, with no word, where their sizes do not suit its blocks.
    step.checks.append(Check(f"{precision}_weight_share", graph.share(precision), ">", 0.0))
    step.notes.append("The graph has not run yet; check_decode.py qualifies it.")


def _export(step: Step, exporter: DecoderExporter, job: DecoderJob) -> list[Path]:
    model, tool = job.source.name, exporter.packages[0]
    say(f"exporting {model} with {tool}; its output is in {step.log()}")
    try:
        exporter.export(step, job)
    except (StepError, OSError):
        raise
    except Exception as error:  # an exporter raises anything from AssertionError up
        raise StepError(
            f"{tool} does not export {model} ({first_line(error)}). "
            f"See {step.log()}, or try the other RUNTIME."
        ) from error
    return list(read_decoder(job.graph).files)
