"""Export a head by the plainest recipe that holds on rows which calibration never saw."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from edgeproof import machine
from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import BACKENDS, read_graph
from edgeproof.console import say
from edgeproof.errors import StepError, require
from edgeproof.running.examine import examine
from edgeproof.running.identity import runtime_identity
from edgeproof.running.loop import CheckLoop
from edgeproof.steps.gates import Check, Control
from edgeproof.steps.report import CaseCount
from edgeproof.steps.step import Step
from edgeproof.storage.keys import content_key
from flows.head import gates
from flows.head.activations import CPU_SESSION, REMEDY, Activations, HeadWork, head_row
from flows.head.checkpoint import FloatHead
from flows.head.note import Note
from flows.sources import checkpoints

_MAX_WEIGHTS = 1_900_000_000  # an ONNX file ends at 2 GiB
_FIRST_ROWS = 16
_EXTERNAL_ROW_KEYS = ("snr_db", "max_abs_diff", "top1_match", "finite")


@dataclass(frozen=True)
class _Job:
    step: Step
    source: checkpoints.Source
    head: FloatHead
    calibration: Activations
    held_out: Activations
    output: Path


def export_head(
    step: Step,
    model: str,
    calibration_path: Path,
    held_out_path: Path,
    output: Path,
    recipes_to_try: Sequence[str],
    shard_columns: int,
) -> None:
    files = [step.input(path, REMEDY) for path in (calibration_path, held_out_path)]
    if output.suffix.lower() != ".onnx":
        raise StepError(f"{output} is not a name for a graph. Give --output an .onnx file.")
    source = checkpoints.resolve(model, step.root)
    step.subject = source.subject(step, precision="a16w8")
    head = FloatHead(source.folder, shard_columns)
    if head.hidden * (head.vocabulary + 4 * head.hidden) > _MAX_WEIGHTS:
        raise StepError(f"the head of {model} does not fit one ONNX file. Give a smaller model.")
    calibration, held_out = Activations.read(calibration_path), Activations.read(held_out_path)
    if shared := set(calibration.digests()) & set(held_out.digests()):
        raise StepError(
            f"{len(shared)} rows of {held_out_path} are in {calibration_path} too, so they are "
            "not held out. Capture the two sets from different texts."
        )
    key = content_key(
        files=[*files, *map(step.input, head.files)],
        model=[source.name, source.identity(step)],
        settings=[recipes_to_try, shard_columns, str(output)],
        versions=[runtime_identity(BACKENDS["onnx"]), machine.package_version("onnx")],
    )
    job = _Job(step, source, head, calibration, held_out, output)
    _judge(job, step.cached(key, lambda: _build(job, recipes_to_try)))


def _float_check(rows: list[gates.Row]) -> Check:
    lowest, where = gates.lowest_snr_db(rows)
    return Check("float_head_snr_db", lowest, ">", gates.MIN_FLOAT_SNR_DB, where)


def _build(job: _Job, recipes_to_try: Sequence[str]) -> tuple[list[Path], dict[str, Any]]:
    float_rows = [{k: row[k] for k in _EXTERNAL_ROW_KEYS} for row in job.head.measure(job.held_out)]
    facts: dict[str, Any] = {"float_rows": float_rows, "trials": []}
    if not _float_check(float_rows).passed:
        return [], facts
    for recipe in recipes_to_try:
        say(f"quantizing by the {recipe} recipe")
        _write(job, recipe, float_rows)
        facts["trials"].append(_try(job, recipe, last=recipe == recipes_to_try[-1]))
        if all(check.passed for check in gates.row_checks(facts["trials"][-1]["rows"])):
            break
    return [job.output], facts


def _write(job: _Job, recipe: str, float_rows: list[gates.Row]) -> None:
    require("onnx_ir", "onnx-tools")
    from flows.head import recipes
    from flows.head.graph import OPSET

    step, head, plain = job.step, job.head, recipe == "plain"
    graph = recipes.plain(head, job.calibration) if plain else recipes.whitened(head)
    ranges = "ranges bounded for any input, no calibration"
    if plain:
        ranges = f"MinMax on {len(job.calibration.x)} activations"
    identity = content_key(files=[step.input(path) for path in head.files])
    note = Note(
        model=job.source.name,
        checkpoint_revision=job.source.revision or f"sha256:{identity}",
        recipe=recipe,
        source=job.source.identity(step),
        quantization=f"opset {OPSET}, MatMul only, QDQ, QUInt16 activations/QInt8 weights, "
        f"per-tensor, {recipe} recipe, {ranges}",
        onnx_version=machine.package_version("onnx") or "unknown",
        shard_columns=len(head.shards[0]),
        calibration_rows=job.calibration.digests() if plain else [],
        held_out_sha256=step.input(job.held_out.path).sha256,
        source_cpu_reference=float_rows,
    ).encode()
    graph.write(job.output, f"head_{content_key(note=note)[:16]}", note)


def _try(job: _Job, recipe: str, last: bool) -> dict[str, Any]:
    """Run the held-out rows on the CPU. A recipe with a successor is dropped at an early miss."""
    graph = read_graph(job.output)
    options = RunOptions(machine.default_threads(4), session_config=CPU_SESSION)
    with CheckLoop(job.step, graph, options, keep=False) as loop:
        for count in [None] if last else [_FIRST_ROWS, None]:
            found = examine(loop, job.held_out.judge, HeadWork(graph, job.held_out, count))
            if not found.whole.passed:
                break
    rows = [head_row(comparison.outputs["logits"]) for comparison in found.cases.values()]
    return {"recipe": recipe, "rows": rows, "controls": list(map(asdict, found.controls))}


def _judge(job: _Job, facts: dict[str, Any]) -> None:
    step = job.step
    step.fields["source_cpu_reference"] = facts["float_rows"]
    step.checks.append(_float_check(facts["float_rows"]))
    if not facts["trials"]:
        step.next_on_failure = (
            "The checkpoint's RMSNorm and projection do not give the recorded logits. Capture them "
            "in float32 from this very model; a LayerNorm, a bias or scaled logits cannot export."
        )
        return
    *dropped, taken = facts["trials"]
    rows = taken["rows"]
    step.count = CaseCount(len(job.held_out.x), len(rows))
    step.checks += gates.row_checks(rows)
    step.controls += [Control(**control) for control in taken["controls"]]
    step.fields.update(recipe=taken["recipe"], **gates.summary(rows), held_out_rows=rows)
    for trial in dropped:
        missed = next(check for check in gates.row_checks(trial["rows"]) if not check.passed)
        step.notes.append(f"The {trial['recipe']} recipe was dropped: {missed}.")
    if taken["recipe"] == "whitened":
        step.notes.append("The whitened recipe has no recorded NPU run: probe it on yours.")
    else:
        step.next_on_failure = "Leave RECIPE (--recipe) out, so that the whitened one is tried."
