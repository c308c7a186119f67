"""Which of a graph's fp32 matrices are no plain copy of one of the checkpoint's."""

import numpy as np

from edgeproof.graphs import Graph
from edgeproof.proof.checkpoint import Checkpoint, float_constants
from edgeproof.proof.weights import FEWEST_VALUES


def changed_matrices(graph: Graph, checkpoint: Checkpoint) -> list[str]:
    """Sums of the values' bits cost far less than a pairing."""
    originals = {_checksum(original.read()) for original in checkpoint.matrices}
    return [
        name
        for name, stored in float_constants(graph).items()
        if stored.dtype == "F32"
        and sum(size > 1 for size in stored.shape) > 1
        and np.prod(stored.shape) >= FEWEST_VALUES
        and _checksum(stored.read()) not in originals
    ]


def _checksum(values: np.ndarray) -> tuple[int, frozenset[bytes]]:
    """That of a matrix tells the order of its rows and of its columns, but not which are which."""
    bits = np.squeeze(values).view(np.uint32)
    axes = (0, 1) if bits.ndim == 2 else (None,)
    return bits.size, frozenset(bits.sum(axis, dtype=np.uint32).tobytes() for axis in axes)
