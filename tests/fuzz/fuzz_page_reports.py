"""The page's reader of reports."""

import json
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from flows.page import evidence, formats
from flows.page.runs import read_runs
from flows.page.table import Table

_BLOCK = {
    "schema": 1,
    "step": "check_graph",
    "verdict": "pass",
    "subject": {"model": "m", "precision": "fp32", "length": 8},
    "inputs": [{"path": "m.onnx", "sha256": "0", "bytes": 1}],
    "outputs": [],
    "env": {"host": "mac", "packages": {"numpy": "2"}},
    "rows": {"expected": 1, "done": 1, "skipped": ["a"]},
    "checks": [{"name": "snr", "observed": 9.5, "comparison": ">=", "limit": 8, "passed": True}],
    "controls": [{"name": "noise", "rejected": True}],
    "placement": {"target": "XNNPACK", "node_share": 1.0},
}
SEEDS = [json.dumps({"cases": [{"id": "a", "seconds": 0.1}], "edgeproof": _BLOCK}).encode()]


def one_input(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "report.json").write_bytes(data)
        runs = read_runs(Path(folder))
    ElementTree.fromstring(formats.junit(runs))
    formats.markdown(Table.of(runs)).encode()
    for run in runs:
        list(evidence.facts(run))
