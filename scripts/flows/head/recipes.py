"""The two ways to an A16W8 head. Both use per-tensor scales, the only kind seen on the NPU."""

import math

import numpy as np

from flows.head.activations import Activations
from flows.head.checkpoint import FloatHead
from flows.head.gates import FLOAT_NODES
from flows.head.graph import HeadGraph

_INT8_MAX = 127
_SMALLEST_EIGENVALUE = 1e-6  # of the largest; a head with few columns is rank deficient


def plain(head: FloatHead, calibration: Activations) -> HeadGraph:
    """Each shard's weights as they are, with MinMax ranges from the calibration rows."""
    graph = HeadGraph(head.hidden, head.vocabulary)
    normed = head.normed(calibration)
    x = graph.uint16(graph.rms_norm(head.epsilon, head.gain), _extremes(normed))
    parts = []
    for shard in head.shards:
        largest = max(max(map(abs, _extremes(weights))) for _, weights in head.blocks(shard))
        step = np.float32(largest / _INT8_MAX or 1)
        rounded = np.concatenate([_int8(weights / step) for _, weights in head.blocks(shard)])
        bounds = _extremes(calibration.logits[:, shard.start : shard.stop])
        parts.append(graph.uint16(graph.shard(x, shard.start, rounded.T, float(step)), bounds))
    return graph.end_in(graph.add("Concat", *parts, axis=1))


def whitened(head: FloatHead) -> HeadGraph:
    """Factor the head so that rounding error is proportional to the signal, for every input.

    With n the normalized input, the head is `(n T) B * c + n m`: m is the mean column, T holds
    the columns' covariance, and B, the int8 part, is left with evenly spread columns that peak
    at 1. As |n| <= sqrt(hidden), every range is a bound, and no calibration is needed.
    """
    mean, mixing = _mean_and_mixing(head)
    unmixing = np.linalg.inv(mixing.astype(np.float64)).T.astype(np.float32)
    longest_input = math.sqrt(head.hidden)

    graph = HeadGraph(head.hidden, head.vocabulary)
    normed = graph.rms_norm(head.epsilon, None)
    mixed = graph.add("MatMul", normed, graph.constant(mixing), name=f"{FLOAT_NODES}_mix")
    reach = longest_input * float(np.linalg.norm(mixing, axis=0).max())
    x = graph.uint16(mixed, (-reach, reach))
    parts, scales = [], []
    for shard in head.shards:
        rounded, reach = [], 0.0
        for _, weights in head.blocks(shard):
            centered = weights * head.gain - mean
            white = centered @ unmixing
            peaks = np.abs(white).max(1)
            peaks[peaks == 0] = 1
            rounded.append(_int8(white * (_INT8_MAX / peaks[:, None])))
            scales.append(peaks)
            longest = float((np.linalg.norm(centered, axis=1) / peaks).max())
            reach = max(reach, longest_input * longest)
        whole = np.concatenate(rounded).T
        parts.append(
            graph.uint16(graph.shard(x, shard.start, whole, 1 / _INT8_MAX), (-reach, reach))
        )
    joined = graph.add("Concat", *parts, axis=1, name="joined")
    scaled = graph.add("Mul", joined, graph.constant(np.concatenate(scales)), name="scaled")
    offset = graph.add("MatMul", normed, graph.constant(mean[:, None]), name=f"{FLOAT_NODES}_mean")
    return graph.end_in(graph.add("Add", scaled, offset))


def _mean_and_mixing(head: FloatHead) -> tuple[np.ndarray, np.ndarray]:
    total = sum(weights.sum(0, dtype=np.float64) for _, weights in head.blocks())
    mean = (total / head.vocabulary * head.gain).astype(np.float32)
    covariance = np.zeros((head.hidden, head.hidden))
    for _, weights in head.blocks():
        centered = weights * head.gain - mean
        covariance += centered.T @ centered
    values, vectors = np.linalg.eigh(covariance / head.vocabulary)
    values = np.maximum(values, _SMALLEST_EIGENVALUE * values[-1] or 1)
    # A rotation spreads each column over all of its entries, which lowers its peak.
    rotation, _ = np.linalg.qr(np.random.RandomState(0).standard_normal(covariance.shape))
    return mean, (vectors * np.sqrt(values) @ vectors.T @ rotation).astype(np.float32)


def _int8(values: np.ndarray) -> np.ndarray:
    return np.rint(values, out=values).astype(np.int8)


def _extremes(values: np.ndarray) -> tuple[float, float]:
    return float(values.min()), float(values.max())
