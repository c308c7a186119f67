"""The gates on one float output of one case: against its noise, and then for its task."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from edgeproof.compare import metrics, tasks
from edgeproof.compare.comparison import (
    ROW_ALLOWANCE,
    VALUE_ALLOWANCE,
    Comparison,
    Totals,
    channel_sums,
    excess_of,
    place,
)
from edgeproof.compare.limits import PRECISIONS, Limits
from edgeproof.compare.meaning import LABEL_KINDS, Meaning
from edgeproof.compare.measures import MOST_QUANTITIES
from edgeproof.compare.noise import Noise
from edgeproof.compare.sizes import Scale, Sizes, as_rows, mean_of
from edgeproof.steps.gates import Check

_BEYOND_REFERENCE_DB = 20  # how much noisier than its reference a graph may plausibly be


@dataclass
class Values:
    """Both sides in float64 and in the output's shape, with 0 where a value does not count."""

    expected: np.ndarray
    got: np.ndarray
    counted: np.ndarray
    sizes: Sizes
    meaning: Meaning
    limits: Limits
    noise: Noise | None = None
    samples: Sequence[str] = ()

    def _place(self, index: Sequence[Any]) -> str:
        return place(index, self.expected.shape, self.samples)

    def _row(self, row: Any, column: Any = ":") -> str:
        shape = self.expected.shape
        return self._place([*np.unravel_index(row, shape[:-1]), column][: len(shape)])

    @cached_property
    def error(self) -> np.ndarray:
        """As rows."""
        error = as_rows(np.abs(self.got - self.expected))
        return np.where(error <= self.limits.atol, 0.0, error) if self.limits.atol else error

    @cached_property
    def peaks(self) -> np.ndarray:
        """The column of each row's largest value, which a range that is too narrow clips first."""
        return as_rows(np.where(self.counted, self.expected, -np.inf)).argmax(1)

    @cached_property
    def _row_error(self) -> np.ndarray:
        return mean_of(np.square(self.error).sum(1), as_rows(self.counted).sum(1))

    def judge(self, into: Comparison, name: str, where: str, scale: Scale) -> None:
        measures, limits = into.outputs[name], self.limits
        measures.update(
            snr_db=metrics.snr_db(self.expected, self.got),
            max_abs_difference=metrics.max_abs_difference(self.expected, self.got),
        )
        into.totals[name] = totals = self._totals()
        if self.noise:
            noise_snr_db = float(metrics.decibels(np.array(totals.signal), np.array(totals.noise)))
            measures.update(noise_snr_db=noise_snr_db, excess=totals.excess)
        self._judge_rows(into, measures, where)
        self._judge_single_values(into, measures, where)
        if self.noise and limits.max_excess and not limits.fixed_by_user:
            limit = limits.max_case_excess
            worst = self._row(self._row_error.argmax()) if len(self.samples) > 1 else ""
            check = Check("case_excess", totals.excess, "<=", limit, worst)
            into.add(where, check, bug=True, doubt=totals.excess / limit)
        if limits.max_relative_l2 is not None:
            error = measures["relative_l2"] = 10 ** (-measures["snr_db"] / 20)
            into.add(where, Check("relative_l2", error, "<=", limits.max_relative_l2))
        cost = self._task_gates(measures, where, scale)
        if not cost.passed and (beyond := self._beyond_pytorchs_rounding()):
            cost = beyond._task_gates({}, where, scale)
        into.checks += cost.checks
        into.doubt = max(into.doubt, cost.doubt)

    def _beyond_pytorchs_rounding(self) -> "Values | None":
        """With only the part of each error that PyTorch's own fp32 does not make: a graph that
        rounds no worse than that cannot be too coarse."""
        limits = self.limits
        if limits.precision != "fp32" or limits.preset or limits.given or not self.noise:
            return None
        own = (limits.max_excess or 0) * self.noise.reference.worst_value
        return replace(self, got=self.got - np.clip(self.got - self.expected, -own, own))

    def _totals(self) -> Totals:
        count, power = int(self.counted.sum()), np.square(self.error).reshape(self.counted.shape)
        squares = np.square(self.expected)
        signal, error = float(squares.sum()), float(power.sum())
        noise, of_values, least = 0.0, np.zeros(power.shape), self.limits.min_rounding_snr_db
        # By the sizes, as a few values may be small by chance.
        size = np.square(self.sizes.of_rows) @ as_rows(self.counted).sum(1)
        if self.meaning.kind == "probabilities" and (
            self.meaning.axis is None or PRECISIONS[self.limits.precision].quantizes
        ):
            size = np.array(float(count))  # these are rounded in steps of 1, however small they are
        peaks = np.zeros(0)
        if self.noise:
            at_peaks = np.square(self.error[np.arange(len(self.peaks)), self.peaks])
            peaks = excess_of(at_peaks, self.noise.of_peaks)[as_rows(self.counted).sum(1) > 1]
            noise, of_values = count * self.noise.overall, self.noise.of_values.reshape(power.shape)
            own = metrics.decibels(size, np.array(count * self.noise.reference.overall**2))
            least = min(least, float(own) - _BEYOND_REFERENCE_DB)
        margin = float(metrics.decibels(size, np.array(min(noise, error)))) - least
        if self.meaning.kind == "intermediate":
            margin = np.inf
        overlaps = None
        if self.meaning.kind == "segmentation":
            sides = self.expected, self.got
            overlaps = tasks.class_overlaps(self.meaning, *sides, self.limits.tie_margin)
        # The size of a channel says something only of plain values.
        may_be_quantities = self.meaning.may_be_values and squares.shape[-1] <= MOST_QUANTITIES
        squares *= self.meaning.kind == "values" or may_be_quantities
        channels = channel_sums(
            self.counted, self.expected != 0, squares, power, of_values * self.counted
        )
        one_a_sample = self.meaning.kind == "embedding" and self.expected.ndim == 2
        embeddings = (self.expected, self.got) if one_a_sample else None
        return Totals(
            count,
            signal,
            error,
            noise,
            margin,
            len(peaks),
            float(np.square(peaks).sum()),
            channels,
            embeddings,
            overlaps,
            may_be_quantities,
        )

    def _allowed(
        self, flag: str, fixed: np.ndarray, noise: np.ndarray | None, allowance: int
    ) -> np.ndarray:
        """The error that is allowed: the user's limit, or else a multiple of the noise."""
        limits = self.limits
        if noise is None or flag in limits.given:
            return fixed
        measured = allowance * (limits.max_excess or 0) * np.sqrt(noise)
        return np.maximum(measured, fixed) if limits.fixed_by_user else measured

    def _add_worst(
        self, into: Comparison, where: str, flag: str, check: Check, over: float
    ) -> None:
        if self.limits.max_excess is not None or flag in self.limits.given:
            measured = self.noise is not None and flag not in self.limits.given
            into.add(where, check, bug=measured, doubt=over if measured else 0.0)

    def _judge_rows(self, into: Comparison, measures: tasks.Measures, where: str) -> None:
        sizes, flag = self.sizes.of_rows, "min_row_snr_db"
        fixed = sizes * 10 ** (-self.limits.min_row_snr_db / 20)
        allowed = self._allowed(
            flag, fixed, self.noise.of_rows if self.noise else None, ROW_ALLOWANCE
        )
        snr = metrics.decibels(np.square(sizes), self._row_error)
        over = excess_of(self._row_error, np.square(allowed))
        measures.update(worst_row_snr_db=float(snr.min()), worst_row=int(snr.argmin()))
        row = int(over.argmax() if over.max() > 1 else snr.argmin())
        least = self.limits.min_row_snr_db
        if allowed is not fixed and self._row_error[row] and sizes[row]:
            least = float(snr[row] + 20 * np.log10(min(over[row], 1e9)))
        observed = float(snr[row]) if sizes[row] or over[row] > 1 else np.inf
        check = Check("worst_row_snr_db", observed, ">=", least, self._row(row))
        self._add_worst(into, where, flag, check, float(over[row]))

    def _judge_single_values(self, into: Comparison, measures: tasks.Measures, where: str) -> None:
        sizes, flag = self.sizes.of_values, "max_relative_error"
        most = self.limits.max_relative_error
        fixed = np.nan_to_num(sizes * most)
        allowed = self._allowed(
            flag, fixed, self.noise.of_values if self.noise else None, VALUE_ALLOWANCE
        )
        relative, over = (np.where(self.error == 0, 0.0, self.error / x) for x in (sizes, allowed))
        measures["relative_error"] = float(relative.max())
        at = np.unravel_index((over if over.max() > 1 else relative).argmax(), over.shape)
        if allowed is not fixed and self.error[at] and sizes[at]:
            most = float(allowed[at] / sizes[at])
        observed = float(relative[at]) if sizes[at] or over[at] > 1 else 0.0
        got, expected = as_rows(self.got)[at], as_rows(self.expected)[at]
        found = f"{got:.6g} for {expected:.6g} {self._row(*at)}"
        if np.isfinite(most):
            check = Check("relative_error", observed, "<=", most, found)
            self._add_worst(into, where, flag, check, float(over[at]))

    def _task_gates(self, measures: tasks.Measures, where: str, scale: Scale) -> Comparison:
        """Where an inferred meaning leaves several readings, none may hide a harm."""
        into = Comparison()
        for meaning in self.meaning.rivals:
            self._judge_as(meaning, into, {}, where, scale)
        self._judge_as(self.meaning, into, measures, where, scale)
        if self.limits.max_drop is None:
            return into
        given = {name.partition("_")[2] for name in self.limits.given}
        return Comparison([check for check in into.checks if check.name in given])

    def _judge_as(
        self, meaning: Meaning, into: Comparison, measures: tasks.Measures, where: str, scale: Scale
    ) -> None:
        limits, sides = self.limits, (self.expected, self.got, self.counted)
        bridged = None
        if self.noise and limits.max_excess:
            bridged = limits.max_excess * np.sqrt(self.noise.of_values).reshape(self.counted.shape)
        if meaning.kind in LABEL_KINDS:
            for check in tasks.label_checks(
                meaning, *sides, bridged, limits, measures, self._place
            ):
                # With more noise, a changed label may turn out to be a near-tie.
                dense = measures["samples"] > max(self.expected.shape[:1], default=1)
                in_doubt = dense and check.name == "argmax_disagreements"
                into.add(where, check, doubt=1.01 * in_doubt)
            if meaning.blank is not None:
                spelled = tasks.transcript_check(meaning.blank, *sides[:2], measures, self._place)
                into.add(where, spelled)
            return
        if meaning.kind == "depth":
            errors = list(map(tasks.depth_error, *np.atleast_3d(self.expected, self.got)))
            measures["depth_error"] = worst = max(errors)
            picture = self._place([errors.index(worst)])
            into.add(where, Check("depth_error", worst, "<=", limits.max_depth_error, picture))
        if meaning.kind in ("intermediate", "detections", "segmentation", "depth"):
            return
        if meaning.kind == "scores":
            margin = limits.tie_margin
            if bridged is not None and "tie_margin" not in limits.given:
                margin = max(margin, 2 * float(np.median(bridged[self.counted])))
            into.add(where, tasks.order_check(meaning, *sides, margin, measures), doubt=1.01)
        rows, counted = as_rows(self.expected), as_rows(self.counted)
        checks = {}
        if meaning.kind == "embedding":
            checks["min_cosine"] = tasks.cosine_check(
                rows, as_rows(self.got), limits, measures, self._row
            )
        variation = scale.variation(rows, counted)
        variation = np.where(variation > 0, variation, np.square(self.sizes.of_rows))
        snr = metrics.decibels(variation, self._row_error)
        measures["variation_snr_db"] = worst = float(snr.min())
        if (least := limits.min_variation_snr_db) is not None:
            check = Check("variation_snr_db", worst, ">=", least, self._row(snr.argmin()))
            checks["min_variation_snr_db"] = check
        by_default = limits.max_excess is not None and not limits.fixed_by_user
        into.add(where, *(c for flag, c in checks.items() if by_default or flag in limits.given))
