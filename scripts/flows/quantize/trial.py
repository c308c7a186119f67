"""One quantized graph that the search made, and how it did on the search cases."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from flows.figures.cost import Cost


@dataclass(frozen=True)
class TrialOutcome:
    passed: bool
    error: str | None = None  # why the graph could not be made or run; it then has no figures
    failure: str = ""  # the first gate that it missed
    checks: Sequence[dict[str, Any]] = ()
    snr_db: float | None = None
    worst_cases: Sequence[str] = ()

    def as_json(self) -> dict[str, Any]:
        if self.error:
            return {"passed": False, "error": self.error}
        return {key: value for key, value in asdict(self).items() if key != "error"}


@dataclass
class Trial:
    recipe: str
    float_layers: list[str]
    outcome: TrialOutcome
    cost: Cost = Cost()  # measured only for one that may be chosen

    def as_json(self) -> dict[str, Any]:
        made_of = {"recipe": self.recipe, "float_layers": self.float_layers}
        return made_of | asdict(self.cost) | self.outcome.as_json()

    def __str__(self) -> str:
        kept = f" with {len(self.float_layers)} in float" if self.float_layers else ""
        return f"{self.recipe}{kept}: {self.outcome.error or self.outcome.failure or 'holds'}"
