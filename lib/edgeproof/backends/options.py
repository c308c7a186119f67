"""How a runtime is asked to run a graph."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from edgeproof.backends.onnx.profiles import CPU, short_name
from edgeproof.errors import StepError
from edgeproof.running.emulator import folder_under

CPU_PROVIDER = "CPUExecutionProvider"


def target_of(provider: str, graph_format: str) -> str:
    """One name for each processor. LiteRT's NPU is not AMD's."""
    if graph_format == "onnx":
        return short_name(provider)
    name = provider.strip().lower().removeprefix("litert_")
    if short_name(name) in (CPU, "xnnpack"):
        return CPU
    if name not in ("gpu", "npu"):
        raise StepError(f"LiteRT has no accelerator {provider}. Give PROVIDER=cpu, gpu or npu.")
    return f"litert_{name}"


def processor_name(flags: Namespace) -> str:
    """For the name of a report."""
    return flags.emulate or short_name(flags.provider)


@dataclass(frozen=True)
class RunOptions:
    """Everything beside the graph that can change its outputs."""

    threads: int = 1
    provider: str = CPU_PROVIDER  # an execution provider, or one of LiteRT's accelerators
    provider_library: str | None = None  # a plugin, or its folder, on the host that runs it
    device_type: str | None = None  # of a plugin's devices, use only NPU, GPU or CPU ones
    optimize: bool = True
    profile: bool = False  # count node events by provider; always on for a provider but the CPU
    session_config: Mapping[str, str] = field(default_factory=dict)
    float_activations: bool = False  # undo the graph's rounding of activations to integers
    decoder: Mapping[str, Any] = field(default_factory=dict)  # a KV cache's layout, to step through
    engine: bool = False  # run the whole package, in the engine that ships it
    provider_options: Mapping[str, str] = field(default_factory=dict)
    emulate: str | None = None  # an Arm CPU, as QEMU names it
    emulator: str = ""  # the folder in which that is set up

    @classmethod
    def from_flags(
        cls, flags: Namespace, threads: int, provider: str = CPU_PROVIDER
    ) -> "RunOptions":
        return cls(
            threads,
            flags.provider or provider,
            flags.ep_dir,
            flags.device_type,
            session_config=dict(flags.session_option),
            provider_options=dict(flags.provider_option),
        ).emulated(flags)

    def emulated(self, flags: Namespace) -> "RunOptions":
        """If the flags ask for that."""
        if not getattr(flags, "emulate", None):
            return self
        if not self.on_cpu or getattr(flags, "cluster", None):
            raise StepError(
                "only a CPU is emulated, on this machine. Leave PROVIDER and CLUSTER out."
            )
        return replace(self, emulate=flags.emulate, emulator=str(folder_under(flags.root)))

    @property
    def on_cpu(self) -> bool:
        return short_name(self.provider) == CPU

    def target(self, graph_format: str) -> str:
        return target_of(self.provider, graph_format)

    def fitted_to(self, graph_format: str) -> "RunOptions":
        """Refuses the options that the runtime would ignore."""
        cpu = self.target(graph_format) == CPU
        if cpu and self.provider_options:
            raise StepError(
                "provider options are given, but the provider is the CPU. Set PROVIDER."
            )
        if graph_format == "onnx":
            return self
        if self.session_config or self.provider_library or self.device_type:
            raise StepError(
                "session options, --ep-dir and --device-type are ONNX Runtime's. Leave them out."
            )
        return replace(self, provider=CPU_PROVIDER) if cpu else self

    def describe(self) -> dict[str, Any]:
        """For keys. What format 1 lacked is left out until set, so its results still serve."""
        later = "float_activations", "decoder", "engine", "provider_options", "emulate", "emulator"
        described = asdict(replace(self, emulator=""))
        return {name: value for name, value in described.items() if value or name not in later}
