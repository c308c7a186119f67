"""The gates for any graph's outputs against a reference. Nothing here runs a graph."""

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
from edgeproof.roles import LOGIT_NAME, Role
from edgeproof.scale import DEEP_MASK_LEVEL, MASK_LEVEL, Scale, as_rows, masks

# Runtimes approximate a sigmoid to about float32's step at 1, however near to 0 it is.
_SIGMOIDS, _SIGMOID_ERROR = {"Sigmoid", "LOGISTIC"}, 2.4e-7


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
    guessed, by `Role.looks_like_logits`.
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
        self._roles = roles = {name: Role(name) for name in self.scales}
        for case in reference.cases:
            for name, stored in reference.outputs(case).items():
                roles[name].learn(values := self._dequantized(name, stored))
                if values.size and values.dtype.kind == "f":
                    self.scales[name].learn(values)
        filled = [name for name, role in roles.items() if role.filled]
        empty = [name for name in roles if name not in filled]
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
        if logits is None:
            logits = [n for n, role in roles.items() if role.looks_like_logits(len(roles) == 1)]
        self.logits = sorted(name for name in logits if roles[name].floats)
        self.all_zero = sorted(name for name, role in roles.items() if role.all_zero)

    def compare(self, case: str, outputs: Arrays) -> Comparison:
        comparison = Comparison()
        for name, stored in self.reference.outputs(case).items():
            expected, got = self._dequantized(name, stored), self._dequantized(name, outputs[name])
            measures = comparison.outputs[name] = {"shape": got.shape}
            with np.errstate(all="ignore"):
                checks = self._compare(case, name, expected, got, measures)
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
        self, case: str, name: str, expected: np.ndarray, got: np.ndarray, measures: dict[str, Any]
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

        one_a_sample = name in self.logits and self._is_batch(case, name, got)
        expected, got = as_rows(expected), as_rows(got)
        masked = self._same_masks(expected, got)
        expected, got = np.where(masked, -np.inf, expected), np.where(masked, -np.inf, got)
        stray = int(np.count_nonzero(~(masked | (np.isfinite(expected) & np.isfinite(got)))))
        measures.update(masked=int(masked.sum()), nonfinite=stray)
        checks.append(Check("nonfinite_mismatches", stray, "==", 0))
        if stray:
            return checks
        checks += self._compare_values(name, expected, got, masked, measures)
        if self._roles[name].holds_ids and self.limits.precision == "fp32":
            moved = int(np.count_nonzero(np.abs(got - expected) > max(0.5, self.limits.atol)))
            checks.append(Check("exact_mismatches", moved, "==", 0, "whole numbers"))
        if name in self.logits:
            pair = (expected.T, got.T) if one_a_sample else (expected, got)
            checks += self._compare_labels(name, pair[0], pair[1], measures)
        return checks

    def _is_batch(self, case: str, name: str, output: np.ndarray) -> bool:
        """Whether an output's only axis is the inputs' batch, and no row of classes."""
        if output.ndim != 1:
            return False
        dynamic = any(isinstance(size, str) for size in self.graph.outputs[name].shape or ())
        inputs = self.reference.inputs(case).values()
        return any(x.shape[:1] == output.shape and (dynamic or x.ndim > 1) for x in inputs)

    def _same_masks(self, expected: np.ndarray, got: np.ndarray) -> np.ndarray:
        same = np.isneginf(expected) & np.isneginf(got)
        if (level := self.limits.mask_below) is not None:
            return same | ((expected <= level) & (got <= level))
        if self.limits.precision == "fp32":
            return same
        # Converters to fp16 clamp a finite mask to what that type can hold.
        finite = np.isfinite(expected) & np.isfinite(got)
        deep = masks(expected) & (expected <= DEEP_MASK_LEVEL)
        return same | (finite & deep & (got <= MASK_LEVEL))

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
        sigmoid = self._roles[name].within_0_and_1 and _SIGMOIDS & self.graph.operators.keys()
        error[error <= max(limits.atol, _SIGMOID_ERROR if sigmoid else 0.0)] = 0.0
        relative = np.where(error == 0, 0.0, error / sizes.of_values)
        signal = ~masks(expected)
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
        probabilities = pair if self._roles[name].distribution else map(metrics.softmax, pair)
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
        guess = "" if LOGIT_NAME.search(name) else "judged as logits; --logits changes that"
        return [
            Check("probability_difference", difference, "<=", limit, guess),
            Check("argmax_disagreements", flips, "<=", 0, guess),
        ]
