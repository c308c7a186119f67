"""Where a proof accounts for the whole difference from the model, judge it as a cost alone.

A range that clips, or weights that were tuned, move the outputs further than any nudge does. So
the gates against the noise would call a proven graph a bug.
"""

from edgeproof.check.result import CheckResult
from edgeproof.errors import Incomplete
from edgeproof.graphs.precision import is_coarser
from edgeproof.proof.costs import costliest
from edgeproof.running.controls import controls
from edgeproof.running.examine import judge_as_cost
from edgeproof.running.loop import CheckLoop
from edgeproof.running.workload import Workload
from edgeproof.steps.step import Step

# By how much the replay must be nearer to the model than the graph is, to show another cause.
_SATURATION_SHOWS_DB, _ANOTHER_CAUSE_SHOWS_DB = 3.0, 6.0


def judge_cost(step: Step, loop: CheckLoop, work: Workload, result: CheckResult) -> None:
    proof, examined, options = result.proof, result.examined, loop.options
    if not proof or examined.unfinished or examined.whole.passed:
        return
    is_on_this_cpu, nearer_db = options.is_this_cpu, proof.replay.nearer_db
    if is_on_this_cpu and proof.replay.saturated:
        result.saturates = nearer_db is None or nearer_db > _SATURATION_SHOWS_DB
    if examined.whole.unexplained and examined.copies and _accounts_for_it(result, is_on_this_cpu):
        judge_as_cost(result.judge, examined)
        try:  # they must now stand out against the graph's own error
            examined.controls = controls(loop, result.judge, work) if examined.whole.passed else []
        except Incomplete as stop:
            examined.unfinished = str(stop)
        examined.add_scores(result.judge)
        result.costs_more_than_noise = True
        loop.make_room()
    if proof.proven and not options.decoder:
        result.costliest = costliest(
            step, result.judge, work, examined.worst_case(), options.threads, proof
        )


def _accounts_for_it(result: CheckResult, is_on_this_cpu: bool) -> bool:
    proof, limits = result.proof, result.judge.limits
    assert proof and result.graph
    if is_coarser(result.graph.inferred_precision, than=limits.precision):
        return False  # its rounding is more than the user has claimed
    is_excused = proof.has_other_weights and limits.tuned
    if proof.fault or proof.operators != "same" or proof.computation == "open":
        return False
    if not proof.replay.tensors:  # a float graph has no other rounding than its noise
        return is_on_this_cpu and (proof.rounds_in_long_sums or bool(proof.approximated))
    if proof.open and not is_excused:
        return False
    if result.saturates:
        return limits.max_drop is not None
    nearer_db = proof.replay.nearer_db
    return is_on_this_cpu if nearer_db is None else nearer_db < _ANOTHER_CAUSE_SHOWS_DB
