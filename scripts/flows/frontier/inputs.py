"""Read what describes a pilot run: its manifest, windows file, engine records and calibration."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from edgeproof.storage.strict_json import field
from flows.frontier import LEVELS, ROLES
from flows.frontier.bands import DEFAULT_BANDS, Window
from flows.frontier.formats import FORMATS
from flows.frontier.rows import MAX_COUNT, read_rows, whole
from flows.frontier.selection import HASH_KEYS, POOL_SIZE

MAX_CELLS = 1000
_CELL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,199}")


@dataclass(frozen=True)
class Cell:
    name: str
    tp: int
    mns: int
    num_blocks: int | None
    anchors: dict[str, float]  # by role
    evidence: dict[str, dict[str, Any]]  # by role


@dataclass(frozen=True)
class Pilot:
    name: str
    cells: list[Cell]  # sorted by name
    pool_size: int
    document: dict[str, Any]

    def band_sha256(self, role: str) -> str:
        stats, where = _descend(self.document, self.name, "private", "band_stats", role)
        return field(stats, "sha256", str, where).lower()


def parse_pilot(document: Any, name: str) -> Pilot:
    cells = field(document, "cells", dict, name)
    if not 1 <= len(cells) <= MAX_CELLS:
        raise StepError(f"{name}: 'cells' must hold 1 to {MAX_CELLS} cells. Fix the file.")
    for place, cell in enumerate(cells, 1):
        if not _CELL_NAME.fullmatch(cell):
            raise StepError(
                f"{name}: in 'cells', the name of cell {place} must be up to 200 letters, digits "
                "and _.- and start with a letter or digit. Rename it."
            )
    if len({cell.lower() for cell in cells}) < len(cells):
        raise StepError(
            f"{name}: two names in 'cells' differ only in letter case, so their folders would be "
            "one on macOS and Windows. Rename one."
        )
    pool_size = _optional_count(document, "pool_size", name) or POOL_SIZE
    return Pilot(name, [_cell(document, name, cell) for cell in sorted(cells)], pool_size, document)


def _cell(document: Any, source: str, name: str) -> Cell:
    cell, where = _descend(document, source, "cells", name)
    anchors, evidence = {}, {}
    for role, level in LEVELS.items():
        chosen, at = _descend(document, source, "cells", name, "targets", level, "selections", role)
        anchors[role] = field(chosen, "anchor", float, at)
        evidence[role] = {
            "selected_count": _whole(chosen, "selected_count", at),
            **{key: field(chosen, key, str, at).lower() for key in HASH_KEYS},
        }
    tp, mns = _count(cell, "tp", where), _count(cell, "mns", where)
    return Cell(name, tp, mns, _optional_count(cell, "num_blocks", where), anchors, evidence)


def _descend(document: Any, source: str, *keys: str) -> tuple[Any, str]:
    """The object under `keys`, and its place for an error."""
    where = source
    for depth, key in enumerate(keys, 1):
        document = field(document, key, dict, where)
        where = f"{source}, {'.'.join(keys[:depth])}"
    return document, where


def _whole(document: Any, key: str, where: str) -> int:
    value = whole(document.get(key))
    return value if type(value) is int else field(document, key, int, where)


def _count(document: Any, key: str, where: str) -> int:
    if not 1 <= (value := _whole(document, key, where)) <= MAX_COUNT:
        raise StepError(f"{where}: {key!r} must be from 1 to {MAX_COUNT}. Fix the file.")
    return value


def _optional_count(document: Any, key: str, where: str) -> int | None:
    return None if document.get(key) is None else _count(document, key, where)


def parse_window(document: Any, path: Path, window_id: str) -> Window:
    found = {}
    for place, window in enumerate(field(document, "windows", list, path.name), 1):
        where = f"{path.name}, window {place}"
        numbered = isinstance(window, dict) and type(window.get("window_id")) is int
        name = str(window["window_id"]) if numbered else field(window, "window_id", str, where)
        if name in found:
            raise StepError(f"{where}: its 'window_id' is repeated. Give each window its own.")
        found[name] = window, where
    if window_id not in found:
        raise StepError(
            f"{path.name}: none of its {len(found)} windows has that 'window_id'. "
            "Check --source-window-id."
        )
    window, where = found[window_id]
    trace = field(window, "trace_file", str, where)
    if not trace or not trace.isprintable():
        raise StepError(f"{where}: 'trace_file' must be a file's path. Fix the file.")
    format = "native" if window.get("format") is None else field(window, "format", str, where)
    if format.lower() not in FORMATS:
        raise StepError(f"{where}: 'format' must be one of {', '.join(FORMATS)}. Fix the file.")
    bands = DEFAULT_BANDS if window.get("bands") is None else _bands(window, where)
    return Window(path.parent / trace.replace("\\", "/"), format.lower(), bands)


def _bands(window: Any, where: str) -> dict[str, tuple[float, float]]:
    bands = {}
    for role in ROLES:
        ends = field(field(window, "bands", dict, where), role, list, f"{where}, bands")
        numbers = len(ends) == 2 and all(type(end) in (int, float) for end in ends)
        if not numbers or not 0 <= ends[0] < ends[1] <= 1:
            raise StepError(
                f"{where}: 'bands' needs [lo, hi] with 0 <= lo < hi <= 1 for {role}. Fix the file."
            )
        bands[role] = float(ends[0]), float(ends[1])
    lower, upper = sorted(bands.values())
    if upper[0] < lower[1]:
        raise StepError(f"{where}: the two 'bands' overlap. Give each role its own range.")
    return bands


def opprof_capacity(raw_root: Path, cell: str) -> int:
    """A cell's KV blocks, from the first engine step of each stream."""
    found: dict[int, str] = {}
    for stream in sorted((raw_root / cell / "opprof").glob("*.jsonl")):
        with suppress(StopIteration):
            record = next(row for row in read_rows(stream) if "step_index" in row.fields)
            where = f"cell {cell}, {record.where}"
            kv = field(record.fields, "kv", dict, where)
            found.setdefault(_count(kv, "total_blocks", f"{where}, kv"), record.where)
    if not found:
        raise StepError(
            f"cell {cell}: no file in its opprof folder has a record with 'step_index'. "
            "Check --phase6-raw-root."
        )
    if len(found) > 1:
        raise StepError(
            f"cell {cell}: 'kv.total_blocks' differs between {' and '.join(found.values())}. "
            "Remove the stream of the other run."
        )
    return next(iter(found))


def read_scales(path: Path, cells: list[Cell]) -> dict[int, float]:
    document = strict_json.read(path)
    scales = {cell.tp: field(document, str(cell.tp), float, path.name) for cell in cells}
    for tp, scale in scales.items():
        if scale <= 0:
            raise StepError(f"{path.name}: the scale for '{tp}' must be above 0. Fix the file.")
    return scales
