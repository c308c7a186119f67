"""How a runtime is asked to run a graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field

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
