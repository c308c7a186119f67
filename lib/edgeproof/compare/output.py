"""One compared output of a graph, with the reference's values for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from edgeproof.compare.cases import Cases
from edgeproof.compare.groups import Group, joined
from edgeproof.compare.meaning import Meaning, masks
from edgeproof.errors import StepError
from edgeproof.graphs import Tensor

_CASES_LOOKED_AT = 64  # to learn what an output's answers are like


def dequantized(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    if not tensor.quantization or values.dtype.kind not in "iu":
        return values
    scale, zero_point = tensor.quantization
    return ((values.astype(np.float64) - zero_point) * scale).astype(np.float32)


@dataclass(frozen=True)
class Output:
    name: str
    tensor: Tensor
    meaning: Meaning
    reference: Cases
    _last_read: list[Any] = field(default_factory=lambda: [None, None], compare=False, repr=False)

    def expected(self, case: str) -> np.ndarray:
        if case != self._last_read[0]:  # each gate asks for it
            values = joined(case, lambda one: self.reference.output(one, self.name))
            values = dequantized(values, self.tensor).view()
            values.flags.writeable = False
            self._last_read[:] = case, values
        return np.asarray(self._last_read[1])

    def where(self, case: str) -> str:
        if isinstance(case, Group):
            return f"{case}, output {self.name}"
        return self.reference.where(case, self.name)

    def samples(self, case: str) -> Sequence[str]:
        return () if isinstance(case, Group) else self.reference.samples(case)

    def unpadded(self, case: str, shape: tuple[int, ...]) -> np.ndarray:
        """Where its values, which have that shape in this case, are no padding."""
        meaning, rank = self.meaning, max(len(shape), 1)
        has_the_axis = -rank <= (meaning.axis or 0) < rank
        has_the_columns = not (shape and all(shape)) or all(
            -shape[-1] <= column < shape[-1] for column in meaning.id_columns
        )
        if not (has_the_axis and has_the_columns):
            raise StepError(
                f"{self.name} is {list(shape)}, so it cannot be {meaning}. Fix its meaning."
            )
        return meaning.counted(shape, self.reference.inputs(case) if meaning.valid else {})

    def signal(self, case: str) -> tuple[np.ndarray, np.ndarray]:
        """The reference with 0 for padding and masks, and where it has neither."""
        expected = self.expected(case)
        counted = self.unpadded(case, expected.shape)
        if expected.dtype.kind != "f":
            return expected, counted
        if np.isnan(expected).any(where=counted):
            raise StepError(
                f"{self.reference.path}: the reference itself has NaN in {self.name!r} of case "
                f"{case!r}. Fix the model or its input, and record it again."
            )
        counted = np.asarray(counted & ~masks(np.where(counted, expected, 0)))
        return np.where(counted, expected, 0).astype(np.float64), counted

    @property
    def some_cases(self) -> list[str]:
        cases = self.reference.cases
        return cases[:: -(-len(cases) // _CASES_LOOKED_AT)]

    @cached_property
    def sample_shapes(self) -> set[tuple[int, ...]]:
        return {self.reference.output(case, self.name).shape[1:] for case in self.reference.cases}

    @property
    def class_names(self) -> Sequence[str]:
        return self.reference.about_labels.get("names") or []
