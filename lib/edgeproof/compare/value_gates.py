"""The gates on one float output of a case or group: against its noise, and then for its task."""

from dataclasses import replace

import numpy as np

from edgeproof.compare import metrics
from edgeproof.compare.comparison import (
    ROW_ALLOWANCE,
    VALUE_ALLOWANCE,
    Comparison,
    Measures,
    Totals,
    channel_sums,
    excess_of,
)
from edgeproof.compare.kinds.registry import KINDS
from edgeproof.compare.limits import Limits
from edgeproof.compare.meaning import MOST_QUANTITIES
from edgeproof.compare.sizes import as_rows
from edgeproof.compare.values import Values
from edgeproof.graphs.precision import PRECISIONS
from edgeproof.steps.gates import Check

_BEYOND_REFERENCE_DB = 20  # how much noisier than its reference a graph may plausibly be


def judge_values(values: Values, name: str, into: Comparison) -> None:
    measures, limits = into.outputs[name], values.limits
    sides = values.by_case(values.expected), values.by_case(values.got)
    measures.update(
        snr_db=metrics.row_snr_db(*sides),
        max_abs_difference=metrics.row_max_abs_difference(*sides),
    )
    into.totals[name] = totals = _totals(values)
    excess = np.array([one.excess for one in totals])
    if values.noise:
        signal, noise = np.array([(one.signal, one.noise) for one in totals]).T
        measures.update(noise_snr_db=metrics.decibels(signal, noise), excess=excess)
    _judge_rows(values, into, measures)
    _judge_single_values(values, into, measures)
    if values.noise and limits.gates_by_default:
        limit = limits.max_case_excess
        worst = values.row(values.row_error.argmax()) if len(values.samples) > 1 else ""
        check = Check("case_excess", float(excess.max()), "<=", limit, worst)
        into.add(values.where, check, bug=True, doubt=check.observed / limit)
    if limits.max_relative_l2 is not None:
        errors = measures["relative_l2"] = 10 ** (-measures["snr_db"] / 20)
        check = Check("relative_l2", float(errors.max()), "<=", limits.max_relative_l2)
        into.add(values.where, check)

    cost = _task_gates(values, measures)
    if not cost.passed and (beyond := _beyond_pytorchs_rounding(values)):
        cost = _task_gates(beyond, {})
    into.checks += cost.checks
    into.doubt = max(into.doubt, cost.doubt)


def _task_gates(values: Values, measures: Measures) -> Comparison:
    """Where an inferred meaning leaves several readings, none may hide a harm."""
    into = Comparison()
    for rival in values.meaning.rivals:
        KINDS[rival.kind].judge_case(replace(values, meaning=rival), into, {})
    KINDS[values.meaning.kind].judge_case(values, into, measures)
    if values.limits.max_drop is None:
        return into
    # A budget replaces them all, but for those that the user set: min_cosine sets `cosine`.
    set_by_the_user = {name.partition("_")[2] for name in values.limits.given}
    return Comparison([check for check in into.checks if check.name in set_by_the_user])


def _beyond_pytorchs_rounding(values: Values) -> Values | None:
    """With only the part of each error that PyTorch's own fp32 does not make: a graph that
    rounds no worse than that cannot be too coarse."""
    limits = values.limits
    if limits.precision != "fp32" or limits.preset or limits.given or not values.noise:
        return None
    own = (limits.max_excess or 0) * values.noise.reference.worst_value
    return replace(values, got=values.got - np.clip(values.got - values.expected, -own, own))


def _totals(values: Values) -> list[Totals]:
    """One for each case."""
    counted, meaning, noise = values.counted, values.meaning, values.noise
    signal, error = np.square(values.expected), np.square(values.error).reshape(counted.shape)
    has_several = as_rows(counted).sum(1) > 1 if noise else np.zeros(len(values.peaks), bool)
    peak_excess = np.where(has_several, np.square(_peak_excess(values)), 0)
    counts, signals, errors, rows, peaks = (
        values.by_case(x).sum(1) for x in (counted, signal, error, has_several, peak_excess)
    )
    noises = counts * (noise.of_cases if noise else 0.0)
    margins = _rounding_margins_db(values, counts, np.minimum(noises, errors))

    may_be_quantities = meaning.may_be_values and counted.shape[-1] <= MOST_QUANTITIES
    columns = (x.tolist() for x in (counts, signals, errors, noises, margins, rows, peaks))
    totals = [Totals(*sums, may_be_quantities) for sums in zip(*columns, strict=True)]  # type: ignore[call-arg]
    sizes_matter = meaning.kind == "values" or may_be_quantities
    noise_of_values = noise.of_values.reshape(counted.shape) if noise else np.zeros(counted.shape)
    totals[0].channels = channel_sums(
        counted, values.expected != 0, signal * sizes_matter, error, noise_of_values * counted
    )
    totals[0].tally = KINDS[meaning.kind].tally(values)
    return totals


