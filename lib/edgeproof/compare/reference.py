"""Recorded inputs and PyTorch outputs: `<case>_<tensor>` arrays, read case by case."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare.cases import LABEL, Cases, Tail
from edgeproof.compare.kinds.registry import parse_meaning
from edgeproof.compare.noise import Rounding
from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import ArrayFile, Arrays, NamedArrays, stacked

ONLY_CASE = "case"
AS_OUTPUT = ":output"  # ends the stored name of an output that is named as an input is


def about(arrays: NamedArrays) -> dict[str, Any]:
    return arrays.facts(next(iter(arrays.names))) if arrays.names else {}


def about_file(path: Path) -> dict[str, Any]:
    """Empty for one that another tool wrote."""
    with suppress(StepError, OSError), ArrayFile(path) as arrays:
        return about(arrays)
    return {}


def stored_rounding(facts: Mapping[str, Any]) -> Rounding | None:
    stored = facts.get("rounding")
    usable = isinstance(stored, list) and [type(number) for number in stored] == [float] * 3
    return Rounding(*facts["rounding"]) if usable else None


class Reference(Cases):
    """The cases of an array file, seen through the names of one graph's tensors.

    `inputs` and `outputs` give the stored name of each. Every array must be accounted for:
    `unmatched` lists tensors that the graph lacks.
    """

    may_be_grouped = True

    def __init__(
        self,
        arrays: NamedArrays,
        inputs: Mapping[str, str],
        outputs: Mapping[str, str],
        sequences: Collection[str] = (),
    ) -> None:
        self.path, self.output_names = arrays.path, list(outputs)
        self._arrays, self._inputs, self._outputs = arrays, inputs, outputs
        self._items = _sequence_items(arrays.names, [outputs[name] for name in sequences])
        parts = {part for items in self._items.values() for part in items}
        tensors = (name for name in arrays.names if name not in parts and LABEL not in name)
        self._names = dict.fromkeys([*tensors, *self._items])
        self._tensors = list(dict.fromkeys([*inputs.values(), *outputs.values()]))
        self._prefixes = self._find_cases()
        self.cases = list(self._prefixes)
        self.unmatched = self._unmatched_tensors()
        # A recorder that can still reach the model sets this.
        self.float64_runner: Callable[[str], dict[str, Rounding]] = lambda case: {}
        self._later_rounding: dict[str, dict[str, Rounding]] = {}

    def inputs(self, case: str) -> Arrays:
        prefix = self._prefixes[case]
        return {name: self._arrays[prefix + stored] for name, stored in self._inputs.items()}

    def output(self, case: str, name: str) -> np.ndarray:
        stored = self._prefixes[case] + self._outputs[name]
        if stored in self._items:
            return stacked([self._arrays[item] for item in self._items[stored]])
        return self._arrays[stored]

    def as_stored(self, case: str) -> tuple[Arrays, Arrays]:
        """The inputs and the outputs under their stored names, in the order of their recording."""
        inputs = {self._inputs[name]: x for name, x in self.inputs(case).items()}
        outputs = {self._outputs[name]: x for name, x in self.outputs(case).items()}
        order = [name for name in self.about.get("inputs") or () if name in inputs]
        return {name: inputs[name] for name in (*order, *inputs)}, outputs

    def stored_input(self, name: str) -> str:
        return self._inputs[name]

    def others(self, case: str, start: str) -> Arrays:
        """The case's arrays whose names begin so, by the rest of those names."""
        start = self._prefixes[case] + start
        return {n.removeprefix(start): self._arrays[n] for n in self._names if n.startswith(start)}

    def _facts(self, case: str, name: str) -> dict[str, Any]:
        stored = self._prefixes[case] + self._outputs[name]
        return self._arrays.facts(self._items.get(stored, [stored])[0])

    def samples(self, case: str) -> Sequence[str]:
        stated = self._facts(case, self.output_names[0]).get("samples")
        return list(map(str, stated)) if isinstance(stated, list) else ()

    @property
    def about(self) -> dict[str, Any]:
        return about(self._arrays)

    @property
    def about_labels(self) -> dict[str, Any]:
        if f"{LABEL}s" not in self._arrays.names:
            return {}
        stated = strict_json.parse(self._arrays[f"{LABEL}s"].tobytes(), self.path)
        return stated if isinstance(stated, dict) else {}

    def labels(self, case: str) -> list[np.ndarray]:
        names = (f"{self._prefixes[case]}{LABEL}{row}" for row in range(len(self.samples(case))))
        return [self._arrays[name] for name in names if name in self._arrays.names]

    def only(self, cases: Sequence[str]) -> "Reference":
        part = copy.copy(self)
        part.cases = list(cases)
        return part

    def add_tail(self, tail: Tail) -> None:
        self.tail, self._outputs = tail, {**self._outputs, tail.output: tail.output}
        self.output_names = list(self._outputs)

    def stored_name(self, name: str) -> str:
        return self._outputs[name]

    def stated_meaning(self, name: str) -> dict[str, Any]:
        stated = parse_meaning(self._facts(self.cases[0], name).get("meaning", {}), self.path)
        for ours, stored in self._inputs.items():
            if (stated.get("valid") or "").removeprefix("~") == stored:
                return {**stated, "valid": stated["valid"].replace(stored, ours)}
        return stated

    def mantissa_bits(self, case: str, name: str) -> int:
        if self._facts(case, name).get("widened_from") == "bfloat16":
            return 7
        return 10 if self.output(case, name).dtype == np.float16 else 23

    def rounding(self, case: str, name: str) -> Rounding | None:
        later = self._later_rounding.get(case, {}).get(name)
        return later or stored_rounding(self._facts(case, name))

    def run_in_float64(self, case: str) -> bool:
        if case in self._later_rounding or self.rounding(case, self.output_names[0]):
            return False
        self._later_rounding[case] = self.float64_runner(case)
        return bool(self._later_rounding[case])

    def _find_cases(self) -> dict[str, str]:
        """Each case and the prefix of its arrays. One that lacks an array is refused."""
        prefixes = self._possible_prefixes()
        complete = [prefix for prefix in prefixes if not self._lacking(prefix)]
        self._refuse_broken_cases(prefixes, set(complete))
        cases = {prefix[:-1] if prefix else ONLY_CASE: prefix for prefix in complete}
        if len(cases) != len(complete):
            raise StepError(f"{self.path} mixes bare names with a case {ONLY_CASE!r}. Rename it.")
        return cases

    def _lacking(self, prefix: str) -> list[str]:
        return [prefix + tensor for tensor in self._tensors if prefix + tensor not in self._names]

    def _possible_prefixes(self) -> Collection[str]:
        """`a_attention_mask` may be the `attention_mask` of the case `a`, or the `mask` of the case
        `a_attention`. The reading wins in which the case lacks fewer of its tensors."""
        if not self._names:
            raise StepError(f"{self.path} holds no arrays. Record at least one case.")
        prefixes: dict[str, None] = {}
        for name in self._names:
            tensors = (tensor for tensor in self._tensors if f"_{name}".endswith(f"_{tensor}"))
            if readings := list(map(name.removesuffix, tensors)):
                prefixes[min(readings, key=lambda prefix: len(self._lacking(prefix)))] = None
        if not prefixes:
            raise StepError(
                f"{self.path} has no array for the graph's tensors ({', '.join(self._tensors)}); "
                f"it holds {', '.join(list(self._names)[:4])}. Name its arrays <case>_<tensor>, "
                "or map the names with --rename GRAPH=STORED."
            )
        return prefixes

    def _refuse_broken_cases(self, prefixes: Collection[str], complete: set[str]) -> None:
        """`a_extra_logits` in every case is a tensor that the graph lacks, not a broken case."""

        @cache
        def follows_every_case(tail: str) -> bool:
            return all(prefix + tail in prefixes for prefix in complete)

        for prefix in sorted(set(prefixes) - complete):
            tails = [prefix[cut:] for cut in range(len(prefix)) if prefix[:cut] in complete]
            if not any(map(follows_every_case, tails)):
                raise StepError(
                    f"{self.path}: case {prefix[:-1] or ONLY_CASE!r} lacks "
                    f"{', '.join(self._lacking(prefix))}. Record every input and output of the "
                    "graph for every case, or map the names with --rename GRAPH=STORED."
                )

    def _unmatched_tensors(self) -> list[str]:
        prefixes = set(self._prefixes.values())
        used = {prefix + tensor for prefix in prefixes for tensor in self._tensors}
        unmatched = set()
        for name in self._names:
            if name not in used:
                cuts = [i + 1 for i, c in enumerate(name) if c == "_" and name[: i + 1] in prefixes]
                unmatched.add(name[max(cuts, default=0) :].removesuffix(AS_OUTPUT))
        return sorted(unmatched)


def _sequence_items(names: Collection[str], sequences: list[str]) -> dict[str, list[str]]:
    """A sequence may be stored item by item, as `<name>.0`, `<name>.1` and so on."""
    items = defaultdict(list)
    for name in names if sequences else ():
        found = re.fullmatch(r"(.*)[._](\d{1,9})", name)
        if (
            found
            and found[1] not in names
            and any(f"_{found[1]}".endswith(f"_{s}") for s in sequences)
        ):
            items[found[1]].append((int(found[2]), name))
    return {whole: [name for _, name in sorted(parts)] for whole, parts in items.items()}
