"""What a head's integer matrices were before their rounding, for its proof.

A whitened head's are in no checkpoint, so they are derived from it with the graph's own floats. A
wrong derivation is safe: the restored graph must still give PyTorch's logits.
"""

from functools import partial
from pathlib import Path

import numpy as np

from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.proof.checkpoint import float_constants
from edgeproof.storage import safetensors
from edgeproof.storage.files import sha256_file
from edgeproof.storage.keys import code_key, content_key
from edgeproof.storage.sealed import kept_folder
from flows.head.checkpoint import FloatHead
from flows.sources import checkpoints

_FILE = "originals.safetensors"


def originals_of(root: Path, graph: Graph, model: str) -> Path:
    """A file under cache/, with one matrix for each shard."""
    shards = [c.shape[1] for c in graph.constants if c.dtype == "int8" and len(c.shape) == 2]
    if not shards:
        raise StepError(f"{graph.path} has no int8 matrix to be proven. Leave --model out.")
    head = FloatHead(checkpoints.resolve(model, root).folder, max(shards))
    key = content_key(files=list(map(sha256_file, [*graph.files, *head.files])), code=code_key())
    return kept_folder(root / "cache" / "proofs" / key[:20], partial(_write, graph, head)) / _FILE


def _write(graph: Graph, head: FloatHead, folder: Path) -> None:
    shards = {f"columns_from_{shard.start}.weight": shard for shard in head.shards}
    floats = {stored.shape: stored for stored in float_constants(graph).values()}
    of_whitening = [(head.hidden, head.hidden), (head.hidden, 1), (head.vocabulary,)]
    is_whitened = all(shape in floats for shape in of_whitening)
    if is_whitened:
        mixing, mean, peaks = (floats[shape].read().astype(float) for shape in of_whitening)
        unmixing = np.linalg.inv(mixing).T

    def as_in_the_graph(columns: range, weights: np.ndarray) -> np.ndarray:
        if not is_whitened:
            return weights
        white = (weights * head.gain - mean.T) @ unmixing
        return np.asarray(white / peaks[columns.start : columns.stop, None], np.float32)

    def values(name: str) -> np.ndarray:
        return np.concatenate([as_in_the_graph(*block) for block in head.blocks(shards[name])])

    shapes = {name: (len(shard), head.hidden) for name, shard in shards.items()}
    safetensors.write(folder / _FILE, shapes, values, {})
