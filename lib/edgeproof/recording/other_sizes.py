"""Inputs of sizes that the user's samples lack, made from those samples."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from edgeproof.errors import require
from edgeproof.graphs.sizes import Bounds, is_within

Feed = dict[Any, Any]  # of torch tensors, by name or by position
Tied = list[tuple[Any, int]]  # the axes that change together, each with its input
FreeSizes = Callable[[Feed], Mapping[str, int] | None]  # a graph's, or None if it does not fit

_TIMES_LARGER = 4
_MOST_VALUES, _LONGEST_TEXT = 1 << 22, 2048  # so that memory stays bounded
_GRAIN = 0.02  # of a float's spread: repeated values would tie in a top-k


class OtherSizes:
    """With no graph, every axis is tried, and the model refuses those that it fixes."""

    def __init__(
        self,
        samples: Sequence[Feed],
        free_sizes: FreeSizes | None = None,
        bounds: Bounds | None = None,
    ) -> None:
        self._torch, self._free_sizes, self._bounds = (
            require("torch", "torch"),
            free_sizes,
            bounds or {},
        )
        ranks = _ranks(samples[0])
        self._samples = sorted((one for one in samples if _ranks(one) == ranks), key=_count)
        self._groups = self._tied_axes()

    def _tied_axes(self) -> list[Tied]:
        """Those at one place of several inputs, with the same size in every sample."""
        groups: dict[object, Tied] = defaultdict(list)
        for name, rank in _ranks(self._samples[0]).items():
            for axis in range(rank):
                sizes = tuple(sample[name].shape[axis] for sample in self._samples)
                groups[axis if len(set(sizes)) == 1 or not axis else 1, sizes].append((name, axis))
        found = list(groups.values())
        of_one_input = (tied for tied in found if len(tied) > len(dict(tied)))  # as in a square
        return [*found, *([tied[-1]] for tied in list(of_one_input))]

    def tries(self) -> Iterator[Iterator[Feed]]:
        """Of each, only the first feed that the model takes is needed."""
        for tied in self._groups:
            for sizes in self._sizes_to_try(tied):
                yield (feed for size in sizes if (feed := self._feed(tied, size)))

    def of_another_batch(self) -> Iterator[Feed]:
        """With several rows."""
        for tied in filter(self._is_the_batch, self._groups):
            sizes = (size for sizes in self._sizes_to_try(tied) for size in sizes if size > 1)
            yield from filter(None, (self._feed(tied, size) for size in sizes))

    def _sizes_to_try(self, tied: Tied) -> Iterator[list[int]]:
        name, axis = tied[0]
        seen = {sample[name].shape[axis] for sample in self._samples}
        least, most = min(seen), max(seen)
        if not least:
            return
        larger = [_TIMES_LARGER * most + 2, 2 * most + 2, most + most // 2 + 1]
        wanted = [[least // 2, least - 2], [(most + 1) | 1, (least + 1) | 1], larger]
        if self._is_the_batch(tied):
            wanted = [[1], [max(most + 1, 3) if most < 8 else 3]]
        if bounds := self._bounds_of(tied):
            wanted += [[bounds.start], [bounds[-1]], [(bounds.start + bounds[-1]) // 2 | 1]]
        for sizes in wanted:
            if fresh := [size for size in sizes if size > 0 and size not in seen]:
                seen.add(fresh[0])
                yield fresh

    def _is_the_batch(self, tied: Tied) -> bool:
        name, axis = tied[0]
        return (
            not axis
            and self._samples[0][name].dim() > 1
            and max(s[name].shape[0] for s in self._samples) <= 64
        )

    def _bounds_of(self, tied: Tied) -> range | None:
        """The graph's name for these axes is that whose size changes with them."""
        if not (self._free_sizes and self._bounds):
            return None
        base, (name, axis) = self._samples[0], tied[0]
        before = self._free_sizes(base) or {}
        after = self._free_sizes(self._resized(base, tied, base[name].shape[axis] + 1)) or {}
        changed = (self._bounds.get(key) for key in after if after[key] != before.get(key))
        return next(filter(None, changed), None)

    def _feed(self, tied: Tied, size: int) -> Feed | None:
        """None if it is too large, or not for this graph."""
        base, (name, axis) = self._base_for(tied), tied[0]
        is_larger = size > max(sample[name].shape[axis] for sample in self._samples) + 2
        is_larger &= size != (self._bounds_of(tied) or [0])[-1]  # the user has asked for that one
        longest = math.inf if base[name].is_floating_point() else _LONGEST_TEXT
        if is_larger and (
            size > longest or _count(base) * size / base[name].shape[axis] > _MOST_VALUES
        ):
            return None
        feed = self._resized(base, tied, size)
        if not self._free_sizes:
            return feed
        sizes = self._free_sizes(feed)
        is_new = sizes is not None and sizes != self._free_sizes(base)
        changed = {
            k: n for k, n in (sizes or {}).items() if n != (self._free_sizes(base) or {}).get(k)
        }
        return feed if is_new and is_within(changed, self._bounds) else None

    def _base_for(self, tied: Tied) -> Feed:
        """The smallest sample; with a batch of two, if the graph is known to take that."""
        base = self._samples[0]
        batch = next((group for group in self._groups if self._is_the_batch(group)), tied)
        if batch is tied or not self._free_sizes or base[batch[0][0]].shape[0] <= 2:
            return base
        smaller = self._resized(base, batch, 2)
        return smaller if self._free_sizes(smaller) is not None else base

    def _resized(self, base: Feed, tied: Tied, size: int) -> Feed:
        """It is cut; or else further samples follow it along those axes."""
        feed, torch = dict(base), self._torch
        random = torch.Generator().manual_seed(size)
        donors = [sample for sample in self._samples[1:] if _covers(sample, base, tied)][:size]
        for name, axis in tied:
            own = feed[name]
            crop = [
                slice(None) if n == axis else slice(length) for n, length in enumerate(own.shape)
            ]
            whole = torch.cat(
                [
                    own,
                    *(donor[name][tuple(crop)] for donor in donors[: -(-size // own.shape[axis])]),
                ],
                axis,
            )
            values = whole.detach().index_select(axis, torch.arange(size) % whole.shape[axis])
            if _is_a_mask(name, values):
                values = _without_holes(name, values, axis)
            elif size > whole.shape[axis] and values.is_floating_point() and _has_grain(values):
                values += _GRAIN * values.std() * torch.randn(values.shape, generator=random)
            feed[name] = values
        return feed


def _ranks(feed: Feed) -> dict[Any, int]:
    return {name: values.dim() for name, values in feed.items() if hasattr(values, "dim")}


def _count(feed: Feed) -> int:
    return sum(feed[name].numel() for name in _ranks(feed))


def _covers(donor: Feed, base: Feed, tied: Tied) -> bool:
    """Whether it is at least as large along every other axis."""
    return all(
        theirs >= ours
        for name, _ in tied
        for axis, (theirs, ours) in enumerate(zip(donor[name].shape, base[name].shape, strict=True))
        if (name, axis) not in tied
    )


def _has_grain(values: Any) -> bool:
    """Whole numbers and masks stay as they are."""
    return bool(values.isfinite().all() and values.frac().any())


def _is_a_mask(name: Any, values: Any) -> bool:
    are_flags = values.dim() == 2 and bool(((values == 0) | (values == 1)).all())
    return are_flags and (
        "mask" in name.lower() if isinstance(name, str) else not values.is_floating_point()
    )


def _without_holes(name: Any, mask: Any, axis: int) -> Any:
    """Fused attention takes padding at one end only, and a row needs a token."""
    token = int("pad" not in str(name).lower())
    has_a_token = (mask == token).any(1, keepdim=True)
    return mask.where(has_a_token & (axis == 0), mask.new_full((), token))
