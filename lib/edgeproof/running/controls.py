"""The one builder of controls: wrong results, which the gates must reject."""

import numpy as np

from edgeproof.compare.gates import Control
from edgeproof.compare.judge import Judge
from edgeproof.errors import Incomplete
from edgeproof.running.loop import CheckLoop, StoredCases
from edgeproof.running.workers import Run
from edgeproof.running.workload import Workload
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
            tried = Control.judged(name, judge.compare(case, outputs).checks)
            if tried.rejected:
                return [*corrupted, tried]
    # An all-zero reference is noted instead; and a runtime may refuse every wrong input.
    if tried is None or judge.all_zero == judge.meanings.keys():
        return corrupted
    detail = "the reference cannot tell wrong inputs from right ones. Record more varied cases."
    return [*corrupted, Control(tried.name, False, detail)]


def _corrupted_output(judge: Judge, name: str) -> Control:
    control = Control(f"corrupted output {name}", False)
    for case in judge.reference.cases:
        if (values := judge.reference.output(case, name)).size:
            with np.errstate(all="ignore"):
                comparison = judge.compare(case, {name: np.asarray(_corrupted(values))}, [name])
            control = Control.judged(control.name, comparison.checks)
            if control.rejected:
                break
    return control


def _corrupted(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        return np.where(np.isinf(values), values, np.where(values == 0, 1, -values))
    return np.char.add(values.astype(str), "?") if values.dtype.kind in "US" else ~values
