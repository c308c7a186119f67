"""The one judge of a graph's outputs against a reference. Nothing here runs a graph.

It asks two questions. Does rounding explain the difference? If not, the conversion has a bug. And
is the difference small enough for the task? If not, the precision is too coarse.
"""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, astuple
from functools import cached_property, partial
from typing import Any

import numpy as np

from edgeproof.compare import metrics, samples
from edgeproof.compare.cases import Cases, OutputOptions
from edgeproof.compare.comparison import Comparison
from edgeproof.compare.exact_gates import ExactComparison, Sides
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
        self.all_zero = set(names)
        self._scales = {name: self._learn_scale(output) for name, output in self.outputs.items()}
        self._noise: dict[str, NoiseModel] | None = None
        self._runs: RunsOfACase = lambda case: ({}, [])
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
        cases = (
            (dequantized(reference.output(case, name), tensor), reference.inputs(case))
            for case in reference.cases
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

    def _learn_scale(self, output: Output) -> Scale:
        meaning, is_filled = output.meaning, False
        is_a_softmax = meaning.kind == "probabilities" and meaning.axis == -1
        scale = Scale(is_a_softmax, lone=0.1 if self.limits.precision == "fp32" else 1.0)
        for case in self.reference.cases:
            values, counted = output.signal(case)
            is_filled |= bool(counted.any())
            if counted.any() and (values.dtype.kind in "US" or values.any()):
                self.all_zero.discard(output.name)
            if values.dtype.kind == "f" and values.size:
                scale.learn(as_rows(values), as_rows(counted))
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
        return len(samples.rows_of(self.reference.inputs(case)))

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
        self._runs, self._noise = runs, {name: NoiseModel(in_steps) for name in self.meanings}
        for case in cases:
            for name, model in self._noise.items():
                values, counted = self.outputs[name].signal(case)
                if values.dtype.kind == "f" and counted.any():
                    sizes = self._scales[name].sizes(as_rows(values))
                    model.learn(self._moved(case, name, counted), as_rows(counted), sizes)
        for name in self.meanings:
            known = (self.reference.rounding(case, name) for case in self.reference.cases)
            self._typical_rounding[name] = Rounding.typical(filter(None, known))

    def _nudged(self, case: str, name: str) -> tuple[np.ndarray, list[np.ndarray]]:
        own, copies = self._runs(case)
        runs = [run for run in (own, *copies) if name in run]
        if name in self._queries:
            runs = [self.as_compared(case, run) for run in runs]
        values = [dequantized(run[name], self.tensors[name]) for run in runs]
        return (values[0], values[1:]) if values else (np.zeros(0), [])

    def _moved(self, case: str, name: str, counted: np.ndarray) -> np.ndarray | None:
        own, copies = self._nudged(case, name)
        return moved_power(own, copies, counted) if own.shape == counted.shape else None

    def _noise_of(self, case: str, name: str, values: Values) -> Noise | None:
        if self._noise is None:
            return None
        precision, sizes = PRECISIONS[self.limits.precision], values.sizes
        recorded_bits = self.reference.mantissa_bits(case, name)
        bits = min(precision.mantissa_bits, recorded_bits)
        if precision.quantizes and self.tensors[name].dtype in ("float16", "bfloat16"):
            bits = min(bits, 10 if self.tensors[name].dtype == "float16" else 7)
        step = self.tensors[name].step if precision.quantizes else 0.0
        unit = 1.0 if values.meaning.kind == "probabilities" else sizes.typical
        # A value that is exactly right, such as a large constant, needs no allowance.
        floor = least_noise(sizes, bits, step, unit) * (values.error != 0)
        rounding = self._reference_rounding(case, name, sizes, recorded_bits)
        moved = self._moved(case, name, values.counted)
        counted = as_rows(values.counted)
        return self._noise[name].noise(moved, counted, sizes, floor, values.peaks, rounding)

    def _reference_rounding(self, case: str, name: str, sizes: Sizes, bits: int) -> Rounding:
        rounding = self.reference.rounding(case, name) or self._typical_rounding[name]
        most = _NOISIEST_REFERENCE[min(bits, 23)] * np.sqrt(np.square(sizes.of_rows).mean())
        plausible = rounding.overall <= most and np.isfinite(astuple(rounding)).all()
        return rounding if plausible else Rounding()

    def pool(self) -> Pool:
        """For the gates on all cases together."""
        gates_noise = self._noise is not None and not self.limits.fixed_by_user
        return Pool(self.meanings, self.limits, gates_noise)

    def screen(self, case: str, outputs: Arrays) -> Comparison:
        """Only the gates that no noise can open, and how far off the values look."""
        into = Comparison()
        with np.errstate(all="ignore"):
            outputs = self.as_compared(case, outputs)
            for name in self.outputs:
                if sides := self._compare_exactly(into, case, name, outputs[name]):
                    snr = metrics.row_snr_db(as_rows(sides[0]), as_rows(sides[1]))
                    into.outputs[name]["worst_row_snr_db"] = float(snr.min())
        return into

    def compare(self, case: str, outputs: Arrays, only: Iterable[str] = ()) -> Comparison:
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
        scale, reference = self._scales[name], self.reference
        values = Values(
            *sides,
            sizes=scale.sizes(as_rows(sides[0])),
            scale=scale,
            meaning=self.meanings[name],
            limits=self.limits,
            where=reference.where(case, name),
            samples=reference.samples(case),
        )
        values.noise = self._noise_of(case, name, values)
        return values

    def _compare_with_other_outputs(
        self, into: Comparison, case: str, output: Output, got: Arrays
    ) -> None:
        if output.meaning.boxes:
            kind, sides = KINDS[output.meaning.kind], (self.expected(case), got)
            checks = kind.judge_with_other_outputs(output, sides, self.limits, into)
            into.add(self.reference.where(case, output.name), *checks)
