"""What the user asks of a quantized graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.compare.limits import Limits
from edgeproof.compare.reference import Cases, OutputOptions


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
    fp32_cost: Mapping[str, Any] | None = None  # where it is measured already
    timed_on: Cases | None = None
    first_candidate: int = 1  # its number, where an earlier search has used the held-out cases
