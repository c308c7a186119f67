"""One float output of a case or group: both sides, the sizes that measure them, and the noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from edgeproof.compare.comparison import place
from edgeproof.compare.limits import Limits
from edgeproof.compare.meaning import Meaning
from edgeproof.compare.noise import Noise
from edgeproof.compare.sizes import Scale, Sizes, as_rows, mean_of


@dataclass
class Values:
    """Both sides are in float64 and in the output's shape, with 0 where a value does not count."""

    expected: np.ndarray
    got: np.ndarray
    counted: np.ndarray
    sizes: Sizes
    scale: Scale
    meaning: Meaning
    limits: Limits
    where: str  # the case and the output, in words
    samples: Sequence[str]  # the user's own names for its rows
    noise: Noise | None = None

    def by_case(self, values: np.ndarray) -> np.ndarray:
        """With a row for each case."""
        return self.sizes.by_case(values)

    def place(self, index: Sequence[Any]) -> str:
        return place(index, self.expected.shape, self.samples)

    def row(self, row: Any, column: Any = ":") -> str:
        """The place of one of the vectors along the last axis."""
        shape = self.expected.shape
        return self.place([*np.unravel_index(row, shape[:-1]), column][: len(shape)])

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
    def row_error(self) -> np.ndarray:
        return mean_of(np.square(self.error).sum(1), as_rows(self.counted).sum(1))

    @property
    def reach_of_noise(self) -> np.ndarray | None:
        """How far rounding may move each value, where that was measured."""
        if not (self.noise and self.limits.max_excess):
            return None
        return self.limits.max_excess * np.sqrt(self.noise.of_values).reshape(self.counted.shape)
