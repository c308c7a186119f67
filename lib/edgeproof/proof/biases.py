"""Biases that are not their originals' rounding, and still are theirs: rescaled with their
channels, folded in 16 bits, or corrected for the mean error of their layer's rounding."""

import math
from dataclasses import dataclass, replace

import numpy as np

from edgeproof.graphs.quantized import Quantizer, Rounded
from edgeproof.proof.folds import cosine, not_rounded

# Times the layer's rounding error. Corrections of real models reach 1.4 times, and a lost bias is
# 25 times or more in most layers.
MOST_CORRECTION = 2.5
USUAL_INPUT_STEPS = 20  # the RMS of an input that the replay did not see
_STANDARD_ERRORS, _STEPS_OF_A_FOLD = 5, 4
_PARALLEL, _FEWEST_TO_TELL = 0.9, 8


@dataclass(frozen=True)
class Correction:
    """How far a bias was moved, and what its layer's rounding error follows from."""

    name: str
    moved: float  # the RMS
    weight_error: float  # the length of a row of the weight's rounding error, and of the weight
    weight_size: float
    input: str  # the quantized tensor that the layer reads
    input_step: float

    def times_the_rounding(self, input_rms: float) -> float:
        of_inputs = self.weight_size * self.input_step / math.sqrt(12)
        return self.moved / max(math.hypot(self.weight_error * input_rms, of_inputs), 1e-30)


@dataclass(frozen=True)
class Bias:
    """The original, as its layer's fold leaves it."""

    name: str
    values: np.ndarray
    doubt: np.ndarray | float  # the relative standard error of fitted factors
    weight_error: float
    weight_size: float
    quantizer: Quantizer | None  # before its layer

    def rounds_to(self, stored: Rounded, is_folded_in_16_bits: bool) -> bool:
        allowed = np.abs(self.values) * (_STANDARD_ERRORS * self.doubt)
        if is_folded_in_16_bits:  # its terms were rounded, and may be larger than their sum
            allowed = allowed + _STEPS_OF_A_FOLD * stored.slack * np.abs(self.values).max()
        return not not_rounded(replace(stored, steps=stored.steps + 2 * allowed), self.values).any()

    def correction_to(self, stored: np.ndarray) -> Correction | None:
        """None unless some inputs could make that a correction. A lost or scaled bias is none."""
        move, quantizer = stored - self.values, self.quantizer
        is_parallel = len(move) >= _FEWEST_TO_TELL and abs(cosine(move, self.values)) > _PARALLEL
        if not quantizer or is_parallel or not stored.any():
            return None
        moved = float(np.sqrt(np.square(move, dtype=float).mean()))
        found = Correction(
            self.name, moved, self.weight_error, self.weight_size, quantizer.tensor, quantizer.step
        )
        largest_input = max(-quantizer.low, quantizer.high)
        return found if found.times_the_rounding(largest_input) <= MOST_CORRECTION else None
