"""What every kind of model gives to the recorder and the exporter."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from edgeproof.errors import require

Feed = dict[str, Any]  # of torch tensors
FEW_SAMPLES, FEW_TOKENS = 30, 32  # of the built-in texts, under an emulator or a simulator
T = TypeVar("T")


class Lazy(Mapping[str, T]):
    """Makes each value as it is asked for, so that one case is in memory at a time."""

    def __init__(self, keys: Iterable[str], make: Callable[[str], T]) -> None:
        self._keys, self._make = dict.fromkeys(keys), lru_cache(1)(make)

    def __getitem__(self, key: str) -> T:
        if key not in self._keys:
            raise KeyError(key)
        return self._make(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


@dataclass(frozen=True)
class Case:
    feed: Feed
    names: Sequence[str] = ()  # of its samples, as the user knows them; further rows only fill it
    texts: Sequence[Any] = ()
    labels: Sequence[Any] = ()  # of its samples, as arrays


@dataclass(frozen=True)
class Feeds:
    search: Mapping[str, Case]
    held_out: Mapping[str, Case]
    example: Feed  # of a shape that no case needs, for the exporter
    samples: int  # that are held out
    notes: Sequence[str] = ()  # on what was left out of the inputs, or changed
    about_labels: Mapping[str, Any] = field(default_factory=dict)  # as a reference gives it
    order: Sequence[str] = ()  # of all cases, as the user gave them; they may be a stream


@dataclass(frozen=True)
class Wanted:
    """The inputs to run a model on, and the sizes that a graph fixes."""

    inputs: Path | None = None
    column: str | None = None
    fixed: bool = False  # every case has one shape, also where no size is given here
    batch: int | None = None
    length: int | None = None  # in tokens
    picture: tuple[int, int] | None = None
    sound: int | None = None  # in samples
    most: int | None = None  # of the built-in texts, where each run is slow
    labelled: bool = True  # the inputs' labels are read
    together: bool = False  # a model's several graphs will also be checked as one
    state: Mapping[str, str] = field(default_factory=dict)  # as STATE= gives it


@dataclass(frozen=True)
class Part:
    """One graph's share of a model. Its module takes keyword tensors, and gives named ones."""

    name: str  # empty, but for a model of several graphs
    module: Any
    feeds: Feeds
    meanings: Mapping[str, str] | None  # None leaves them to be inferred
    # Where the model's users call it otherwise than the graph is called: what they would get.
    library: Callable[[Case], Mapping[str, Any]] = lambda case: {}


def as_module(forward: Callable[..., dict[str, Any]], *parts: Any) -> Any:
    """`forward` takes keyword tensors, gives named ones, and uses the weights of `parts`."""
    torch = require("torch", "torch")

    class Named(torch.nn.Module):  # type: ignore[name-defined]
        def forward(self, **inputs: Any) -> dict[str, Any]:
            return forward(**inputs)

    module = Named()
    module.parts, module.is_wrapper = torch.nn.ModuleList(parts), True
    return module.eval()
