"""What a proof found."""

from dataclasses import dataclass, field
from typing import Any

from edgeproof.proof.replaying import Replay
from edgeproof.proof.restoring import Restored
from edgeproof.steps.gates import Check


@dataclass
class Proof:
    weights: str = "open"  # same, rounded, tuned, at fault or open
    computation: str = "open"  # same, approximated, differs or open
    operators: str = "open"  # same, differs or open
    open: str = ""  # what is not proven, and how to close it
    at_fault: dict[str, str] = field(default_factory=dict)  # with the reasons
    matrices: int = 0
    snr_db: float | None = None
    checks: list[Check] = field(default_factory=list)
    restored: Restored | None = None
    settings: dict[str, float] = field(default_factory=dict)  # of that graph, as they were chosen
    failing: list[str] = field(default_factory=list)  # the cases, in the restored graph
    replay: Replay = field(default_factory=Replay)
    approximated: list[str] = field(default_factory=list)  # the operators
    explained: list[str] = field(default_factory=list)  # what a tool did to the graph on purpose
    rounds_in_long_sums: bool = False  # it is the model once those are made in float64

    @property
    def proven(self) -> bool:
        return self.computation == self.operators == "same" and not (self.open or self.at_fault)

    @property
    def has_other_weights(self) -> bool:
        """Whether the weights are no rounding of the model's, with no fault to be seen in it."""
        return self.weights == "tuned" and not self.fault

    def fails_on_other_weights(self, is_claimed_tuned: bool) -> bool:
        """TUNED=1 vouches for the weights alone, so it needs a proven computation."""
        is_excused = is_claimed_tuned and self.computation == "same"
        return self.has_other_weights and not is_excused

    def leave_open(self, cause: str) -> None:
        """What was found against the weights still stands."""
        self.open = f"{self.open}, and {cause}" if self.weights == "tuned" else cause
        if self.weights in ("same", "rounded"):
            self.weights = "open"

    @property
    def fault(self) -> str:
        if self.at_fault:
            (name, why), *others = self.at_fault.items()
            more = f" (and {len(others)} more)" if others else ""
            return f"the weight {name} is no rounding of the checkpoint's{more}: {why}"
        if self.computation != "differs":
            return ""
        first = next(check for check in self.checks if not check.passed)
        how = (
            f"agrees with it to only {self.snr_db:.0f} dB" if self.snr_db else f"fails {first.name}"
        )
        fault = f"the computation is not the model's: with the rounding taken out, the graph {how}"
        if self.weights == "tuned":
            return f"{fault}; its matrices are not the model's either, as in another checkpoint"
        return fault

    def __str__(self) -> str:
        matrices = f" ({self.matrices} matrices)" if self.matrices else ""
        figure = f" ({self.snr_db:.0f} dB with the rounding taken out)" if self.snr_db else ""
        words = f"weights: {self.weights}{matrices}; computation: {self.computation}{figure}"
        if count := len(self.replay.tensors):
            words += f"; operators: {self.operators} ({count} replayed)"
        return words

    def describe(self) -> dict[str, Any]:
        told = (
            "weights", "computation", "operators", "open", "matrices", "snr_db", "proven",
            "approximated", "explained",
        )  # fmt: skip
        saturated = [tensor.operator for tensor in self.replay.saturated]
        return {name: getattr(self, name) for name in told} | {"saturated": saturated}
