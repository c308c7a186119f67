"""A bundle's example: an input that is made up, so that it holds none of the user's data, and a
sample of the graph's outputs for it."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from edgeproof.storage.arrays import Arrays

SAMPLE = 256
_CASES_SEEN = 8
Ranges = dict[str, dict[str, Any]]  # of each input: shape, dtype, low, high and whether it is whole


def ranges_of(feeds: list[Arrays], constant: bool = False) -> Ranges:
    """In the shapes of the first feed. With `constant`, each whole input holds one value."""
    ranges = {}
    for name, first in feeds[0].items():
        low, high, whole = 0.0, 0.0, True
        if first.dtype.kind in "biuf" and first.size:
            seen = [first] if constant else [feed[name] for feed in feeds]
            values = np.concatenate([x.ravel()[:: x.size // 65536 + 1] for x in seen])
            low, high, whole = _range(values.astype(np.float64), constant)
        dtype = "str" if first.dtype.kind in "US" else first.dtype.name
        ranges[name] = {"shape": first.shape, "dtype": dtype, "low": low, "high": high}
        ranges[name]["whole"] = whole
    return ranges


def _range(values: np.ndarray, constant: bool) -> tuple[float, float, bool]:
    values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    levels = np.unique(values)
    if len(levels) == 2 and levels[1] - levels[0] != 1:  # an additive mask
        return levels[1], levels[1], False
    if (levels != np.rint(levels)).any():
        low, high = np.quantile(values, [0.02, 0.98])
        return float(f"{low:.1e}"), float(f"{high:.1e}"), False
    if len(levels) <= 2 or constant:  # a mask, or a size: the first place is a real one
        return values[0], values[0], True
    return levels[0], levels[-1], True


def made_up(ranges: Mapping[str, Any]) -> Arrays:
    random, feed = np.random.RandomState(0), {}  # its stream is the same in every NumPy
    for name, wanted in ranges.items():
        values = random.uniform(wanted["low"], wanted["high"], wanted["shape"])
        if wanted["dtype"] == "str":
            feed[name] = np.full(wanted["shape"], "example")
        else:
            feed[name] = np.asarray(np.rint(values) if wanted["whole"] else values, wanted["dtype"])
    return feed


def attempts(feeds: Iterable[Arrays]) -> Iterator[tuple[Arrays, dict[str, Any]]]:
    """Each made-up feed, and what the report says of it. Random whole numbers may be no valid
    sizes or indices, so constant ones come second."""
    seen = list(islice(feeds, _CASES_SEEN))
    for constant in (False, True):
        yield made_up(ranges := ranges_of(seen, constant)), {"inputs": ranges}


def describe_example(
    outputs: Arrays, min_snr_db: float, session_config: Mapping[str, str]
) -> dict[str, Any]:
    numbers = {name: values for name, values in outputs.items() if values.dtype.kind in "biuf"}
    described = {
        name: {"shape": v.shape, "sample": sample_of(v), "nonfinite": broken_values(v)}
        for name, v in numbers.items()
    }
    return {"session_config": session_config, "min_snr_db": min_snr_db, "outputs": described}


def sample_of(values: np.ndarray) -> np.ndarray:
    count = min(values.size, SAMPLE)
    return values.ravel()[np.arange(count) * values.size // max(count, 1)].astype(np.float64)


def broken_values(values: np.ndarray) -> int:
    return int((np.isnan(values) | np.isposinf(values)).sum())
