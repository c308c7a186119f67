"""The constant that a model's code held, before a converter rounded it."""

import math
from collections.abc import Iterator

import numpy as np

from edgeproof.graphs.quantized import Rounded

_OF_ACTIVATIONS = (math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715, 1.702, 1 / 6)
_BITS_OF_AN_EXACT_ONE = 4


def is_exact(stored: Rounded) -> bool:
    """Whether each value is so short, as 0, 1 or 6 are, that no rounding made it."""
    mantissas = np.frexp(stored.values[stored.steps > 0])[0]
    return not (np.ldexp(mantissas, _BITS_OF_AN_EXACT_ONE) % 1).any()


def likeliest_number(value: float, step: float) -> float:
    """The first usual constant that rounds to it; or else itself."""
    size = abs(value)
    near = (usual for usual in _usual_numbers(size) if abs(usual - size) <= 0.501 * step)
    return math.copysign(next(near, size), value)


def _usual_numbers(size: float) -> Iterator[float]:
    yield float(f"{size:.1g}")
    yield from _OF_ACTIVATIONS
    if size:
        for power in (1, -1, 2, -2):  # a size of the model, its root, or one over either
            if 1 < (whole := round(size**power)) < 1 << 14:
                yield whole ** (1 / power)
    yield float(f"{size:.3g}")
