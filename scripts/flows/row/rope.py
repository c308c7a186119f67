"""Rope tables in NumPy. Each step rounds to float32 as PyTorch's does: at position 1000,
exact angles would differ from the reference's by more than the fp32 gate allows."""

import math
from typing import Any

import numpy as np

from edgeproof.errors import StepError
from flows.sources.families import Config

Rope = dict[str, Any]


def rope_parameters(config: Config) -> dict[str, Rope]:
    """By the suffix of the graph's inputs: "" for cos and sin, "_local" for a second table."""
    values, family = config.values, config.family
    given = values.get("rope_parameters") or values.get("rope_scaling") or {}
    main = {"rope_theta": values.get("rope_theta", family.rope_theta)}
    tables = {"": {**main, **given.get("full_attention", given)}}
    if family.local_rope_theta:
        local = {"rope_theta": values.get("rope_local_base_freq", family.local_rope_theta)}
        tables["_local"] = {**local, **given.get("sliding_attention", {})}
    for rope in tables.values():
        kind = rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
        if kind not in _SCALINGS:
            raise StepError(
                f"{config.path}: the rope type {kind!r} has no fixed table that edgeproof can "
                f"build. Give a model with one of: {', '.join(_SCALINGS)}."
            )
        rope.setdefault("original_max_position_embeddings", values.get("max_position_embeddings"))
        if kind == "yarn" and rope.get("factor") is None:
            longest = values["max_position_embeddings"]
            rope["factor"] = longest / rope["original_max_position_embeddings"]
    return tables


def rope_tables(rope: Rope, length: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    periods = (float(rope["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
    frequencies, gain = _SCALINGS[rope["rope_type"]](1 / periods, rope)
    angles = np.arange(length, dtype=np.float32)[:, None] * frequencies.astype(np.float32)
    angles = np.hstack([angles, angles]).astype(np.float64)
    return (gain * np.cos(angles)).astype(np.float32), (gain * np.sin(angles)).astype(np.float32)


def _blend(frequencies: np.ndarray, factor: float, kept: np.ndarray) -> np.ndarray:
    """Fast rotations are kept, slow ones are stretched by `factor`, and those between are mixed."""
    kept = np.clip(kept, 0, 1)
    return frequencies * kept + frequencies / factor * (1 - kept)


def _llama3(frequencies: np.ndarray, rope: Rope) -> tuple[np.ndarray, float]:
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return _blend(frequencies, rope["factor"], (turns - low) / (high - low)), 1.0


def _yarn(frequencies: np.ndarray, rope: Rope) -> tuple[np.ndarray, float]:
    count, factor = len(frequencies), rope["factor"]
    context = rope["original_max_position_embeddings"] / (2 * math.pi)
    first, last = (
        count * math.log(context / turns, rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    kept = 1 - (np.arange(count, dtype=np.float32) - first) / ((last - first) or 0.001)
    scales = rope.get("mscale") or 0, rope.get("mscale_all_dim") or 0
    own, of_all = (
        1 + 0.1 * s * math.log(max(factor, 1)) for s in (scales if all(scales) else (1, 0))
    )
    gain = rope.get("attention_factor") or own / of_all
    return _blend(frequencies, factor, kept), gain


_SCALINGS = {
    "default": lambda frequencies, rope: (frequencies, 1.0),
    "linear": lambda frequencies, rope: (frequencies / rope["factor"], 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
