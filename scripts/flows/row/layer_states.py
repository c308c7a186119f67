"""Compare the state after each layer of a prefill graph with PyTorch's, for one record."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgeproof import machine
from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import read_graph
from edgeproof.compare.cases import Cases
from edgeproof.compare.comparison import Measures
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import PREFILL
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.running.examine import examine
from edgeproof.running.loop import CheckLoop
from edgeproof.running.workers import Run
from edgeproof.running.workload import Workload
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from flows.row.cases import HIDDEN
from flows.row.records import Record
from flows.row.subject import Subject
from flows.row.taps import tap_residual_stream
from flows.row.torch_model import TorchModel, Wanted

FINAL_NORM = "final norm"


class _Layers(Cases):
    """One record, with the state after each layer as an output of its own.

    `layers` begins with the embeddings, which no layer has touched.
    """

    def __init__(self, record: Record, layers: np.ndarray) -> None:
        self._states = {f"layer {n}": state for n, state in enumerate(layers[1:])}
        self._states[FINAL_NORM] = record.hidden()
        self.path, self.cases, self.output_names = record.path, [record.id], list(self._states)

    def output(self, case: str, name: str) -> np.ndarray:
        return self._states[name]

    def stated_meaning(self, name: str) -> dict[str, Any]:
        return {"kind": "embedding"}


class _TappedWork(Workload):
    inputs_reach_every_sum = True

    def __init__(
        self, graph: Graph, layers: _Layers, taps: list[str], feed: Arrays, tokens: int
    ) -> None:
        super().__init__(graph, layers)
        self._taps = dict(zip(layers.output_names, [*taps, "hidden"], strict=True))
        self._feed, self._tokens = feed, tokens

    def feed(self, case: str) -> Arrays:
        return self._feed

    def runs(self, cases: Sequence[str]) -> list[Run]:
        def split(outputs: Arrays) -> list[Arrays]:
            return [{name: outputs[tap][0, : self._tokens] for name, tap in self._taps.items()}]

        return [replace(run, split=split) for run in super().runs(cases)]


def measure_layers(step: Step, subject: Subject, record: Record) -> dict[str, Measures]:
    """By the layers' names, in their order. The final norm comes last."""
    states = record.layers()
    if states is None:
        wanted = Wanted(tuple(record.ids), frozenset(["layers"]))
        states = TorchModel(step, subject.source)[wanted]["layers"]
    path, taps = step.hold(tap_residual_stream(subject.graph, "embeds", step.scratch()))
    layer_count = len(states) - 1
    if len(taps) != 2 * layer_count:
        raise StepError(
            f"{subject.graph.path} has {len(taps)} residual additions where {layer_count} layers "
            "need two each, so its layers cannot be told apart. Check that it is this model."
        )
    layer_outputs = taps[1::2]  # a layer adds its attention first, and then its feed-forward part

    graph, layers = read_graph(path), _Layers(record, states)
    tensors = dict.fromkeys(layers.output_names, HIDDEN["hidden"])
    judge = Judge(tensors, layers, PREFILL[subject.precision])
    feed = subject.io.feed(subject.shape, [record.ids])
    work = _TappedWork(graph, layers, layer_outputs, feed, len(record.ids))
    with CheckLoop(step, graph, RunOptions(machine.default_threads(8)), keep=False) as loop:
        return examine(loop, judge, work, with_controls=False).cases[record.id].outputs
