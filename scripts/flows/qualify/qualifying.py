"""Take a model through the steps that exist, variant by variant, and gather what they report."""

from argparse import Namespace

from edgeproof.compare.limits import BUDGET_FLAGS, Limits
from edgeproof.errors import StepError
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.folders import Origin
from flows.figures import variants
from flows.figures.cost import GOALS
from flows.models import tasks
from flows.models.own_module import is_own
from flows.qualify import tables
from flows.qualify.decoders import DecoderRun
from flows.qualify.folder import Folder
from flows.qualify.graphs import GraphRun
from flows.qualify.place import Place
from flows.qualify.run import Entry
from flows.sources import checkpoints
from flows.sources.earlier import bundles_in, withdraw

VARIANTS = ("fp32", "fp16", "a16w8", "int8", "int4")
_NO_BUG = ("too_coarse", "no_gain", "no_recipe", "overflow", "too_few_samples")


def qualify(step: Step, flags: Namespace, folder: Folder) -> None:
    place, source, task = Place.from_flags(flags), None, tasks.VALUES
    step.subject = {"source": Origin.of_model(flags.model, step.root).id}
    if not is_own(flags.model):
        source = checkpoints.resolve(flags.model, step.root)
        step.subject, task = source.subject(step), tasks.task_of(source)
    named = {*(flags.variant or ()), *["int8"] * bool(flags.int8_recipe)}
    usual = ("a16w8", "int8") if place.is_npu else ("fp16", "int8")
    wanted = [name for name in VARIANTS if name in ("fp32", *named, *(flags.variant or usual))]
    _refuse_unread_flags(flags, place, task)
    run = (DecoderRun if task is tasks.CAUSAL else GraphRun)(step, flags, folder, place, source)
    step.fields.update(task=task.name, runtime=folder.runtime, goal=flags.goal, place=str(place))
    step.fields.update(max_drop=flags.max_drop, folder=folder.own.name)
    run.export()
    entries: list[Entry] = step.fields.setdefault("variants", [])
    for name in wanted:
        entries += run.variant(name)
        if any(entry["verdict"] != "pass" for entry in entries if entry["precision"] == "fp32"):
            for bundle in bundles_in(folder.own):
                withdraw(bundle, "the export that it was made from has failed its check")
            break
    step.env |= {place.unreal: flags.emulate or place.target} if place.unreal else {}
    step.checks += _gates(entries, named, flags.max_drop)

    notes = _what_does_not_pay(entries, flags.goal) + _how_many_were_tried(entries)
    if place.unreal:
        notes.append(f"The graphs ran on {place}, which shows no time and no memory of a device.")
    step.notes += notes
    step.told += variants.as_text(entries)
    step.told += [f"{variants.label(e)}: {e['message']}" for e in entries if not e["bundle"]]
    tables.write_card(folder, variants.as_markdown(step.fields, run.public_notes + notes))
    bundled = dict.fromkeys(entry["precision"] for entry in entries if entry["bundle"])
    step.message_on_pass = f"bundled in {folder.own}, ready to ship: {', '.join(bundled)}"
    step.advice = f"`make report` shows the details, and {step.log()} all that the steps said."


def _refuse_unread_flags(flags: Namespace, place: Place, task: tasks.Task) -> None:
    Limits.from_flags("int8", flags)
    if flags.length and flags.runtime != "litert" and not place.is_npu:
        raise StepError(
            "L= fixes the length on LiteRT or an NPU, and ONNX takes any. Leave it out."
        )
    given = [name for name in BUDGET_FLAGS if getattr(flags, name) is not None]
    if given and task is not tasks.CAUSAL:
        raise StepError(f"--{given[0].replace('_', '-')} is for language models. Leave it out.")


def _gates(entries: list[Entry], named: set[str], max_drop: float | None) -> list[Check]:
    def told(failed: list[Entry]) -> str:
        return "; ".join(f"{variants.label(entry)}: {entry['message']}" for entry in failed)

    failed = [entry for entry in entries if entry["verdict"] != "pass"]
    unsound = [entry for entry in failed if entry["precision"] == "fp32"]
    buggy = [entry for entry in failed if entry["finding"] not in _NO_BUG]
    got = {entry["precision"] for entry in entries} - {entry["precision"] for entry in failed}
    missing = sorted(named - got)
    detail = f"no {', '.join(missing)}" if missing else ""
    if missing and any(entry["finding"] == "too_coarse" for entry in failed):
        detail += f". {variants.what_to_try(max_drop)}"
    return [
        Check("fp32_graphs_that_fail", len(unsound), "==", 0, told(unsound)),
        Check("variants_with_a_bug", len(buggy), "==", 0, told(buggy)),
        Check("named_variants_not_bundled", len(missing), "==", 0, detail),
    ]


def _what_does_not_pay(entries: list[Entry], goal: str) -> list[str]:
    key, floats = GOALS[goal], {e["part"]: e for e in entries if e["precision"] == "fp32"}
    others = [e for e in entries if e["precision"] != "fp32" and e[key] and floats[e["part"]][key]]
    better = [e for e in others if e["verdict"] == "pass" and e[key] < floats[e["part"]][key]]
    return [f"No variant that passed beats fp32 in {goal}."] if others and not better else []


def _how_many_were_tried(entries: list[Entry]) -> list[str]:
    return [
        f"For {variants.label(entry)}, {tried} candidates were judged on the held-out inputs."
        for entry in entries
        if (tried := entry.get("tried", 0)) > 1
    ]
