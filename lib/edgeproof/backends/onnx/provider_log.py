"""What a provider's own log says of placement, where the profile credits it with CPU work."""

import re
from typing import Any

from edgeproof.steps.gates import Check

MIN_NPU_SHARE = 0.5
_OPERATORS = re.compile(r"\[Vitis AI EP\] No\. of Operators :(.*)")
_COUNT = re.compile(r"([A-Z_]{1,40}) +(\d{1,9})\b")
_SUBGRAPHS = re.compile(r"Actually running on \w{1,20} +(\d{1,9})")
_FALLBACK = "Falling back to OV CPU"


def parse_log(log: str) -> dict[str, Any]:
    """VitisAI prints its summary only when it compiles."""
    said: dict[str, Any] = {"fell_back": True} if _FALLBACK in log else {}
    if lines := _OPERATORS.findall(log):
        said["operators"] = {device: int(count) for device, count in _COUNT.findall(lines[-1])}
    if counts := _SUBGRAPHS.findall(log):
        said["npu_subgraphs"] = int(counts[-1])
    return said


def log_checks(said: dict[str, Any]) -> list[Check]:
    checks = []
    if said.get("fell_back"):
        checks.append(Check("provider_fell_back", True, "==", False, "OpenVINO used its CPU"))
    if "operators" in said:
        counts = said["operators"]
        placed = sum(count for device, count in counts.items() if "CPU" not in device)
        share = placed / max(placed + counts.get("VITIS_EP_CPU", 0), 1)
        detail = "the provider's own count: " + ", ".join(f"{n} {d}" for d, n in counts.items())
        checks.append(Check("npu_share_of_provider", share, ">=", MIN_NPU_SHARE, detail))
    if "npu_subgraphs" in said:
        checks.append(Check("subgraphs_on_npu", said["npu_subgraphs"], ">", 0))
    return checks
