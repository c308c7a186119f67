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
_RELATED_DB = 3.0
_MOST_DB = 160.0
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
            yield from (np.moveaxis(plain, -1, axis) for axis in range(len(own) - 2))
    elif (
        sides and own[:-1] == sides[:-1] and own and (spare := own[-1] - sides[-1]) >= sides[-1] / 8
    ):
        for start in {0, max(spare - sides[-1], 0), spare}:
            yield values.reshape(own)[..., start : start + sides[-1]]


def partners(taps: Sequence[Tap], tensors: Mapping[str, np.ndarray]) -> list[Partner]:
    by_sides: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for number, tap in enumerate(taps):
        by_sides[_sides(tap["shape"])].append(number)
    is_ordered = any("ordered_sketch" in tap for tap in taps)  # format 1 has none
    sketches = np.array([tap.get("ordered_sketch", tap["sketch"]) for tap in taps])
    powers = np.array([tap["power"] for tap in taps])
    found = [Partner()] * len(taps)
    for name, values in tensors.items():
        for sides, numbers in by_sides.items() if values.dtype.kind == "f" else ():
            for form in _forms(values, sides):
                own = sketch(without_masks(form), is_ordered)
                errors = np.square(sketches[numbers] - own).mean(1)
                with np.errstate(all="ignore"):
                    snr = np.minimum(10 * np.log10(powers[numbers] / errors), _MOST_DB)
                for number, decibels in zip(numbers, snr.tolist(), strict=True):
                    if decibels > found[number].snr_db:
                        found[number] = Partner(name, decibels)
    return found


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
                first.append(number)
            else:  # zeros, such as a mask with no padding, say nothing
                right.add(number)
    return first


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
