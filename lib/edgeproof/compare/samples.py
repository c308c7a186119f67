"""Tell the samples of a reference apart, whatever their names, batches and padding."""

from collections.abc import Collection

import numpy as np

from edgeproof.compare.cases import Cases
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.keys import content_key

CountedRows = dict[str, list[int]]  # for each case, the rows of its batch that count in a score


def batch_size(feed: Arrays) -> int:
    """The batch is the first axis of the largest input."""
    largest = max(feed.values(), key=lambda values: values.size, default=None)
    return len(largest) if largest is not None and largest.ndim else 0


def rows_of(feed: Arrays) -> list[Arrays]:
    """An input that lacks the batch's axis is no part of a sample."""
    size = batch_size(feed)
    batched = {name: x for name, x in feed.items() if x.shape[:1] == (size,)}
    return [{name: x[row, ...] for name, x in batched.items()} for row in range(size)]


def key_of(sample: Arrays) -> str:
    values = {name: _in_a_standard_type(x) for name, x in _unpadded(sample).items()}
    return content_key(sample=values)[:16]


def keys_in(reference: Cases, case: str) -> list[str]:
    """One for each sample. Where no output has a row for each, the whole case is one sample."""
    feed = reference.inputs(case)
    rows = rows_of(feed)
    output_lengths = (reference.output(case, name).shape[:1] for name in reference.output_names)
    if (len(rows),) not in output_lengths:
        return [key_of(feed)]
    named = len(reference.samples(case))  # any further rows only fill the batch up
    return [key_of(row) for row in rows[: named or None]]


def all_keys(reference: Cases) -> frozenset[str]:
    return frozenset(key for case in reference.cases for key in keys_in(reference, case))


def distinct_rows(reference: Cases, left_out: Collection[str] = ()) -> CountedRows:
    """Each sample counts where it first occurs, unless its key is among those `left_out`."""
    seen = set(left_out)
    counted: CountedRows = {}
    for case in reference.cases:
        counted[case] = []
        for row, key in enumerate(keys_in(reference, case)):
            if key not in seen:
                seen.add(key)
                counted[case].append(row)
    return counted


def _in_a_standard_type(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        return values.astype(np.float32)
    if values.dtype.kind in "biu":
        return values.astype(np.int64)
    return np.array(values.tolist())  # texts, at the width of the longest


def _unpadded(sample: Arrays) -> Arrays:
    for name, mask in sample.items():
        if "mask" not in name.lower() or mask.ndim != 1 or not np.isin(mask, (0, 1)).all():
            continue
        # A mask marks the tokens, unless it is named for the padding.
        kept = mask == (0 if "pad" in name.lower() else 1)
        if kept.any():
            return {key: x[kept] if x.shape[:1] == mask.shape else x for key, x in sample.items()}
    return {name: _without_trailing_zeros(values) for name, values in sample.items()}


def _without_trailing_zeros(values: np.ndarray) -> np.ndarray:
    are_token_ids = values.ndim == 1 and values.dtype.kind == "i"
    return np.trim_zeros(values, "b") if are_token_ids else values
