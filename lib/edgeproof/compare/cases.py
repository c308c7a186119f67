"""What the judge needs of any kind of reference, and what the user says of its outputs."""

from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare.noise import Rounding
from edgeproof.storage.arrays import Arrays

# `<case>_::label<row>` is a sample's label, and `::labels` says in JSON what the labels are.
LABEL = "::label"
UNLABELLED = np.zeros(0, bool)  # in place of the label of a sample that cannot be scored on it


def is_unlabelled(label: np.ndarray) -> bool:
    return label.shape == UNLABELLED.shape and label.dtype == UNLABELLED.dtype


@dataclass(frozen=True)
class OutputOptions:
    """What the user says of a graph's tensors, beside what the reference holds."""

    logits: Collection[str] | None = None
    exclude: Collection[str] = ()  # names, or patterns as in a shell
    meanings: Mapping[str, Any] = field(default_factory=dict)
    rename: Mapping[str, str] = field(default_factory=dict)  # the graph's name -> the stored one
    sizes: Mapping[str, str] = field(default_factory=dict)  # that matter, for each free axis
    state: Mapping[str, str] = field(default_factory=dict)  # an output -> the input that it becomes

    @classmethod
    def from_flags(cls, flags: Namespace) -> "OutputOptions":
        pairs = flags.meaning, flags.rename, flags.sizes, flags.state
        return cls(flags.logits, flags.exclude, *map(dict, pairs))

    def as_flags(self) -> list[str]:
        flags = [f"--exclude={entry}" for entry in self.exclude]
        flags += [
            f"--meaning={name}={m}" for name, m in self.meanings.items() if isinstance(m, str)
        ]
        flags += [f"--rename={name}={stored}" for name, stored in self.rename.items()]
        flags += [f"--sizes={name}={sizes}" for name, sizes in self.sizes.items()]
        flags += [f"--state={output}={name}".rstrip("=") for output, name in self.state.items()]
        return flags if self.logits is None else [*flags, "--logits", *self.logits]

    def excluded(self, names: Collection[str]) -> dict[str, list[str]]:
        """What each entry of `exclude` leaves out. A tensor's own name is never a pattern."""
        return {
            entry: [entry] if entry in names else [n for n in names if fnmatchcase(n, entry)]
            for entry in self.exclude
        }


@dataclass(frozen=True)
class Tail:
    """The rest of a model, for a graph that ends before it: `run` takes the graph's inputs and
    outputs, and gives the model's own output."""

    output: str
    key: str
    run: Callable[[Arrays, Arrays], Arrays]


class Cases(ABC):
    """What the judge needs of any kind of reference."""

    path: Path
    cases: list[str]
    output_names: list[str]
    unmatched: Sequence[str] = ()  # the tensors that it holds and the graph lacks
    tail: Tail | None = None
    weight_files: Sequence[Path] = ()  # of its model, in place of those that it points to
    searched: frozenset[str] | None = None  # the keys of the samples that chose the graph, if known
    may_be_grouped = False  # its outputs are cheap to read, and need no words of their own
    is_a_stream = False  # its cases depend on each other

    @abstractmethod
    def output(self, case: str, name: str) -> np.ndarray: ...

    def outputs(self, case: str) -> Arrays:
        return {name: self.output(case, name) for name in self.output_names}

    def inputs(self, case: str) -> Arrays:
        return {}

    def where(self, case: str, name: str) -> str:
        return f"{self.title(case)}, output {name}"

    @property
    def about(self) -> dict[str, Any]:
        """What its recorder says of the whole."""
        return {}

    def title(self, case: str) -> str:
        samples = self.samples(case)
        has_a_name = len(samples) == 1 and samples[0] != f"row 0 of {case}"
        return f"case {case}" + (f" ({samples[0]!r})" if has_a_name else "")

    def samples(self, case: str) -> Sequence[str]:
        """The user's own text or file for each sample of the batch, if that was recorded."""
        return ()

    @property
    def about_labels(self) -> dict[str, Any]:
        """Their `kind`, if the samples have any, and the `names` of the model's own."""
        return {}

    def labels(self, case: str) -> list[np.ndarray]:
        return []

    def stored_name(self, name: str) -> str:
        return name

    def stated_meaning(self, name: str) -> dict[str, Any]:
        return {}

    def mantissa_bits(self, case: str, name: str) -> int:
        """Of the type in which the output was recorded."""
        return 23

    def rounding(self, case: str, name: str) -> Rounding | None:
        """Known only for the cases that also ran in float64."""
        return None

    def known_rounding(self, name: str) -> dict[str, Rounding]:
        return {case: found for case in self.cases if (found := self.rounding(case, name))}

    def run_in_float64(self, case: str) -> bool:
        """For a case that is about to fail. Returns whether its rounding is newly known."""
        return False
