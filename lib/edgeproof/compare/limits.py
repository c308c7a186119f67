"""The limits that a claim of each precision brings, and those of the presets.

A pass is for the precision that the user claims. Nothing here needs NumPy.
"""

import math
from argparse import Namespace
from dataclasses import dataclass, replace
from typing import Any

from edgeproof.errors import StepError
from edgeproof.graphs.precision import PRECISIONS

DROP_RISK = 0.05


@dataclass(frozen=True)
class Limits:
    """A limit of None gates nothing. docs/judging.md says what each one measures."""

    precision: str
    # Does rounding explain the difference?
    max_excess: float | None
    min_rounding_snr_db: float  # more noise than this is not the rounding of this precision
    # Does the difference matter?
    max_probability_difference: float
    max_kl_divergence: float
    min_cosine: float
    min_variation_snr_db: float | None
    # These two decide only where the user gives one, or where no noise can be measured.
    min_row_snr_db: float
    max_relative_error: float
    max_neighbour_loss: float | None = 0.5
    min_channel_snr_db: float | None = 6.0
    min_class_iou: float = 0.9
    max_depth_error: float = 0.05
    max_drop: float | None = None  # in points of the task's score; it replaces the task's gates
    drop_risk: float = DROP_RISK  # that a graph whose true drop is twice the budget passes here
    planned_samples: int | None = None  # in a search: the number on which its choice is judged
    one_of_a_pair: bool = False  # the check of both graphs together holds the budget
    tuned: bool = False  # the user's claim that a tool moved the weights on purpose
    integer_only: bool = False  # no tensor of the graph may be a float
    max_relative_l2: float | None = None
    max_mean_probability_difference: float | None = None
    tie_margin: float = 1e-5
    atol: float = 0.0  # differences up to this count as none
    mask_below: float | None = None  # values this low on both sides count as the same mask
    given: tuple[str, ...] = ()  # the names of those that the user set
    preset: bool = False  # a contract of users' own scripts, which nothing widens

    @classmethod
    def of(cls, precision: str, **given: float | None) -> "Limits":
        if precision not in PRECISIONS:
            raise StepError(f"{precision!r} is no precision. Choose {', '.join(PRECISIONS)}.")
        changes: dict[str, Any] = {k: v for k, v in given.items() if v is not None}
        if not 0 < changes.get("max_drop", 1) <= 100:
            raise StepError("MAX_DROP is in points, above 0 and up to 100. Give one such as 1.")
        return replace(_DEFAULTS[precision], **changes, given=tuple(sorted(changes)))

    @classmethod
    def from_flags(cls, precision: str, flags: Namespace) -> "Limits":
        limits = cls.of(precision, **{name: getattr(flags, name) for name in FLAGS})
        limits = replace(limits, one_of_a_pair=flags.one_of_a_pair, integer_only=flags.integer_only)
        return limits.for_candidate(flags.candidate) if flags.candidate else limits

    def for_candidate(self, number: int) -> "Limits":
        """Where graph after graph is judged on the same samples, they share the risk: the first
        gets a half of it, the second a sixth, the third a twelfth, and so on."""
        return replace(self, drop_risk=DROP_RISK / (number * (number + 1)))

    @property
    def fixed_by_user(self) -> bool:
        """Whether the user has said how far values may be off, in place of the measured noise."""
        return not {"min_row_snr_db", "max_relative_error"}.isdisjoint(self.given)

    def task_gate(self, name: str) -> bool:
        """Whether that limit on the cost of rounding applies."""
        return self.max_drop is None or name in self.given

    @property
    def gates_by_default(self) -> bool:
        """Whether values are held to the default gates, which any fixed limit replaces."""
        return self.max_excess is not None and not self.fixed_by_user

    def gates_values(self, name: str) -> bool:
        return name in self.given or self.gates_by_default

    @property
    def max_case_excess(self) -> float:
        """Few values leave more to chance, but a case ten times past its noise is always a bug."""
        limit = self.max_excess or 0
        return 2 * limit if "max_excess" in self.given else min(2 * limit, 10.0)

    def tightened(self, factor: float) -> "Limits":
        """With each allowance for the task cut to `1 / factor` of the error."""
        decibels = 20 * math.log10(factor)
        variation = self.min_variation_snr_db
        return replace(
            self,
            min_rounding_snr_db=self.min_rounding_snr_db + decibels,
            max_probability_difference=self.max_probability_difference / factor,
            max_kl_divergence=self.max_kl_divergence / factor**2,
            min_cosine=1 - (1 - self.min_cosine) / factor**2,
            min_variation_snr_db=None if variation is None else variation + decibels,
            min_row_snr_db=self.min_row_snr_db + decibels,
            max_relative_error=self.max_relative_error / factor,
            min_class_iou=1 - (1 - self.min_class_iou) / factor,
            max_depth_error=self.max_depth_error / factor,
        )


