"""Rebuild the requests of a pilot run, prove them by its hashes, and publish their fixtures."""

import shutil
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.files import HashedFile
from flows.frontier import ROLES, bands, inputs, manifest, publish, red_flags
from flows.frontier.fixture import FRONTIER_COMMIT, Fixture, Simulator
from flows.frontier.private import Messages, run_step, same_file, within
from flows.frontier.prompts import Prompts, index_of, reduce_rows
from flows.frontier.scan import scan
from flows.frontier.selection import Band
from flows.frontier.workspace import Workspace, refuse_overwrite
from flows.sources import checkpoints

PRIVATE_MANIFEST = "prepared.private.json"
_VERDICTS = {"PASS": "pass", "STOP": "fail"}


def run(args: Namespace) -> tuple[int, dict[str, Any] | None]:
    """The exit code, and the summary of a run that published its files."""
    paths = [value for value in vars(args).values() if isinstance(value, Path)]
    step = run_step(
        "prepare_fixtures",
        args.private_root,
        lambda step, messages: _prepare(step, messages, args),
        [*paths, Path(args.tokenizer or "")],
        args.output,
        args.public_manifest,
        lambda: _withdraw(args),
    )
    if step.fields and _VERDICTS[step.fields["status"]] != step.verdict:
        with suppress(OSError):  # an input changed, or a signal came, as the files were published
            _withdraw(args)
        return step.exit_code, None
    return step.exit_code, step.fields or None


def _read_window(args: Namespace) -> bands.Window:
    document = strict_json.read(args.source_windows)
    return inputs.parse_window(document, args.source_windows, args.source_window_id)


def _withdraw(args: Namespace) -> None:
    """Take the older manifests away, unless a slip of the hand has named an input as one."""
    target = args.public_manifest
    given = [args.pilot_manifest, args.source_windows, args.calibration]
    with suppress(StepError, OSError):
        given.append(_read_window(args).trace)
    if target.is_dir() or target.suffix.lower() in (".jsonl", ".csv"):
        raise StepError("--public-manifest is a folder or a trace's name. Give a .json file.")
    if any(path and same_file(path, target) for path in given):
        raise StepError("--public-manifest is one of the inputs. Give it a name of its own.")
    if any(within(target, args.output / folder) for folder in ("fixtures", "configs")):
        raise StepError("--public-manifest lies among the fixtures or configs. Put it beside them.")
    for path in (target, args.private_root / PRIVATE_MANIFEST):
        if path.is_file():
            path.unlink()


def _prepare(step: Step, messages: Messages, args: Namespace) -> None:
    for path in filter(None, (args.pilot_manifest, args.source_windows, args.calibration)):
        step.input(path)
    step.subject = {"model": args.model, "precision": None}
    pilot = inputs.parse_pilot(strict_json.read(args.pilot_manifest), args.pilot_manifest.name)
    window = _read_window(args)
    messages.hide(window.trace)
    capacity = {cell.name: _capacity(cell, pilot, args.phase6_raw_root) for cell in pilot.cells}
    scales = inputs.read_scales(args.calibration, pilot.cells) if args.calibration else None
    simulator = Simulator(args.model, args.device, scales)
    tokenizer = _local_tokenizer(args.tokenizer)
    workspace = Workspace(step, tokenizer)

    if args.band_root:
        band_files = {role: _ready_band(step, args.band_root, role, pilot) for role in ROLES}
    else:
        given = [window.trace, args.pilot_manifest, args.source_windows, args.calibration]
        refuse_overwrite(given, bands.files_of(step.root))
        band_files = workspace.cut_bands(window)
    read = {role: Band.read(file.path) for role, file in band_files.items()}
    fixtures = [
        Fixture(
            c, capacity[c.name], role, read[role].select(c.tp, pilot.pool_size, c.anchors[role])
        )
        for role in ROLES
        for c in pilot.cells
    ]
    tokens = _tokenize(workspace, band_files, fixtures)

    with _staging(step.root) as staged:
        flags = []
        for role in ROLES:
            of_role = [fixture for fixture in fixtures if fixture.role == role]
            processed = _write_role(step, staged, of_role, simulator, tokens)
            too_few = len(read[role].retained) < pilot.pool_size
            flags += red_flags.of_role(
                of_role, bool(tokens[role]["first_failure"]), processed, too_few
            )
        held = manifest.invariants(fixtures, args.expect_cells)
        flags += [f"invariant_{name}" for name, holds in held.items() if not holds]
        stats = {r: {"rows": read[r].rows, "sha256": band_files[r].sha256} for r in ROLES}
        folder = tokenizer.folder if tokenizer else None
        result = manifest.Manifest(
            args, window.trace, folder, simulator, stats, fixtures, flags, manifest.generator()
        )
        strict_json.write(staged / "manifest.json", result.public(), sort_keys=True)
        _require_nothing_private(staged, result, read, tokens["tokenizer"] or {})
        if not all(file.unchanged() for file in band_files.values()):
            raise StepError("a band changed while the step ran. Run it again.")
        _record(step, result)
        publish.publish(staged, args.output, [fixture.id for fixture in fixtures])
        strict_json.write(step.root / PRIVATE_MANIFEST, result.private(), sort_keys=True)
        publish.copy(staged / "manifest.json", args.public_manifest)
        step.output(args.public_manifest)


