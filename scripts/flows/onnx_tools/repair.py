"""Graphs in which the baseline's nodes stand in for the graph's: for good, or on a switch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from edgeproof.graphs import Graph
from edgeproof.runtimes.options import RunOptions
from edgeproof.storage.arrays import Arrays
from flows.onnx_tools.builder import Draft
from flows.onnx_tools.regions import Cut, Region
from flows.onnx_tools.survey import HALF_MAX, MASK_LEVEL, typed_feed

_FLOAT = np.dtype(np.float32)


@dataclass(frozen=True)
class Trial:
    outputs: Arrays
    powers: dict[str, np.ndarray]  # for each suspect: of the baseline's values, and of its error


def save_repaired(cut: Cut, regions: Sequence[Region], work: Path) -> Graph:
    """The graph itself, but for those regions."""
    draft = _spliced(cut, regions, lambda draft, region, ours, theirs: theirs)
    return draft.save(work / "repaired.onnx", cut.graph.outputs)


class SwitchedGraph:
    """Holds both versions of each suspect, so that one load serves any choice of repairs."""

    def __init__(
        self,
        cut: Cut,
        suspects: Mapping[str, Sequence[Region]],
        options: RunOptions,
        work: Path,
        log: Path,
    ) -> None:
        self._cut, self._suspects = cut, suspects
        self._switches = {name: f"edgeproof:switch:{n}" for n, name in enumerate(suspects)}
        self._owners = {r.tensor: name for name, regions in suspects.items() for r in regions}
        self._meters: dict[str, tuple[str, str]] = {}
        regions = [region for group in suspects.values() for region in group]
        draft = _spliced(cut, regions, self._switch)
        draft.inputs += [
            helper.make_tensor_value_info(name, TensorProto.BOOL, [])
            for name in self._switches.values()
        ]
        outputs = [*cut.graph.outputs, *(name for pair in self._meters.values() for name in pair)]
        self.runner = draft.load(work / "switchboard.onnx", outputs, options, log)

    def run(self, feed: Arrays, repaired: Collection[str]) -> Trial:
        switches = {tensor: np.array(name in repaired) for name, tensor in self._switches.items()}
        values = self.runner.run(typed_feed(self._cut.graph, feed) | switches).outputs
        powers = {name: np.zeros(2) for name in self._suspects}
        for tensor, name in self._owners.items():
            meter = self._meters.get(tensor)
            powers[name] += [values.pop(reading) for reading in meter] if meter else [1, np.inf]
        return Trial(values, powers)

    def _switch(self, draft: Draft, region: Region, ours: str, theirs: str) -> str:
        cut = self._cut
        if cut.sketches[region.tensor].shape == cut.baseline_sketches[region.partner].shape:
            self._meters[region.tensor] = _meter(draft, ours, theirs)
        branches = {}
        for key, source in (("then_branch", theirs), ("else_branch", ours)):
            passed = helper.make_node("Identity", [source], [draft.fresh_name()])
            output = ValueInfoProto(name=passed.output[0])
            branches[key] = helper.make_graph([passed], key, [], [output])
        return draft.add("If", self._switches[self._owners[region.tensor]], **branches)


def _spliced(
    cut: Cut, regions: Sequence[Region], choose: Callable[[Draft, Region, str, str], str]
) -> Draft:
    """The graph, with each region's tensor taken from whatever `choose` makes of both versions."""
    draft, by_tensor = Draft(cut.graph), {region.tensor: region for region in regions}
    for node in cut.graph.nodes:
        copied = draft.copy(node)
        for slot, tensor in enumerate(node.output):
            if region := by_tensor.get(tensor):
                ours = copied.output[slot] = draft.fresh_name()
                chosen = choose(draft, region, ours, _stand_in(draft, cut, region))
                draft.add("Identity", chosen, output=tensor)
    return draft


def _stand_in(draft: Draft, cut: Cut, region: Region) -> str:
    """Compute the region's tensor the baseline's way, in the baseline's types."""
    given = dict(region.given)
    for theirs, ours in region.given.items():
        if ours in cut.sketches and cut.sketches[ours].dtype != cut.baseline_sketches[theirs].dtype:
            given[theirs] = draft.cast(ours, cut.baseline_sketches[theirs].dtype)
    prefix = draft.borrow(cut.baseline, region.baseline_nodes, given)
    made = given.get(region.partner, prefix + region.partner)
    have, want = cut.baseline_sketches[region.partner].dtype, cut.sketches[region.tensor].dtype
    if have == want:
        return made
    if want == np.float16 and have.kind == "f":  # a mask must stay finite
        made = draft.add("Max", made, draft.constant(have.type(-HALF_MAX)))
    return draft.cast(made, want)


def _meter(draft: Draft, ours: str, theirs: str) -> tuple[str, str]:
    """Sum signal and error inside the graph, so that no activation has to leave it."""
    floor = draft.constant(np.float32(MASK_LEVEL))
    ours, theirs = (draft.cast(name, _FLOAT) for name in (ours, theirs))
    # Masks count as equal however low they are, and as no signal.
    masked = draft.add("Less", theirs, draft.constant(np.nextafter(_FLOAT.type(MASK_LEVEL), 0)))
    zero = draft.constant(np.float32(0))
    error = draft.add(
        "Where",
        masked,
        draft.add("Relu", draft.add("Sub", ours, floor)),
        draft.add("Sub", ours, theirs),
    )
    signal = draft.add("Where", masked, zero, theirs)
    first, second = (draft.add("ReduceSumSquare", name, keepdims=0) for name in (signal, error))
    return first, second
