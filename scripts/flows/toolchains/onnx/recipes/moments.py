"""What the inputs of each matrix product are like, for smoothing and for error feedback."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from edgeproof.backends.options import RunOptions
from edgeproof.running.runner import Runner
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.temporary import temporary_folder
from flows.toolchains.onnx.builder import GraphBuilder
from flows.toolchains.onnx.ranking.survey import save_untyped
from flows.toolchains.onnx.recipes import layers

PEAKS = " peaks"
_WIDEST_INPUT = 4096  # its moments are a square of this side


def input_moments(
    source: Path, feeds: Iterable[Arrays], options: RunOptions, work: Path, log: Path
) -> Arrays:
    """The mean of x xT over the feeds, for each tensor x that a weight matrix multiplies. Under its
    name with `PEAKS`, the largest size of each channel."""
    builder = GraphBuilder(layers.load(source))
    names = {layer.input for layer in layers.find_layers(builder.model) if layer.input}
    moments: Arrays = {}
    counts: Counter[str] = Counter()
    with temporary_folder(work) as folder:
        outputs = [builder.values[name] for name in sorted(names)]
        tapped = save_untyped(builder, folder / "tapped.onnx", outputs)
        del builder, outputs
        with Runner(tapped, options, log) as runner:
            for feed in feeds:
                for name, values in runner.run(feed).outputs.items():
                    if name in names and values.shape[-1] <= _WIDEST_INPUT:
                        rows = values.reshape(-1, values.shape[-1])
                        moments[name] = moments.get(name, 0) + rows.T @ rows
                        counts[name] += len(rows)
                        peaks = np.abs(rows).max(0, initial=0)
                        moments[name + PEAKS] = np.maximum(moments.get(name + PEAKS, 0), peaks)
    return {name: values / (counts[name] or 1) for name, values in moments.items()}
