"""Graphs in which the baseline's nodes stand in for the graph's: for good, or on a switch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import onnx_ir as ir

from edgeproof.backends.options import RunOptions
from edgeproof.graphs import Graph
from edgeproof.graphs.precision import HALF_MAX
from edgeproof.running.runner import Runner
from edgeproof.storage.arrays import Arrays
from flows.toolchains.onnx.builder import GraphBuilder
from flows.toolchains.onnx.ranking.regions import Cut, Region
from flows.toolchains.onnx.ranking.survey import MASK_LEVEL, save_untyped, typed_feed


@dataclass(frozen=True)
class Trial:
    outputs: Arrays
    powers: dict[str, np.ndarray]  # for each suspect: of the baseline's values, and of its error


def save_repaired(cut: Cut, regions: Sequence[Region], work: Path) -> Graph:
    """The graph itself, but for those regions."""
    builder = GraphBuilder(cut.graph.model.clone())
    for region in regions:
        _splice(builder, cut, region, lambda ours, theirs: theirs)
    outputs = [builder.values[name] for name in cut.graph.outputs]
    return save_untyped(builder, work / "repaired.onnx", outputs)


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
        self._builder = builder = GraphBuilder(cut.graph.model.clone())
        self._switches: dict[str, ir.Value] = {}
        self._meters: dict[str, list[ir.Value]] = {}
        for number, (name, regions) in enumerate(suspects.items()):
            switch = self._switches[name] = ir.val(
                f"edgeproof:switch:{number}", ir.DataType.BOOL, []
            )
            builder.graph.inputs.append(switch)
            for region in regions:
                _splice(builder, cut, region, partial(self._switch, switch, region))
        outputs = [
            *(builder.values[name] for name in cut.graph.outputs),
            *chain(*self._meters.values()),
        ]
        self.runner = Runner(save_untyped(builder, work / "switched.onnx", outputs), options, log)

    def run(self, feed: Arrays, repaired: Collection[str]) -> Trial:
        switches = {v.name: np.array(name in repaired) for name, v in self._switches.items()}
        values = self.runner.run(typed_feed(self._cut.graph, feed) | switches).outputs
        powers = {name: np.zeros(2) for name in self._suspects}
        for name, regions in self._suspects.items():
            for meter in (self._meters.get(region.tensor) for region in regions):
                powers[name] += [values.pop(v.name) for v in meter] if meter else [1, np.inf]
        return Trial(values, powers)

    def _switch(
        self, switch: ir.Value, region: Region, ours: ir.Value, theirs: ir.Value
    ) -> ir.Value:
        cut, branches = self._cut, {}
        if cut.sketches[region.tensor].shape == cut.baseline_sketches[region.partner].shape:
            self._meters[region.tensor] = _meter(self._builder, ours, theirs)
        for key, source in (("then_branch", theirs), ("else_branch", ours)):
            passed = ir.node("Identity", [source], outputs=[ir.val(f"{region.tensor}:{key}")])
            branches[key] = ir.Graph([], passed.outputs, nodes=[passed], name=key)
        return self._builder.add("If", switch, **branches)


def _splice(
    builder: GraphBuilder, cut: Cut, region: Region, choose: Callable[..., ir.Value]
) -> None:
    """From now on, the region's tensor is whatever `choose` makes of its two versions."""
    name = region.tensor
    ours, readers = builder.values[name], builder.values[name].uses()
    ours.name = f"{name}:unrepaired"
    chosen = choose(ours, _stand_in(builder, cut, region))
    builder.values[name] = builder.add("Identity", chosen, name=name)
    for node, slot in readers:
        node.replace_input_with(slot, builder.values[name])


def _stand_in(builder: GraphBuilder, cut: Cut, region: Region) -> ir.Value:
    """Compute the region's tensor the baseline's way, in the baseline's types."""
    given = {theirs: builder.values[ours] for theirs, ours in region.given.items()}
    for theirs, ours in region.given.items():
        if ours in cut.sketches and cut.sketches[ours].dtype != cut.baseline_sketches[theirs].dtype:
            given[theirs] = builder.cast(given[theirs], cut.baseline_sketches[theirs].dtype)
    made = given.get(region.partner) or builder.borrow(cut.baseline.model, region.partner, given)
    have, want = cut.baseline_sketches[region.partner].dtype, cut.sketches[region.tensor].dtype
    if have == want:
        return made
    if want == np.float16 and have.kind == "f":  # a mask must stay finite
        made = builder.add("Max", made, builder.constant(-HALF_MAX, have))
    return builder.cast(made, want)


def _meter(builder: GraphBuilder, ours: ir.Value, theirs: ir.Value) -> list[ir.Value]:
    """Sum signal and error inside the graph, so that no activation has to leave it."""
    add, level = builder.add, builder.constant(MASK_LEVEL, np.float32)
    ours, theirs = (builder.cast(value, np.float32) for value in (ours, theirs))
    # Masks count as equal however low they are, and as no signal.
    masked = add("Less", theirs, level)
    error = add("Where", masked, add("Relu", add("Sub", ours, level)), add("Sub", ours, theirs))
    signal = add("Where", masked, builder.constant(0, np.float32), theirs)
    return [add("ReduceSumSquare", value, keepdims=0) for value in (signal, error)]
