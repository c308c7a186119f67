"""What the rest of edgeproof asks of a graph format and its runtime.

A backend imports its runtime, and NumPy, only in the methods that need them: verifying a bundle
needs neither.
"""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from edgeproof.backends.options import RunOptions
from edgeproof.graphs import Graph
from edgeproof.graphs.copies import Exposed, Fp16Copy
from edgeproof.graphs.kv_cache import Decoder
from edgeproof.steps.step import Step

if TYPE_CHECKING:
    from edgeproof.graphs.quantized import InFloat, Reading
    from edgeproof.storage.arrays import Arrays

SessionFacts = dict[str, Any]  # of one load of a graph, as the store keeps them
# Gives a profiled load with the accelerator switched off, or None where there can be none.
OnCpu = Callable[[], SessionFacts | None]


class LoadedGraph(Protocol):
    """A graph in its runtime, inside the runner's child process."""

    facts: SessionFacts

    def run(self, feed: "Arrays") -> tuple["Arrays", float]:
        """The outputs, and the seconds that the runtime took."""

    def end_profile(self) -> SessionFacts:
        """Where the runs so far were computed, if loading did not show that already."""

    def close(self) -> None: ...


class Backend(Protocol):
    name: str  # as in RUNTIME=, and of the extra that installs it
    format: str  # as reports name its files
    suffixes: tuple[str, ...]  # a plain graph's comes first
    package: str  # the runtime's distribution
    module: str  # and its name in an import
    emulated_packages: tuple[str, ...]  # all that its child process needs on an emulated CPU
    names_are_unique: bool  # an input and an output of one name are one tensor
    ranges_span_tokens: bool  # a dynamic quantizer takes one range over all tokens of a call

    def owns(self, path: Path) -> bool:
        """Whether a file or a folder is of this format, by its name."""

    def is_a_package(self, path: Path) -> bool:
        """Whether it holds a language model with all that an engine needs to run it."""

    def read(self, path: Path, signature: str | None) -> Graph:
        """Without the runtime, which may crash on a bad file."""

    def read_decoder(self, path: Path, given: Collection[str]) -> Decoder:
        """The inputs that are `given` stay the same in every call, as an encoder's outputs do."""

    def target(self, provider: str) -> str:
        """The one name of the processor that a user means by PROVIDER=."""

    def fit(self, options: RunOptions) -> RunOptions:
        """Refuses the options that this runtime would ignore."""

    def identity(self, options: RunOptions) -> dict[str, Any]:
        """The installed `runtime`, its `version`, and whatever else of it can change a result."""

    def load(self, graph: Graph, options: RunOptions, log: Path) -> LoadedGraph: ...

    def judge_placement(
        self, step: Step, options: RunOptions, sessions: Sequence[SessionFacts], on_cpu: OnCpu
    ) -> None:
        """Give the step its placement, with the gates on it and their control."""

    def in_float(
        self, graph: Graph, reading: "Reading | None" = None, fp32_weights: Collection[str] = ()
    ) -> list["InFloat"]:
        """One for each graph file, as a decoder may have its prefill in a second. The constants
        that `fp32_weights` names are among its weights too."""

    def inexact_operators(self, graph: Graph) -> "Reading":
        """Which kinds of them the graph may hold."""

    def left_in_float(self, graph: Graph) -> list[str]:
        """The kinds of operator that take or give a float."""

    def expose(self, graph: Graph, folder: Path) -> Exposed:
        """Write a copy that gives every tensor as an output."""

    def fp16_copy(self, graph: Graph, root: Path) -> Fp16Copy | None:
        """None if the graph has no fp16 tensor that a CPU would fail to round."""