def _capacity(cell: inputs.Cell, pilot: inputs.Pilot, raw_root: Path | None) -> int:
    if raw_root:
        return inputs.opprof_capacity(raw_root, cell.name)
    if cell.num_blocks is None:
        raise StepError(
            f"{pilot.name}, cells.{cell.name}: the key 'num_blocks' is missing. "
            "Add it, or give --phase6-raw-root."
        )
    return cell.num_blocks


def _local_tokenizer(name: str | None) -> checkpoints.Source | None:
    try:
        return checkpoints.find(name, weights=False) if name else None
    except StepError:
        raise StepError(
            "--tokenizer is neither a folder nor a hub id that is already cached, and this step "
            "never downloads. Give the tokenizer's folder."
        ) from None


def _ready_band(step: Step, folder: Path, role: str, pilot: inputs.Pilot) -> HashedFile:
    file = step.input(bands.band_file(folder, role), "Check --band-root.")
    if file.sha256 != pilot.band_sha256(role):
        raise StepError(
            f"{file.path.name} in --band-root is not the pilot's band: its SHA-256 differs from "
            f"private.band_stats.{role}.sha256 in {pilot.name}. Restore that file."
        )
    return file


def _store(step: Step, role: str) -> Path:
    return step.root / "cache" / f"{role}.keys"


def _tokenize(
    workspace: Workspace, band_files: dict[str, HashedFile], fixtures: list[Fixture]
) -> dict[str, Any]:
    """Store each selected row's block keys. Returns the gates by role, and the `tokenizer`."""
    stores = {role: _store(workspace.step, role) for role in ROLES}
    selected = {
        role: {request.row_index for f in fixtures if f.role == role for request in f.requests}
        for role in ROLES
    }

    def build() -> tuple[list[Path], dict[str, Any]]:
        encoder = workspace.encoder
        gates = {
            role: asdict(reduce_rows(band_files[role].path, selected[role], encoder, stores[role]))
            for role in ROLES
        }
        written = [*stores.values(), *map(index_of, stores.values())]
        return written, {**gates, "tokenizer": encoder.describe()}

    rows = {role: sorted(selected[role]) for role in ROLES}
    return workspace.cached(build, band_files=band_files, rows=rows)


@contextmanager
def _staging(root: Path) -> Iterator[Path]:
    folder = root / "cache" / "unpublished"
    shutil.rmtree(folder, ignore_errors=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _write_role(
    step: Step, staged: Path, fixtures: list[Fixture], simulator: Simulator, tokens: dict[str, Any]
) -> int:
    """Returns the number of rows that went through the gates."""
    role = fixtures[0].role
    prompts, gates = Prompts.read(_store(step, role)), tokens[role]
    evicting = 0
    for fixture in fixtures:
        has_text = any(request.row_index in prompts.with_text for request in fixture.requests)
        recorded = {
            "token_gates": gates["results"],
            "tokenizer": tokens["tokenizer"] if has_text else None,
        }
        evicting += not fixture.write(staged, prompts.keys, simulator, recorded)["oracle_exact"]
    if gates["first_failure"]:
        step.notes.append(f"the band {gates['first_failure']}")
    if evicting:
        step.notes.append(
            f"{evicting} fixtures of {role} need more KV blocks than their cell has (oracle_exact "
            "is false): Frontier may evict, give fewer hits than expected and lose requests"
        )
    return len(prompts.keys)


def _require_nothing_private(
    staged: Path, result: manifest.Manifest, read: dict[str, Band], tokenizer: dict[str, Any]
) -> None:
    facts = [FRONTIER_COMMIT, *result.generator.values(), *tokenizer.values()]
    facts += [stats["sha256"] for stats in result.band_stats.values()]
    requests = (request for band in read.values() for request in band.retained)
    identifiers = (name for r in requests for name in (r.identifier, r.session))
    if findings := scan(staged, result.names(), facts, identifiers):
        raise StepError(
            f"the privacy scan failed, so nothing was published: {'; '.join(findings[:3])}. "
            "Give that file, cell, window, model or device another name."
        )


def _record(step: Step, result: manifest.Manifest) -> None:
    flags = result.red_flags
    step.fields = {"entries": len(result.fixtures), "red_flags": flags, "status": result.status}
    step.checks += red_flags.as_checks(flags)
    if not flags:
        step.controls.append(red_flags.control(result.fixtures[0]))
    if not result.simulator.scales:
        step.notes.append("without --calibration, every scale is 1.0 and the mode is uncalibrated")
    step.next_on_failure = "the status is STOP; every red flag is in the public manifest"
