"""How a runtime is asked to run a graph."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

CPU_PROVIDER = "CPUExecutionProvider"


@dataclass(frozen=True)
class RunOptions:
    """Everything beside the graph that can change its outputs."""

    threads: int = 1
    provider: str = CPU_PROVIDER  # this and the rest: ONNX Runtime only
    provider_library: str | None = None  # a plugin, or its folder, on the host that runs it
    device_type: str | None = None  # of a plugin's devices, use only NPU, GPU or CPU ones
    optimize: bool = True
    profile: bool = False  # count node events by provider; always on for a provider but the CPU
    session_config: Mapping[str, str] = field(default_factory=dict)
    float_activations: bool = False  # undo the graph's rounding of activations to integers
    decoder: Mapping[str, Any] = field(default_factory=dict)  # a KV cache's layout, to step through
    engine: bool = False  # run the whole package, in the engine that ships it

    def describe(self) -> dict[str, Any]:
        """For keys. What format 1 lacked is left out until set, so its results still serve."""
        later = "float_activations", "decoder", "engine"
        return {name: value for name, value in asdict(self).items() if value or name not in later}
