"""Write a pilot manifest from a trace alone. It shows that a workload is repeatable, no more."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from flows.frontier import LEVELS, ROLES, bands, sample
from flows.frontier.private import real, run_step
from flows.frontier.selection import MAX_INPUT_LENGTH, Band, evidence
from flows.frontier.workspace import Workspace, refuse_overwrite
from flows.sources import checkpoints

DEFAULT_CELLS = [
    (tp, mns, 32768) for tp, mns in ((1, 8), (1, 64), (2, 8), (2, 64), (4, 16), (4, 64))
]


def run(args: Namespace) -> int:
    paths = [args.trace, Path(args.tokenizer or "")]
    return run_step("plan_pilot", args.private_root, lambda s, _: _plan(s, args), paths).exit_code


def _plan(step: Step, args: Namespace) -> None:
    trace = args.trace or sample.write(step.root / "sample_trace.jsonl")
    step.input(trace, "Check the path of the trace.")
    step.subject = {"model": trace.name, "precision": None}
    windows_file, pilot_file = step.root / "source_windows.json", step.root / "pilot_manifest.json"
    refuse_overwrite([trace], [*bands.files_of(step.root), windows_file, pilot_file])
    settings = args.cell or DEFAULT_CELLS
    if len({(tp, mns) for tp, mns, _ in settings}) < len(settings):
        raise StepError("two of --cell have the same TP and MNS, and so one name. Remove one.")

    # Resolved even where no length is computed: the next step finds a hub id only in the cache.
    tokenizer = checkpoints.find(args.tokenizer, weights=False) if args.tokenizer else None
    window = bands.Window(trace, args.format, bands.DEFAULT_BANDS)
    files = Workspace(step, tokenizer).cut_bands(window)
    read = {role: Band.read(file.path) for role, file in files.items()}
    _check_pool(step, trace, read, args.pool_size)
    cells = {
        f"tp{tp}_mns{mns}": {
            "tp": tp,
            "mns": mns,
            "num_blocks": num_blocks,
            "targets": {LEVELS[role]: _target(read[role], role, tp, args) for role in ROLES},
        }
        for tp, mns, num_blocks in settings
    }
    stats = {role: {"rows": read[role].rows, "sha256": files[role].sha256} for role in ROLES}
    entry = {
        "window_id": args.window_id,
        "trace_file": _seen_from(step.root, trace),
        "format": args.format,
    }
    pilot = {"cells": cells, "pool_size": args.pool_size, "private": {"band_stats": stats}}
    for path, document in ((windows_file, {"windows": [entry]}), (pilot_file, pilot)):
        strict_json.write(path, document, sort_keys=True)
        step.output(path)
    step.notes.append("this manifest shows a repeatable workload, not one that a server has seen")
    if args.format == "tau-bench":
        step.notes.append("tau-bench records no arrival times, so evenly spaced ones stand in")


def _check_pool(step: Step, trace: Path, read: dict[str, Band], pool_size: int) -> None:
    step.checks += [Check(f"retained_{r}", len(read[r].retained), ">=", pool_size) for r in ROLES]
    fewest, role = min((len(band.retained), role) for role, band in read.items())
    if fewest < pool_size:
        remedy = f"--pool-size {fewest} or less (with Make, in ARGS=)"
        raise StepError(
            f"{trace.name}: the band {role} has {fewest} requests of up to {MAX_INPUT_LENGTH} "
            f"tokens, and --pool-size is {pool_size}. "
            f"Give {remedy if fewest else 'a --trace with more conversations'}."
        )


def _target(band: Band, role: str, tp: int, args: Namespace) -> dict[str, Any]:
    level = LEVELS[role]
    anchor = getattr(args, f"{level}_anchor")
    if not (selected := band.select(tp, args.pool_size, anchor)):
        lowest = min(request.sampling_u for request in band.pool(tp, args.pool_size))
        raise StepError(
            f"the anchor {anchor} selects no request of {role} for tp {tp}. "
            f"Raise --{level}-anchor to {min(1, lowest + 0.001):.3f} or more."
        )
    return {"selections": {role: {"anchor": anchor, **evidence(selected)}}}


def _seen_from(folder: Path, trace: Path) -> str:
    path = real(trace.parent) / trace.name
    try:
        return Path(os.path.relpath(path, real(folder))).as_posix()
    except ValueError:  # another drive
        return path.as_posix()
