"""What an output stands for, and which of its values count."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from edgeproof.errors import StepError
from edgeproof.storage.arrays import Arrays

LABEL_KINDS = ("logits", "probabilities")
MOST_QUANTITIES = 32  # a longer vector is taken to hold one quantity, such as a spectrum
CHOOSES_AN_INDEX = ("ArgMax", "ArgMin", "TopK")
EXP_UNDERFLOWS = -104.0  # in float32; that is what an additive mask is for
_STANDS_APART = 100


@dataclass(frozen=True)
class Meaning:
    kind: str = "values"
    axis: int | None = -1  # of the classes; None if each value is a yes or no of its own
    valid: str | None = None  # the input that is 1 where a position counts; `~name` for 0
    id_columns: tuple[int, ...] = ()  # of the last axis
    blank: int | None = None  # of CTC, whose labels spell a transcript
    boxes: str | None = None  # of detections: the output with each query's centre, width and height
    # Other readings that nothing rules out. Their gates must hold too.
    rivals: tuple["Meaning", ...] = field(default=(), compare=False)

    @property
    def may_be_values(self) -> bool:
        """Whether it is only guessed to hold logits."""
        return Meaning("values") in self.rivals

    def counted(self, shape: tuple[int, ...], inputs: Arrays) -> np.ndarray:
        """Which values of an output are no padding."""
        if self.valid is None:
            return np.ones(shape, bool)
        name = self.valid.removeprefix("~")
        if name not in inputs or inputs[name].shape != shape[: inputs[name].ndim]:
            found = ", ".join(f"{key} {list(values.shape)}" for key, values in inputs.items())
            raise StepError(
                f"valid={self.valid} names no input with the first axes of the output "
                f"{list(shape)} (found: {found}). Fix the output's meaning."
            )
        real = inputs[name].astype(bool) ^ (name != self.valid)
        return np.broadcast_to(real.reshape(real.shape + (1,) * (len(shape) - real.ndim)), shape)

    def __str__(self) -> str:
        changed = [f for f in fields(self)[1:-1] if getattr(self, f.name) != f.default]
        settings = (f"{f.name}={_shown(getattr(self, f.name))}" for f in changed)
        return ",".join([self.kind, *settings])


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return "+".join(map(str, value))
    return "none" if value is None else str(value)


def masks(values: np.ndarray) -> np.ndarray:
    """Where a reference rules values out: infinities, and groups of like values that are so low
    that their `exp` is 0, and a hundred times the size of all others."""
    found = np.isinf(values)
    if not np.any(values < EXP_UNDERFLOWS):
        return np.asarray(found)
    rest = values[np.isfinite(values)]
    for _ in range(4):  # masks may have been added to each other
        if not (level := 0.99 * float(rest.min(initial=0))) < EXP_UNDERFLOWS:
            break
        rest = rest[rest > level]
        if rest.size and _STANDS_APART * float(np.abs(rest).max()) <= -level:
            found = found | (values <= level)
    return np.asarray(found)
