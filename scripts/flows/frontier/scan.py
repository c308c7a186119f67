"""The privacy gate: read the staged files back, and accept only what is known to be harmless.

It shares no code with the writers. A table may hold numbers only, and its block ids must count up
from 0 in order of first use, which token ids and hashes do not. A JSON string must be one of the
format's own words, the hash of a whole file, or a name that the user gave.
"""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from edgeproof.storage.files import sha256_file

MIN_IDENTIFIER = 8  # shorter ids, and plain words, occur in harmless names by chance
_CSV_HEADER = b"arrived_at,num_prefill_tokens,num_decode_tokens,session_id,block_hash_ids\n"
_CSV_ROW = re.compile(rb"-?\d+\.\d{12},\d+,-?\d+,(\d+),\[([\d|]*)\]\n")
_SIDECAR_ROW = re.compile(
    rb'{"expected_hit_blocks": \d+, "request_index": \d+, "row_index": \d+}\n'
)
_KEY = re.compile(r"[a-z][a-z0-9_]*")
_WORDS = (
    r"|dirty|PASS|STOP|pass|fail|(low|high)1?|primary|companion|default|file|\d{1,10}"
    r"|frozen-calibrated|uncalibrated|fidelity-p1-frontier-prepared-v1|windows\.json"
    r"|online|co-location|analytical|vllm_v1|trace_replay|explicit"
    r"|--(simulation_mode|sys_arch|(no-)?[a-z0-9_]+_config_[a-z_]+)"
    r"|(token_gate|selected_union|retained_too_small)_(low|high)1"
    r"|invariant_((entries|roles|cells)_\d+|selected_nonnegative|per_config_not_identical)"
)
_AROUND_CELL = re.compile(
    r"(?:(?:fixtures/|configs/)?fidelity_p1|selection_count|selection_hash|kv_capacity)"
    r"_(?P<cell>.+)_(?:low|high)1"
    r"(?:/fixture_manifest\.json|/frontier\.csv|/sidecar\.jsonl|\.json"
    r"|_(?:request_id|arrival|input_length)_order_sha256)?"
)


def scan(
    folder: Path, names: Iterable[str], facts: Iterable[str], identifiers: Iterable[str]
) -> list[str]:
    """Where `folder` may hold something private, without quoting it.

    `names` are the user's own (cells, files, the model), `facts` the hashes and versions of tools
    and whole inputs, and `identifiers` the trace's request and session ids.
    """
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    tables = {path: _TABLES[path.name] for path in files if path.name in _TABLES}
    findings = [f"{path.name} {fault}" for path, read in tables.items() if (fault := read(path))]
    given, known = set(names), {*facts, *map(sha256_file, tables)}
    leaking = _holding(given, identifiers)
    for path in files:
        if path in tables:
            continue
        for key, value in _leaves(json.loads(path.read_bytes()), "document"):
            if value in leaking:
                findings.append(f"{key!r} holds a request or session id")
            elif isinstance(value, str) and _is_absolute(value):
                findings.append(f"{key!r} holds an absolute path")
            elif isinstance(value, str) and value not in known and not _is_plain(value, given):
                findings.append(f"{key!r} holds unknown text")
            elif value is Ellipsis:
                findings.append(f"{key!r} holds a list of numbers, or an unknown kind of key")
    return list(dict.fromkeys(findings))


def _csv_fault(path: Path) -> str | None:
    sessions = blocks = 0
    with path.open("rb") as lines:
        if next(lines, b"") != _CSV_HEADER:
            return "has another header"
        for line in lines:
            if not (match := _CSV_ROW.fullmatch(line)):
                return "holds more than numbers"
            ids = np.fromstring(match[2], np.int64, sep="|") if match[2] else np.empty(0, np.int64)
            new = ids[ids >= blocks]
            if int(match[1]) > sessions or (new != np.arange(blocks, blocks + len(new))).any():
                return "holds ids that do not count up from 0"
            sessions, blocks = max(sessions, int(match[1]) + 1), blocks + len(new)
    return None


def _sidecar_fault(path: Path) -> str | None:
    with path.open("rb") as lines:
        return None if all(map(_SIDECAR_ROW.fullmatch, lines)) else "holds more than its counts"


_TABLES = {"frontier.csv": _csv_fault, "sidecar.jsonl": _sidecar_fault}


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Each scalar with the key above it; an ellipsis for a shape that no public file has."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, name) if _KEY.fullmatch(name) else [(key, ...)]
    elif isinstance(value, list):
        for item in value:
            yield from [(key, ...)] if isinstance(item, int | float) else _leaves(item, key)
    else:
        yield key, value


def _holding(names: set[str], identifiers: Iterable[str]) -> set[str]:
    joined = "\0".join(names)
    found = {i for i in identifiers if len(i) >= MIN_IDENTIFIER and i in joined and not i.isalpha()}
    return {name for name in names if any(identifier in name for identifier in found)}


def _is_absolute(text: str) -> bool:
    return bool(PureWindowsPath(text).root) or text.startswith("~/")


def _is_plain(text: str, names: set[str]) -> bool:
    around = _AROUND_CELL.fullmatch(text)
    return text in names or bool(re.fullmatch(_WORDS, text) or around and around["cell"] in names)
