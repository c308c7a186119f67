"""Read from a LiteRT log which delegate ran what, and gate on it.

Healthy logs hold "ERROR", "Failed" and "NPU accelerator registered"; none of those says what ran.
"""

import re
from typing import Any

from edgeproof.backends.processors import CPU, short_name
from edgeproof.errors import StepError
from edgeproof.steps.gates import Check

XNNPACK, DISPATCH = "TfLiteXNNPackDelegate", "DispatchDelegate"
MAX_KEY_LINES = 80
_N = r"(\d{1,9})"
_REPLACING = re.compile(
    rf"Replacing {_N} out of {_N} node\(s\) with delegate \((.{{1,200}}?)\) node, yielding {_N} "
    rf"partitions(?: for subgraph {_N}(?: \((.{{0,200}})\))?)?"
)
_PARTITIONED = re.compile(
    rf"Partitioned subgraph<{_N}>, selected {_N} ops, from a total of {_N} ops\. resulted in {_N}"
)
_SPLIT = re.compile(rf"{_N} operations will run on the GPU, and the remaining {_N} operations")
_UNSUPPORTED = re.compile(r"(?:^|: )([A-Z][A-Z0-9_]{1,60}): ")
_GPU_DELEGATE = re.compile("^LITERT_|gpu|metal", re.IGNORECASE)
_ADAPTER = re.compile("Selected adapter: (.{1,300})")
_KEY_LINE = re.compile(r"delegat|partition|operations will run|XNNPACK", re.IGNORECASE)


def litert_target(provider: str) -> str:
    """LiteRT's NPU is not AMD's, so its accelerators have names of their own."""
    name = provider.strip().lower().removeprefix("litert_")
    if short_name(name) in (CPU, "xnnpack"):
        return CPU
    if name not in ("gpu", "npu"):
        raise StepError(f"LiteRT has no accelerator {provider}. Give PROVIDER=cpu, gpu or npu.")
    return f"litert_{name}"


def parse_log(log: str) -> dict[str, Any]:
    replacing, partitioned, unsupported, split = [], [], [], None
    listing_unsupported = False
    lines = log.splitlines()
    for line in lines:
        if found := _REPLACING.search(line):
            replacing.append(
                {
                    "delegated": int(found[1]),
                    "total": int(found[2]),
                    "delegate": found[3],
                    "partitions": int(found[4]),
                    "subgraph": int(found[5] or 0),
                    "subgraph_name": found[6],
                }
            )
        elif found := _PARTITIONED.search(line):
            keys = "subgraph", "selected", "total", "partitions"
            partitioned.append(dict(zip(keys, map(int, found.groups()), strict=True)))
        elif "Following operations are not supported" in line:
            listing_unsupported = True
        elif found := _SPLIT.search(line):
            split, listing_unsupported = {"gpu": int(found[1]), "cpu": int(found[2])}, False
        elif listing_unsupported and (found := _UNSUPPORTED.search(line)):
            unsupported.append(found[1])
    return {
        "replacing": replacing,
        "partitioned": partitioned,
        "unsupported_operators": unsupported,
        "gpu_split": split,
        "adapter": next(iter(_ADAPTER.findall(log)), None),
        "xnnpack_created": "Created TensorFlow Lite XNNPACK delegate" in log,
        "key_lines": [line[:400] for line in lines if _KEY_LINE.search(line)][:MAX_KEY_LINES],
    }


def delegated_share(placement: dict[str, Any]) -> float | None:
    """The share of nodes on XNNPACK. None where it was there but the log has no counts."""
    entries = placement["replacing"]
    if not entries:
        return None if placement["xnnpack_created"] else 0.0
    on_target = sum(entry["delegated"] for entry in entries if entry["delegate"] == XNNPACK)
    return on_target / max(sum(entry["total"] for entry in entries), 1)


def delegation_checks(placement: dict[str, Any]) -> list[Check]:
    """Did XNNPACK run the whole graph? The runtime's flag alone names no processor."""
    flag = placement["is_fully_accelerated"] and placement["xnnpack_created"]
    checks = [Check("fully_accelerated_on_xnnpack", flag, "==", True)]
    if entries := placement["replacing"]:
        counts = ", ".join(f"{e['delegated']}/{e['total']} nodes" for e in entries)
        checks += [
            Check("delegated_share", delegated_share(placement), "==", 1.0, counts),
            Check("partitions", max(entry["partitions"] for entry in entries), "==", 1),
        ]
    return checks


def accelerated_share(placement: dict[str, Any], target: str) -> float:
    """Of the subgraph that has least on `litert_gpu` or `litert_npu`. With no counts it is 0.

    An NPU's compiler makes one node of each part that it takes, so its own line counts too.
    """
    shares: dict[int, float] = {}
    for entry in placement["replacing"]:
        name, subgraph = entry["delegate"], entry["subgraph"]
        ours = name == DISPATCH if target == "litert_npu" else bool(_GPU_DELEGATE.search(name))
        share = ours * entry["delegated"] / max(entry["total"], 1)
        shares[subgraph] = max(shares.get(subgraph, 0.0), share)
    compiled = [part["selected"] / max(part["total"], 1) for part in placement["partitioned"]]
    return min([*shares.values(), *compiled * (target == "litert_npu")]) if shares else 0.0


def accelerator_checks(placement: dict[str, Any], target: str) -> list[Check]:
    """Every node: the log does not say which ones the CPU got, and they may be all the work."""
    ran = [f"{e['delegate']} {e['delegated']}/{e['total']}" for e in placement["replacing"]]
    detail = f"the log has {', '.join(ran) or 'no delegate'}"
    if left := placement.get("unsupported_operators"):
        detail += f"; not supported: {', '.join(dict.fromkeys(left))}"
    return [Check("node_share_on_target", accelerated_share(placement, target), "==", 1.0, detail)]
