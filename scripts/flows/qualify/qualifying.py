"""Take a model through the steps that exist, variant by variant, and gather what they report."""

from argparse import Namespace
from collections.abc import Iterable, Iterator

from edgeproof.compare.limits import BUDGET_FLAGS, Limits
from edgeproof.errors import StepError
from edgeproof.steps.findings import Finding
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.folders import Origin
from flows.figures.table import as_markdown, as_text
from flows.figures.variants import Variant, what_to_try
from flows.models import tasks
from flows.models.own_module import is_own
from flows.qualify import tables
from flows.qualify.decoders import DecoderRun
from flows.qualify.folder import Folder
from flows.qualify.graphs import GraphRun
from flows.qualify.options import named_variants
from flows.qualify.place import Place
from flows.qualify.run import Run
from flows.sources import checkpoints
from flows.sources.earlier import bundles_in, withdraw
from flows.toolchains.registry import NO_INTEGER_ONLY, TOOLCHAINS

VARIANTS = ("fp32", "fp16", "a16w8", "int8", "int4")
# A variant that fails so is not bundled, but shows no fault of the conversion.
_NO_BUG = (
    Finding.TOO_COARSE,
    Finding.NO_GAIN,
    Finding.NO_RECIPE,
    Finding.OVERFLOW,
    Finding.TOO_FEW_SAMPLES,
)


def qualify(step: Step, flags: Namespace, folder: Folder) -> None:
    run = _start(step, flags, folder)
    run.export()
    variants = _make_variants(run)
    if run.place.unreal:
        step.env[run.place.unreal] = flags.emulate or run.place.target
    step.checks += _gates(variants, named_variants(flags), flags.max_drop)
    _summarize(run, variants)


def _start(step: Step, flags: Namespace, folder: Folder) -> Run:
    place, source, task = Place.from_flags(flags), None, tasks.VALUES
    step.subject = {"source": Origin.of_model(flags.model, step.root).id}
    if not is_own(flags.model):
        source = checkpoints.resolve(flags.model, step.root)
        step.subject, task = source.subject(step), tasks.task_of(source)
    _refuse_unread_flags(flags, place, task)
    step.fields.update(task=task.name, runtime=folder.runtime, goal=flags.goal, place=str(place))
    step.fields.update(max_drop=flags.max_drop, folder=folder.own.name)
    if task is tasks.CAUSAL:
        return DecoderRun(step, flags, folder, place, source)
    return GraphRun(step, flags, folder, place, source)


def _refuse_unread_flags(flags: Namespace, place: Place, task: tasks.Task) -> None:
    Limits.from_flags("int8", flags)  # which refuses a limit that is out of range
    if flags.length and not (TOOLCHAINS[flags.runtime].fixes_shapes or place.is_npu):
        raise StepError(
            "L= fixes the length on LiteRT or an NPU, and ONNX takes any. Leave it out."
        )
    if flags.integer_only and task is tasks.CAUSAL:
        raise StepError("a language model is not made in integers only. Leave INTEGER_ONLY out.")
    if flags.integer_only and not TOOLCHAINS[flags.runtime].makes_integer_only:
        raise StepError(NO_INTEGER_ONLY)
    given = [name for name in BUDGET_FLAGS if getattr(flags, name) is not None]
    if given and task is not tasks.CAUSAL:
        raise StepError(f"--{given[0].replace('_', '-')} is for language models. Leave it out.")


def _make_variants(run: Run) -> list[Variant]:
    """From fp32 down. If that fails, the export is at fault, and no other is made."""
    usual = ("a16w8", "int8") if run.place.is_npu else ("fp16", "int8")
    wanted = {"fp32", *named_variants(run.flags)}
    if not run.flags.variant:
        wanted.update(usual)
    variants: list[Variant] = []
    run.step.fields["variants"] = []
    for name in sorted(wanted, key=VARIANTS.index):
        variants += run.variant(name)
        run.step.fields["variants"] = [variant.as_json() for variant in variants]
        if name == "fp32" and not all(variant.passed for variant in variants):
            for bundle in bundles_in(run.folder.own):
                withdraw(bundle, "the export that it was made from has failed its check")
            break
    return variants


def _gates(variants: list[Variant], named: set[str], max_drop: float | None) -> list[Check]:
    failed = [variant for variant in variants if not variant.passed]
    unsound = [variant for variant in failed if variant.precision == "fp32"]
    buggy = [variant for variant in failed if variant.finding not in _NO_BUG]

    made = {variant.precision for variant in variants}
    bundled = made - {variant.precision for variant in failed}
    missing = sorted(named - bundled)
    detail = f"no {', '.join(missing)}" if missing else ""
    if missing and any(variant.finding == Finding.TOO_COARSE for variant in failed):
        detail += f". {what_to_try(max_drop)}"
    return [
        Check("fp32_graphs_that_fail", len(unsound), "==", 0, "; ".join(_reasons(unsound))),
        Check("variants_with_a_bug", len(buggy), "==", 0, "; ".join(_reasons(buggy))),
        Check("named_variants_not_bundled", len(missing), "==", 0, detail),
    ]


def _reasons(variants: Iterable[Variant]) -> list[str]:
    return [f"{variant.label}: {variant.message}" for variant in variants]


def _summarize(run: Run, variants: list[Variant]) -> None:
    step, folder = run.step, run.folder
    notes = list(_notes(variants, run.flags.goal, run.place))
    step.notes += notes
    step.told += as_text(variants)
    step.told += _reasons(variant for variant in variants if not variant.bundle)

    lead = f"Checked by edgeproof, on {run.place}: {step.fields['task']}, {folder.runtime}."
    bullets = [f"- {note}" for note in run.public_notes + notes]
    tables.write_card(folder, "\n".join([lead, "", *as_markdown(variants), "", *bullets, ""]))
    bundled = dict.fromkeys(variant.precision for variant in variants if variant.bundle)
    step.message_on_pass = f"bundled in {folder.own}, ready to ship: {', '.join(bundled)}"
    step.advice = f"`make report` shows the details, and {step.log()} all that the steps said."


def _notes(variants: list[Variant], goal: str, place: Place) -> Iterator[str]:
    if _none_beats_fp32(variants, goal):
        yield f"No variant that passed beats fp32 in {goal}."
    for variant in variants:
        if variant.tried > 1:
            yield (
                f"For {variant.label}, {variant.tried} candidates were judged on the held-out "
                "inputs."
            )
    if place.unreal:
        yield f"The graphs ran on {place}, which shows no time and no memory of a device."


def _none_beats_fp32(variants: list[Variant], goal: str) -> bool:
    """False where no other variant was measured."""
    was_measured = False
    for variant in variants:
        beats_fp32 = variant.cost.beats(variant.cost_in_fp32(variants), goal)
        if variant.precision == "fp32" or beats_fp32 is None:
            continue
        if variant.passed and beats_fp32:
            return False
        was_measured = True
    return was_measured
