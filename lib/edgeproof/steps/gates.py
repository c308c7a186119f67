"""A measurement beside its limit, and the controls that show a gate can fail."""

import math
import operator
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal

Comparison = Literal["<=", "<", ">=", ">", "=="]
_OPERATORS = {
    "<=": operator.le,
    "<": operator.lt,
    ">=": operator.ge,
    ">": operator.gt,
    "==": operator.eq,
}


@dataclass(frozen=True)
class Check:
    name: str
    observed: Any
    comparison: Comparison
    limit: Any
    detail: str = ""  # where the observed value was found

    @property
    def passed(self) -> bool:
        # Asked this way round, NaN fails every comparison.
        if self.observed is None:
            return False
        return bool(_OPERATORS[self.comparison](self.observed, self.limit))

    @property
    def margin(self) -> float:
        """The distance to the limit: negative on the failing side, and -inf if unmeasured."""
        if self.comparison == "==":
            return 0.0 if self.passed else -math.inf
        if self.observed is None or math.isnan(self.observed):
            return -math.inf
        distance = float(self.limit) - float(self.observed)
        return distance if self.comparison in ("<=", "<") else 0.0 - distance  # never -0

    @property
    def closeness(self) -> float:
        """The share of its allowance that an error has used; 0 for any other gate."""
        if not (self.passed and isinstance(self.observed, float)) or self.comparison == "==":
            return 0.0
        if self.name.endswith("_db"):
            return float(10 ** (-self.margin / 20))
        if self.name == "cosine":
            return math.sqrt(max(1 - self.observed, 0) / ((1 - self.limit) or 1))
        return self.observed / self.limit if "<" in self.comparison and self.limit else 0.0

    def describe(self) -> dict[str, Any]:
        described = {**asdict(self), "passed": self.passed}
        if isinstance(self.observed, float) and not math.isfinite(self.observed):
            described["reason"] = f"observed {self.observed}"  # JSON holds null in its place
        return described

    def __str__(self) -> str:
        observed, limit = _shown(self.observed), _shown(self.limit)
        text = f"{self.name} {observed}, needs {self.comparison} {limit}"
        if self.comparison != "==" and math.isfinite(self.margin):
            text += f", margin {_shown(self.margin)}"
        return text + (f" ({self.detail})" if self.detail else "")


def _shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def worst_of(checks: Iterable[Check]) -> list[Check]:
    """For each name, the check that is furthest over its limit, or else has the worst figure."""
    worst: dict[str, Check] = {}
    for check in checks:
        held = worst.setdefault(check.name, check)
        if _rank(check) < _rank(held):
            worst[check.name] = check
    return list(worst.values())


def _rank(check: Check) -> tuple[bool, float]:
    if not check.passed or check.comparison == "==":
        return check.passed, check.margin
    # A limit may follow the noise of its own place, and a report gives the worst of all places.
    return True, check.observed if ">" in check.comparison else -check.observed


@dataclass(frozen=True)
class Control:
    """A deliberately wrong run. The gates must reject it, or a pass would mean nothing."""

    name: str
    rejected: bool
    detail: str = ""

    @classmethod
    def judged(cls, name: str, checks: Iterable[Check]) -> "Control":
        failed = [check for check in worst_of(checks) if not check.passed]
        return cls(name, bool(failed), str(failed[0]) if failed else "every gate accepted it")
