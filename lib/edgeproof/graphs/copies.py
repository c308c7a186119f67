"""The altered copies of a graph that a check runs beside the graph itself."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from edgeproof.graphs import Tensor
from edgeproof.graphs.graph import Graph

if TYPE_CHECKING:
    from edgeproof.storage.arrays import Arrays

# An output with the largest and the least value of each tensor, and the metadata that names them.
# The first tensor is the copy's own, and is made to overflow.
RANGES = "edgeproof:ranges"


class Copy(Protocol):
    """The check loop runs it on the graph's own cases, and stores its outputs under its name."""

    @property
    def name(self) -> str: ...

    @property
    def inputs_only(self) -> bool:
        """Whether only its inputs differ, so that the graph need not be loaded again."""

    def write(self, folder: Path) -> Graph: ...


class Nudged(Copy, Protocol):
    """Its values are moved as rounding moves them, so its outputs show the rounding noise."""

    def feed(self, feed: "Arrays") -> "Arrays": ...


class Fp16Copy(Copy, Protocol):
    """Rounds each fp16 tensor as fp16 hardware does, and gives `RANGES` as a further output."""

    @property
    def obstacle(self) -> str:
        """Why it cannot be made on this machine, and the way out; or nothing."""

    def write_for_a_host(self) -> Path:
        """The file from which a host can make it with no further package."""


@dataclass(frozen=True)
class Operation:
    name: str
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class Exposed:
    """A copy that gives the tensors of its main graph as outputs."""

    graph: Graph
    operations: list[Operation]  # in their order of running

    @classmethod
    def of(
        cls, original: Graph, path: Path, tensors: Iterable[str], operations: list[Operation]
    ) -> "Exposed":
        outputs = dict.fromkeys(tensors, Tensor("float32", ("?",)))
        copy = replace(original, path=path, outputs=outputs, external_files=(), section=None)
        return cls(copy, operations)
