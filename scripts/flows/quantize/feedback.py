"""Rounding with error feedback, in the manner of GPTQ.

The inputs of a layer move together, so the error of one rounded weight can be largely undone by
leaning the weights that are rounded after it.
"""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from edgeproof.running.runner import Runner
from edgeproof.runtimes.options import RunOptions
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.temporary import temporary_folder
from flows.onnx_tools.builder import GraphBuilder
from flows.onnx_tools.survey import save_untyped
from flows.quantize import layers

PEAKS = " peaks"
_WIDEST_INPUT = 4096  # its moments are a square of this side
_DAMPING = 0.1  # high, since a few sentences show only some of the directions that inputs take
_INPUTS_AT_ONCE = 64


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


def round_with_feedback(
    weight: np.ndarray, steps: np.ndarray, top: int, moments: np.ndarray
) -> np.ndarray:
    """`weight`, as [channel, input], in whole `steps` of at most `top`."""
    level = float(np.diag(moments).mean())
    if not 0 < level < np.inf:
        return np.rint(weight / steps)
    damped = moments.astype(np.float64) / level + _DAMPING * np.eye(len(moments))
    # With damped = U UT and U upper triangular, U[j, k] / U[k, k] of error j is made good at k.
    upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    shares = np.ascontiguousarray((upper / np.diag(upper)).T, np.float32)
    weight, steps = np.ascontiguousarray(weight.T), np.ascontiguousarray(steps.T)
    rounded, errors = np.empty_like(weight), np.empty_like(weight)
    for start in range(0, len(weight), _INPUTS_AT_ONCE):
        group = slice(start, start + _INPUTS_AT_ONCE)
        aims = weight[group] + shares[group, :start] @ errors[:start]
        for k, aim in enumerate(aims, start):
            aim = aim + shares[k, start:k] @ errors[start:k]
            reach = top * steps[k]
            rounded[k] = np.rint(aim.clip(-reach, reach) / steps[k])
            errors[k] = weight[k] - rounded[k] * steps[k]
    return rounded.T
