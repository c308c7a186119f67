"""Choose the fewest suspects whose repair makes the gates hold."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations

_FEW = 12  # up to this many, groups of repairs are tried as well as single ones


def fewest_repairs(
    ranked: Sequence[str], running_order: Sequence[str], holds: Callable[[frozenset[str]], bool]
) -> list[str] | None:
    """A set from which no repair can be left out, in the order of `ranked`; None if none holds."""
    holds = cache(holds)
    prefixes = (frozenset(ranked[:count]) for count in range(1, len(ranked) + 1))
    chosen = next(filter(holds, prefixes), None)
    if chosen is None:
        return None
    while smaller := next(filter(holds, _smaller(chosen, ranked, running_order)), None):
        chosen = smaller
    return [name for name in ranked if name in chosen]


def _smaller(
    chosen: frozenset[str], ranked: Sequence[str], running_order: Sequence[str]
) -> Iterator[frozenset[str]]:
    if len(chosen) == 1:
        return
    members = [name for name in ranked if name in chosen]
    yield from (chosen - {name} for name in reversed(members))
    if len(chosen) > _FEW:
        return
    # An optimizer may move a scale from one node to another. Each then looks wrong, and neither
    # can be left unrepaired alone, but together they are sound.
    for size in range(1, min(len(chosen), 3)):
        yield from map(frozenset, combinations(members, size))
    line = [name for name in running_order if name in chosen]
    for start, stop in combinations(range(len(line) + 1), 2):
        if stop - start < len(line):
            yield chosen - set(line[start:stop])
