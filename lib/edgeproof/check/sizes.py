"""Compare the graph at the sizes, and from the states, that the samples lack; and say which sizes
were compared."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from edgeproof.backends.options import RunOptions
from edgeproof.compare.judge import Judge
from edgeproof.compare.reference import Reference
from edgeproof.graphs import Graph
from edgeproof.graphs.sizes import Bounds, free_sizes, is_within, parse_bounds
from edgeproof.proof.computation import Computed
from edgeproof.proof.proving import Prover
from edgeproof.proof.restoring import Weights
from edgeproof.proof.result import Proof
from edgeproof.running.references import open_unseen, sizes_in
from edgeproof.running.workers import Schedule
from edgeproof.running.workload import Workload
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.unseen_file import SIZE, STREAM

_REACHED_STATES = 8  # from which a single step is checked
Sizes = Mapping[str, int]  # of each free axis


@dataclass
class OtherCases:
    """What became of each size."""

    compared: list[Sizes] = field(default_factory=list)  # and found right
    wrong: dict[str, Sizes] = field(default_factory=dict)  # by case
    refused_by_graph: list[Sizes] = field(default_factory=list)
    refused_by_model: list[Sizes] = field(default_factory=list)
    demanded: list[Sizes] = field(default_factory=list)  # refused, though within SIZES=
    bounds: Bounds = field(default_factory=dict)
    reference: Reference | None = None
    computed: Computed | None = None

    @classmethod
    def of_the_samples(cls, graph: Graph, reference: Reference, bounds: Bounds) -> "OtherCases":
        has_free_axes = bool(sizes_in(graph, reference, reference.cases[0]))
        cases = reference.cases if has_free_axes else ()
        compared: list[Sizes] = [sizes_in(graph, reference, case) or {} for case in cases]
        return cls(
            compared, refused_by_model=list(_refused_by_model(graph, reference)), bounds=bounds
        )

    def wanted_of(self, graph: Graph, unseen: Reference) -> dict[str, Sizes]:
        """Its cases within the bounds, and some steps of its stream; each with its sizes."""
        steps = [case for case in unseen.cases if case.startswith(STREAM)][1:]
        cases = [case for case in unseen.cases if case.startswith(SIZE)]
        cases += steps[:: len(steps) // _REACHED_STATES + 1]
        sizes = {case: sizes_in(graph, unseen, case) or {} for case in cases}
        return {case: own for case, own in sizes.items() if is_within(self._new(own), self.bounds)}

    def _new(self, sizes: Sizes) -> Sizes:
        usual = _by_axis(self.compared)
        return {axis: size for axis, size in sizes.items() if size not in usual.get(axis, ())}

    def add(self, computed: Computed, sizes: Mapping[str, Sizes]) -> None:
        self.computed, ran = computed, computed.examined.cases
        failing = computed.examined.failing() if computed.unexplained else []
        self.wrong = {case: sizes[case] for case in failing}
        self.refused_by_graph = [own for case, own in sizes.items() if case not in ran]
        self.demanded = [
            own for own in self.refused_by_graph if self._new(own).keys() & self.bounds
        ]
        self.compared += [sizes[case] for case in ran if case not in failing]

    def checks(self) -> Iterator[Check]:
        if self.computed and self.computed.examined.cases:
            named = in_words(next(iter(self.wrong.values()), {}))
            yield Check("other_cases_that_differ", len(self.wrong), "==", 0, named)
        if self.demanded:
            yield Check("sizes_refused", len(self.demanded), "==", 0, in_words(self.demanded[0]))

    def ends_not_compared(self) -> list[str]:
        """Of the ranges of SIZES=."""
        tried = _by_axis([*self.compared, *self.wrong.values(), *self.refused_by_graph])
        ends = ((axis, end) for axis, sizes in self.bounds.items() for end in {sizes[0], sizes[-1]})
        return sorted(f"{axis} {end}" for axis, end in ends if end not in tried.get(axis, ()))

    def describe(self) -> dict[str, dict[str, list[int]]]:
        """For each free axis. A size that also occurs in a case that is right is not at fault."""
        right = _by_axis(self.compared)
        described = {axis: {"compared": sizes} for axis, sizes in right.items()}
        others = {
            "wrong": self.wrong.values(),
            "refused_by_graph": self.refused_by_graph,
            "refused_by_model": self.refused_by_model,
        }
        for key, cases in others.items():
            for axis, sizes in _by_axis(cases).items():
                own = [size for size in sizes if size not in right.get(axis, ())]
                described.setdefault(axis, {"compared": []})[key] = own
        return described


def compare_other_cases(
    step: Step, judge: Judge, work: Workload, proof: Proof | None, threads: int, schedule: Schedule
) -> OtherCases:
    """They ask only whether the computation is the model's, so they need a proof that it is so on
    the samples. Raises `Incomplete` if runs remain."""
    graph, reference = work.graph, work.reference
    assert isinstance(reference, Reference)
    found = OtherCases.of_the_samples(graph, reference, parse_bounds(judge.options.sizes, graph))
    if not proof or proof.fault:
        return found
    unseen = open_unseen(step, reference, graph, judge.options)
    if not (unseen and (sizes := found.wanted_of(graph, unseen))):
        return found
    found.reference = unseen = unseen.only(list(sizes))
    weights = Weights.of(reference.path, reference.about, reference.weight_files)
    unseen.weight_files = list(weights.files)
    prover = Prover(step, judge.on(unseen), Workload(graph, unseen), RunOptions(threads), schedule)
    if computed := prover.on_other_cases(proof):
        found.add(computed, sizes)
    return found


def _refused_by_model(graph: Graph, reference: Reference) -> Iterator[Sizes]:
    with suppress(LookupError, TypeError):  # as in a reference that another tool wrote
        for stored in reference.about["unseen"]["refused"]:
            names = reference.inputs(reference.cases[0])
            shapes = {name: stored[reference.stored_input(name)] for name in names}
            yield from filter(None, [free_sizes(graph, shapes)])


def _by_axis(cases: Iterable[Sizes]) -> dict[str, list[int]]:
    found = defaultdict(set)
    for sizes in cases:
        for axis, size in sizes.items():
            found[axis].add(size)
    return {axis: sorted(sizes) for axis, sizes in found.items()}


def in_words(sizes: Sizes) -> str:
    return ", ".join(f"{axis} {size}" for axis, size in sizes.items())
