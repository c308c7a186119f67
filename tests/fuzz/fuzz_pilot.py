"""A pilot manifest or a windows file. The first byte picks which."""

import json
from pathlib import Path

from edgeproof.storage import strict_json
from flows.frontier import LEVELS, inputs
from flows.frontier.fixture import files_of
from flows.frontier.selection import evidence

_TARGETS = {
    level: {"selections": {role: {"anchor": 0.5, **evidence([])}}} for role, level in LEVELS.items()
}
_PILOT = {
    "pool_size": 8,
    "cells": {"tp1": {"tp": 1, "mns": 8, "num_blocks": 64, "targets": _TARGETS}},
    "private": {"band_stats": {"low1": {"sha256": "00"}}},
}
_WINDOW = {"window_id": "w0", "trace_file": "a.csv", "format": "azure"}
_BANDS = {"low1": [0, 0.25], "high1": [0.5, 1]}
SEEDS = [
    b"\0" + json.dumps(_PILOT).encode(),
    b"\1" + json.dumps({"windows": [{**_WINDOW, "bands": _BANDS}]}).encode(),
]


def one_input(data: bytes) -> None:
    document = strict_json.parse(data[1:], "input")
    if data[0] % 2:
        inputs.parse_window(document, Path("windows.json"), "w0")
        return
    pilot = inputs.parse_pilot(document, "pilot.json")
    for cell in pilot.cells:
        assert len(Path(files_of(cell.name)["frontier_csv"]).parts) == 3
    pilot.band_sha256("low1")
