"""The copy of a report that ships: its figures, and nothing that came from the user's data."""

import re
from collections.abc import Mapping
from typing import Any

WITHHELD = "withheld"
# The keys whose words are of the graph, the machine or the method. Of any other, only numbers ship.
_PUBLIC_WORDS = {
    "cache", "checkpoint_revision", "driver_version", "engine", "fixtures_sha256", "float_layers",
    "fp16", "gates", "graph", "hardware", "layout", "limitations", "meanings", "model_sha256",
    "onnxruntime", "onnxruntime_version", "os", "parts", "platform", "proof", "provider",
    "provider_version", "recipe", "reference_npz_sha256", "scores", "session_providers", "source",
    "status", "stream", "variant",
}  # fmt: skip


def shipped(report: Mapping[str, Any], files: Mapping[str, str]) -> dict[str, Any]:
    """`files` gives the hash of each file of the bundle, by its name there."""
    copy = {
        key: value if key in _PUBLIC_WORDS else _numbers(value)
        for key, value in report.items()
        if key not in ("answers", "cpu_parity", "example", "worst_picture", "edgeproof")
    }
    for number, case in enumerate(copy.get("cases") or ()):
        if isinstance(case, dict):
            case["id"] = str(number)
    if isinstance(report.get("not_checked"), list):
        copy["not_checked"] = list(map(_without_remarks, report["not_checked"]))
    if example := public_example(report.get("example")):
        copy["example"] = example
    return {**copy, "edgeproof": _block(report["edgeproof"], files)}


def public_example(example: Any) -> dict[str, Any] | None:
    """A report of format 1 may have the user's first case as its example, or their exact range."""
    if not isinstance(example, dict) or not (example.get("inputs") or example.get("built_in")):
        return None
    if example.get("built_in"):
        return example
    from edgeproof.running.example import without_exact_values  # numpy, which verifying lacks

    ranges = without_exact_values(example["inputs"])
    return example if ranges == example["inputs"] else {**example, "inputs": ranges, "outputs": {}}


def _numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_numbers, value))
    return None if isinstance(value, str) else value


def _without_remarks(text: Any) -> str:
    return re.sub(r" \(.*\)", "", str(text), flags=re.S)


def _name_in_the_bundle(entry: Mapping[str, Any], files: Mapping[str, str]) -> str:
    """Two weight files may hold the same bytes, and each then keeps its own name."""
    alike = [name for name, sha256 in files.items() if sha256 == entry["sha256"]]
    own = (name for name in alike if f"/{entry['path']}".endswith(f"/{name}"))
    return next(own, alike[0] if alike else WITHHELD)


def _block(block: Mapping[str, Any], files: Mapping[str, str]) -> dict[str, Any]:
    def listed(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [{**entry, "path": _name_in_the_bundle(entry, files)} for entry in entries]

    subject = block["subject"] if isinstance(block.get("subject"), dict) else {}
    return {
        **block,
        "message": _without_remarks(block.get("message", "")),
        "conclusion": _without_remarks(block.get("conclusion", "")),
        "subject": {key: value for key, value in subject.items() if key != "source"},
        "inputs": listed(block["inputs"]),
        "outputs": listed(block["outputs"]),
        "rows": {**block["rows"], "skipped": []},
        "checks": [{**check, "detail": ""} for check in block["checks"]],
        "controls": [
            {
                "name": _without_remarks(control["name"]),
                "rejected": control["rejected"],
                "detail": "",
            }
            for control in block["controls"]
        ],
        "notes": [],
    }
