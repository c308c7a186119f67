"""Whether a processor's integer sums can saturate."""

from typing import Any

import numpy as np

from edgeproof.graphs import Graph


def may_saturate(graph: Graph, cpu: dict[str, Any]) -> bool:
    """onnxruntime's AVX2 kernels add pairs of products in 16 bits, which 7-bit weights fit."""
    features = cpu["features"]
    at_risk = "AVX2" in features and "AVX512VNNI" not in features
    stored = (c for c in graph.constants if c.dtype == "int8" and len(c.shape) > 1)
    starts = (
        np.fromfile(graph.path.parent / c.file, "i1", min(len(c.span), 1 << 16), offset=c.span[0])
        for c in stored
        if c.span
    )
    return at_risk and graph.quantizes_activations and any(x.max(initial=0) > 64 for x in starts)
