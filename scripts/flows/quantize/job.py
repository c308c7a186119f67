"""What the user asks of a quantized graph."""

from dataclasses import dataclass
from pathlib import Path

from edgeproof.backends.options import RunOptions
from edgeproof.compare.cases import Cases, OutputOptions
from edgeproof.compare.limits import Limits
from flows.figures.cost import Cost


@dataclass(frozen=True)
class Job:
    output: Path
    variant: str  # a precision, or a16w8
    limits: Limits
    options: RunOptions
    outputs: OutputOptions = OutputOptions()
    goal: str = "size"
    recipes: tuple[str, ...] = ()  # to try, in place of the goal's own
    for_npu: bool = False
    fp32_cost: Cost | None = None  # where it is measured already
    timed_on: Cases | None = None
    first_candidate: int = 1  # its number, where an earlier search has used the held-out cases
