"""Read from an ONNX Runtime profile which provider ran what, and gate on it.

Time alone can mislead: a first run charges the accelerator for its compiler, and a slow device
holds most of the time with little of the work. So the arithmetic is counted too, from the shapes.
"""

import json
import math
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from edgeproof.backends.onnx.provider_log import log_checks
from edgeproof.backends.processors import short_name
from edgeproof.errors import StepError
from edgeproof.steps.gates import Check
from edgeproof.storage import strict_json
from edgeproof.storage.strict_json import field

MIN_TIME_SHARE = 0.5
MIN_WORK_SHARE = 0.8
_HEAVY = re.compile("MatMul|Gemm|Conv|Attention|Einsum|LSTM|GRU|RNN")
_PLAIN_OPERATOR = re.compile("[A-Z][A-Za-z0-9]*")  # a fused partition has a generated name
_LARGEST = 1 << 60
_NAME = re.compile(r'("name" :")(.*?)(","args" : \{)', re.DOTALL)


def read_profile(path: Path) -> Any:
    """Before 1.32, onnxruntime writes the names of nodes into its JSON unescaped."""
    text = path.read_text(encoding="utf-8", errors="replace")
    try:
        return json.loads(text)
    except ValueError:
        escaped = _NAME.sub(lambda name: name[1] + json.dumps(name[2])[1:-1] + name[3], text)
        return strict_json.parse(escaped, "onnxruntime's profile")


def _new_provider() -> dict[str, Any]:
    counts = ("events", "fused_events", "multiply_adds", "weights")
    times = ("microseconds", "wait_microseconds")
    return {**dict.fromkeys(counts + times, 0), "operators": Counter(), "heavy_nodes": Counter()}


def summarize_profile(events: Any, source: object, weights: int = 0) -> dict[str, Any]:
    """`runs`, and what each provider did. `weights` is how many values the graph stores.

    Counts are totals. Times are those of the median run, the first left out if there are more.
    """
    if not isinstance(events, list) or not all(isinstance(event, dict) for event in events):
        raise StepError(f"{source} is not an ONNX Runtime profile. Run the probe again.")
    providers: dict[str, dict[str, Any]] = defaultdict(_new_provider)
    times: dict[tuple[str, str], dict[int, float]] = defaultdict(lambda: defaultdict(float))
    runs = looked_up = 0
    for event in events:
        runs += event.get("name") == "model_run"  # it follows the nodes of its run
        details = event.get("args")
        if event.get("cat") != "Node" or not isinstance(details, dict) or "provider" not in details:
            continue
        name, operator = (field(details, key, str, source) for key in ("provider", "op_name"))
        duration = min(max(field(event, "dur", float, source), 0.0), _LARGEST)
        if operator.startswith("Memcpy"):  # these carry the accelerator's name and compute nothing
            times[name, "wait_microseconds"][runs] += duration * (operator == "MemcpyToHost")
            continue
        times[name, "microseconds"][runs] += duration
        provider = providers[name]
        provider["events"] += 1
        provider["fused_events"] += not _PLAIN_OPERATOR.fullmatch(operator)
        provider["operators"][operator] += 1
        if _HEAVY.search(operator):
            multiply_adds, read = _arithmetic(operator, details)
            provider["multiply_adds"] += multiply_adds
            provider["weights"] += read
            provider["heavy_nodes"][str(event.get("name")).removesuffix("_kernel_time")] += 1
        elif operator == "Gather" and details.get("parameter_size") != "0":
            looked_up += _size(_shapes(details, "input")[0])
    for (name, kind), by_run in times.items():
        if name in providers:
            providers[name][kind] = _settled(by_run, runs)
    multiplied = max(weights - looked_up // max(runs, 1), 0)  # an embedding table is no work
    return {"runs": runs, "weights": multiplied, "providers": dict(providers)}


def _settled(by_run: dict[int, float], runs: int) -> float:
    later = sorted(time for run, time in by_run.items() if run or runs < 2)
    idle = max(runs - 1 - len(later), 0)  # runs in which this provider had no node
    middle = (idle + len(later)) // 2 - idle
    return later[middle] if 0 <= middle < len(later) else 0.0


def _shapes(details: dict[str, Any], side: str) -> list[list[int]]:
    """The shapes of a node's tensors, as far as the event gives them; never an empty list."""
    tensors = details.get(f"{side}_type_shape")
    entries = [t for t in tensors if isinstance(t, dict)] if isinstance(tensors, list) else []
    shapes = [shape for entry in entries for shape in entry.values() if isinstance(shape, list)]
    sound = [s for s in shapes if len(s) <= 64 and all(type(n) is int and n >= 0 for n in s)]
    return sound if sound else [[]]


def _size(shape: list[int]) -> int:
    return min(math.prod(shape), _LARGEST)


def _arithmetic(operator: str, details: dict[str, Any]) -> tuple[int, int]:
    """Multiply-adds, and weights read. Prepacked weights are not listed, so they are inferred."""
    (first, *others), output = _shapes(details, "input"), _shapes(details, "output")[0]
    kernel = next((shape for shape in others if len(shape) == len(first)), None)
    if "Conv" in operator and kernel:
        return _size(output) * _size(kernel[1:]), _size(kernel)
    axis = slice(1, 2) if "Conv" in operator else slice(-1, None)
    return _size(output) * _size(first[axis]), _size(output[axis]) * _size(first[axis])


def measure_placement(profile: dict[str, Any], target: str) -> dict[str, Any]:
    """The target's share of nodes, time and work, and what it left to the CPU."""
    placed, others = _new_provider(), []
    for name, provider in profile["providers"].items():
        if short_name(name) == short_name(target):
            placed = provider
        else:
            others.append(provider)

    def share(own: float, key: str) -> float:
        return own / max(own + sum(provider[key] for provider in others), 1e-9)

    if not any(provider["multiply_adds"] for provider in others):
        work = float(placed["events"] > 0)
    elif placed["fused_events"]:  # a partition hides its nodes, but must hold the other weights
        stored = profile["weights"] * max(profile["runs"], 1)
        work = share(max(stored - sum(provider["weights"] for provider in others), 0), "weights")
    else:
        work = share(placed["multiply_adds"], "multiply_adds")
    # A GPU's nodes only queue their work; its time shows in the copy that waits for the result.
    waited = placed["wait_microseconds"] if placed["multiply_adds"] else 0
    return {
        "node_events": min(placed["events"], _LARGEST),
        "node_share": share(placed["events"], "events"),
        "time_share": share(placed["microseconds"] + waited, "microseconds"),
        "work_share": work,
        "left_to_cpu": sorted({operator for other in others for operator in other["operators"]}),
        "heavy_nodes_on_cpu": sorted({node for other in others for node in other["heavy_nodes"]}),
    }


def placement_checks(profile: dict[str, Any], target: str) -> list[Check]:
    """Good numbers and a listed provider prove nothing: the target must have done the work."""
    found = measure_placement(profile, target)
    detail = f"{target} left to the CPU: {', '.join(found['left_to_cpu']) or 'nothing'}"
    return [
        Check("node_events_on_target", found["node_events"], ">", 0, detail),
        Check("work_share_on_target", found["work_share"], ">=", MIN_WORK_SHARE, detail),
        Check("time_share_on_target", found["time_share"], ">=", MIN_TIME_SHARE, detail),
        *log_checks(profile.get("provider_log", {})),
    ]
