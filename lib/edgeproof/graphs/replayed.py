"""Compare what a runtime computed for one operator with what our reading of it gives."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Literal

import numpy as np

from edgeproof.storage.arrays import Arrays

REPLAYED = "edgeproof:replayed"  # the further output of a graph that is replayed

Kernel = Literal["product", "other", "rounds inside"]
# Rounding gives half a step. A kernel that rescales twice, or uses a table, may be one further.
_ALLOWED_STEPS: dict[Kernel, float] = {"product": 0.8, "other": 1.6, "rounds inside": 4.0}
_FINEST_SHARE_OF_RANGE = 2.0**-10  # kernels of 16 bits are not exact to their step
_STRAY_SHARE = 1e-3  # of the values: an inner rounding may fall otherwise for a few
_EXACT_DB, _ROUNDED_DB = 50.0, 10.0
_LEAST_GAIN_ERROR = 3e-3
# Inputs that crowd about one value, as after a GELU, all round the same way. In wav2vec 2.0, that
# turns 0.2 of the error into a gain.
_ALONG_THE_SIGNAL = 0.4


@dataclass(frozen=True)
class Replayed:
    tensor: str
    operator: str  # with its node's name
    fault: str = ""  # how it differs
    rms: float = 0.0
    clipped_below: float = 0.0  # the shares of its values that lie beyond its range
    clipped_above: float = 0.0
    saturates: bool = False  # it has a fault only where this processor's integer sums saturate


def compare_levels(
    names: tuple[str, str],
    levels: np.ndarray,
    read: np.ndarray,
    grid: tuple[float, float, float],
    kernel: Kernel,
) -> Replayed:
    """`levels` are the runtime's, less their zero point, and `read` is ours in float. `grid` holds
    the step, and the two ends of the range."""
    step, low, high = grid
    if levels.shape != read.shape:
        return Replayed(*names, _other_shape(levels, read))
    if not read.size:
        return Replayed(*names)
    allowed = max(_ALLOWED_STEPS[kernel], (high - low) / step * _FINEST_SHARE_OF_RANGE)
    distances = np.abs(np.clip(read, low, high) / np.float32(step) - levels)
    share = float((distances > allowed).mean())  # a NaN of ours has no level to be compared with
    fault = ""
    if share > _STRAY_SHARE:
        fault = f"{share:.1%} of its values are up to {np.nanmax(distances):.0f} steps off"
    rms = step * float(np.sqrt(np.square(levels, dtype=float).mean()))
    below, above = float((read < low - step).mean()), float((read > high + step).mean())
    return Replayed(*names, fault, rms, below, above)


def compare_floats(
    names: tuple[str, str], computed: np.ndarray, read: np.ndarray, rounds_inside: bool
) -> Replayed:
    """A kernel that `rounds_inside`, in a way of its own, adds noise. But it changes no gain."""
    if computed.shape != read.shape:
        return Replayed(*names, _other_shape(computed, read))
    if (np.isfinite(read) > np.isfinite(computed)).any():
        return Replayed(*names, "it gives NaN or infinity")
    finite = np.isfinite(read)
    ours = read[finite].astype(float)
    error = computed[finite] - ours
    signal, lost = float(ours @ ours), float(error @ error)
    if lost <= signal * 10 ** (-_EXACT_DB / 10):
        return Replayed(*names)
    snr_db = 10 * np.log10(max(signal, 1e-300) / lost)
    if not rounds_inside or snr_db < _ROUNDED_DB:
        return Replayed(*names, f"the two agree to only {snr_db:.0f} dB")
    gain_error, noise = float(error @ ours) / signal, lost / signal
    # The largest values weigh most, and small inputs that round to 0 take their part away.
    chance = 5 * float(np.linalg.norm(error * ours)) / signal
    by_rounding = np.clip(chance, _ALONG_THE_SIGNAL * np.sqrt(noise), np.sqrt(noise))
    if abs(gain_error) > max(_LEAST_GAIN_ERROR, by_rounding) + 2 * noise:
        return Replayed(*names, f"its values are {1 + gain_error:.3f} times as large")
    return Replayed(*names)


def _other_shape(computed: np.ndarray, read: np.ndarray) -> str:
    return f"it has the shape {list(computed.shape)}, not {list(read.shape)}"


def as_output(found: Iterable[Replayed]) -> Arrays:
    return {REPLAYED: np.frombuffer(json.dumps(list(map(asdict, found))).encode(), np.uint8)}


def from_output(outputs: Arrays) -> list[Replayed]:
    return [Replayed(**entry) for entry in json.loads(outputs[REPLAYED].tobytes())]
