"""The final norm and the output projection of a checkpoint, read a block at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from edgeproof.errors import StepError
from flows.head.activations import Activations, head_row
from flows.head.gates import Row
from flows.sources.families import FINAL_NORM_WEIGHTS, Config
from flows.sources.weights import Weights

SHARD_COLUMNS = 32768  # the NPU leaves a wider MatMul to the CPU, with no error
_BLOCK_COLUMNS = 4096


class FloatHead:
    """logits = RMSNorm(x) * gain @ W. A block of W's columns comes as rows, as it is stored."""

    def __init__(self, folder: Path, shard_columns: int = SHARD_COLUMNS) -> None:
        weights, config = Weights(folder), Config.read(folder)
        norm, matrix = weights.find(*FINAL_NORM_WEIGHTS), config.head_in(weights)
        if not norm or not matrix:
            lacking = "lm_head.weight or a tied embedding" if norm else "model.norm.weight"
            raise StepError(
                f"{folder} has no {lacking}. Give a language model that ends in an RMSNorm and "
                "a projection."
            )
        shape = weights.shape(matrix)
        if len(shape) != 2 or not all(shape) or weights.shape(norm) != shape[1:]:
            raise StepError(f"{folder}: {norm} does not fit {matrix}. Give a whole checkpoint.")
        self._weights, self._matrix = weights, matrix
        self.vocabulary, self.hidden = shape
        self.shards = _cut(range(self.vocabulary), shard_columns)
        self.files = sorted({config.path, weights.file(norm), weights.file(matrix)})
        self.epsilon = config.norm_epsilon()
        self.gain = weights.read(norm) + np.float32(config.family.norm_gain_offset)

    def blocks(self, columns: range | None = None) -> Iterator[tuple[range, np.ndarray]]:
        for block in _cut(columns or range(self.vocabulary), _BLOCK_COLUMNS):
            yield block, self._weights.read(self._matrix, slice(block.start, block.stop))

    def normed(self, activations: Activations) -> np.ndarray:
        sizes = [activations.x.shape[-1], activations.logits.shape[-1]]
        if sizes != [self.hidden, self.vocabulary]:
            raise StepError(
                f"{activations.path} is of a head of {sizes}, but the model's is "
                f"{[self.hidden, self.vocabulary]}. Capture activations from this model."
            )
        x = activations.x[:, 0, 0]
        return x / np.sqrt(np.square(x).mean(1, keepdims=True) + self.epsilon) * self.gain

    def measure(self, activations: Activations) -> list[Row]:
        """How well these weights give the recorded logits, before any quantization."""
        normed, logits = self.normed(activations), np.empty_like(activations.logits)
        for block, weights in self.blocks():
            logits[:, block.start : block.stop] = normed @ weights.T
        compared = (
            activations.judge.compare(str(n), {"logits": x[None]}) for n, x in enumerate(logits)
        )
        return [head_row(comparison.outputs["logits"]) for comparison in compared]


def _cut(columns: range, size: int) -> list[range]:
    return [columns[start : start + size] for start in range(0, len(columns), size)]
