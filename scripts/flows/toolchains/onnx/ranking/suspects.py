"""Rank a graph's nodes by the error that each adds itself, and by how much reaches the output."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeproof import machine
from edgeproof.backends.options import RunOptions
from edgeproof.compare import metrics
from edgeproof.console import progress
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.temporary import temporary_folder
from flows.toolchains.onnx.ranking.network import Network, load_networks
from flows.toolchains.onnx.ranking.pairing import pair_tensors
from flows.toolchains.onnx.ranking.regions import Cut, Region
from flows.toolchains.onnx.ranking.repair import SwitchedGraph
from flows.toolchains.onnx.ranking.survey import has_fp16, survey, unmasked

# Following a suspect to the output costs a run of each feed. Past the first few, it is spared those
# whose own error lies far below what another suspect has already brought to the output.
_FEWEST_FOLLOWED, _MOST_FOLLOWED, _FAR_BELOW_DB = 8, 96, 30.0


@dataclass(frozen=True)
class Suspect:
    name: str
    op_type: str
    baseline_name: str | None  # the node that does this work in the baseline
    nodes: list[str]  # all that its repair replaces
    overflows: bool  # the right value lies outside the range of fp16
    local_snr_db: float  # of its own output, when its inputs are right
    output_snr_db: float | None  # of the graph's outputs, when it alone is left unrepaired


class Suspects:
    """The suspects of one graph on some feeds, and a loaded graph in which to try repairs.

    `work` holds the weights of both networks. Use it in a `with` block.
    """

    def __init__(
        self,
        graph: Network,
        baseline: Network,
        feeds: Sequence[Arrays],
        options: RunOptions,
        work: Path,
        log: Path,
    ) -> None:
        ours = survey(graph, feeds, options, work, log)
        theirs = survey(baseline, feeds, options, work, log, ranges=has_fp16(ours))
        self.cut = Cut(graph, ours, baseline, theirs, pair_tensors(graph, ours, baseline, theirs))
        self.regions: dict[str, list[Region]] = defaultdict(list)  # in running order
        for region in self.cut.regions():
            self.regions[graph.nodes[region.blamed].name].append(region)
        self.switched = SwitchedGraph(self.cut, self.regions, options, work, log)
        self._feeds = feeds

    def __enter__(self) -> "Suspects":
        return self

    def __exit__(self, *_: object) -> None:
        self.switched.runner.close()

    def rank(self) -> list[Suspect]:
        """Worst first. A node that adds no error at all is no suspect."""
        everyone = set(self.regions)
        clean = [self.switched.run(feed, everyone) for feed in self._feeds]
        local = {name: _snr_db(sum(t.powers[name] for t in clean)) for name in self.regions}
        noisy = sorted((name for name in local if local[name] < math.inf), key=local.__getitem__)
        reach: dict[str, float] = {}
        with progress("suspects", min(len(noisy), _MOST_FOLLOWED)) as advance:
            for name in noisy[:_MOST_FOLLOWED]:
                worst = min(reach.values(), default=math.inf)
                if len(reach) >= _FEWEST_FOLLOWED and local[name] > worst + _FAR_BELOW_DB:
                    break
                alone = [self.switched.run(feed, everyone - {name}).outputs for feed in self._feeds]
                reach[name] = _output_snr_db([trial.outputs for trial in clean], alone)
                advance(1)
        noisy.sort(key=lambda name: reach.get(name, local[name]))
        return [self._suspect(name, local[name], reach.get(name)) for name in noisy]

    def _suspect(self, name: str, local_snr_db: float, output_snr_db: float | None) -> Suspect:
        graph, baseline, regions = self.cut.graph, self.cut.baseline, self.regions[name]
        replaced = sorted({node for region in regions for node in region.nodes})
        counterpart = max(
            reversed([node for node in regions[0].baseline_nodes if baseline.carries_data(node)]),
            key=lambda node: sum(baseline.sizes.get(name, 0) for name in baseline.reads[node]),
            default=None,
        )
        return Suspect(
            name,
            graph.nodes[regions[0].blamed].op_type,
            None if counterpart is None else baseline.nodes[counterpart].name,
            [graph.nodes[node].name for node in replaced],
            any(region.overflows for region in regions),
            local_snr_db,
            output_snr_db,
        )


def _snr_db(powers: np.ndarray | int) -> float:
    return float(metrics.decibels(*np.asarray(powers)))


def _output_snr_db(expected: Sequence[Arrays], got: Sequence[Arrays]) -> float:
    """Of the worst output, over all feeds together."""
    powers: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for right, tried in zip(expected, got, strict=True):
        for name, values in right.items():
            if values.shape != tried[name].shape:
                return -math.inf
            if values.dtype.kind in "biuf":
                first, second = unmasked(values, tried[name])
                with np.errstate(all="ignore"):
                    powers[name] += np.square(first).sum(), np.square(first - second).sum()
    return min(map(_snr_db, powers.values()), default=math.inf)


def rank_nodes(graph: Path, baseline: Path, feeds: Sequence[Arrays], work: Path) -> list[Suspect]:
    """The nodes of `graph` that add error, worst first. Only a log is left in `work`.

    It runs each feed once for each suspect, so give it few and small ones.
    """
    work.mkdir(parents=True, exist_ok=True)
    options, log = RunOptions(machine.default_threads(4)), work / "rank_nodes.runtime.log"
    with temporary_folder(work) as folder:
        networks = load_networks(graph, baseline, folder)
        with Suspects(*networks, feeds, options, folder, log) as suspects:
            return suspects.rank()
