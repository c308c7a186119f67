"""A reference .npz, through to its arrays."""

import io
import tempfile
from pathlib import Path

import numpy as np

from edgeproof.compare.reference import Reference
from edgeproof.storage.arrays import ArrayFile


def _seed(save) -> bytes:
    save(stream := io.BytesIO(), a_x=np.arange(3), a_y=np.ones((2, 2), "f4"))
    return stream.getvalue()


SEEDS = [_seed(np.savez), _seed(np.savez_compressed)]


def one_input(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "r.npz")).write_bytes(data)
        with ArrayFile(path) as arrays:
            reference = Reference(arrays, {"x": "x"}, {"y": "y"})
            for case in reference.cases:
                assert reference.inputs(case) and reference.outputs(case)
