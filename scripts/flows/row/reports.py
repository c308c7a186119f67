"""Where a prefill check's reports lie. Earlier ones are moved aside, never lost."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgeproof.backends.registry import read_graph
from edgeproof.errors import StepError
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.files import move_aside, relative
from edgeproof.storage.keys import content_key
from edgeproof.storage.store import Store
from flows.row.model_io import PrefillShape
from flows.row.parts import stem

SUMMARY_KEYS = "tflite", "L", "runs", "parts", "runs_skipped_longer_than_L", "hidden_dir"


def merged_path(root: Path, length: int | str, emulated: str | None = None) -> Path:
    """An emulated CPU has a folder, as a lab host has."""
    return root / "results" / (emulated or "") / f"{stem(length)}.json"


class SharedStep(Step):
    """Its report has one name for every model, so the one before is kept, under earlier/."""

    def set_aside(self, report: Path) -> None:
        if report.exists():
            move_aside(report, label=_identity(report))


class MergedStep(SharedStep):
    """Writes results/cpu_check_L<L>.json, which exists only once there is a verdict."""

    def __init__(
        self, name: str, root: Path, length: int | str, emulated: str | None = None
    ) -> None:
        super().__init__(name, merged_path(root, length, emulated), root)
        self.report_when_incomplete = False


def _identity(report: Path) -> str:
    """Reports that say the same of the same files replace each other under earlier/."""
    block = _read(report).get("edgeproof")
    said = (
        [block.get(k) for k in ("key", "verdict", "inputs")] if isinstance(block, dict) else report
    )
    return content_key(said=said)[:12]


def _read(report: Path) -> dict[str, Any]:
    with suppress(StepError):
        if isinstance(document := strict_json.read(report), dict):
            return document
    return {}


def length_of(graph: Path, root: Path) -> int | str:
    """The L that names the reports. A broken graph must still displace its earlier pass."""
    with suppress(StepError, OSError):
        return PrefillShape.of(read_graph(graph)).length
    for report in prefill_reports(root):
        if report.get("tflite") == relative(graph, root) and type(report.get("L")) is int:
            return report["L"]
    named = re.search(r"L(\d+)", graph.stem)
    return int(named[1]) if named else "unknown"


def prefill_reports(root: Path, length: int | None = None) -> list[dict[str, Any]]:
    """The merged and part reports of this machine and of its hosts, newest first."""
    pattern = f"{stem(length)}[._]*json" if length else f"{stem('')}*.json"
    found = [*root.glob(f"results/{pattern}"), *root.glob(f"results/*/{pattern}")]
    paths = [path for path in found if path.parent.name != "earlier"]
    paths.sort(key=lambda path: path.stat().st_mtime_ns, reverse=True)
    return [report for report in map(_read, paths) if "hidden_dir" in report]


def move_other_parts_aside(root: Path, length: int, store: Store) -> None:
    """Parts and logs that are not of this store's sessions would be overwritten, or mislead."""
    ours = {(n, session.get("started_at")) for n, session in store.sessions().items()}
    folder = store.header()["options"].get("emulate", "")
    for path in sorted((root / "results" / folder).glob(f"{stem(length)}_part*.json")):
        part = _read(path)
        same_store = part.get("hidden_dir") == relative(store.outputs_folder, root)
        if not same_store or (part.get("part"), part.get("started_at")) not in ours:
            label = _identity(path)[:6] + re.sub(r"\D", "", str(part.get("started_at")))[:14]
            for file in (root / "logs" / folder / f"{path.stem}.runtime.log", path):
                if file.exists():
                    move_aside(file, label)
