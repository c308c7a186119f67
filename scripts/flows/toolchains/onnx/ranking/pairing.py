"""Find, for each activation of a graph, the one that plays its part in the baseline.

Downstream of a fault all values differ, and exporters reuse numbered names for other tensors. So
the walk follows the structure from the inputs on, and names and values add their votes.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from edgeproof.compare import metrics
from flows.toolchains.onnx.ranking.network import Network
from flows.toolchains.onnx.ranking.survey import Sketch, unmasked

# These change how a value is stored, and not what it means.
RECODING = {
    "Cast", "DequantizeLinear", "Dropout", "DynamicQuantizeLinear", "Identity", "QuantizeLinear",
}  # fmt: skip
_FAMILY = {
    "DynamicQuantizeMatMul": "MatMul",
    "FusedMatMul": "MatMul",
    "GatherBlockQuantized": "Gather",
    "MatMulInteger": "MatMul",
    "MatMulNBits": "MatMul",
}
_COMMUTING = {"Add", "Mul", "And", "Or", "Max", "Min", "Sum", "Equal"}
_LOOK_AHEAD = 6  # nodes: enough to tell a query from a key from a value
_WIDEST_GAP = 200  # tensors searched where the two graphs are built differently
_ENOUGH = 1.0  # of the votes in `_Pairing.score`

_Features = list[dict[object, float]]  # one for each step ahead


class _Side:
    """One of the two graphs, with what its survey saw."""

    def __init__(self, network: Network, sketches: Mapping[str, Sketch]) -> None:
        self.network, self.sketches = network, sketches
        self._uses: dict[str, _Features] = {}

    def op_type(self, tensor: str) -> str:
        network = self.network
        return network.nodes[network.maker[tensor]].op_type if tensor in network.maker else ""

    def family(self, tensor: str) -> str:
        return _FAMILY.get(self.op_type(tensor), self.op_type(tensor))

    def sources(self, tensor: str) -> list[str]:
        network = self.network
        return network.data_inputs(network.maker[tensor]) if tensor in network.maker else []

    def origin(self, tensor: str) -> str:
        while self.op_type(tensor) in RECODING and (sources := self.sources(tensor)):
            tensor = sources[0]
        return tensor

    def weights(self, tensor: str) -> set[str]:
        network = self.network
        names = network.reads[network.maker[tensor]]
        return {network.stored[name] for name in names if name in network.stored}

    def products(self, tensor: str) -> list[str]:
        network = self.network
        made = (name for node in network.readers[tensor] for name in network.writes[node])
        return [name for name in made if name in network.activations]

    def clamped(self, tensor: str) -> str | None:
        """What a Relu or a Clip makes of `tensor`, if nothing else reads it."""
        made = self.products(tensor)
        return made[0] if len(made) == 1 and self.op_type(made[0]) in ("Relu", "Clip") else None

    def ahead(self, starts: list[str], taken: Callable[[str], bool]) -> Iterator[tuple[str, int]]:
        """The nearest tensors after `starts` that are not taken, each with its distance."""
        queue, seen = deque((name, 0) for name in starts), set(starts)
        while queue and len(seen) < _WIDEST_GAP + len(starts):
            tensor, distance = queue.popleft()
            for name in self.products(tensor):
                if name not in seen and (not taken(name) or self.op_type(name) in RECODING):
                    seen.add(name)
                    queue.append((name, distance + 1))
                    if not taken(name):
                        yield name, distance + 1

    def nearest(self, tensor: str, taken: Callable[[str], bool]) -> set[str]:
        """The taken tensors that `tensor` is computed from."""
        found, pending = set(), self.sources(tensor)
        seen: set[str] = set()
        while pending and len(seen) < _WIDEST_GAP:
            if taken(name := pending.pop()):
                found.add(name)
            elif name not in seen:
                seen.add(name)
                pending += self.sources(name)
        return found

    def uses(self, tensor: str) -> _Features:
        """What happens to a tensor next."""
        if tensor in self._uses:
            return self._uses[tensor]
        steps: _Features = [defaultdict(float) for _ in range(_LOOK_AHEAD)]
        level = [tensor]
        for features in steps:
            following: dict[str, None] = {}
            for source in level:  # grows as it is read: recoding is no step
                if source in self.network.outputs:
                    features["output", source] += 1
                for made in self.products(source):
                    family = self.family(made)
                    if family in RECODING:
                        level.append(made)
                        continue
                    slot = 0 if family in _COMMUTING else self.sources(made).index(source)
                    shape = self.sketches[made].shape if made in self.sketches else None
                    features[family, slot, shape, len(self.sources(made))] += 1
                    for content in self.weights(made):
                        features[content] += 1 / 8
                    following[made] = None
            level = list(following)[:_WIDEST_GAP]
        self._uses[tensor] = steps
        return steps


class _Pairing:
    def __init__(self, graph: _Side, baseline: _Side) -> None:
        self.graph, self.baseline = graph, baseline
        self.pairs = {value.name: value.name for value in graph.network.inputs}
        self.taken = set(self.pairs.values())

    def walk(self) -> dict[str, str]:
        network = self.graph.network
        for tensor in dict.fromkeys([*network.activations, *network.outputs]):
            if tensor in self.pairs or tensor not in self.graph.sketches:
                continue
            if tensor in network.outputs and tensor in self.baseline.sketches:
                partner: str | None = tensor
            else:
                partner = self.recoded(tensor) or self.best(tensor)
            if partner:
                self.pairs[tensor] = partner
                self.taken.add(partner)
        return self.pairs

    def alike(self, tensor: str, other: str) -> bool:
        ours, theirs = self.graph.sketches.get(tensor), self.baseline.sketches.get(other)
        if not ours or not theirs:
            return False
        return ours.shape == theirs.shape and ours.dtype.kind == theirs.dtype.kind

    def recoded(self, tensor: str) -> str | None:
        """A cast pairs with the baseline's own cast, or else with what its input paired with."""
        source = tensor
        while source not in self.pairs and self.graph.op_type(source) in RECODING:
            source = self.graph.sources(source)[0]
        if source not in self.pairs:
            return None
        partner = self.pairs[source]
        for other, _ in self.baseline.ahead([partner], self.taken.__contains__):
            if (
                self.baseline.op_type(other) == self.graph.op_type(tensor)
                and self.baseline.origin(other) == self.baseline.origin(partner)
                and self.alike(tensor, other)
            ):
                return other
        # Quantizers drop a Relu, since the range of their QuantizeLinear does its work.
        if self.graph.op_type(tensor) == "DequantizeLinear" and not self.graph.clamped(tensor):
            partner = self.baseline.clamped(partner) or partner
        return partner if self.alike(tensor, partner) else None

    def best(self, tensor: str) -> str | None:
        behind = self.graph.nearest(tensor, self.pairs.__contains__)
        starts = sorted({self.baseline.origin(self.pairs[name]) for name in behind})
        candidates = [
            (other, distance)
            for other, distance in self.baseline.ahead(starts, self.taken.__contains__)
            if self.alike(tensor, other)
        ]
        direct = [other for other, _ in candidates if self.same_step(tensor, other)]
        weights = self.graph.weights(tensor)
        if len(direct) == 1 and weights == self.baseline.weights(direct[0]):
            return direct[0]
        # Such a tensor also takes the dropped Relu's name, though it holds the Relu's input.
        readers = [self.graph.op_type(name) for name in self.graph.products(tensor)]
        if len(direct) == 1 and readers == ["QuantizeLinear"] and self.baseline.clamped(direct[0]):
            return direct[0]
        scores = {other: self.score(tensor, other) - far / 100 for other, far in candidates}
        partner = max(scores, key=scores.__getitem__, default=None)
        if partner is None or scores[partner] < _ENOUGH:
            return None
        # Where the graph spells out what the baseline fuses, a later tensor is the true partner.
        held = self.score(tensor, partner)
        for later, distance in self.graph.ahead([tensor], self.pairs.__contains__):
            if (
                self.alike(later, partner)
                and self.graph.op_type(later) not in RECODING
                and self.graph.nearest(later, self.pairs.__contains__) == behind
                and self.score(later, partner) - distance / 100 > held
            ):
                return None
        return partner

    def same_step(self, tensor: str, other: str) -> bool:
        """Whether the same kind of node makes both, from inputs that are paired."""
        graph, baseline = self.graph, self.baseline
        if graph.family(tensor) != baseline.family(other):
            return False
        paired = (
            self.pairs.get(s) or self.pairs.get(graph.origin(s)) for s in graph.sources(tensor)
        )
        ours = [baseline.origin(name or "") for name in paired]
        return sorted(ours) == sorted(map(baseline.origin, baseline.sources(other)))

    def score(self, tensor: str, other: str) -> float:
        graph, baseline = self.graph, self.baseline
        ours = {self.pairs[name] for name in graph.nearest(tensor, self.pairs.__contains__)}
        theirs = baseline.nearest(other, self.taken.__contains__)
        same_inputs = set(map(baseline.origin, ours)) == set(map(baseline.origin, theirs))
        snr_db = metrics.snr_db(
            *unmasked(baseline.sketches[other].sample, graph.sketches[tensor].sample)
        )
        slots = [
            side.network.writes[side.network.maker[name]].index(name)
            for side, name in ((graph, tensor), (baseline, other))
        ]
        return (
            0.8 * (self.same_step(tensor, other) and slots[0] == slots[1])
            + 0.3 * (graph.family(tensor) == baseline.family(other))
            + 0.3 * bool(graph.weights(tensor) & baseline.weights(other))
            + 0.6 * (tensor == other)
            + 2.0 * _overlap(graph.uses(tensor), baseline.uses(other))
            + float(np.interp(snr_db, [10, 40, 120], [0, 1.0, 1.4]))
            - 0.5 * (not same_inputs)
        )


def _overlap(first: _Features, second: _Features) -> float:
    """From 0 to 1. Each step further on counts half as much."""
    overlap = 0.0
    for depth, (ours, theirs) in enumerate(zip(first, second, strict=True)):
        shared = sum(min(weight, theirs.get(key, 0.0)) for key, weight in ours.items())
        either = sum(ours.values()) + sum(theirs.values()) - shared
        overlap += (shared / either if either else 1.0) / 2 ** (depth + 1)
    return overlap


def pair_tensors(
    graph: Network,
    graph_sketches: Mapping[str, Sketch],
    baseline: Network,
    baseline_sketches: Mapping[str, Sketch],
) -> dict[str, str]:
    """The graph's tensors that have a partner, in running order. Casts may share one."""
    return _Pairing(_Side(graph, graph_sketches), _Side(baseline, baseline_sketches)).walk()