# The limits that a flag of the same name sets, with its help.
FLAGS = {
    "max_drop": "points by which the task's score may drop, in place of the task's gates",
    "max_excess": "the error, as a multiple of the graph's rounding noise",
    "min_rounding_snr_db": "for the rounding noise itself",
    "max_probability_difference": "for logits and probabilities",
    "max_kl_divergence": "for logits and probabilities: the mean of a case",
    "tie_margin": "logit gap that excuses a changed label",
    "min_cosine": "for embeddings",
    "max_neighbour_loss": "for embeddings: how much less alike a new nearest neighbour may be",
    "min_class_iou": "for segmentation: each class's overlap with PyTorch's",
    "max_depth_error": "for depth: the mean relative error of a picture",
    "min_variation_snr_db": "a row's error against how much the output varies",
    "min_channel_snr_db": "a channel's error against its size",
    "min_row_snr_db": "a fixed limit for the worst token or sample, in place of the noise",
    "max_relative_error": "a fixed limit for the worst single value, in place of the noise",
    "atol": "differences up to this count as none",
    "mask_below": "values this low on both sides match",
}


_DEFAULTS = {
    # Then: max_excess, min_rounding_snr_db, max_probability_difference, max_kl_divergence,
    # min_cosine, min_variation_snr_db, min_row_snr_db and max_relative_error.
    "fp32": Limits("fp32", 5.0, 80.0, 1e-3, 1e-6, 0.9999, 40.0, 80.0, 1e-3),
    "tf32": Limits("tf32", 4.0, 35.0, 0.01, 1e-3, 0.99, 15.0, 35.0, 0.05),
    "fp16": Limits("fp16", 4.0, 35.0, 0.01, 1e-3, 0.99, 15.0, 35.0, 0.05),
    "bf16": Limits("bf16", 4.0, 20.0, 0.05, 0.01, 0.98, 10.0, 20.0, 0.3),
    "int8": Limits("int8", 3.0, 15.0, 0.05, 0.02, 0.98, 10.0, 15.0, 0.5),
    "int4": Limits("int4", 3.0, 8.0, 0.25, 0.2, 0.85, 3.0, 6.0, 1.5),
}
# Of a language model's mean token, in nats.
_KL_BUDGETS = {"fp32": 1e-6, "tf32": 1e-3, "fp16": 1e-3, "bf16": 0.01, "int8": 0.05, "int4": 0.6}
IF_TOO_COARSE = {
    "fp32": "look for a cast or a quantizer in the graph, or for inputs that magnify rounding",
    "tf32": "turn TF32 off in the provider",
    "fp16": "keep the norms and the last layers in fp32",
    "bf16": "use fp16, or keep the norms and the last layers in fp32",
    "int8": "quantize per channel or the weights only, check the calibrated ranges, or keep the "
    "most harmful layers in float, as `make quantize` does",
    "int4": "use smaller blocks, keep the most harmful layers in 8 bits, or use int8",
}


