"""The manifest of a run, in its public form and in the private one with absolute paths."""

import os
import subprocess
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeproof.storage.files import sha256_file
from flows.frontier import LEVELS, ROLES
from flows.frontier.bands import WINDOWS
from flows.frontier.fixture import Fixture, Simulator, files_of
from flows.frontier.private import same_file

SCHEMA = "fidelity-p1-frontier-prepared-v1"
SCRIPT = Path(__file__).resolve().parents[2] / "prepare_fixtures.py"


def invariants(fixtures: Sequence[Fixture], cells: int) -> dict[str, bool]:
    counts = [len(fixture.requests) for fixture in fixtures]
    return {
        f"entries_{2 * cells}": len(fixtures) == 2 * cells,
        "roles_2": {fixture.role for fixture in fixtures} == set(ROLES),
        f"cells_{cells}": len({fixture.cell.name for fixture in fixtures}) == cells,
        "selected_nonnegative": all(count > 0 for count in counts),
        "per_config_not_identical": len(set(counts)) > 1,
    }


def generator(script: Path = SCRIPT) -> dict[str, Any]:
    checkout = script.parents[1]

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(checkout), *words]
        done = subprocess.run(command, capture_output=True, check=True, timeout=60)
        return os.fsdecode(done.stdout).strip()

    head = status = None
    try:
        # An installed copy may lie inside the user's own repository, whose commit is private.
        if same_file(Path(git("rev-parse", "--show-toplevel")), checkout):
            head, status = git("rev-parse", "HEAD"), "dirty" if git("status", "--short") else ""
    except (OSError, subprocess.SubprocessError):
        pass
    return {
        "script_sha256": sha256_file(script),
        "aituner_git_head": head,
        "aituner_git_status_short": status,
    }


def last_component(path: Path) -> str:
    return os.path.basename(os.path.abspath(path))


@dataclass(frozen=True)
class Manifest:
    args: Namespace
    trace: Path
    tokenizer: Path | None  # its folder
    simulator: Simulator
    band_stats: dict[str, Any]
    fixtures: Sequence[Fixture]
    red_flags: list[str]
    generator: dict[str, Any]

    @property
    def status(self) -> str:
        return "STOP" if self.red_flags else "PASS"

    def public(self) -> dict[str, Any]:
        # A hub id's folder is named after a commit, so the name is taken as it was typed.
        typed = Path(self.args.tokenizer) if self.tokenizer else None
        return self._document(last_component, str, typed)

    def private(self) -> dict[str, Any]:
        document = self._document(
            os.path.abspath, lambda name: os.path.abspath(self.args.output / name), self.tokenizer
        )
        cache = self.args.cache_dir
        document["simulator"]["cache_dir"] = cache and os.path.abspath(cache)
        return document

    def names(self) -> set[str]:
        """What the user named, and so chose to publish."""
        args = self.args
        paths = [args.pilot_manifest, args.source_windows, self.trace, args.band_root, SCRIPT]
        paths += [args.replayserve_root, args.frontier_root, args.tokenizer]
        return {
            *(last_component(path) for path in paths if path),
            *(fixture.cell.name for fixture in self.fixtures),
            *(args.source_window_id, args.model, args.device),
        }

    def _document(
        self, show: Callable[[Path], str], in_output: Callable[[str], str], tokenizer: Path | None
    ) -> dict[str, Any]:
        def shown(**paths: Path | None) -> dict[str, Any]:
            return {key: path and show(path) for key, path in paths.items()}

        args = self.args
        entries = [self._entry(fixture, in_output) for fixture in self.fixtures]
        source = shown(
            pilot_manifest=args.pilot_manifest,
            source_windows=args.source_windows,
            source_trace=self.trace,
            private_windows=None if args.band_root else args.private_root / WINDOWS,
            pre_materialized_band_root=args.band_root,
        )
        tools = shown(
            replayserve_root=args.replayserve_root,
            frontier_root=args.frontier_root,
            tokenizer=tokenizer,
        )
        return {
            "schema": SCHEMA,
            "status": self.status,
            "source": {
                **source,
                "source_window_id": args.source_window_id,
                "band_stats": self.band_stats,
            },
            "simulator": {**tools, "mode": self.simulator.mode},
            "generator": {**shown(script=SCRIPT), **self.generator},
            "entries": entries,
            "sanity": {
                "red_flags": self.red_flags,
                "n": len(entries),
                "invariants": invariants(self.fixtures, args.expect_cells),
                "selected_count": _spread([entry["selected_count"] for entry in entries]),
                "calibration_scale": _spread([entry["calibration_scale"] for entry in entries]),
            },
        }

    def _entry(self, fixture: Fixture, in_output: Callable[[str], str]) -> dict[str, Any]:
        return {
            "cell": fixture.cell.name,
            "role": fixture.role,
            "level": LEVELS[fixture.role],
            "anchor": fixture.cell.anchors[fixture.role],
            "selected_count": len(fixture.requests),
            "fixture_id": fixture.id,
            "calibration_scale": self.simulator.scale(fixture.cell.tp),
            **{kind: in_output(name) for kind, name in files_of(fixture.id).items()},
        }


def _spread(values: list[float]) -> dict[str, Any]:
    return {
        "n": len(values),
        "min": min(values),
        "max": max(values),
        "distinct_n": len(set(values)),
    }
