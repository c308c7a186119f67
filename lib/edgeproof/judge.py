"""The gates for any graph's outputs against a reference. Nothing here runs a graph."""

import re
from argparse import Namespace
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from edgeproof import metrics
from edgeproof.errors import StepError
from edgeproof.gates import Check
from edgeproof.graphs import Graph
from edgeproof.reference import Arrays, Reference
from edgeproof.scale import MASK_LEVEL, Scale, as_rows, is_distribution

_LOGIT_NAME = re.compile("logit", re.IGNORECASE)
_FEW_CLASSES = range(2, 17)


@dataclass(frozen=True)
class Limits:
    precision: str
    min_row_snr_db: float
    max_relative_error: float
    max_probability_difference: float
    tie_margin: float = 1e-5
    atol: float = 0.0  # differences up to this count as none
    mask_below: float | None = None  # values this low on both sides count as the same mask

    @classmethod
    def of(cls, precision: str, **overrides: float | None) -> "Limits":
        if precision not in _DEFAULTS:
            raise StepError(f"{precision!r} is no precision. Choose fp32, fp16 or int8.")
        given: dict[str, Any] = {k: v for k, v in overrides.items() if v is not None}
        return replace(_DEFAULTS[precision], **given)

    @classmethod
    def from_flags(cls, precision: str, flags: Namespace) -> "Limits":
        return cls.of(precision, **{f.name: getattr(flags, f.name) for f in fields(cls)[1:]})


_DEFAULTS = {
    "fp32": Limits("fp32", 80.0, 1e-3, 1e-4),
    "fp16": Limits("fp16", 35.0, 0.05, 0.01),
    "int8": Limits("int8", 15.0, 0.5, 0.05),
}


@dataclass
class Comparison:
    """One case. `outputs` holds the measures of each output, for the report."""

    checks: list[Check] = field(default_factory=list)
    outputs: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


