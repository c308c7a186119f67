"""Measures of agreement, in float64. The signal is always the reference, and NaN is the worst."""

import math

import numpy as np

_LOWEST = -1e300  # stands in for a masked -inf, so that a fully masked row is no NaN


def _pair(reference: np.ndarray, output: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if np.shape(reference) != np.shape(output):
        raise ValueError(f"shapes {np.shape(reference)} and {np.shape(output)} never broadcast")
    return np.asarray(reference, np.float64), np.asarray(output, np.float64)


def decibels(signal_power: np.ndarray, noise_power: np.ndarray) -> np.ndarray:
    """+inf for no noise; -inf for noise on no signal, and for anything that is not a number."""
    with np.errstate(all="ignore"):
        ratio = np.where(noise_power == 0, np.inf, 10 * np.log10(signal_power / noise_power))
    return np.where(np.isnan(ratio) | np.isnan(signal_power), -np.inf, ratio)


def row_snr_db(reference: np.ndarray, output: np.ndarray) -> np.ndarray:
    """The SNR of each vector along the last axis: of each token, or each sample."""
    reference, output = _pair(reference, output)
    with np.errstate(all="ignore"):
        return decibels(np.square(reference).sum(-1), np.square(reference - output).sum(-1))


def snr_db(reference: np.ndarray, output: np.ndarray) -> float:
    reference, output = _pair(reference, output)
    with np.errstate(all="ignore"):  # in Python's own floats, which a stream's many steps feel
        error = reference - output
        signal, noise = float(np.vdot(reference, reference)), float(np.vdot(error, error))
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal / noise > 0 else -math.inf


def agreement_db(first: np.ndarray, second: np.ndarray | None) -> float:
    """The SNR of two results of any type. Values that are the same on both sides are no error."""
    if second is None or first.shape != second.shape:
        return -math.inf
    if np.array_equal(first, second):
        return math.inf
    if first.dtype.kind != "f":
        return -math.inf
    if (of_finite_values := snr_db(first, second)) > -math.inf:
        return of_finite_values
    same = (first == second) | (np.isnan(first) & np.isnan(second))
    kept = ~same | np.isfinite(first)
    return snr_db(first[kept], second[kept])


def row_max_abs_difference(reference: np.ndarray, output: np.ndarray) -> np.ndarray:
    """Along the last axis. Places that hold -inf on both sides count as equal."""
    reference, output = _pair(reference, output)
    differing = ~((reference == -np.inf) & (output == -np.inf))
    with np.errstate(all="ignore"):
        largest = np.abs(reference - output).max(-1, initial=0.0, where=differing)
    return np.where(np.isnan(largest), np.inf, largest)


def max_abs_difference(reference: np.ndarray, output: np.ndarray) -> float:
    reference, output = _pair(reference, output)
    return float(row_max_abs_difference(reference.ravel(), output.ravel()))


def softmax(logits: np.ndarray) -> np.ndarray:
    values = np.maximum(np.asarray(logits, np.float64), _LOWEST)
    with np.errstate(all="ignore"):
        weights = np.exp(values - values.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)


def top_label_gap(reference: np.ndarray, output: np.ndarray) -> np.ndarray:
    """Per row, how far the reference puts the output's top label below its own. 0 is agreement."""
    reference, output = _pair(reference, output)
    reference = np.maximum(reference, _LOWEST)
    chosen = np.take_along_axis(reference, output.argmax(-1)[..., None], -1)[..., 0]
    return np.where(np.isnan(output).any(-1), np.inf, reference.max(-1) - chosen)


def unit_rows(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300))


def classes_last(values: np.ndarray, axis: int | None) -> np.ndarray:
    return values[..., None] if axis is None or not values.ndim else np.moveaxis(values, axis, -1)
