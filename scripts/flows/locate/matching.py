"""Pair each tensor of PyTorch's trace with its nearest in the graph, and find the first to fail."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeproof.graphs.copies import Operation
from edgeproof.recording.tracing import sketch, without_masks

Tap = Mapping[str, Any]
_RELATED_DB, _CLEARLY_RELATED_DB = 3.0, 25.0
_MOST_DB, _EXACT_DB, _FAR_MORE_DB = 160.0, 130.0, 15.0
_MOST_FUSED = 3  # modules in one node, as a convolution, its norm and its activation


@dataclass(frozen=True)
class Partner:
    tensor: str = ""
    snr_db: float = -math.inf


def _sides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size > 1)


def _forms(values: np.ndarray, sides: tuple[int, ...]) -> Iterator[np.ndarray]:
    """In which a graph's tensor may hold one of those sides: reshaped, with its axes in another
    order, or as one of the projections that were fused into it."""
    own = _sides(values.shape)
    if values.size == math.prod(sides):
        yield values.reshape(sides)
        if own != sides and sorted(own) == sorted(sides):
            yield values
        if len(own) > 2 and own[-1] in own[:-1] and sorted(own) == sorted(sides):
            plain = values.reshape(own)  # its channels may be last, and as many as its rows
            moved = (np.moveaxis(plain, -1, axis) for axis in range(len(own) - 2))
            yield from (form for form in moved if form.shape == sides)
    elif (
        sides and own[:-1] == sides[:-1] and own and (spare := own[-1] - sides[-1]) >= sides[-1] / 8
    ):
        for start in {0, max(spare - sides[-1], 0), spare}:
            yield values.reshape(own)[..., start : start + sides[-1]]


def partners(
    taps: Sequence[Tap], tensors: Mapping[str, np.ndarray], in_any_order: bool = False
) -> list[Partner]:
    """A tensor that is far more like another tap is that one's: a second norm changes little."""
    likeness = _likeness(taps, tensors, in_any_order)
    best: dict[str, float] = defaultdict(lambda: -math.inf)
    for partner in (partner for own in likeness for partner in own):
        best[partner.tensor] = max(best[partner.tensor], min(partner.snr_db, _EXACT_DB))
    free = ([p for p in own if p.snr_db > best[p.tensor] - _FAR_MORE_DB] for own in likeness)
    return [max(own, key=lambda partner: partner.snr_db, default=Partner()) for own in free]


def _likeness(
    taps: Sequence[Tap], tensors: Mapping[str, np.ndarray], in_any_order: bool
) -> list[list[Partner]]:
    """For each tap, the tensors that are at all like it."""
    by_sides: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for number, tap in enumerate(taps):
        by_sides[_sides(tap["shape"])].append(number)
    is_ordered = not in_any_order and any("ordered_sketch" in tap for tap in taps)
    key = "ordered_sketch" if is_ordered else "sketch"  # format 1 has only the second
    sketches = np.array([tap.get(key, tap["sketch"]) for tap in taps])
    powers = np.array([tap["power"] for tap in taps])
    found: list[list[Partner]] = [[] for _ in taps]
    for name, values in tensors.items():
        for sides, numbers in by_sides.items() if values.dtype.kind == "f" else ():
            for form in _forms(values, sides):
                errors = np.square(sketches[numbers] - sketch(without_masks(form), is_ordered))
                with np.errstate(all="ignore"):
                    snr = np.minimum(10 * np.log10(powers[numbers] / errors.mean(1)), _MOST_DB)
                for place in np.flatnonzero(snr > 0):
                    found[numbers[place]].append(Partner(name, float(snr[place])))
    return found


def with_swapped_axes(
    taps: Sequence[Tap], number: int, suspects: Mapping[str, np.ndarray], least_db: float
) -> list[str]:
    """The modules before that tap whose result is among the `suspects`, but in another order."""
    sources = [taps[source] for source in taps[number]["from"]]
    if not sources:
        return []
    unordered, ordered = (partners(sources, suspects, any_order) for any_order in (True, False))
    found = zip(sources, unordered, ordered, strict=True)
    return [tap["module"] for tap, like, same in found if like.snr_db >= least_db > same.snr_db]


def _with_ancestors(taps: Sequence[Tap], numbers: set[int]) -> set[int]:
    found = set(numbers)
    for number in reversed(range(len(taps))):
        found.update(taps[number]["from"] if number in found else ())
    return found


def first_to_differ(
    taps: Sequence[Tap], found: Sequence[Partner], ends: set[int], least_db: float
) -> list[int]:
    """The taps that differ though all that they were made from is right.

    One that the graph fused away has no partner either, but is right if a later one is. Only
    those count that lead to `ends`, the outputs which the graph has, or else to its last tensor.
    """
    agree = {number for number, partner in enumerate(found) if partner.snr_db >= least_db}
    right = _with_ancestors(taps, agree)
    related = [number for number, partner in enumerate(found) if partner.snr_db > _RELATED_DB]
    needed = _with_ancestors(taps, ends or set(related[-1:] or range(len(taps))))
    first = []
    for number, tap in enumerate(taps):
        if number in needed - right and right.issuperset(tap["from"]):
            if tap["power"]:
                first.append(_source_of_its_error(taps, found, number, least_db))
            else:  # zeros, such as a mask with no padding, say nothing
                right.add(number)
    return first


def _source_of_its_error(
    taps: Sequence[Tap], found: Sequence[Partner], number: int, least_db: float
) -> int:
    """A norm may hide an error on one branch, while a residual carries it on."""
    own_db = found[number].snr_db
    for source in taps[number]["from"]:
        snr_db = found[source].snr_db
        if _CLEARLY_RELATED_DB < snr_db < least_db and abs(snr_db - own_db) < _FAR_MORE_DB:
            return int(source)
    return number


def place_of(
    taps: Sequence[Tap],
    found: Sequence[Partner],
    number: int,
    nodes: Sequence[Operation],
    least_db: float,
) -> tuple[list[str], list[str]]:
    """The modules and the nodes, from the last tensors that agree to the first of the graph's that
    is like this tap. Where the graph fused it away, that is a later one."""

    def behind(tensors: set[str]) -> set[str]:
        seen = set(tensors)
        for node in reversed(nodes):
            seen.update(() if seen.isdisjoint(node.outputs) else node.inputs)
        return seen

    right, later = behind({p.tensor for p in found if p.snr_db >= least_db}), [number]
    for n, tap in enumerate(taps[number:], number):
        later += [n] if set(later).intersection(tap["from"]) else []
        if n in later and found[n].snr_db > _RELATED_DB and found[n].tensor not in right:
            wrong = behind({found[n].tensor}) - right
            modules = [taps[one]["module"] for one in later[:_MOST_FUSED]]
            return modules, [node.name for node in nodes if wrong.intersection(node.outputs)]
    given = {found[n].tensor for n in taps[number]["from"]} or set(nodes[0].inputs)
    readers = (node for node in nodes if given.intersection(node.inputs))
    return [taps[number]["module"]], [n.name for n in readers if right.isdisjoint(n.outputs)]
