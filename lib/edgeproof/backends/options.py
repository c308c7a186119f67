"""How a runtime is asked to run a graph."""

import os
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from edgeproof.backends.processors import CPU, CPU_PROVIDER, short_name
from edgeproof.errors import StepError
from edgeproof.storage.files import sha256_file

FOLDER_VARIABLE = "EDGEPROOF_EMULATOR"  # to share one between several working folders
_OF_FORMAT_1 = (
    "threads", "provider", "provider_library", "device_type", "optimize", "profile",
    "session_config",
)  # fmt: skip


def emulator_folder(root: Path) -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or root / "cache" / "emulator").absolute()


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
    settings: Mapping[str, float] = field(default_factory=dict)  # of a restored graph
    replays: str = ""  # compare each quantized operator with our reading, which has this key
    replays_step_too: bool = False  # of the decoder whose prefill this is, and so its weights
    weights_in_place: bool = False  # they are read from files, and not copied into memory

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
        return replace(self, emulate=flags.emulate, emulator=str(emulator_folder(flags.root)))

    @property
    def on_cpu(self) -> bool:
        return short_name(self.provider) == CPU

    @property
    def is_this_cpu(self) -> bool:
        return self.on_cpu and not self.emulate

    def refuse_options_of_no_provider(self) -> None:
        if self.provider_options:
            raise StepError(
                "provider options are given, but the provider is the CPU. Set PROVIDER."
            )

    def hashes_of_named_files(self) -> dict[str, str]:
        """Such as AMD's xclbin and config_file, which lie on the machine that runs the graph."""
        return {
            f"{key}_sha256": sha256_file(Path(value))
            for key, value in self.provider_options.items()
            if os.path.isfile(value)
        }

    def describe(self) -> dict[str, Any]:
        """For keys. What format 1 lacked is left out until set, so its results still serve."""
        described = asdict(replace(self, emulator=""))
        return {name: value for name, value in described.items() if value or name in _OF_FORMAT_1}
