"""Run a graph with every activation exposed, and keep a small sketch of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import read_graph
from edgeproof.graphs import Graph, Tensor
from edgeproof.graphs.precision import HALF_MAX
from edgeproof.running.runner import Runner, RunRefused
from edgeproof.storage.arrays import Arrays
from flows.toolchains.onnx.builder import GraphBuilder
from flows.toolchains.onnx.ranking.network import Network

_HALF_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
_MASK = -1e8  # below this a value stands for "masked", and any very low one does as well
# Inside a graph, where no reference says what a tensor means, values this low are taken as masks.
MASK_LEVEL = -9900.0
_SAMPLE_SIZE = 512


@dataclass
class Sketch:
    shape: tuple[int, ...]
    dtype: np.dtype
    sample: np.ndarray
    fits_fp16: bool = True
    overflowed: bool = False


def survey(
    network: Network,
    feeds: Sequence[Arrays],
    options: RunOptions,
    work: Path,
    log: Path,
    ranges: bool = False,
) -> dict[str, Sketch]:
    """Sketch the first sample. With `ranges`, or fp16 in the graph, check the range of all."""
    builder = GraphBuilder(network.model.clone())
    wanted = dict.fromkeys([*network.activations, *network.outputs])
    names = [name for name in wanted if name in network.maker and name not in network.opaque]
    saved = save_untyped(builder, work / "survey.onnx", [builder.values[name] for name in names])
    sketches: dict[str, Sketch] = {}
    # Packing the weights costs more than it saves in so few runs.
    options = replace(options, optimize=False, session_config={}, weights_in_place=True)
    with Runner(saved, options, log) as runner:

        def note(feed: Arrays) -> bool:
            for name, values in {**feed, **runner.run(feed).outputs}.items():
                if name not in sketches and values.dtype.kind in "biuf":
                    sketches[name] = Sketch(values.shape, values.dtype, _sample(values))
                if values.dtype == np.float16:
                    sketches[name].overflowed |= bool(np.isposinf(values).any())
                elif ranges and values.dtype.kind == "f":
                    sketches[name].fits_fp16 &= _fits_fp16(values)
            return ranges or has_fp16(sketches)

        for feed in feeds:
            typed = typed_feed(network, feed)
            try:
                goes_on = all(map(note, _samples(network, typed)))
            except RunRefused:  # the first axis was no batch after all
                goes_on = note(typed)
            if not goes_on:
                break
    return sketches


def save_untyped(builder: GraphBuilder, path: Path, outputs: Sequence[ir.Value]) -> Graph:
    """The runtime works out the outputs' types itself."""
    builder.save(path, outputs)
    return replace(read_graph(path), outputs={v.name: Tensor("unknown", None) for v in outputs})


def unmasked(expected: np.ndarray, got: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    kept = ~((expected <= MASK_LEVEL) & (got <= MASK_LEVEL))
    return expected[kept].astype(np.float64), got[kept].astype(np.float64)


def has_fp16(sketches: Mapping[str, Sketch]) -> bool:
    return any(sketch.dtype == np.float16 for sketch in sketches.values())


def typed_feed(network: Network, feed: Arrays) -> Arrays:
    typed = {}
    for value in network.inputs:
        dtype = value.dtype.numpy()
        given = feed[value.name]
        typed[value.name] = given.astype(dtype, copy=False) if dtype.kind in "biuf" else given
    return typed


def _samples(network: Network, feed: Arrays) -> list[Arrays]:
    """A batch one row at a time, as all activations of a whole batch can fill the memory."""
    fixed = any(value.shape and value.shape.is_static(0) for value in network.inputs)
    sizes = {len(values) if values.ndim > 1 else 0 for values in feed.values()}
    if len(sizes) != 1 or 0 in sizes or fixed:
        return [feed]
    return [{name: v[row : row + 1] for name, v in feed.items()} for row in range(sizes.pop())]


def _sample(values: np.ndarray) -> np.ndarray:
    # An irrational stride, so that the places do not line up with any axis.
    places = np.arange(min(values.size, _SAMPLE_SIZE)) * 0.6180339887 % 1 * values.size
    chosen = values.ravel() if values.size <= _SAMPLE_SIZE else values.flat[places.astype(int)]
    return chosen.astype(np.float64)


def _fits_fp16(values: np.ndarray) -> bool:
    peak = float(np.abs(values).max(initial=0, where=values > _MASK))
    return peak == 0 or _HALF_SMALLEST_NORMAL <= peak <= HALF_MAX
