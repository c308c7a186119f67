"""The precisions that a user can claim, and how each rounds. Nothing here needs NumPy."""

import math
from dataclasses import dataclass

_FLOATS = ("float64", "float32", "float16", "bfloat16")
_EIGHT_BITS = ("int8", "uint8", "float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz")
_FOUR_BITS = ("int4", "uint4", "float4e2m1", "float4bnb")
TWO_BITS = ("int2", "uint2")  # coarser than any precision that can be claimed
_BYTES = (*_FLOATS, "int16", "uint16", *_EIGHT_BITS)
HALF_MAX = 65504.0


@dataclass(frozen=True)
class Precision:
    weight_types: tuple[str, ...]  # a file that stores its weights in these is of this precision
    rounds: tuple[str, ...]  # the types whose rounding counts as noise under this claim
    mantissa_bits: int  # of the floats in which it computes
    largest: float = math.inf  # a converter must clamp a mask that lies beyond this

    @property
    def quantizes(self) -> bool:
        return "int8" in self.rounds


# From the finest to the coarsest.
PRECISIONS = {
    "fp32": Precision(("float32",), _FLOATS[:2], mantissa_bits=23),
    "tf32": Precision((), _FLOATS, mantissa_bits=10),
    "fp16": Precision(("float16",), _FLOATS, mantissa_bits=10, largest=HALF_MAX),
    "bf16": Precision(("bfloat16",), _FLOATS, mantissa_bits=7),
    "int8": Precision(_EIGHT_BITS, _BYTES, mantissa_bits=23, largest=HALF_MAX),
    "int4": Precision(_FOUR_BITS, (*_BYTES, *_FOUR_BITS), mantissa_bits=23, largest=HALF_MAX),
}


def is_coarser(precision: str, than: str) -> bool:
    order = list(PRECISIONS)
    return order.index(precision) > order.index(than)
