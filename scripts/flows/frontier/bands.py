"""Split a trace into one band for each role, by `sampling_u`."""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeproof.storage import strict_json
from edgeproof.storage.files import atomic_file
from flows.frontier import ROLES
from flows.frontier.formats import read_trace
from flows.frontier.rows import MAX_LINE_BYTES, Row
from flows.frontier.tokens import ID_BYTES, Encoder

DEFAULT_BANDS = {"low1": (0.0, 0.5), "high1": (0.5, 1.0)}
WINDOWS = "windows.json"


@dataclass(frozen=True)
class Window:
    trace: Path
    format: str
    bands: dict[str, tuple[float, float]]


def band_file(folder: Path, role: str) -> Path:
    return folder / f"{role}.jsonl"


def files_of(folder: Path) -> list[Path]:
    return [*(band_file(folder, role) for role in ROLES), folder / WINDOWS]


def cut_bands(window: Window, folder: Path, encoder: Encoder) -> bool:
    """Returns whether a blank line has changed the `sampling_u` of a row below it."""
    shifted = False
    rows = read_trace(window.trace, window.format, encoder.count)
    with ExitStack() as stack:
        files = {role: stack.enter_context(atomic_file(band_file(folder, role))) for role in ROLES}
        for place, (row, ids) in enumerate(encoder.encode(rows, _needs_tokens)):
            _check_now(row)
            shifted |= row.index != place and not (row.has("sampling_u") or row.has("session_id"))
            u = row.sampling_u()
            row.fields.update(
                session_id=row.session(),
                input_length=_input_length(row, ids),
                output_length=row.count("output_length"),
            )
            for role, (low, high) in window.bands.items():
                if low <= u < high or u == high == 1:
                    row.fields["sampling_u"] = (u - low) / (high - low)
                    files[role].write(_line(row))
    listed = [{"fidelity_pilot_role": r, "trace_file": band_file(folder, r).name} for r in ROLES]
    strict_json.write(folder / WINDOWS, {"windows": listed}, sort_keys=True)
    return shifted


def _check_now(row: Row) -> None:
    """Later, an error could name only the line of a band, which is not the user's file."""
    row.timestamp()
    if row.content_field() == "hash_ids":
        row.hash_ids()
        row.hash_block_tokens()


def _needs_tokens(row: Row) -> bool:
    return row.has_text() and not row.has("input_length")


def _input_length(row: Row, ids: bytes | None) -> int:
    if ids is not None:
        return len(ids) // ID_BYTES
    if row.content_field() == "prompt_token_ids" and not row.has("input_length"):
        return len(row.token_ids())
    return row.count("input_length")


def _line(row: Row) -> bytes:
    is_chat = row.has("messages")
    fields = _sorted_around_tools(row.fields) if is_chat else row.fields
    line = json.dumps(fields, sort_keys=not is_chat, separators=(",", ":")).encode() + b"\n"
    if len(line) > MAX_LINE_BYTES:
        raise row.error(
            row.content_field() or "timestamp", "in a row of under 16 MiB as ASCII JSON"
        )
    return line


def _sorted_around_tools(value: Any) -> Any:
    """Templates print tools and calls as JSON, so the order of their keys is part of the prompt."""
    if isinstance(value, list):
        return [_sorted_around_tools(item) for item in value]
    if isinstance(value, dict):
        return {
            key: value[key] if key in ("tools", "tool_calls") else _sorted_around_tools(value[key])
            for key in sorted(value)
        }
    return value
