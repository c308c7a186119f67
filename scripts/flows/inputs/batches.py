"""Split tokenized texts into a search set and a held-out set, in batches of many shapes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from edgeproof.errors import StepError
from edgeproof.storage.keys import content_key
from flows.inputs.texts import Text

# Texts in the batch, and the multiple to which its length is padded. 0 is the model's limit.
_FIRST_LAYOUTS = ((1, 1), (2, 32), (1, 0))
_LAYOUTS = ((8, 1), (3, 16), (16, 1), (1, 1), (32, 1), (5, 8))
_MOST_TOKENS_IN_BATCH = 4096
_MOST_SEARCHED = 512


@dataclass(frozen=True)
class Sample:
    text: Text
    tokens: tuple[int, ...]


@dataclass(frozen=True)
class Case:
    id: str
    samples: Sequence[Sample]
    length: int


def split(samples: Iterable[Sample], source: object) -> tuple[list[Sample], list[Sample]]:
    """A third to search on, and the rest to hold out, whatever the order of the file.

    Texts that the model cannot tell apart, such as by letter case or past its limit, count once.
    """
    distinct: dict[tuple[int, ...], Sample] = {}
    for sample in samples:
        if sample.tokens:
            distinct.setdefault(sample.tokens, sample)
    if len(distinct) < 2:
        raise StepError(
            f"{source} needs two or more texts that differ once tokenized: some to choose an int8 "
            "recipe on, and others to judge it. Add texts; hundreds make an informative check."
        )
    shuffled = sorted(distinct.values(), key=lambda sample: content_key(tokens=sample.tokens))
    cut = min(max(len(shuffled) // 3, 1), _MOST_SEARCHED)
    return shuffled[:cut], shuffled[cut:]


def groups(items: Sequence[Any], sizes: Sequence[int], prefix: str) -> dict[str, Sequence[Any]]:
    """By the names of their cases, in those sizes in turn."""
    made, start, size_of = dict[str, Sequence[Any]](), 0, itertools.cycle(sizes)
    while start < len(items):
        made[f"{prefix}{len(made):03d}"] = items[start : (start := start + next(size_of))]
    return made


def filled(group: Sequence[Any], size: int | None) -> list[Any]:
    return list(itertools.islice(itertools.cycle(group), size or len(group)))


def batches(samples: Sequence[Sample], prefix: str, longest: int) -> Iterator[Case]:
    ordered = sorted(samples, key=lambda sample: len(sample.tokens))
    layouts = itertools.chain(_FIRST_LAYOUTS, itertools.cycle(_LAYOUTS))
    start = 0
    for number, (size, multiple) in enumerate(layouts):
        if not (batch := ordered[start : start + size]):
            return
        batch = batch[: max(_MOST_TOKENS_IN_BATCH // len(batch[-1].tokens), 1)]
        needed = len(batch[-1].tokens)
        length = min(needed + -needed % multiple, longest) if multiple else longest
        yield Case(f"{prefix}{number:03d}", batch, length)
        start += len(batch)
