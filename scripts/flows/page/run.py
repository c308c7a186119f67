"""One report, as it stands today."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgeproof.steps.gates import Check, Control
from edgeproof.steps.report import JUDGING_STEPS, ListedFile

PART = "check_row_part"  # the step of a report on some of the cases of a prefill check
UNKNOWN_MODEL = "unknown model"
# Worst first. `located` is a proven fault; `done`, a step that went well and judges no graph.
STATES = ("fail", "located", "error", "unreadable", "stale", "incomplete", "pass", "done")


@dataclass(frozen=True)
class File(ListedFile):
    problem: str  # what is wrong with it, in words that follow "is"; or empty


@dataclass
class Run:
    name: str  # the report's path below results/
    state: str
    message: str
    step: str = "unknown step"
    model: str = UNKNOWN_MODEL
    precision: str = "none"
    host: str = "local"
    checks: list[Check] = field(default_factory=list)
    controls: list[Control] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    document: dict[str, Any] = field(default_factory=dict)
    superseded: bool = False
    folder: Path = Path()  # from which its files' paths count

    @property
    def block(self) -> dict[str, Any]:
        return mapping(self.document.get("edgeproof"))

    @property
    def source(self) -> str:
        return str(mapping(self.block.get("subject")).get("source") or "")

    @property
    def keys(self) -> list[str]:
        """Of the stored results that it was judged from."""
        keys = self.block.get("key"), *listing(self.block.get("stores"))
        return [str(key) for key in keys if key]

    @property
    def judges(self) -> bool:
        """Whether its step compares a graph with its reference."""
        return self.step in JUDGING_STEPS

    @property
    def was_refused(self) -> bool:
        """Whether its command ended with an error before any graph ran."""
        has_run = self.keys or self.checks or listing(self.document.get("variants"))
        return self.block.get("verdict") == "error" and not has_run

    @property
    def counts(self) -> bool:
        """Whether it bears on a verdict. An export or a search, done or outdated, does not."""
        if self.superseded or self.was_refused:
            return False
        return self.judges or self.step == PART or self.state not in ("done", "stale")

    @property
    def conclusion(self) -> str:
        """The report's sentence on the graph, for as long as its verdict stands."""
        stands = self.state == self.block.get("verdict")
        return str(self.block.get("conclusion") or "") if stands else ""

    @property
    def label(self) -> str:
        """What tells it from the other runs of one model, precision and host."""
        length = mapping(self.block.get("subject")).get("length")
        target = str(mapping(self.block.get("placement")).get("target") or "")
        label = f"{self.step} L={length}" if length else self.step
        if target:
            label += f" on {target.removesuffix('ExecutionProvider')}"
        return label


def mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def listing(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def printable(text: str) -> str:
    """XML refuses control characters, and UTF-8 a lone surrogate: show their escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
