"""The one builder of controls: wrong results, which the gates must reject."""

import numpy as np

from edgeproof.compare import scores
from edgeproof.compare.judge import Judge
from edgeproof.errors import Incomplete
from edgeproof.running.loop import CheckLoop, StoredCases
from edgeproof.running.workers import Run
from edgeproof.running.workload import Workload
from edgeproof.steps.gates import Check, Control
from edgeproof.storage.arrays import Arrays


def run_wrong(loop: StoredCases, run: Run) -> Arrays | None:
    """None if the runtime refuses the input."""
    loop.run([run] if loop.missing(run.keys) else [], "control", skip_refused=True)
    outputs = loop.store.read(run.keys[0])
    if outputs is None and (loop.stopped_at_deadline or not isinstance(loop, CheckLoop)):
        raise Incomplete("the control has not run yet.")
    return outputs


def controls(loop: StoredCases, judge: Judge, work: Workload) -> list[Control]:
    """Each output with its values corrupted, and a run on wrong inputs."""
    names = judge.reference.output_names if work.corrupts_outputs else []
    corrupted = [_corrupted_output(judge, name) for name in names]
    tried = None
    for name, case, run in work.wrong_runs():
        if outputs := run_wrong(loop, run):
            tried = Control.judged(name, _gates(judge, case, outputs))
            if tried.rejected:
                return [*corrupted, tried]
    # An all-zero reference is noted instead; and a runtime may refuse every wrong input.
    if tried is None or judge.all_zero == judge.meanings.keys():
        return corrupted
    detail = "the reference cannot tell wrong inputs from right ones. Record more varied cases."
    return [*corrupted, Control(tried.name, False, detail)]


def _gates(judge: Judge, case: str, outputs: Arrays) -> list[Check]:
    """With those that a check applies to all cases together, where one case passes its own."""
    found = judge.compare(case, outputs, outputs.keys() & judge.meanings.keys())
    if not found.passed:
        return found.checks
    pool = judge.pool()
    pool.add(found)
    checks = [check for check in pool.result().checks if check.name == "class_iou"]
    if judge.limits.max_drop:
        checks += scores.drop_in_one_case(judge, case, judge.reference.outputs(case) | outputs)
    return [*found.checks, *checks]


def _corrupted_output(judge: Judge, name: str) -> Control:
    control = Control(f"corrupted output {name}", False)
    for case in judge.reference.cases:
        if (values := judge.reference.output(case, name)).size:
            with np.errstate(all="ignore"):
                checks = _gates(judge, case, {name: np.asarray(_corrupted(values))})
            control = Control.judged(control.name, checks)
            if control.rejected:
                break
    return control


def _corrupted(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        return np.where(np.isinf(values), values, np.where(values == 0, 1, -values))
    return np.char.add(values.astype(str), "?") if values.dtype.kind in "US" else ~values
