"""The one judge of a graph's outputs against a reference. Nothing here runs a graph.

It asks two questions. Does rounding explain the difference? If not, the conversion has a bug. And
is the difference small enough for the task? If not, the precision is too coarse.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, astuple
from functools import cached_property, lru_cache, partial
from itertools import groupby
from typing import Any

import numpy as np

from edgeproof.compare import groups, metrics, samples
from edgeproof.compare.cases import Cases, OutputOptions
from edgeproof.compare.comparison import Comparison
from edgeproof.compare.exact_gates import ExactComparison, Sides
from edgeproof.compare.groups import Group, members_of
from edgeproof.compare.inference import infer, names_boxes, names_logits
from edgeproof.compare.kinds.registry import KINDS, parse_meaning
from edgeproof.compare.limits import Limits
from edgeproof.compare.meaning import LABEL_KINDS, Meaning
from edgeproof.compare.noise import Noise, NoiseModel, Rounding, least_noise, moved_power
from edgeproof.compare.output import Output, dequantized
from edgeproof.compare.pool import Pool
from edgeproof.compare.queries import in_order_of, query_outputs
from edgeproof.compare.sizes import Scale, Sizes, as_rows
from edgeproof.compare.value_gates import judge_values
from edgeproof.compare.values import Values
from edgeproof.errors import StepError
from edgeproof.graphs import Tensor
from edgeproof.graphs.precision import PRECISIONS
from edgeproof.steps.gates import Check
from edgeproof.storage.arrays import Arrays

OutputsOf = Callable[[str], Arrays]  # the graph's, for a case
# The graph's outputs for a case, and those of each nudged copy that ran it.
RunsOfACase = Callable[[str], tuple[Arrays, list[Arrays]]]
# A reference that differs more from its float64 run is another computation, such as a random one.
_NOISIEST_REFERENCE = {23: 10 ** (-50 / 20), 10: 10 ** (-25 / 20), 7: 10 ** (-15 / 20)}


class Judge:
    """Reads the whole reference, to refuse a bad one and to learn what each output is like.

    Until `learn_noise` is called, the precision's fixed limits stand in for the measured ones.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        reference: Cases,
        limits: Limits,
        options: OutputOptions | None = None,
    ) -> None:
        self.reference, self.limits = reference, limits
        self.tensors = self._with_tail(tensors)
        self.options = options = options or OutputOptions()
        names = reference.output_names
        if unknown := {*(options.logits or ()), *options.meanings} - set(names):
            raise StepError(
                f"there is no compared output {', '.join(sorted(unknown))} (found: "
                f"{', '.join(names)}). Fix --logits or --meaning."
            )
        self._alike = groups.in_groups(reference)
        self.inferred: list[str] = []  # the outputs whose kind nobody stated
        stated = {name: self._stated(name, options) for name in names}
        guess = not any(
            stated[name].get("kind") in LABEL_KINDS or names_logits(name) for name in names
        )
        self.meanings = {name: self._meaning(name, stated[name], options, guess) for name in names}
        if not self.meanings:
            raise self._nothing_to_compare("each output")
        self.outputs = self._outputs()
        self._queries = self._query_outputs()
        self._groups = self._alike if self._takes_groups() else reference.cases
        self.all_zero = set(names)
        self._scales = {name: self._learn_scale(output) for name, output in self.outputs.items()}
        self._noise: dict[str, NoiseModel] | None = None
        self._runs: RunsOfACase = lambda case: ({}, [])
        self._with_own_noise: Collection[str] = ()  # the cases that are not judged in a group
        self._typical_rounding: dict[str, Rounding] = {}

    def _with_tail(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        tail = self.reference.tail
        return {**tensors, tail.output: Tensor("float32", None)} if tail else tensors

    def _stated(self, name: str, options: OutputOptions) -> dict[str, Any]:
        stated, logits = self.reference.stated_meaning(name), options.logits
        if logits is not None and (name in logits) != (stated.get("kind") in LABEL_KINDS):
            stated.pop("kind", None)
        return stated | parse_meaning(options.meanings.get(name, {}), f"--meaning for {name}")

    def _meaning(
        self, name: str, stated: dict[str, Any], options: OutputOptions, may_guess_labels: bool
    ) -> Meaning:
        reference, tensor = self.reference, self.tensors[name]
        gives_labels = None if options.logits is None else name in options.logits
        if "kind" not in stated and not gives_labels:
            self.inferred.append(name)
        output = Output(name, tensor, Meaning(), reference)
        # Only a mask's values tell anything. Of other inputs, the shapes of a few do.
        has_masks = any("mask" in key.lower() for key in reference.inputs(reference.cases[0]))
        cases = (
            (output.expected(case), reference.inputs(members_of(case)[0]))
            for case in (reference.cases if has_masks else self._alike)
        )
        names = name, reference.stored_name(name)
        return infer(names, tensor, cases, stated, gives_labels, may_guess_labels)

    def _outputs(self) -> dict[str, Output]:
        return {
            name: Output(name, self.tensors[name], meaning, self.reference)
            for name, meaning in self.meanings.items()
        }

    def _query_outputs(self) -> list[str]:
        """Of a detector, whose queries may come in any order."""
        shapes = {name: x.shape for name, x in self.expected(self.reference.cases[0]).items()}
        for name, meaning in self.meanings.items():
            if meaning.kind == "detections":
                if shapes.get(meaning.boxes or "") != (*shapes[name][:2], 4):
                    raise StepError(
                        f"{name} needs an output of [picture, query, 4] beside it. Name that in "
                        f"its meaning, as {name}=detections,boxes=OUTPUT."
                    )
                return query_outputs(shapes, meaning.boxes)
        named = (name for name in shapes if names_boxes(name) and shapes[name][2:] == (4,))
        return query_outputs(shapes, next(named, None))

    def _takes_groups(self) -> bool:
        readings = [one for own in self.meanings.values() for one in (own, *own.rivals)]
        return not self._queries and all(
            KINDS[meaning.kind].takes_groups(meaning) and not (meaning.valid or meaning.id_columns)
            for meaning in readings
        )

    def _learn_scale(self, output: Output) -> Scale:
        meaning, is_filled = output.meaning, False
        is_a_softmax = meaning.kind == "probabilities" and meaning.axis == -1
        scale = Scale(is_a_softmax, lone=0.1 if self.limits.precision == "fp32" else 1.0)
        for case in self._groups:
            values, counted = output.signal(case)
            is_filled |= bool(counted.any())
            if counted.any() and (values.dtype.kind in "US" or values.any()):
                self.all_zero.discard(output.name)
            if values.dtype.kind == "f" and values.size:
                scale.learn(as_rows(values), as_rows(counted), len(members_of(case)))
        if not is_filled:
            raise self._nothing_to_compare(repr(output.name))
        return scale

    def _nothing_to_compare(self, which: str) -> StepError:
        return StepError(
            f"{self.reference.path}: {which} is empty or all masked in every case, so nothing "
            "would be compared. Record cases that fill it, or leave it out with --exclude."
        )

    def on(self, reference: Cases) -> "Judge":
        """For other cases of the same model, whose outputs mean the same."""
        meanings = {
            name: str(self.meanings[name])
            for name in reference.output_names
            if name in self.meanings
        }
        return Judge(self.tensors, reference, self.limits, OutputOptions(meanings=meanings))

    def for_graph(self, tensors: Mapping[str, Tensor], limits: Limits | None = None) -> "Judge":
        """For another conversion of the same model, whose noise is still to be learned."""
        other = copy.copy(self)
        other.tensors, other._noise = self._with_tail(tensors), None
        other.outputs = other._outputs()
        other.limits, other._typical_rounding = limits or self.limits, {}
        return other

    @cached_property
    def counted_rows(self) -> samples.CountedRows:
        """Of the distinct samples that had no part in choosing the graph."""
        return samples.distinct_rows(self.reference, self.reference.searched or ())

    @property
    def sample_count(self) -> int:
        return sum(map(len, self.counted_rows.values()))

    def batch_size(self, case: str) -> int:
        return samples.batch_size(self.reference.inputs(case))

    @property
    def logits(self) -> list[str]:
        return sorted(
            name for name, meaning in self.meanings.items() if meaning.kind in LABEL_KINDS
        )

    def describe(self, checks: Iterable[Check]) -> dict[str, Any]:
        """The report's `gates`. Of a limit that follows the noise, the one at the worst place."""
        applied = {check.name: check.limit for check in checks}
        return {
            **asdict(self.limits),
            "min_row_snr_db": applied.get("worst_row_snr_db", self.limits.min_row_snr_db),
            "max_relative_error": applied.get("relative_error", self.limits.max_relative_error),
            "logits": self.logits,
        }

    def expected(self, case: str) -> Arrays:
        return {name: output.expected(case) for name, output in self.outputs.items()}

    def as_compared(self, case: str, outputs: Arrays) -> Arrays:
        """A graph's outputs as floats, and with a detector's queries in the reference's order."""
        own = {n: dequantized(x, self.tensors[n]) for n, x in outputs.items() if n in self.meanings}
        if not self._queries:
            return own
        return in_order_of({name: self.outputs[name].expected(case) for name in self._queries}, own)

    def learn_noise(self, cases: Iterable[str], runs: RunsOfACase, in_steps: bool = False) -> None:
        """From now on, errors are judged against the noise that `runs` shows for those cases.

        `in_steps` says that the graph rounds activations to steps that many rows share.
        """
        cases = list(cases)
        self._with_own_noise = set(cases)
        self._learn_noise(
            cases, lambda case: ({}, []) if isinstance(case, Group) else runs(case), in_steps
        )

    def take_error_for_noise(self, cases: Collection[str], outputs_of: OutputsOf) -> None:
        """From now on, each case's own error is its noise."""

        def with_the_model_as_a_copy(case: str) -> tuple[Arrays, list[Arrays]]:
            return groups.joined_arrays(case, outputs_of) or {}, [self.expected(case)]

        self._with_own_noise = ()
        self._learn_noise(self.in_groups(cases), lru_cache(1)(with_the_model_as_a_copy), False)

    def _learn_noise(self, cases: Iterable[str], runs: RunsOfACase, in_steps: bool) -> None:
        self._runs, self._noise = runs, {name: NoiseModel(in_steps) for name in self.meanings}
        for case in cases:
            for name, model in self._noise.items():
                values, counted = self.outputs[name].signal(case)
                if values.dtype.kind == "f" and counted.any():
                    sizes = self._scales[name].sizes(as_rows(values), len(members_of(case)))
                    model.learn(self._moved(case, name, counted), as_rows(counted), sizes)
        for name in self.meanings:
            known = self.reference.known_rounding(name)
            self._typical_rounding[name] = Rounding.typical(known.values())
            self._with_own_noise = {*self._with_own_noise, *known}

    def in_groups(self, cases: Collection[str]) -> Iterator[str]:
        """Those cases, in the reference's order if any are grouped."""
        if len(self._groups) == len(self.reference.cases):
            yield from cases
            return
        for group in groups.only(self._groups, cases.__contains__):
            for is_alone, run in groupby(members_of(group), self._with_own_noise.__contains__):
                members = list(run)
                yield from members if is_alone or len(members) == 1 else [Group(members)]

    def _nudged(self, case: str, name: str) -> tuple[np.ndarray, list[np.ndarray]]:
        own, copies = self._runs(case)
        runs = [run for run in (own, *copies) if name in run]
        if name in self._queries:
            runs = [self.as_compared(case, run) for run in runs]
        values = [dequantized(run[name], self.tensors[name]) for run in runs]
        return (values[0], values[1:]) if values else (np.zeros(0), [])

    def _moved(self, case: str, name: str, counted: np.ndarray) -> np.ndarray | None:
        own, copies = self._nudged(case, name)
        if own.shape != counted.shape:
            return None
        return moved_power(own, copies, counted, len(members_of(case)))

    def _noise_of(self, case: str, name: str, values: Values) -> Noise | None:
        if self._noise is None:
            return None
        precision, sizes = PRECISIONS[self.limits.precision], values.sizes
        recorded_bits = self.reference.mantissa_bits(members_of(case)[0], name)
        bits = min(precision.mantissa_bits, recorded_bits)
        if precision.quantizes and self.tensors[name].dtype in ("float16", "bfloat16"):
            bits = min(bits, 10 if self.tensors[name].dtype == "float16" else 7)
        step = self.tensors[name].step if precision.quantizes else 0.0
        unit = sizes.of_cases
        if values.meaning.kind == "probabilities":
            unit = np.ones_like(unit)
        # A value that is exactly right, such as a large constant, needs no allowance.
        floor = least_noise(sizes, bits, step, unit) * (values.error != 0)
        rounding = self._reference_rounding(case, name, sizes, recorded_bits)
        moved = self._moved(case, name, values.counted)
        counted = as_rows(values.counted)
        return self._noise[name].noise(moved, counted, sizes, floor, values.peaks, rounding)

    def _reference_rounding(self, case: str, name: str, sizes: Sizes, bits: int) -> Rounding:
        own = None if isinstance(case, Group) else self.reference.rounding(case, name)
        rounding = own or self._typical_rounding[name]
        smallest = np.sqrt(sizes.by_case(np.square(sizes.of_rows)).mean(1).min())
        most = _NOISIEST_REFERENCE[min(bits, 23)] * smallest
        plausible = rounding.overall <= most and np.isfinite(astuple(rounding)).all()
        return rounding if plausible else Rounding()

    def pool(self) -> Pool:
        """For the gates on all cases together."""
        gates_noise = self._noise is not None and not self.limits.fixed_by_user
        return Pool(self.meanings, self.limits, gates_noise)

    def compare(self, case: str, outputs: Arrays, only: Iterable[str] = ()) -> Comparison:
        return self._compared(case, outputs, only).of_each_case(1)[0]

    def compare_all(
        self, cases: Collection[str], outputs_of: OutputsOf, screen: bool = False
    ) -> Iterator[tuple[str, Comparison]]:
        """A group that fails any gate is judged again in parts, until each such case stands alone.

        To `screen` is to apply only the gates that no noise can open, and to see how far off the
        values look.
        """
        compared = self._screened if screen else self._compared

        def each_case_of(case: str) -> Iterator[tuple[str, Comparison]]:
            members, outputs = members_of(case), groups.joined_arrays(case, outputs_of)
            found = None if outputs is None else compared(case, outputs)
            if isinstance(case, Group) and not (found and found.passed):
                for part in groups.parts_of(case):
                    yield from each_case_of(part)
            elif found:
                yield from zip(members, found.of_each_case(len(members)), strict=True)

        for case in self.in_groups(cases):
            yield from each_case_of(case)

    def _screened(self, case: str, outputs: Arrays) -> Comparison:
        into = Comparison()
        with np.errstate(all="ignore"):
            outputs = self.as_compared(case, outputs)
            for name in self.outputs:
                if sides := self._compare_exactly(into, case, name, outputs[name]):
                    snr = metrics.row_snr_db(as_rows(sides[0]), as_rows(sides[1]))
                    by_case = snr.reshape(len(members_of(case)), -1)
                    into.outputs[name]["worst_row_snr_db"] = by_case.min(1)
        return into

    def _compared(self, case: str, outputs: Arrays, only: Iterable[str] = ()) -> Comparison:
        into = Comparison()
        with np.errstate(all="ignore"):
            outputs = self.as_compared(case, outputs)
            for name in only or self.outputs:
                if sides := self._compare_exactly(into, case, name, outputs[name]):
                    judge_values(self._values(case, name, sides), name, into)
            for name in into.totals:
                self._compare_with_other_outputs(into, case, self.outputs[name], outputs)
        return into

    def _compare_exactly(
        self, into: Comparison, case: str, name: str, got: np.ndarray
    ) -> Sides | None:
        nudged, siblings = partial(self._nudged, case, name), self.outputs.values()
        exact = ExactComparison(self.outputs[name], case, self.limits, into, siblings, nudged)
        return exact.floats_left(got)

    def _values(self, case: str, name: str, sides: Sides) -> Values:
        scale, output = self._scales[name], self.outputs[name]
        values = Values(
            *sides,
            sizes=scale.sizes(as_rows(sides[0]), len(members_of(case))),
            scale=scale,
            meaning=self.meanings[name],
            limits=self.limits,
            where=output.where(case),
            samples=output.samples(case),
        )
        values.noise = self._noise_of(case, name, values)
        return values

    def _compare_with_other_outputs(
        self, into: Comparison, case: str, output: Output, got: Arrays
    ) -> None:
        if output.meaning.boxes:
            kind, sides = KINDS[output.meaning.kind], (self.expected(case), got)
            checks = kind.judge_with_other_outputs(output, sides, self.limits, into)
            into.add(output.where(case), *checks)
