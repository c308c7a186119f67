"""Does the runtime compute each quantized operator as the restored graph reads it?"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from edgeproof.backends.calls import Context, first_call
from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import read_graph
from edgeproof.compare.judge import Judge
from edgeproof.errors import Incomplete
from edgeproof.graphs import Graph
from edgeproof.graphs.kv_cache import Layout
from edgeproof.graphs.replayed import REPLAYED, Replayed, from_output
from edgeproof.running.examination import Examination
from edgeproof.running.loop import CheckLoop
from edgeproof.running.workers import Run, Schedule
from edgeproof.running.workload import Workload
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.keys import code_key, content_key
from edgeproof.storage.store import CaseKey

_TOKENS = 16  # of a decoder's replayed call
_EXACT_DB = 200.0


@dataclass
class Replay:
    tensors: list[Replayed] = field(default_factory=list)
    # By how much its outputs, with no saturation, are nearer to the model than the graph's own.
    nearer_db: float | None = None

    @property
    def saturated(self) -> list[Replayed]:
        return [tensor for tensor in self.tensors if tensor.saturates]

    @property
    def differing(self) -> list[Replayed]:
        return [tensor for tensor in self.tensors if tensor.fault]


class Replayer:
    """On this machine's CPU, with the case that agrees least."""

    def __init__(
        self, step: Step, judge: Judge, work: Workload, options: RunOptions, schedule: Schedule
    ) -> None:
        self._step, self._judge, self._work, self._schedule = step, judge, work, schedule
        self._layout = Layout.of(options.decoder) if options.decoder else None
        config = options.session_config if options.on_cpu else {}
        self._options = RunOptions(options.threads, session_config=config, replays=code_key())

    def replay(self, shipped: Examination | None) -> Replay:
        """Raises `StepError` if it cannot run."""
        case = shipped.worst_case() if shipped else self._work.cases[0]
        tensors, outputs = self._replayed(case)
        found = Replay(tensors)
        if shipped and not self._layout:
            own, replayed = shipped.cases[case].outputs, self._judge.compare(case, outputs).outputs
            gains = (
                min(replayed[name]["snr_db"], _EXACT_DB) - own[name]["snr_db"]
                for name in own
                if "snr_db" in own[name] and "snr_db" in replayed[name]
            )
            found.nearer_db = max(gains, default=0.0)
        return found

    def _replayed(self, case: str) -> tuple[list[Replayed], Arrays]:
        tensors, outputs = [], Arrays()
        for graph, run in self._calls(case):
            files = list(map(self._step.input, graph.files))
            options = replace(self._options, replays_step_too=graph is not self._work.graph)
            with CheckLoop(self._step, graph, options, self._schedule, aside=files) as loop:
                loop.run([run] if loop.missing(run.keys) else [], "replay")
                if (stored := loop.store.read(run.keys[0])) is None:
                    raise Incomplete("the replay of its operators is still to be run.")
            outputs = stored
            tensors += from_output(outputs)
        return tensors, outputs

    def _calls(self, case: str) -> Iterator[tuple[Graph, Run]]:
        graph = self._work.graph
        if not (layout := self._layout):
            (run,) = self._work.runs([case])

            def split(outputs: Arrays) -> list[Arrays]:
                replayed = outputs.pop(REPLAYED)
                return [run.split(outputs)[0] | {REPLAYED: replayed}]

            yield graph, Run(run.keys[:1], run.feed, split)
            return
        given = self._work.feed(case)
        for part, count in parts_of_a_decoder(graph, layout, _TOKENS):
            feed = first_call(layout, part, np.resize(given["token_ids"], count), Context.of(given))
            key = CaseKey(f"{case} {count} tokens", content_key(feed=feed))
            yield part, Run([key], feed.copy, lambda outputs: [{REPLAYED: outputs[REPLAYED]}])


def parts_of_a_decoder(graph: Graph, layout: Layout, most: int) -> Iterator[tuple[Graph, int]]:
    """Its smallest prefill and then its step, each with the tokens that a call takes."""
    if layout.prefills:
        signature, count = min(layout.prefills.items(), key=lambda entry: entry[1])
        yield read_graph(graph.path, signature), count
    elif layout.prefill_file:
        yield read_graph(graph.path.with_name(layout.prefill_file)), most
    takes_one = layout.prefills or layout.prefill_file
    yield graph, 1 if takes_one else min(most, layout.most_tokens or most, layout.slots or most)
