"""Write a reference: each case's arrays, and what is known of them and of the model."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgeproof.compare.cases import LABEL
from edgeproof.compare.reference import AS_OUTPUT
from edgeproof.recording.model_file import model_file, write_model_file
from edgeproof.recording.recorder import Recorder, cloned
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import Arrays, write_arrays
from edgeproof.storage.files import sha256_file

FLOAT64_CASES = 4
_TRACED_CASES = 8

NamedArray = tuple[str, np.ndarray]


@dataclass(frozen=True)
class Known:
    """What a reference holds beside the module's own results. The functions take a case's name."""

    about: Mapping[str, Any] = field(default_factory=dict)  # the whole
    samples: Callable[[Any], Sequence[str]] = lambda case: ()  # a name for each row
    labels: Callable[[Any], Sequence[Any]] = lambda case: ()
    about_labels: Mapping[str, Any] = field(default_factory=dict)
    # What the model's library gives. It takes the place of the module's outputs of those names.
    library: Callable[[Any], Mapping[str, Any]] = lambda case: {}


class _Sampled(NamedTuple):
    given: Any  # as it was before the module ran
    inputs: Arrays
    outputs: Arrays


@dataclass
class ReferenceWriter:
    recorder: Recorder
    cases: Mapping[Any, Any]
    float64: int = FLOAT64_CASES  # cases, spread evenly, that run a second time in that type
    known: Known = field(default_factory=Known)
    keep: Any = None  # a module whose weights are stored beside it, with some cases' traces
    on_case: Callable[[Any, Arrays], object] = lambda case, outputs: None
    # It may run the module further, and what it gives is stored for the whole.
    last: Callable[[], Mapping[str, Any]] = dict

    def write(self, path: Path) -> None:
        if not self.cases:
            raise ValueError("there are no cases to record")
        self._facts: dict[str, dict[str, Any]] = defaultdict(dict)  # by the names of the arrays
        self._written: set[str] = set()
        write_arrays(path, self._arrays(path), facts=self._facts)

    def _arrays(self, path: Path) -> Iterator[NamedArray]:
        names = list(self.cases)
        in_float64 = names[:: max(len(names) // max(self.float64, 1), 1)][: self.float64]
        traced = names[:: -(-len(names) // _TRACED_CASES)] if self.keep is not None else []
        untouched = {case: cloned(self.cases[case]) for case in traced}
        sampled, outputs = {}, Arrays()
        for case, given in self.cases.items():
            before = cloned(given) if case in in_float64 else None
            theirs = self.recorder.as_arrays(self.known.library, case)
            if case not in in_float64 and outputs and outputs.keys() <= theirs.keys():
                inputs = self.recorder.inputs(given)  # none of the module's outputs would be kept
            else:
                inputs, outputs = self.recorder.run(given)
            if case in in_float64:
                sampled[case] = _Sampled(before, inputs, outputs)
            kept = {name: theirs.get(name, values) for name, values in outputs.items()}
            yield from self._of_a_case(case, inputs, kept)
            self.on_case(case, kept)
        if about_labels := self.known.about_labels:
            yield f"{LABEL}s", np.frombuffer(strict_json.encode(about_labels), np.uint8)

        # Last, so that a module which keeps a state gives every case as it would have.
        self._add_rounding(sampled)
        about = next(iter(self._facts.values()))
        if self.keep is not None:
            traces = {str(case): self.recorder.trace(given) for case, given in untouched.items()}
            write_model_file(self.keep, model_file(path), traces)
            about["weights"] = [{"paths": [], "sha256": sha256_file(model_file(path))}]
        about.update(self.last())

    def _of_a_case(self, case: Any, inputs: Arrays, outputs: Arrays) -> Iterator[NamedArray]:
        stored = {name: _output_name(case, name, inputs) for name in outputs}
        found = {f"{case}_{name}": values for name, values in inputs.items()}
        found |= {stored[name]: values for name, values in outputs.items()}
        if repeated := self._written.intersection(found):
            raise ValueError(f"two arrays would be named {min(repeated)!r}: rename a case")
        if not self._written:  # a graph that only numbers its tensors is matched by this order
            order = {"inputs": list(inputs), "outputs": list(outputs)}
            self._facts[next(iter(found))] = {**order, **self.known.about}
        self._written.update(found)
        if samples := self.known.samples(case):
            for name in stored.values():
                self._facts[name]["samples"] = samples
        for name, meaning in self.recorder.meanings.items():
            self._facts[stored[name]]["meaning"] = meaning
        yield from found.items()
        yield from ((f"{case}_{LABEL}{row}", x) for row, x in enumerate(self.known.labels(case)))

    def _add_rounding(self, sampled: Mapping[Any, _Sampled]) -> None:
        parameters = cache(self.recorder.parameters_in_float64)
        for case, (given, inputs, outputs) in sampled.items():
            found = self.recorder.rounding(given, inputs, outputs, parameters)
            for name, rounding in found.items():
                self._facts[_output_name(case, name, inputs)]["rounding"] = list(astuple(rounding))


def _output_name(case: Any, name: str, inputs: Arrays) -> str:
    return f"{case}_{name}{AS_OUTPUT * (name in inputs)}"
