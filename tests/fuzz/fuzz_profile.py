"""ONNX Runtime's profiles, through to the placement gates."""

from edgeproof.backends.onnx.profiles import placement_checks, summarize_profile
from edgeproof.storage import strict_json
from support.heads import CPU, node_event, profile_events

_RUN = [
    node_event(CPU, "Gather", 3, [(9, 4), (1,)], (1, 4)),
    node_event(CPU, "Conv", 8, [(1, 3, 8, 8), (4, 3, 3, 3)], (1, 4, 8, 8)),
    node_event("vitisai", "vitisai_1_0", 900),
    node_event("vitisai", "MatMul", 5, [(1, 4)], (1, 9)),
    node_event("vitisai", "MemcpyToHost", 40),
]
SEEDS = [strict_json.encode(profile_events(*[_RUN] * runs), indent=None) for runs in (0, 1, 3)]


def one_input(data: bytes) -> None:
    profile = summarize_profile(strict_json.parse(data, "profile"), "profile", 1000)
    for check in placement_checks(profile, "vitisai"):
        assert check.name == "node_events_on_target" or 0 <= check.observed <= 1, check
