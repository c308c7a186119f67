"""What a tensor held on the calibration cases, and the range that rounds it best."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_SAMPLED_VALUES = 4096  # of each case
_STEPS = 255
_SHARES = np.geomspace(1, 1 / 32, 36)  # of an extreme, at which a range may end


class Range(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class Seen:
    """Each array has the tensor's last axis, its channels, as its columns."""

    samples: np.ndarray  # some places of each case
    lows: np.ndarray  # a row for each case
    highs: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, random: np.random.Generator) -> "Seen":
        rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
        count = -(-_SAMPLED_VALUES // rows.shape[1])
        sampled = rows if len(rows) <= count else rows[random.integers(len(rows), size=count)]
        return cls(sampled, rows.min(0, keepdims=True), rows.max(0, keepdims=True))

    @classmethod
    def joined(cls, cases: list["Seen"]) -> "Seen":
        parts = zip(*((seen.samples, seen.lows, seen.highs) for seen in cases), strict=True)
        return cls(*map(np.concatenate, parts))

    def of_channels(self, channels: np.ndarray) -> "Seen":
        return Seen(self.samples[:, channels], self.lows[:, channels], self.highs[:, channels])

    def no_lower_than(self, floor: float) -> "Seen":
        return Seen(*(np.maximum(x, floor) for x in (self.samples, self.lows, self.highs)))

    @property
    def extremes(self) -> Range:
        return Range(min(float(self.lows.min()), 0), max(float(self.highs.max()), 0))

    def least_error_range(self) -> Range:
        """In 8 bits. A narrower one has finer steps, and loses what it clips."""
        values, (lowest, highest) = self.samples.ravel(), self.extremes
        rounded = np.count_nonzero(values)  # zero is always on the grid
        lows, highs = lowest * _SHARES, highest * _SHARES
        below, above = _clipping_errors(-values, -lows), _clipping_errors(values, highs)
        steps = (highs[None] - lows[:, None]) / _STEPS
        errors = rounded * steps**2 / 12 + below[:, None] + above[None]
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        return Range(float(lows[low]), float(highs[high]))


def _clipping_errors(values: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """For each end, from the highest down: the sum of the squares of what lies above it."""
    beyond = values[values > ends[-1]].astype(np.float64)
    return np.array([np.square(beyond[beyond > end] - end).sum() for end in ends])
