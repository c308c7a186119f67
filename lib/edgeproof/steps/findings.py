"""What a step found about a graph's numbers, in one word. docs/judging.md explains each."""

from enum import StrEnum
from typing import NamedTuple


class Finding(StrEnum):
    SAME = "same"
    CLOSE = "close"
    BUG = "bug"
    SATURATION = "saturation"
    OPERATOR_DIFFERS = "operator_differs"
    APPROXIMATED = "approximated"
    OVERFLOW = "overflow"
    PACKAGE = "package"
    OTHER_WEIGHTS = "other_weights"
    OTHER_PRECISION = "other_precision"
    TOO_COARSE = "too_coarse"
    TOO_FEW_SAMPLES = "too_few_samples"
    OVER_LIMIT = "over_limit"
    NO_GAIN = "no_gain"
    NO_RECIPE = "no_recipe"


AGREEING = (Finding.SAME, Finding.CLOSE)
# The graph computes something else than its model, at least on the processor that ran it.
FAULTS = (
    Finding.BUG,
    Finding.OPERATOR_DIFFERS,
    Finding.SATURATION,
    Finding.OVERFLOW,
    Finding.PACKAGE,
)
# The sentences of these hold their own next step.
SELF_ADVISING = (
    Finding.BUG,
    Finding.APPROXIMATED,
    Finding.OPERATOR_DIFFERS,
    Finding.SATURATION,
    Finding.TOO_COARSE,
    Finding.OTHER_PRECISION,
    Finding.OVERFLOW,
    Finding.OTHER_WEIGHTS,
    Finding.TOO_FEW_SAMPLES,
)


class Conclusion(NamedTuple):
    finding: Finding
    sentence: str  # with no full stop
