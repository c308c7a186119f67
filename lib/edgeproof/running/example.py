"""A bundle's example: an input that is made up, so that it holds none of the user's data, and a
sample of the graph's outputs for it.

Of the user's values, only their order of magnitude is used: each end of a range is a power of two.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from edgeproof.compare.meaning import masks
from edgeproof.storage.arrays import Arrays

_SAMPLED_IN_ALL, FEWEST_SAMPLED = 4096, 256  # values: of all outputs, and of each
_CASES_SEEN, _VALUES_SEEN = 8, 65536
Ranges = dict[str, dict[str, Any]]  # of each input: shape, dtype, low, high and whether it is whole


def attempts(feeds: Iterable[Arrays]) -> Iterator[tuple[Arrays, dict[str, Any]]]:
    """Each made-up feed, and what the report says of it. Random whole numbers may be no valid
    sizes or indices, so constant ones come second."""
    seen = list(islice(feeds, _CASES_SEEN))
    for constant in (False, True):
        ranges = {name: _range_of(name, seen, constant) for name in seen[0]}
        yield made_up(ranges), {"inputs": ranges}


def _range_of(name: str, feeds: list[Arrays], constant: bool) -> dict[str, Any]:
    """In the shape of the first feed."""
    first = feeds[0][name]
    dtype = "str" if first.dtype.kind in "US" else first.dtype.name
    described = {"shape": first.shape, "dtype": dtype, "low": 0.0, "high": 0.0, "whole": True}
    if first.dtype.kind not in "biuf" or not first.size:
        return described
    arrays = [feed[name].ravel().astype(np.float64) for feed in feeds if feed[name].size]
    values = np.concatenate([x[:: x.size // _VALUES_SEEN + 1] for x in arrays])
    values = values[np.isfinite(values) & ~masks(values)]
    sizes = {size for x in feeds[0].values() for size in x.shape}
    if not values.size:
        return described
    if np.isin(values, (0, 1)).all():  # a mask, whose first place is a real one in most cases
        low = high = float(np.median([x[0] for x in arrays]) >= 0.5)
    elif (values != np.rint(values)).any():
        low, high = np.quantile(values, [0.02, 0.98])
        described["whole"] = False
    elif constant or (np.ptp(arrays[0]) == 0 and arrays[0][0] in sizes):
        low = high = arrays[0][0] if arrays[0][0] in sizes else 1.0
    else:
        low, high = values.min(), values.max()
    return _coarse(described | {"low": low, "high": high}, sizes)


def without_exact_values(ranges: Ranges) -> Ranges:
    """Those that this module makes stay as they are."""
    sizes = {size for described in ranges.values() for size in described["shape"]}
    return {name: _coarse(described, sizes) for name, described in ranges.items()}


def _coarse(described: dict[str, Any], sizes: Collection[int]) -> dict[str, Any]:
    low, high = float(described["low"]), float(described["high"])
    if not described["whole"]:
        low, high = _nearest_power_of_two(low), _nearest_power_of_two(high)
    elif low != high or high not in (0, 1, *sizes):  # the shapes tell those anyway
        low, high = -_ones_below(-low), _ones_below(high)
    return described | {"low": low + 0, "high": high}  # never -0


def _nearest_power_of_two(value: float) -> float:
    return float(np.copysign(2.0 ** np.rint(np.log2(abs(value))), value)) if value else 0.0


def _ones_below(value: float) -> float:
    """The largest of 0, 1, 3, 7, 15 and so on that is no larger: an index stays a valid one."""
    return float(2 ** (int(min(max(value, 0), 2.0**52) + 1).bit_length() - 1) - 1)


def made_up(ranges: Mapping[str, Any]) -> Arrays:
    random, feed = np.random.RandomState(0), {}  # its stream is the same in every NumPy
    for name, wanted in ranges.items():
        values = random.uniform(wanted["low"], wanted["high"], wanted["shape"])
        if wanted["dtype"] == "str":
            feed[name] = np.full(wanted["shape"], "example")
        else:
            feed[name] = np.asarray(np.rint(values) if wanted["whole"] else values, wanted["dtype"])
    return feed


def describe_example(
    outputs: Arrays, min_snr_db: float, session_config: Mapping[str, str]
) -> dict[str, Any]:
    numbers = {name: values for name, values in outputs.items() if values.dtype.kind in "biuf"}
    most = max(_SAMPLED_IN_ALL // max(len(numbers), 1), FEWEST_SAMPLED)
    described = {
        name: {"shape": v.shape, "sample": sample_of(v, most), "nonfinite": broken_values(v)}
        for name, v in numbers.items()
    }
    return {"session_config": session_config, "min_snr_db": min_snr_db, "outputs": described}


def sample_of(values: np.ndarray, most: int) -> np.ndarray:
    count = min(values.size, most)
    return values.ravel()[np.arange(count) * values.size // max(count, 1)].astype(np.float64)


def broken_values(values: np.ndarray) -> int:
    return int((np.isnan(values) | np.isposinf(values)).sum())
