"""Where the variants are checked and timed: here, under an emulator, on a provider or a host."""

import re
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from edgeproof.backends.options import processor_name
from edgeproof.backends.processors import CPU, is_simulated, traits_of
from edgeproof.backends.registry import BACKENDS
from edgeproof.errors import StepError
from flows.bundle.app import name_suffix

_OF_A_PROVIDER = ("provider", "ep_dir", "device_type", "emulate")
_OF_A_HOST = ("host", "python", "dir", "setup")


def name_of(flags: Namespace) -> str:
    """Empty for this machine's CPU."""
    parts = [part for part in (flags.host, processor_name(flags)) if part and part != CPU]
    return re.sub(r"\W+", "_", "_".join(parts))


@dataclass(frozen=True)
class Place:
    """The default is this machine's CPU."""

    target: str = CPU
    words: tuple[str, ...] = ()  # for a step that runs a graph
    host: str | None = None
    host_words: tuple[str, ...] = ()  # for run_remote.py
    name: str = ""  # for its folder
    unreal: str = ""  # emulated or simulated
    provider: str = CPU

    @classmethod
    def from_flags(cls, flags: Namespace) -> "Place":
        def given(names: tuple[str, ...]) -> list[str]:
            values = {name.replace("_", "-"): getattr(flags, name) for name in names}
            return [f"--{name}={value}" for name, value in values.items() if value]

        if flags.host and flags.emulate:
            raise StepError("an emulator runs on this machine. Give EMULATE= or a host, not both.")
        words = given(_OF_A_PROVIDER)
        for kind in ("provider", "session"):
            words += [f"--{kind}-option={k}={v}" for k, v in getattr(flags, f"{kind}_option")]
        host_words = given(_OF_A_HOST) if flags.host else []
        if flags.host and flags.ssh_config:
            host_words.append(f"--ssh-config={flags.ssh_config.absolute()}")
        simulated = not flags.host and is_simulated(flags.provider, dict(flags.provider_option))
        return cls(
            BACKENDS[flags.runtime].target(flags.provider),
            tuple(words),
            flags.host,
            tuple(host_words),
            name_of(flags),
            "emulated" if flags.emulate else "simulated" * simulated,
            flags.provider,
        )

    @property
    def is_npu(self) -> bool:
        return traits_of(self.target).takes_qdq

    @property
    def for_search(self) -> "Place":
        """A host cannot quantize, and a simulator takes seconds a case. So candidates are found on
        this CPU, and then judged there in turn."""
        return Place() if self.host or self.unreal == "simulated" else self

    @property
    def component_suffix(self) -> str:
        return name_suffix(self.target, self.unreal)

    def home_of(self, report: Path, root: Path) -> Path:
        """Where that report lies once the step has run."""
        results = root / "results"
        return results / self.host / report.relative_to(results) if self.host else report

    def __str__(self) -> str:
        where = self.name.replace("_", "-") or "a CPU"
        return f"{where}, {self.unreal}" if self.unreal else where
