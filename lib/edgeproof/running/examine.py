"""Run a workload, measure its rounding noise where that can change the verdict, and judge it."""

from collections.abc import Callable
from itertools import islice

from edgeproof.compare.judge import Judge
from edgeproof.errors import Incomplete
from edgeproof.graphs.copies import Copy
from edgeproof.running.controls import controls, run_wrong
from edgeproof.running.examination import Examination
from edgeproof.running.loop import StoredCases
from edgeproof.running.noise_runs import NoiseRuns
from edgeproof.running.workload import Workload
from edgeproof.steps.gates import Check


def examine(
    loop: StoredCases,
    judge: Judge,
    work: Workload,
    *,
    noise: bool = True,
    with_controls: bool = True,
    in_float: bool = False,
    while_loaded: Callable[[], None] = lambda: None,
) -> Examination:
    """Without `noise`, the precision's fixed limits decide. `judge` keeps the noise it learns.

    `while_loaded` may make further runs of the graph, before its nudged copies take its place.
    `in_float` says that no activation is rounded to integers, whatever the precision.
    """
    noise = noise and judge.limits.max_excess is not None
    examined = _run_cases(loop, work, work.nudge(judge.limits.precision, 1) if noise else None)
    examined.judge_all(judge, screen=True)
    certain_faults = _faults_that_need_no_noise(examined)
    try:
        if (done := len(examined.entries)) < len(work.keys):
            raise Incomplete(f"{done} of {len(work.keys)} cases are done.")
        if certain_faults:  # the other outputs' noise is unknown, so their values are not judged
            while_loaded()
            return _with_figures_but_no_further_gates(examined, judge)
        if with_controls:
            _run_first_control(loop, work)
        while_loaded()
        if noise:
            NoiseRuns(loop, judge, work, examined).judge_against_noise(in_float)
        else:
            examined.judge_all(judge)
        if with_controls and examined.whole.passed:
            examined.controls = controls(loop, judge, work)
    except Incomplete as stop:
        examined.unfinished = str(stop)
        _with_figures_but_no_further_gates(examined, judge)
        examined.whole.unexplained = certain_faults
        if not certain_faults:
            examined.whole.checks = []
    return examined


def judge_as_cost(judge: Judge, examined: Examination) -> None:
    """Judge again, with each case's own error for its noise, so that the task's gates decide."""
    judge.take_error_for_noise(examined.entries, examined.outputs_of)
    examined.judge_all(judge)
    for comparison in (examined.whole, *examined.cases.values()):
        comparison.drop_gates_of_the_noise(judge.limits)


def _with_figures_but_no_further_gates(examined: Examination, judge: Judge) -> Examination:
    screened = examined.whole.checks
    examined.judge_all(judge)
    examined.whole.checks = screened
    return examined


def _run_cases(loop: StoredCases, work: Workload, next_copy: Copy | None) -> Examination:
    """Those that are not stored yet. On a first run, `next_copy` is written meanwhile."""
    missing = [case for case, key in work.keys.items() if loop.missing([key])]
    if next_copy and len(missing) == len(work.keys):
        loop.prepare(next_copy)
    loop.run(work.runs(missing), "cases")

    stored = {case: loop.store.entry(key) for case, key in work.keys.items()}
    entries = {case: entry for case, entry in stored.items() if entry}
    return Examination(
        entries=entries, outputs_of=lambda case: loop.store.outputs(work.keys[case], entries[case])
    )


def _faults_that_need_no_noise(examined: Examination) -> list[Check]:
    """Such as a wrong shape or a NaN. A wrong id fails too, but may turn out to be rounding."""
    if any(comparison.doubt for comparison in examined.cases.values()):
        return []
    return examined.whole.unexplained


def _run_first_control(loop: StoredCases, work: Workload) -> None:
    """Now, while the graph is loaded. The first is nearly always enough."""
    for _, _, run in islice(work.wrong_runs(), 1):
        run_wrong(loop, run)
