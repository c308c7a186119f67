"""A graph's example as files that any language can read: JSON, and raw little-endian values."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from edgeproof.graphs import Graph
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.strict_json import encode
from flows.bundle.folder import EXAMPLE


def index_of(graph_file: str) -> str:
    return f"{EXAMPLE}/{PurePosixPath(graph_file).stem}.json"


def plain_files(
    graph_file: str, graph: Graph, feed: Arrays, example: Mapping[str, Any]
) -> dict[str, bytes]:
    """`example` is the report's, with the outputs that the validated run gave for that feed."""
    files: dict[str, bytes] = {}

    def stored(side: str, name: str, shape: Any, values: np.ndarray) -> dict[str, Any]:
        described = {"name": name, "shape": shape, "count": values.size}
        if values.dtype.kind == "U":
            return described | {"dtype": "string", "values": values.ravel()}
        file = index_of(graph_file).replace(".json", f".{side}.{len(files)}.bin")
        files[file] = values.astype(values.dtype.newbyteorder("<")).tobytes()
        return described | {"dtype": values.dtype.name, "file": file}

    index = {
        "graph": graph_file,
        "min_snr_db": example["min_snr_db"],
        "inputs": [stored("input", name, x.shape, x) for name, x in feed.items()],
        "outputs": [
            stored("output", name, recorded["shape"], _as_given(recorded["sample"], graph, name))
            for name, recorded in example["outputs"].items()
            if name in graph.outputs
        ],
    }
    return files | {index_of(graph_file): encode(index)}


def _as_given(sample: list[float | None], graph: Graph, name: str) -> np.ndarray:
    """JSON holds what is not finite as null. Many languages lack floats of 16 bits."""
    dtype = graph.outputs[name].dtype
    is_whole = "int" in dtype or dtype == "bool"
    return np.array(sample, np.float64).astype(dtype if is_whole else np.float32)
