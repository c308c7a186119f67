"""Read from an ONNX Runtime profile which provider ran what, and gate on it."""

from collections import Counter, defaultdict
from typing import Any

from edgeproof.errors import StepError
from edgeproof.gates import Check
from edgeproof.strict_json import field

MIN_TIME_SHARE = 0.5


def summarize_profile(events: Any, source: object) -> dict[str, Any]:
    """`runs`, and for each provider its node `events`, `microseconds` and `operators`."""
    if not isinstance(events, list) or not all(isinstance(event, dict) for event in events):
        raise StepError(f"{source} is not an ONNX Runtime profile. Run the probe again.")
    providers: dict[str, dict[str, Any]] = defaultdict(
        lambda: {"events": 0, "microseconds": 0.0, "operators": Counter()}
    )
    for event in events:
        details = event.get("args")
        if event.get("cat") != "Node" or not isinstance(details, dict) or "provider" not in details:
            continue
        operator = field(details, "op_name", str, source)
        if operator.startswith("Memcpy"):  # these carry the accelerator's name and compute nothing
            continue
        provider = providers[field(details, "provider", str, source)]
        provider["events"] += 1
        provider["microseconds"] += max(field(event, "dur", float, source), 0.0)
        provider["operators"][operator] += 1
    runs = sum(event.get("name") == "model_run" for event in events)
    return {"runs": runs, "providers": dict(providers)}


def placement_checks(profile: dict[str, Any], target: str) -> list[Check]:
    """Good numbers and a listed provider prove nothing: the target must have done the work."""
    providers = profile["providers"]
    placed = providers.get(target, {"events": 0, "microseconds": 0})
    total = sum(provider["microseconds"] for provider in providers.values())
    left = sorted({op for name, p in providers.items() if name != target for op in p["operators"]})
    detail = f"left to the CPU: {', '.join(left) or 'nothing'}"
    share = placed["microseconds"] / max(total, 1)
    return [
        Check("node_events_on_target", placed["events"], ">", 0, f"{target}; {detail}"),
        Check("time_share_on_target", share, ">=", MIN_TIME_SHARE, detail),
    ]
