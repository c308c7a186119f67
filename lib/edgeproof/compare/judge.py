"""The one judge of a graph's outputs against a reference. Nothing here runs a graph.

It asks two questions. Does rounding explain the difference? If not, the conversion has a bug. And
is the difference small enough for the task? If not, the precision is too coarse.
"""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, astuple, replace
from functools import cached_property
from typing import Any

import numpy as np

from edgeproof.compare import detections, metrics, samples, tasks
from edgeproof.compare.comparison import Comparison, Pool, place
from edgeproof.compare.limits import PRECISIONS, Limits
from edgeproof.compare.meaning import LABEL_KINDS, Meaning, infer, masks, names_boxes, names_logits
from edgeproof.compare.noise import Noise, NoiseModel, Rounding, least_noise, moved_power
from edgeproof.compare.reference import Cases, OutputOptions
from edgeproof.compare.sizes import Scale, Sizes, as_rows
from edgeproof.compare.values import Values
from edgeproof.errors import StepError
from edgeproof.graphs import Tensor
from edgeproof.steps.gates import Check
from edgeproof.storage.arrays import Arrays

# The graph's outputs for a case, and those of each nudged copy that ran it.
NoiseRuns = Callable[[str], tuple[Arrays, list[Arrays]]]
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
        options = options or OutputOptions()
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
        self._queries = self._query_outputs()
        self.all_zero = set(names)
        self._scales = self._learn_scales()
        self._noise: dict[str, NoiseModel] | None = None
        self._runs: NoiseRuns = lambda case: ({}, [])
        self._typical_rounding: dict[str, Rounding] = {}

    def _with_tail(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        tail = self.reference.tail
        return {**tensors, tail.output: Tensor("float32", None)} if tail else tensors

    def _stated(self, name: str, options: OutputOptions) -> dict[str, Any]:
        stated, logits = self.reference.stated_meaning(name), options.logits
        if logits is not None and (name in logits) != (stated.get("kind") in LABEL_KINDS):
            stated.pop("kind", None)
        return stated | Meaning.parse(options.meanings.get(name, {}), f"--meaning for {name}")

    def _meaning(
        self, name: str, stated: dict[str, Any], options: OutputOptions, may_guess_labels: bool
    ) -> Meaning:
        reference, labels = (
            self.reference,
            None if options.logits is None else name in options.logits,
        )
        self.inferred += [name] if "kind" not in stated and not labels else []
        cases = ((self._expected(case, name), reference.inputs(case)) for case in reference.cases)
        names = name, reference.stored_name(name)
        return infer(names, self.tensors[name], cases, stated, labels, may_guess_labels)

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
                return detections.query_outputs(shapes, meaning.boxes)
        named = (name for name in shapes if names_boxes(name) and shapes[name][2:] == (4,))
        return detections.query_outputs(shapes, next(named, None))

    def _learn_scales(self) -> dict[str, Scale]:
        reference, scales, filled = self.reference, {}, set()
        for name, meaning in self.meanings.items():
            softmax = meaning.kind == "probabilities" and meaning.axis == -1
            scales[name] = Scale(softmax, lone=0.1 if self.limits.precision == "fp32" else 1.0)
            for case in reference.cases:
                values, counted = self._signal(case, name)
                if counted.any():
                    filled.add(name)
                    self.all_zero -= {name} if values.dtype.kind in "US" or values.any() else set()
                if values.dtype.kind == "f" and values.size:
                    scales[name].learn(as_rows(values), as_rows(counted))
        if len(filled) < len(self.meanings) or not filled:
            which = next(
                (repr(name) for name in self.meanings if name not in filled), "each output"
            )
            raise StepError(
                f"{reference.path}: {which} is empty or all masked in every case, so nothing would "
                "be compared. Record cases that fill it, or leave it out with --exclude."
            )
        return scales

    def for_graph(self, tensors: Mapping[str, Tensor], limits: Limits | None = None) -> "Judge":
        """For another conversion of the same model, whose noise is still to be learned."""
        other = copy.copy(self)
        other.tensors, other._noise = self._with_tail(tensors), None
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
        return {name: self._expected(case, name) for name in self.meanings}

    def counted(self, case: str, name: str) -> np.ndarray:
        """Where an output is no padding."""
        return self._unpadded(case, name, self._expected(case, name))

    def as_compared(self, case: str, outputs: Arrays) -> Arrays:
        """A graph's outputs as floats, and with a detector's queries in the reference's order."""
        own = {n: self._dequantized(n, x) for n, x in outputs.items() if n in self.meanings}
        if not self._queries:
            return own
        return detections.in_order_of({n: self._expected(case, n) for n in self._queries}, own)

    def _expected(self, case: str, name: str) -> np.ndarray:
        return self._dequantized(name, self.reference.output(case, name))

    def _dequantized(self, name: str, values: np.ndarray) -> np.ndarray:
        quantization = self.tensors[name].quantization
        if not quantization or values.dtype.kind not in "iu":
            return values
        return ((values.astype(np.float64) - quantization[1]) * quantization[0]).astype(np.float32)

    def _unpadded(self, case: str, name: str, expected: np.ndarray) -> np.ndarray:
        meaning = self.meanings[name]
        rank = max(expected.ndim, 1)
        columns = expected.shape[-1] if expected.size and expected.ndim else 1 << 62
        if not -rank <= (meaning.axis or 0) < rank or any(
            not -columns <= column < columns for column in meaning.id_columns
        ):
            raise StepError(
                f"{name} is {list(expected.shape)}, so it cannot be {meaning}. Fix its meaning."
            )
        return meaning.counted(expected.shape, self.reference.inputs(case) if meaning.valid else {})

    def _signal(self, case: str, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The reference with 0 for padding and masks, and where it has neither."""
        expected = self._expected(case, name)
        counted = self._unpadded(case, name, expected)
        if expected.dtype.kind != "f":
            return expected, counted
        if np.isnan(expected).any(where=counted):
            raise StepError(
                f"{self.reference.path}: the reference itself has NaN in {name!r} of case "
                f"{case!r}. Fix the model or its input, and record it again."
            )
        counted = np.asarray(counted & ~masks(np.where(counted, expected, 0)))
        return np.where(counted, expected, 0).astype(np.float64), counted

    def learn_noise(self, cases: Iterable[str], runs: NoiseRuns, in_steps: bool = False) -> None:
        """From now on, errors are judged against the noise that `runs` shows for those cases.

        `in_steps` says that the graph rounds activations to steps that many rows share.
        """
        self._runs, self._noise = runs, {name: NoiseModel(in_steps) for name in self.meanings}
        for case in cases:
            for name, model in self._noise.items():
                values, counted = self._signal(case, name)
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
        found = [self._dequantized(name, run[name]) for run in runs]
        return (found[0], found[1:]) if found else (np.zeros(0), [])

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
        return Pool(self.limits, self._noise is not None and not self.limits.fixed_by_user)

    def screen(self, case: str, outputs: Arrays) -> Comparison:
        """Only the gates that no noise can open, and how far off the values look."""
        return self._compare_all(case, outputs, self.meanings, brief=True)

    def compare(self, case: str, outputs: Arrays, only: Iterable[str] = ()) -> Comparison:
        return self._compare_all(case, outputs, only or self.meanings, brief=False)

    def _compare_all(
        self, case: str, outputs: Arrays, names: Iterable[str], brief: bool
    ) -> Comparison:
        into = Comparison()
        with np.errstate(all="ignore"):
            outputs = self.as_compared(case, outputs)
            for name in names:
                if not (sides := self._compare_exactly(into, case, name, outputs[name])):
                    continue
                expected, got, counted = sides
                if brief:
                    error = metrics.row_snr_db(as_rows(expected), as_rows(got))
                    into.outputs[name]["worst_row_snr_db"] = float(error.min())
                    continue
                scale = self._scales[name]
                sizes = scale.sizes(as_rows(expected))
                values = Values(expected, got, counted, sizes, self.meanings[name], self.limits)
                values.noise = self._noise_of(case, name, values)
                values.samples = self.reference.samples(case)
                values.judge(into, name, self.reference.where(case, name), scale)
            for name, meaning in self.meanings.items():
                if meaning.kind == "detections" and {name, meaning.boxes} <= into.totals.keys():
                    self._compare_detections(into, case, name, outputs)
        return into

    def _compare_detections(self, into: Comparison, case: str, name: str, outputs: Arrays) -> None:
        meaning, tolerance = self.meanings[name], self.limits.max_probability_difference
        counts, expected = np.zeros(3, int), self.expected(case)
        for picture in range(len(expected[name])):
            right, found = (
                detections.Queries(x[name][picture], x[meaning.boxes or ""][picture], meaning.axis)
                for x in (expected, outputs)
            )
            sure, new = right.sure(), found.detections(detections.THRESHOLD)
            counts += len(sure), found.lacks(sure, tolerance), right.lacks(new, tolerance)
        total, lost, added = counts.tolist()
        into.outputs[name].update(detections=total, lost_detections=lost, added_detections=added)
        if self.limits.task_gate("max_probability_difference"):
            check = Check("changed_detections", lost + added, "<=", 0)
            into.add(self.reference.where(case, name), check)

    def _compare_exactly(
        self, into: Comparison, case: str, name: str, got: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """Shape, type, masks and ids. Returns both sides and what counts, if floats remain."""
        expected, got = self._expected(case, name), self._dequantized(name, got)
        where = self.reference.where(case, name)
        measures = into.outputs[name] = {"shape": got.shape}
        shapes = f"graph {list(got.shape)}, reference {list(expected.shape)}"
        dtypes = f"graph {got.dtype}, reference {expected.dtype}"
        checks = [
            Check("shape_matches", expected.shape == got.shape, "==", True, shapes),
            Check("dtype_matches", self._same_type(expected, got), "==", True, dtypes),
        ]
        into.add(where, *checks, bug=True)
        if not all(check.passed for check in checks):
            return None
        if not expected.size:
            measures["exact"] = True
            return None
        unpadded = self._unpadded(case, name, expected)
        if expected.dtype.kind == "S":
            expected = np.char.decode(expected, errors="replace")
        measures["exact"] = bool(np.all(expected == got, where=unpadded))
        if expected.dtype.kind != "f":
            self._compare_ids(
                into, case, name, expected, got, np.asarray(unpadded & (expected != got))
            )
            return None
        signal, counted = self._signal(case, name)
        counted = self._compare_masks(into, where, measures, expected, got, unpadded, counted)
        if measures["nonfinite"]:
            return None
        meaning = self.meanings[name]
        if meaning.kind == "ids" or meaning.id_columns:
            ids = np.full(expected.shape, not meaning.id_columns)
            as_rows(ids)[:, list(meaning.id_columns)] = True
            wrong = np.asarray(ids & counted & (np.abs(got - signal) > max(0.5, self.limits.atol)))
            self._compare_ids(into, case, name, expected, np.rint(got), wrong)
            counted = np.asarray(counted & ~wrong)
        if not counted.any():
            return None
        return np.where(counted, signal, 0), np.where(counted, got.astype(np.float64), 0), counted

    def _same_type(self, expected: np.ndarray, got: np.ndarray) -> bool:
        """Widths may differ, but a graph that gives halves is no fp32 graph."""
        if self.limits.precision == "fp32" and got.dtype == np.float16 != expected.dtype:
            return False
        return any(
            {expected.dtype.kind, got.dtype.kind} <= set(kinds) for kinds in ("f", "biu", "US")
        )

    def _compare_masks(
        self,
        into: Comparison,
        where: str,
        measures: dict[str, Any],
        expected: np.ndarray,
        got: np.ndarray,
        unpadded: np.ndarray,
        counted: np.ndarray,
    ) -> np.ndarray:
        """Masks and infinities must lie at the same places. Returns where values remain."""
        limits = self.limits
        if limits.mask_below is not None:
            both = (expected <= limits.mask_below) & (got <= limits.mask_below)
            unpadded, counted = unpadded & ~both, counted & ~both
        masked = unpadded & ~counted
        stray, moved = unpadded & ~np.isfinite(got), 0
        if masked.any():
            expected, got = expected.astype(np.float64), got.astype(np.float64)
            # A converter must clamp a mask that its type cannot hold. Any other mask does as well.
            clamped = np.isfinite(expected) & (expected < -PRECISIONS[limits.precision].largest)
            same = (expected == got) | (clamped & masks(np.where(unpadded, got, 0)) & (got < 0))
            stray = (stray | (masked & np.isinf(expected))) & ~(masked & same)
            near = np.abs(got - expected) <= limits.max_relative_error * np.abs(expected)
            moved = int(np.count_nonzero(masked & ~(same | near | stray)))
        measures.update(masked=int(masked.sum()), nonfinite=int(stray.sum()))
        into.add(where, Check("nonfinite_mismatches", measures["nonfinite"], "==", 0), bug=True)
        if masked.any():
            into.add(where, Check("mask_mismatches", moved, "==", 0), bug=True)
        return np.asarray(counted)

    def _compare_ids(
        self,
        into: Comparison,
        case: str,
        name: str,
        expected: np.ndarray,
        got: np.ndarray,
        wrong: np.ndarray,
    ) -> None:
        measures, tensor = into.outputs[name], self.tensors[name]
        if wrong.any() and (scores := self._top_k_scores(case, name)) is not None:
            rows = as_rows(expected), as_rows(got), as_rows(scores)
            tied = tasks.tied_places(*rows, self.limits.tie_margin).reshape(wrong.shape)
            measures["ties"], wrong = int((wrong & tied).sum()), wrong & ~tied
        measures["mismatches"] = count = int(wrong.sum())
        # A changed id always fails. Rounding is the cause if nudged copies change about as many.
        own, copies = self._nudged(case, name) if count else (got, [])
        ids = self.meanings[name].id_columns
        columns = list(ids) if ids else slice(None)
        flips = (
            np.count_nonzero(as_rows(own != x)[:, columns]) for x in copies if x.shape == own.shape
        )
        lossy = self.limits.precision != "fp32"
        by_chance = lossy and tensor.made_by in ("ArgMax", "ArgMin", "TopK") and wrong.size > 2
        explained = max((self.limits.max_excess or 0) ** 2 * max(flips, default=0), by_chance)
        bug = bool(count > min(explained, (wrong.size + 1) // 2))
        check = Check("exact_mismatches", count, "==", 0)
        if count:
            first = np.unravel_index(wrong.argmax(), wrong.shape)
            check = replace(check, detail=place(first, wrong.shape, self.reference.samples(case)))
        if bug or self.limits.max_drop is None:
            into.add(self.reference.where(case, name), check, bug=bug, doubt=1.01 * (bug and lossy))

    def _top_k_scores(self, case: str, name: str) -> np.ndarray | None:
        """The reference's scores, if `name` holds the indices of a top-k that gives both."""
        tensor = self.tensors[name]
        for other in self.meanings:
            if (
                tensor.made_by == "TopK"
                and other != name
                and self.tensors[other].node == tensor.node
            ):
                scores = self._expected(case, other)
                if scores.dtype.kind == "f" and scores.shape == self._expected(case, name).shape:
                    return scores
        return None
