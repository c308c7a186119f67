"""The activations whose rounding and clipping cost most, each measured with no other rounded."""

import heapq
import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import backend_of, read_graph
from edgeproof.compare import metrics
from edgeproof.compare.judge import Judge
from edgeproof.graphs.graph import shortened
from edgeproof.graphs.quantized import Quantizer, as_stored
from edgeproof.graphs.replayed import Replayed
from edgeproof.graphs.settings import SWITCHES, clamp_settings
from edgeproof.proof.restoring import without_own_inputs
from edgeproof.proof.result import Proof
from edgeproof.running.runner import Runner
from edgeproof.running.runtime_process import SpareProcess
from edgeproof.running.workload import Workload
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays

_NAMED = 5
_NO_COST_DB = 100.0


@dataclass(frozen=True)
class Cost:
    tensor: str
    module: str
    clipped_share: float
    snr_db: float  # of the outputs

    def __str__(self) -> str:
        within = f" in {self.module}" if self.module else ""
        clips = f", and {self.clipped_share:.2%} of its values clip" if self.clipped_share else ""
        return f"{shortened(self.tensor)}{within} alone leaves {self.snr_db:.0f} dB{clips}"

    @property
    def remedy(self) -> str:
        if self.clipped_share:
            return "calibrate it on more inputs and by their extremes, or leave it in float"
        return "its range is too wide for its steps, so leave it in float or give it 16 bits"


def costliest(
    step: Step, judge: Judge, work: Workload, case: str, threads: int, proof: Proof
) -> list[Cost]:
    """Worst first. Empty unless the graph rounds activations to ranges that are fixed."""
    graph, options = work.graph, RunOptions(threads, settings=proof.settings)
    if not (proof.restored and proof.restored.facts["modules"]):
        return []
    folder = step.scratch()
    copy = backend_of(graph).in_float(graph)[0]
    quantizers = copy.quantizers
    copy.add_switches()
    switched = read_graph(copy.write(folder, as_stored)[0], graph.signature)
    (run,) = work.on(without_own_inputs(switched)).runs([case])
    disk, spare = step.root / "cache", step.shared(SpareProcess)
    with Runner(switched, options, step.log(), profiled_runs=0, disk=disk, spare=spare) as runner:

        def outputs_with(rounding: range) -> Arrays:
            switches = np.isin(np.arange(len(quantizers)), rounding)
            given = run.split(runner.run(run.feed() | {SWITCHES: switches}).outputs)[0]
            return judge.as_compared(case, given)

        exact = outputs_with(range(0))
        found = list(
            islice(
                _worst_first(
                    len(quantizers),
                    lambda group: _agreement(judge, case, exact, outputs_with(group)),
                ),
                _NAMED,
            )
        )
    shutil.rmtree(folder)
    return [_cost(quantizers[number], snr_db, proof) for number, snr_db in found]


def _worst_first(count: int, agreement: Callable[[range], float]) -> Iterator[tuple[int, float]]:
    """A group costs at least about what its worst member does, so only the worst are split."""
    groups = [(agreement(range(count)), 0, count)]
    while groups and groups[0][0] < _NO_COST_DB:
        snr_db, start, stop = heapq.heappop(groups)
        if stop - start == 1:
            yield start, snr_db
            continue
        for half in (range(start, middle := (start + stop) // 2), range(middle, stop)):
            heapq.heappush(groups, (agreement(half), half.start, half.stop))


def _agreement(judge: Judge, case: str, exact: Arrays, rounded: Arrays) -> float:
    """Of the worst output."""
    found = [_NO_COST_DB]
    for name, output in judge.outputs.items():
        counted = output.signal(case)[1]
        if (
            exact[name].dtype.kind == "f"
            and exact[name].shape == rounded[name].shape == counted.shape
        ):
            found.append(metrics.snr_db(exact[name][counted], rounded[name][counted]))
    return float(np.nan_to_num(found, nan=0, neginf=-_NO_COST_DB).min())


def _cost(quantizer: Quantizer, snr_db: float, proof: Proof) -> Cost:
    """What the model's own ReLU or Clip cuts off is not clipped."""
    assert proof.restored
    replayed = (one for one in proof.replay.tensors if one.tensor == quantizer.tensor)
    seen = next(replayed, Replayed(quantizer.tensor, ""))
    step, low, high = quantizer.step, quantizer.low, quantizer.high
    bounds = clamp_settings(quantizer.tensor, step, low, high)
    chosen = {setting.name: setting.start for setting in proof.restored.settings} | proof.settings
    own_low, own_high = (chosen.get(bound.name, math.nan) for bound in bounds)
    share = seen.clipped_below * (not own_low > low - step) + seen.clipped_above * (
        not own_high < high + step
    )
    return Cost(quantizer.shown, proof.restored.facts["modules"][quantizer.tensor], share, snr_db)
