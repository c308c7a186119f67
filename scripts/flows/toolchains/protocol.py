"""What the flows ask of the tools that make one runtime's graphs.

A toolchain imports its packages only in the methods that need them, so that --help needs none.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.graphs.state import State
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from flows.inputs.texts import Text
from flows.models.parts import Part
from flows.sources.checkpoints import Source


class NotExported(StepError):
    """The model runs, but cannot be traced with those axes dynamic."""


@dataclass(frozen=True)
class Calibration:
    """The cases that a recipe may learn from."""

    cases: Sequence[str]
    feed: Callable[[str], Arrays]
    state: State = field(default_factory=dict)  # if they are a stream

    def some_cases(self, most: int) -> Sequence[str]:
        """Evenly spaced, as they may be sorted by class."""
        count = min(most, len(self.cases))
        return [self.cases[n * len(self.cases) // count] for n in range(count)]

    def feeds(self, most: int) -> Iterator[Arrays]:
        return map(self.feed, self.some_cases(most))


class Quantizer(Protocol):
    """The recipes for one float graph, at one precision."""

    def usual_recipes(self, goal: str, for_npu: bool) -> list[str]:
        """From the best at that goal to the most exact."""

    def write(self, recipe: str, target: Path, float_layers: Sequence[str]) -> None: ...

    def most_harmful_layers(
        self, quantized: Callable[[], Path], feeds: Sequence[Arrays]
    ) -> list[str]:
        """All that can stay in float, the worst first. `quantized` gives a graph to measure."""

    def prepare_for_proof(self, quantized: Path, originals: Sequence[Path]) -> None:
        """Note in a candidate which of its weights a recipe moved on purpose."""


@dataclass(frozen=True)
class DecoderJob:
    source: Source
    precision: str
    slots: int | None  # of its cache, where that is fixed
    graph: Path
    records: Sequence[Text]  # on which int4 is tuned


class DecoderExporter(Protocol):
    file_name: str
    packages: tuple[str, ...]  # the exporter's own comes first

    def refuse_folder(self, folder: Path) -> None:
        """If the export would replace files in it that are not ours."""

    def export(self, step: Step, job: DecoderJob) -> None: ...

    def recipe(self, source: Source, precision: str) -> str: ...


class Toolchain(Protocol):
    fixes_shapes: bool  # its graphs take one shape only
    makes_integer_only: bool  # a static recipe of it leaves no float, at the ends either
    compares_with_a_baseline: bool  # `locate` can repair its graphs from one that passes
    # Each try of an encoder-decoder checks two graphs and then the whole, so those try few recipes.
    recipes_for_two_graphs: tuple[str, ...]

    @property
    def decoders(self) -> DecoderExporter: ...

    def export(self, part: Part, path: Path, **settings: bool) -> None:
        """In fp32, at the shapes of the part's cases."""

    def write_fp16(
        self, step: Step, source: Path, target: Path, references: Sequence[Path], threads: int
    ) -> list[str]:
        """Returns the nodes that stay in fp32, as they would overflow on the references' cases."""

    def code_to_load(self, signature: str | None) -> str:
        """For a bundle's README. It defines `load`, which gives a function from feed to outputs."""

    def code_to_generate(
        self, files: Collection[str], graph: str, context: int, chats: bool
    ) -> str:
        """For the README of a language model's bundle. Empty if its `files` lack a tokenizer."""

    def recipe_names(self, variant: str) -> list[str]:
        """All that a user can name."""

    def quantizer(
        self, step: Step, graph: Graph, variant: str, calibration: Calibration, threads: int
    ) -> Quantizer: ...