class Judge:
    """Reads the whole reference once, to refuse a bad one and to learn each output's scale.

    `logits` names the outputs that also get probability and top-label gates. By default they are
    those named like logits, those that are probabilities, and a sole [batch, 2 to 16] output.
    """

    def __init__(
        self,
        graph: Graph,
        reference: Reference,
        limits: Limits,
        logits: Collection[str] | None = None,
    ) -> None:
        self.graph, self.reference, self.limits = graph, reference, limits
        self.scales = {name: Scale() for name in reference.output_names}
        if unknown := set(logits or ()) - self.scales.keys():
            raise StepError(
                f"{graph.path} has no compared output {', '.join(sorted(unknown))} (found: "
                f"{', '.join(self.scales)}). Mend --logits."
            )
        self._distributions, few_classes = set(self.scales), len(self.scales) == 1
        filled, floats = set(), set()
        for case in reference.cases:
            for name, stored in reference.outputs(case).items():
                values = self._dequantized(name, stored)
                if values.size and not (values.dtype.kind == "f" and np.isneginf(values).all()):
                    filled.add(name)
                if values.size and values.dtype.kind == "f":
                    floats.add(name)
                    self.scales[name].learn(values)
                    few_classes &= values.ndim == 2 and values.shape[1] in _FEW_CLASSES
                    if not is_distribution(as_rows(values)):
                        self._distributions.discard(name)
        empty = [name for name in self.scales if name not in filled]
        if empty or not filled:
            which = (
                f"{empty[0]!r} is empty or all -inf in every case"
                if filled
                else "no output holds a value"
            )
            raise StepError(
                f"{reference.path}: {which}, so nothing would be compared. Record cases that "
                "fill it, or leave it out with --exclude."
            )
        guessed = {n for n in floats if _LOGIT_NAME.search(n) or n in self._distributions}
        chosen = (floats if few_classes else guessed) if logits is None else floats & set(logits)
        self.logits = sorted(chosen)
        self.all_zero = sorted(name for name in floats if self.scales[name].all_zero)

    def compare(self, case: str, outputs: Arrays) -> Comparison:
        comparison = Comparison()
        for name, stored in self.reference.outputs(case).items():
            expected, got = self._dequantized(name, stored), self._dequantized(name, outputs[name])
            measures = comparison.outputs[name] = {"shape": got.shape}
            with np.errstate(all="ignore"):
                checks = self._compare(name, expected, got, measures)
            where = f"case {case}, output {name}"
            comparison.checks += [
                replace(check, detail=f"{where}: {check.detail}" if check.detail else where)
                for check in checks
            ]
        return comparison

    def _dequantized(self, name: str, values: np.ndarray) -> np.ndarray:
        quantization = self.graph.outputs[name].quantization
        if not quantization or values.dtype.kind not in "iu":
            return values
        return ((values.astype(np.float64) - quantization[1]) * quantization[0]).astype(np.float32)

    def _compare(
        self, name: str, expected: np.ndarray, got: np.ndarray, measures: dict[str, Any]
    ) -> list[Check]:
        halved = self.limits.precision != "fp32" and (expected.dtype, got.dtype) == ("f4", "f2")
        text = expected.dtype.kind == got.dtype.kind == "U"
        same_type = expected.dtype == got.dtype or halved or text
        shapes = f"graph {list(got.shape)}, reference {list(expected.shape)}"
        dtypes = f"graph {got.dtype}, reference {expected.dtype}"
        checks = [
            Check("shape_matches", expected.shape == got.shape, "==", True, shapes),
            Check("dtype_matches", same_type, "==", True, dtypes),
        ]
        if not all(check.passed for check in checks) or not expected.size:
            return checks
        measures["exact"] = bool(np.array_equal(expected, got))
        if expected.dtype.kind != "f":
            measures["mismatches"] = int(np.count_nonzero(expected != got))
            return [*checks, Check("exact_mismatches", measures["mismatches"], "==", 0)]

        expected, got = as_rows(expected), as_rows(got)
        if (level := self.limits.mask_below) is not None:
            masked = (expected <= level) & (got <= level)
            expected, got = np.where(masked, -np.inf, expected), np.where(masked, -np.inf, got)
        masked = np.isneginf(expected) & np.isneginf(got)
        stray = int(np.count_nonzero(~(masked | (np.isfinite(expected) & np.isfinite(got)))))
        measures.update(masked=int(masked.sum()), nonfinite=stray)
        checks.append(Check("nonfinite_mismatches", stray, "==", 0))
        if stray:
            return checks
        checks += self._compare_values(name, expected, got, masked, measures)
        if name in self.logits:
            checks += self._compare_labels(name, expected, got, measures)
        return checks

    def _compare_values(
        self,
        name: str,
        expected: np.ndarray,
        got: np.ndarray,
        masked: np.ndarray,
        measures: dict[str, Any],
    ) -> list[Check]:
        limits = self.limits
        expected, got = np.where(masked, 0.0, expected), np.where(masked, 0.0, got)
        sizes = self.scales[name].sizes(expected, lone=0.1 if limits.precision == "fp32" else 1.0)
        error = np.abs(got - expected)
        error[error <= limits.atol] = 0.0
        relative = np.where(error == 0, 0.0, error / sizes.of_values)
        signal = expected > MASK_LEVEL
        noise = np.square(error * signal).sum(1) / np.maximum((signal & ~masked).sum(1), 1)
        row_snr = metrics.decibels(np.square(sizes.of_rows), noise)
        row, column = np.unravel_index(relative.argmax(), relative.shape)
        measures.update(
            snr_db=metrics.snr_db(expected[signal], got[signal]),
            worst_row_snr_db=float(row_snr.min()),
            relative_error=float(relative.max()),
            max_abs_difference=metrics.max_abs_difference(expected, got),
        )
        values = f"{got[row, column]:.6g} for {expected[row, column]:.6g} at row {row}, {column}"
        worst_row = f"row {row_snr.argmin()}"
        return [
            Check("worst_row_snr_db", float(row_snr.min()), ">=", limits.min_row_snr_db, worst_row),
            Check("relative_error", float(relative.max()), "<=", limits.max_relative_error, values),
        ]

    def _compare_labels(
        self, name: str, expected: np.ndarray, got: np.ndarray, measures: dict[str, Any]
    ) -> list[Check]:
        if expected.shape[1] == 1:  # a lone logit stands against 0; softmax would always give 1
            expected, got = (np.hstack([np.zeros_like(x), x]) for x in (expected, got))
        pair = expected, got
        probabilities = pair if name in self._distributions else map(metrics.softmax, pair)
        difference = metrics.max_abs_difference(*probabilities)
        changed = int(np.count_nonzero(expected.argmax(1) != got.argmax(1)))
        flips = int(np.count_nonzero(metrics.top_label_gap(*pair) > self.limits.tie_margin))
        measures.update(
            probability_difference=difference,
            samples=len(expected),
            argmax_disagreements=flips,
            ties=changed - flips,
        )
        limit = self.limits.max_probability_difference
        return [
            Check("probability_difference", difference, "<=", limit),
            Check("argmax_disagreements", flips, "<=", 0),
        ]
