"""Name the first operator that another processor computes otherwise than this machine's CPU."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import short_name
from edgeproof.backends.registry import backend_of, read_graph
from edgeproof.compare import metrics
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import Limits
from edgeproof.graphs import Graph
from edgeproof.graphs.copies import Operation
from edgeproof.graphs.precision import HALF_MAX
from edgeproof.graphs.quantized import as_stored
from edgeproof.proof.restoring import without_own_inputs
from edgeproof.running.examination import Examination
from edgeproof.running.examine import examine
from edgeproof.running.loop import CheckLoop
from edgeproof.running.runner import Runner
from edgeproof.running.workload import Workload
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays

_SUDDEN_DB = 15  # by which an operator must lose agreement; rounding loses it little by little
_INTEGERS_AGREE_DB = 25
_MASKS_BELOW = -HALF_MAX


def locate_on_processor(step: Step, judge: Judge, work: Workload, options: RunOptions) -> bool:
    """Returns False if the processor is no worse than this CPU, so that a fault is the graph's."""
    graph, on_cpu = work.graph, RunOptions(options.threads)
    there, here = (_examined(step, judge, work, where) for where in (options, on_cpu))
    losses = {case: _agreement(here, case) - _agreement(there, case) for case in there.cases}
    case = max(there.failing() or [there.worst_case()], key=losses.__getitem__)
    name = options.emulate or short_name(options.provider)
    if there.whole.passed or not losses[case] > _SUDDEN_DB / 2:
        step.notes.append(f"{name} is no further from the model than this CPU is.")
        return False

    step.fields["case"] = case
    exposed = backend_of(graph).expose(graph, step.scratch())
    computed = _tensors(step, exposed.graph, work.feed(case), options)
    expected = _on_this_cpu(step, work, case, on_cpu)
    least_db = Limits.of(judge.limits.precision).min_rounding_snr_db
    first = _first_to_differ(
        exposed.operations, expected, computed, max(least_db, _INTEGERS_AGREE_DB)
    )
    cause = (
        f"with its tensors exposed, no one operator on {name} departs from the CPU. Exposing "
        "splits what it fuses, which may hide the fault; or the error grows in many small steps"
    )
    step.checks.append(Check("fault_placed", bool(first), "==", True, "" if first else cause))
    if first:
        node, how = first
        step.fields["culprits"] = [node]
        step.message_on_pass = (
            f"{node} is the first that {name} computes otherwise than the CPU: {how}"
        )
    return True


def _examined(step: Step, judge: Judge, work: Workload, options: RunOptions) -> Examination:
    with CheckLoop(step, work.graph, options) as loop:
        return examine(loop, judge.for_graph(judge.tensors), work, noise=False, with_controls=False)


def _agreement(examined: Examination, case: str) -> float:
    """With the model. Outputs that could not be compared have none."""
    return min(min(m.get("snr_db", -200), 200) for m in examined.measures([case]))


def _tensors(step: Step, exposed: Graph, feed: Arrays, options: RunOptions) -> Arrays:
    with Runner(exposed, replace(options, optimize=False), step.log(), profiled_runs=0) as runner:
        return runner.run(feed).outputs


def _on_this_cpu(step: Step, work: Workload, case: str, options: RunOptions) -> Arrays:
    """It computes 16-bit floats in fp32, but would round each that is exposed."""
    graph = work.graph
    if graph.inferred_precision in ("fp16", "bf16") and backend_of(graph).fp16_copy(
        graph, step.root
    ):
        path, _ = backend_of(graph).in_float(graph)[0].write(step.scratch(), as_stored)
        graph = without_own_inputs(read_graph(path, graph.signature))
    exposed = backend_of(graph).expose(graph, step.scratch())
    return _tensors(step, exposed.graph, work.on(graph).feed(case), options)


def _first_to_differ(
    operations: Sequence[Operation], expected: Arrays, computed: Arrays, least_db: float
) -> tuple[str, str] | None:
    """Its node, and how it differs."""
    agreement: dict[str, float] = {}
    for operation in operations:
        of_inputs = min((agreement.get(name, np.inf) for name in operation.inputs), default=np.inf)
        for name in operation.outputs:
            if name not in expected or name not in computed:
                agreement[name] = of_inputs
                continue
            ours, theirs = (_comparable(side[name]) for side in (expected, computed))
            agreement[name] = snr_db = metrics.agreement_db(ours, theirs)
            if ours.shape == theirs.shape and (np.isfinite(ours) > np.isfinite(theirs)).any():
                return operation.name, "it overflows, or gives NaN"
            if snr_db < min(least_db, of_inputs - _SUDDEN_DB):
                return operation.name, f"they agree to only {snr_db:.0f} dB"
    return None


def _comparable(values: np.ndarray) -> np.ndarray:
    """A mask is as good at -inf as at any very low value."""
    if values.dtype.kind not in "fiub":
        return values
    wide = values.astype(np.float64)
    return np.where(wide <= _MASKS_BELOW, 0, wide)
