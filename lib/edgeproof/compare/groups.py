"""Small cases that are alike are judged in groups, as NumPy's calls cost more than their values.

A group stands where a case would. Its arrays are those of its cases, joined along the first axis,
and each case is still measured by its own sizes and its own noise.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np

from edgeproof.compare.cases import Cases
from edgeproof.compare.meaning import EXP_UNDERFLOWS
from edgeproof.storage.arrays import Arrays

_PARTS = 8
_FEWEST_CASES = 64  # of a reference whose cases are grouped
_MOST_IN_A_CASE, _MOST_IN_A_GROUP, _MOST_CASES = 1 << 13, 1 << 17, 512


class Group(str):
    """The name of its cases in a report, too."""

    members: tuple[str, ...]

    def __new__(cls, members: Sequence[str]) -> "Group":
        group = super().__new__(cls, f"cases {members[0]} to {members[-1]}")
        group.members = tuple(members)
        return group

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and self.members == other.members

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.members)


def members_of(case: str) -> Sequence[str]:
    return case.members if isinstance(case, Group) else (case,)


def joined(case: str, read: Callable[[str], np.ndarray]) -> np.ndarray:
    return np.concatenate(list(map(read, case.members))) if isinstance(case, Group) else read(case)


def joined_arrays(case: str, read: Callable[[str], Arrays]) -> Arrays | None:
    """None if those of a group's cases differ in their names, shapes or types."""
    first, *others = all_arrays = list(map(read, members_of(case)))
    if not others:
        return first
    form = _form(first)
    if any(_form(arrays) != form for arrays in others) or not all(x.ndim for x in first.values()):
        return None
    return {name: np.concatenate([arrays[name] for arrays in all_arrays]) for name in first}


def in_groups(reference: Cases) -> list[str]:
    """All its cases in their order, with a group in the place of some."""
    cases = reference.cases
    if not reference.may_be_grouped or len(cases) < _FEWEST_CASES:
        return cases
    if not _is_small(reference.outputs(cases[0])):
        return cases
    found: list[str] = []
    for form, alike in groupby(cases, lambda case: _form_if_small(reference.outputs(case))):
        if form is None:
            found += alike
            continue
        values = sum(int(np.prod(shape)) for _, shape, _ in form)
        for group in _cut(list(alike), min(_MOST_IN_A_GROUP // values, _MOST_CASES)):
            found += [group] if _has_no_masks(reference, group) else members_of(group)
    return found


def only(cases: Iterable[str], is_kept: Callable[[str], bool]) -> Iterator[str]:
    """Those groups and cases, without the cases that are not kept."""
    for case in cases:
        for kept, run in groupby(members_of(case), is_kept):
            if kept:
                yield from _cut(list(run), _MOST_CASES)


def parts_of(group: Group) -> Iterator[str]:
    return _cut(group.members, -(-len(group.members) // _PARTS))


def _cut(cases: Sequence[str], most: int) -> Iterator[str]:
    for start in range(0, len(cases), most):
        part = cases[start : start + most]
        yield Group(part) if len(part) > 1 else part[0]


def _form(arrays: Arrays) -> list[tuple[str, tuple[int, ...], np.dtype]]:
    return [(name, values.shape, values.dtype) for name, values in arrays.items()]


def _is_small(outputs: Arrays) -> bool:
    """And made of floats, in rows that stay rows when they are joined."""
    has_rows = all(x.dtype.kind == "f" and x.ndim > 1 and x.size for x in outputs.values())
    return has_rows and 0 < sum(x.size for x in outputs.values()) <= _MOST_IN_A_CASE


def _form_if_small(outputs: Arrays) -> list[tuple[str, tuple[int, ...], np.dtype]] | None:
    return _form(outputs) if _is_small(outputs) else None


def _has_no_masks(reference: Cases, group: str) -> bool:
    """Whether a value is a mask depends on the others of its own case."""
    outputs = joined_arrays(group, reference.outputs) or {}
    return all(np.isfinite(x).all() and x.min() >= EXP_UNDERFLOWS for x in outputs.values())
