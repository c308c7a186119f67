"""What every kind of model gives to the recorder and the exporter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgeproof.errors import require

Feed = dict[str, Any]  # of torch tensors


@dataclass(frozen=True)
class Case:
    feed: Feed
    names: Sequence[str] = ()  # of its samples, as the user knows them
    texts: Sequence[Any] = ()


@dataclass(frozen=True)
class Feeds:
    search: dict[str, Case]
    held_out: dict[str, Case]
    example: Feed  # of a shape that no case needs, for the exporter
    samples: int  # that are held out
    notes: Sequence[str] = ()  # on what was left out of the inputs, or changed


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


@dataclass(frozen=True)
class Part:
    """One graph's share of a model. Its module takes keyword tensors, and gives named ones."""

    name: str  # empty, but for a model of several graphs
    module: Any
    feeds: Feeds
    meanings: Mapping[str, str] | None  # None leaves them to be inferred
    # Where the model's users call it otherwise than the graph is called: what they would get.
    library: Callable[[Case], Mapping[str, Any]] = lambda case: {}
    facts: Mapping[str, Any] = field(default_factory=dict)  # for those who check its graph


def as_module(forward: Callable[..., dict[str, Any]], *parts: Any) -> Any:
    """`forward` takes keyword tensors, gives named ones, and uses the weights of `parts`."""
    torch = require("torch", "torch")

    class Named(torch.nn.Module):  # type: ignore[name-defined]
        def forward(self, **inputs: Any) -> dict[str, Any]:
            return forward(**inputs)

    module = Named()
    module.parts, module.is_wrapper = torch.nn.ModuleList(parts), True
    return module.eval()
