"""Cut a graph at its paired tensors, and keep the pieces that differ from the baseline's."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from flows.toolchains.onnx.ranking.network import Network, digest
from flows.toolchains.onnx.ranking.pairing import RECODING
from flows.toolchains.onnx.ranking.survey import Sketch

_MOST_AXES = 8  # a stored tensor with no more values than this may be a mere shape


@dataclass(frozen=True)
class Region:
    """The nodes behind one tensor of the graph, and the baseline's nodes that can replace them."""

    tensor: str
    partner: str
    nodes: list[int]
    baseline_nodes: list[int]  # none, where the baseline simply passes the value on
    given: dict[str, str]  # each baseline tensor that they read, and its partner in the graph
    blamed: int
    overflows: bool


class Cut:
    def __init__(
        self,
        graph: Network,
        sketches: Mapping[str, Sketch],
        baseline: Network,
        baseline_sketches: Mapping[str, Sketch],
        pairs: Mapping[str, str],
    ) -> None:
        self.graph, self.sketches = graph, sketches
        self.baseline, self.baseline_sketches = baseline, baseline_sketches
        halves = [t for t in pairs if t in graph.maker and self._narrowed(t, pairs[t])]
        # No repair helps that ends in a type too small for the right value: cut further on.
        self._overflowing = {t for t in halves if not baseline_sketches[pairs[t]].fits_fp16}
        self._overflowing.update(t for t in sketches if sketches[t].overflowed and t not in pairs)
        passing = self._overflowing | {t for t in halves if self._on_round_trip(t)}
        self.cuts = {t: p for t, p in pairs.items() if t not in passing or t in graph.outputs}
        self._partners = set(self.cuts.values())
        self._ours = _recipes(graph, sketches, self.cuts)
        self._theirs = _recipes(baseline, baseline_sketches, {p: p for p in self._partners})

    def _narrowed(self, tensor: str, partner: str) -> bool:
        return self.sketches[tensor].dtype == np.float16 != self.baseline_sketches[partner].dtype

    def _on_round_trip(self, tensor: str) -> bool:
        nodes = [self.graph.maker[tensor], *self.graph.readers[tensor]]
        return all(self.graph.nodes[node].op_type in RECODING for node in nodes)

    def regions(self) -> list[Region]:
        """In running order. A piece that is built just as the baseline's adds no error."""
        regions = []
        earlier: dict[str, str] = {}  # repairs read only these, so they cannot form a loop
        for tensor in sorted(self.cuts, key=lambda name: self.graph.maker.get(name, -1)):
            partner = self.cuts[tensor]
            if tensor in self.graph.maker and self._ours[tensor] != self._theirs.get(partner):
                regions.append(self._region(tensor, earlier))
            if tensor in self.graph.activations:
                earlier.setdefault(partner, tensor)
        return regions

    def _region(self, tensor: str, earlier: Mapping[str, str]) -> Region:
        partner = self.cuts[tensor]
        nodes, ends = self.graph.behind([tensor], self.cuts.__contains__)
        own = {self.cuts[name]: name for name in ends}
        theirs: list[int] = []
        needed = [partner]
        if partner not in own and partner in self.baseline.maker:
            theirs, needed = self.baseline.behind([partner], lambda t: t in own or t in earlier)
        given = {name: own.get(name) or earlier[name] for name in needed}
        overflows = [n for n in nodes if self._overflowing & set(self.graph.writes[n])]
        blamed = overflows[0] if overflows else self._odd_one(nodes, theirs)
        return Region(tensor, partner, nodes, theirs, given, blamed, bool(overflows))

    def _odd_one(self, nodes: list[int], theirs: list[int]) -> int:
        """Of the nodes that the baseline has no copy of, the one with the most weights."""
        graph, baseline = self.graph, self.baseline
        known = {_own_recipe(baseline, node, self._theirs) for node in theirs}
        working = [node for node in nodes if graph.carries_data(node)] or nodes[-1:]
        odd = [node for node in working if _own_recipe(graph, node, self._ours) not in known]
        if not odd:  # the wiring differs, or a node is missing
            return working[-1]
        contents = {baseline.stored.get(name) for node in theirs for name in baseline.reads[node]}
        node = max(odd, key=lambda n: self._weight_count(n, contents))
        twins = [n for n in theirs if baseline.operation(n) == graph.operation(node)]
        return self._decoder(node, twins[-1]) if len(odd) == 1 and twins else node

    def _weight_count(self, node: int, known: set[str | None]) -> int:
        graph = self.graph
        feeders, _ = graph.behind(graph.writes[node], graph.activations.__contains__)
        names = {name for n in feeders for name in graph.reads[n] if name in graph.stored}
        return sum(graph.sizes[name] for name in names if graph.stored[name] not in known)

    def _decoder(self, node: int, twin: int) -> int:
        """If `node` differs from its twin only in one computed weight, the node that makes it."""
        graph = self.graph
        differing = [
            ours
            for ours, theirs in zip(graph.reads[node], self.baseline.reads[twin], strict=False)
            if ours not in graph.activations and self._ours.get(ours) != self._theirs.get(theirs)
        ]
        if len(differing) != 1 or differing[0] in graph.stored or differing[0] not in graph.maker:
            return node
        maker = graph.maker[differing[0]]
        # The last Reshape of a longer decoding would tell the user less than `node` does.
        holds_weights = any(graph.sizes.get(name, 0) > _MOST_AXES for name in graph.reads[maker])
        return maker if holds_weights else node


def _recipes(
    network: Network, sketches: Mapping[str, Sketch], cuts: Mapping[str, str]
) -> dict[str, str]:
    """For each tensor, a digest of how it is computed from the cuts before it."""
    recipes = dict(network.stored)
    leaves = {t: (p, str(sketches[t].dtype) if t in sketches else "") for t, p in cuts.items()}
    for index, made in enumerate(network.writes):
        parts = [leaves.get(name) or recipes.get(name, name) for name in network.reads[index]]
        recipe = network.operation(index), parts
        for slot, name in enumerate(made):
            recipes.setdefault(name, digest(recipe, slot))
    return recipes


def _own_recipe(network: Network, node: int, recipes: Mapping[str, str]) -> str:
    """A node and its weights, whatever data it is given."""
    fixed = [recipes.get(name) for name in network.reads[node] if name not in network.activations]
    return digest(network.operation(node), fixed)
