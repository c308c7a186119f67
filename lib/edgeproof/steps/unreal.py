"""An emulator or a simulator shows a processor's numbers, and nothing of its speed or memory."""

import re
from collections.abc import Mapping
from typing import Any

KINDS = ("emulated", "simulated")  # keys of a runtime's identity, of a report's `env` and of claims
_COST = re.compile("(^|_)(seconds?|ms|memory|latency)(_|$)")


def marks(holder: Mapping[str, Any]) -> dict[str, str]:
    return {kind: str(holder[kind]) for kind in KINDS if holder.get(kind)}


def in_words(holder: Mapping[str, Any]) -> str:
    """Empty for a real processor."""
    return ", ".join(f"{name}, {kind}" for kind, name in marks(holder).items())


def without_costs(value: Any) -> Any:
    """Each time and each amount of memory is null."""
    if isinstance(value, list):
        return list(map(without_costs, value))
    if not isinstance(value, dict):
        return value
    return {key: None if _is_cost(key, x) else without_costs(x) for key, x in value.items()}


def _is_cost(key: Any, value: Any) -> bool:
    is_a_tensor = isinstance(value, dict) and not value.keys().isdisjoint(("shape", "snr_db"))
    return bool(_COST.search(str(key))) and not is_a_tensor and not isinstance(value, str)