def _entry(precision: str, **changes: Any) -> Limits:
    return replace(_DEFAULTS[precision], **changes, preset=True)


def _prefill(
    precision: str, snr_db: float, probability: float, mean: float, **changes: Any
) -> Limits:
    """Hidden states matter through the model's answers, whose top two may swap within a margin."""
    return _entry(
        precision,
        min_row_snr_db=snr_db,
        max_relative_error=math.inf,
        max_probability_difference=probability,
        max_mean_probability_difference=mean,
        tie_margin=probability,
        min_variation_snr_db=None,
        max_neighbour_loss=None,
        min_channel_snr_db=None,
        **changes,
    )


# Limits that users' own scripts have always had, and which are a contract.
CLASSIFIER = {
    "fp32": _entry("fp32", max_probability_difference=1e-4),
    "fp16": _entry("fp16", max_probability_difference=0.01),
    "int8": _entry("int8", max_probability_difference=0.05),
}
PREFILL = {
    "fp32": _prefill("fp32", 90.0, 0.02, 0.002),
    "tf32": _prefill("tf32", 40.0, 0.02, 0.002),
    "fp16": _prefill("fp16", 40.0, 0.02, 0.002),
    "bf16": _prefill("bf16", 20.0, 0.15, 0.02),
    "int8": _prefill("int8", 10.0, 0.15, 0.02, min_cosine=0.95, min_rounding_snr_db=10.0),
    "int4": _prefill("int4", 3.0, 0.5, 0.1, min_cosine=0.7, min_rounding_snr_db=3.0),
}
ENCODER = _entry("fp32", max_relative_l2=1e-4)
# With no excess, these alone decide. An accelerator's compiler chooses its own arithmetic.
ENCODER_ON_DEVICE = _entry("fp32", max_excess=None, max_relative_l2=1e-3, min_row_snr_db=60.0)
# int8 weights cannot be asked to resolve a gap of under 0.1 in the reference's logits.
HEAD = replace(
    Limits.of("int8", min_row_snr_db=40.0, tie_margin=0.1, max_probability_difference=1.0),
    max_excess=None,
)


@dataclass(frozen=True)
class Budget:
    """How far a language model's tokens may lie from those of transformers. KL is in nats."""

    max_kl_mean: float | None
    max_kl_p99: float | None
    min_top1_agreement: float | None = None
    max_perplexity_ratio: float | None = None
    max_drop: float | None = None  # in points of top-1 agreement; it replaces the default budget

    @classmethod
    def from_flags(cls, precision: str, flags: Namespace) -> "Budget":
        given = {name: getattr(flags, name) for name in BUDGET_FLAGS}
        mean = given["max_kl_mean"]
        if mean is None:
            mean = _KL_BUDGETS[precision]
        changes = {name: limit for name, limit in given.items() if limit is not None}
        if drop := Limits.of(precision, max_drop=flags.max_drop).max_drop:
            return replace(cls(None, None, max_drop=drop), **changes)
        return replace(cls(mean, _P99_OVER_MEAN * mean), **changes)


_P99_OVER_MEAN = 10
BUDGET_FLAGS = {
    "max_kl_mean": "KL divergence from transformers, over all tokens",
    "max_kl_p99": "its 99th percentile (default: ten times the limit on the mean)",
    "min_top1_agreement": "the share of positions with the same likeliest token (default: none)",
    "max_perplexity_ratio": "the graph's over that of transformers (default: none)",
}
# Decode against the graph's own prefill, by the cache's type: a token's KL, and a slot's SNR in dB.
OWN_PREFILL = {"fp32": (1e-7, 60.0), "fp16": (1e-2, 25.0)}
# Of a quantized cache: the least share of its range in use, and the most of its values at the ends.
LEAST_CACHE_RANGE, MOST_CACHE_CLIPPED = 0.25, 0.02
# The gap between two logits within which an engine's kernels may pick the other token.
ENGINE_TIE_MARGIN = {"fp32": 1e-3, "lower": 0.5}
