"""Turn a reference's inputs into what a graph takes, and into inputs that are wrong on purpose."""

from collections.abc import Iterator

import numpy as np

from edgeproof.compare.cases import Cases
from edgeproof.errors import StepError
from edgeproof.graphs import Graph, Tensor
from edgeproof.graphs.sizes import fits
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.keys import type_name


def feed_for(graph: Graph, reference: Cases, case: str) -> Arrays:
    feed = dict(reference.inputs(case))
    for name, values in feed.items():
        tensor = graph.inputs[name]
        if values.shape == tensor.shape and type_name(values.dtype) == tensor.dtype:
            continue
        where = f"{reference.path}: case {case!r}, input {name!r}"
        if not fits(values.shape, tensor):
            raise StepError(
                f"{where} has the shape {list(values.shape)}, but {graph.path} takes "
                f"{list(tensor.shape or ())}. Record that shape, or export with dynamic axes."
            )
        feed[name] = converted(values, tensor, where)
    return feed


def converted(values: np.ndarray, tensor: Tensor, where: str) -> np.ndarray:
    """Floats are rounded to the graph's type, as in deployment. Nothing else may change a value."""
    if tensor.dtype == "str" and values.dtype.kind == "U":
        return values
    if tensor.dtype == "bfloat16" and values.dtype.kind == "f":
        return values.astype(np.float32)
    known = tensor.dtype in np.sctypeDict and tensor.dtype != "str"
    if known and values.dtype.kind in "biuf":
        dtype = np.dtype(tensor.dtype)
        if tensor.quantization and values.dtype.kind == "f" and dtype.kind in "iu":
            steps = np.round(values / tensor.quantization[0]) + tensor.quantization[1]
            return np.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
        with np.errstate(all="ignore"):
            typed = values.astype(dtype, copy=False)
        if values.dtype.kind == dtype.kind == "f" or np.array_equal(typed, values):
            return typed
    raise StepError(
        f"{where} is {values.dtype}, which does not fit the graph's {tensor.dtype}. "
        "Record it in that type."
    )


def wrong_feeds(feed: Arrays) -> Iterator[tuple[str, Arrays]]:
    """Named corruptions of a feed. The first ones keep integers within the values in use."""
    for name, corrupt in (("mirrored", _mirrored), ("noise", _noise), ("shifted", _shifted)):
        with np.errstate(all="ignore"):
            wrong = {
                key: np.asarray(corrupt(v) if v.size else v, v.dtype) for key, v in feed.items()
            }
        if any(not np.array_equal(wrong[key], values) for key, values in feed.items()):
            yield name, wrong


def _mirrored(values: np.ndarray) -> np.ndarray:
    mirrored = values.ravel()[::-1].reshape(values.shape)
    return np.array(-mirrored if values.dtype.kind == "f" else mirrored)


def _noise(values: np.ndarray) -> np.ndarray:
    random = np.random.default_rng(0)
    if values.dtype.kind == "f":
        size = np.abs(values).mean(where=np.isfinite(values), dtype=np.float64)
        return random.standard_normal(values.shape) * 4 * (np.nan_to_num(size) or 1)
    if values.dtype.kind == "U":
        return np.full_like(values, "?")
    return ~values if values.dtype.kind == "b" else values // 2


def _shifted(values: np.ndarray) -> np.ndarray:
    return values + 1 if values.dtype.kind in "iuf" else values
