"""Which of a graph's fp32 matrices are no plain copy of one of the checkpoint's."""

import numpy as np

from edgeproof.graphs import Graph
from edgeproof.proof.checkpoint import Checkpoint, float_constants
from edgeproof.proof.weights import FEWEST_VALUES


def changed_matrices(graph: Graph, checkpoint: Checkpoint) -> list[str]:
    """A sum of the values' bits is the same in any order, and costs far less than a pairing."""
    originals = {_checksum(original.read()) for original in checkpoint.matrices}
    return [
        name
        for name, stored in float_constants(graph).items()
        if stored.dtype == "F32"
        and sum(size > 1 for size in stored.shape) > 1
        and np.prod(stored.shape) >= FEWEST_VALUES
        and _checksum(stored.read()) not in originals
    ]


def _checksum(values: np.ndarray) -> tuple[int, int]:
    return values.size, int(values.view(np.uint32).sum(dtype=np.uint64))