def _peak_excess(values: Values) -> np.ndarray:
    """At the largest value of each row."""
    if not values.noise:
        return np.zeros(len(values.peaks))
    at_peaks = np.square(values.error[np.arange(len(values.peaks)), values.peaks])
    return np.asarray(excess_of(at_peaks, values.noise.of_peaks))


def _rounding_margins_db(values: Values, counts: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """By how much each case's rounding is finer than the coarsest that the precision explains."""
    meaning, limits = values.meaning, values.limits
    if meaning.kind == "intermediate":
        return np.full(len(counts), np.inf)
    # By the sizes, as a few values may be small by chance.
    of_rows = np.square(values.sizes.of_rows) * as_rows(values.counted).sum(1)
    power = values.by_case(of_rows).sum(1)
    in_steps_of_one = meaning.axis is None or PRECISIONS[limits.precision].quantizes
    if meaning.kind == "probabilities" and in_steps_of_one:
        power = counts.astype(float)  # however small they are
    least_db = np.array(limits.min_rounding_snr_db)
    if values.noise:
        own_db = metrics.decibels(power, counts * values.noise.reference.overall**2)
        least_db = np.minimum(least_db, own_db - _BEYOND_REFERENCE_DB)
    return np.asarray(metrics.decibels(power, rounding) - least_db)


def _judge_rows(values: Values, into: Comparison, measures: Measures) -> None:
    sizes, limits, flag = values.sizes.of_rows, values.limits, "min_row_snr_db"
    fixed = sizes * 10 ** (-limits.min_row_snr_db / 20)
    noise = values.noise.of_rows if values.noise else None
    allowed = _allowed_error(limits, flag, fixed, noise, ROW_ALLOWANCE)
    snr = metrics.decibels(np.square(sizes), values.row_error)
    times_over = excess_of(values.row_error, np.square(allowed))
    of_cases = values.by_case(snr)
    measures.update(worst_row_snr_db=of_cases.min(1), worst_row=of_cases.argmin(1))

    row = int(times_over.argmax() if times_over.max() > 1 else snr.argmin())
    least = limits.min_row_snr_db
    if allowed is not fixed and values.row_error[row] and sizes[row]:
        least = float(snr[row] + 20 * np.log10(min(times_over[row], 1e9)))
    observed = float(snr[row]) if sizes[row] or times_over[row] > 1 else np.inf
    check = Check("worst_row_snr_db", observed, ">=", least, values.row(row))
    _add_worst(values, into, flag, check, float(times_over[row]))


def _judge_single_values(values: Values, into: Comparison, measures: Measures) -> None:
    sizes, error, flag = values.sizes.of_values, values.error, "max_relative_error"
    most = values.limits.max_relative_error
    fixed = np.nan_to_num(sizes * most)
    noise = values.noise.of_values if values.noise else None
    allowed = _allowed_error(values.limits, flag, fixed, noise, VALUE_ALLOWANCE)
    relative = np.where(error == 0, 0.0, error / sizes)
    times_over = np.where(error == 0, 0.0, error / allowed)
    measures["relative_error"] = values.by_case(relative).max(1)

    worst = (times_over if times_over.max() > 1 else relative).argmax()
    at = np.unravel_index(worst, error.shape)
    if allowed is not fixed and error[at] and sizes[at]:
        most = float(allowed[at] / sizes[at])
    if not np.isfinite(most):
        return
    observed = float(relative[at]) if sizes[at] or times_over[at] > 1 else 0.0
    got, expected = as_rows(values.got)[at], as_rows(values.expected)[at]
    detail = f"{got:.6g} for {expected:.6g} {values.row(*at)}"
    check = Check("relative_error", observed, "<=", most, detail)
    _add_worst(values, into, flag, check, float(times_over[at]))


def _allowed_error(
    limits: Limits, flag: str, fixed: np.ndarray, noise: np.ndarray | None, allowance: int
) -> np.ndarray:
    """The user's limit, or else a multiple of the noise."""
    if noise is None or flag in limits.given:
        return fixed
    by_noise = allowance * (limits.max_excess or 0) * np.sqrt(noise)
    return np.maximum(by_noise, fixed) if limits.fixed_by_user else by_noise


def _add_worst(values: Values, into: Comparison, flag: str, check: Check, over: float) -> None:
    limits = values.limits
    if flag in limits.given or (limits.max_excess is not None and not values.noise):
        into.add(values.where, check)
    elif limits.max_excess is not None:
        into.add(values.where, check, bug=True, doubt=over)
