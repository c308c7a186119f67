"""Put the evidence of a check into its step: the gates, the figures and the conclusion."""

from collections.abc import Iterator
from dataclasses import asdict, replace

from edgeproof.check.conclusion import conclusion_of
from edgeproof.check.result import CheckResult
from edgeproof.compare import budget
from edgeproof.compare.judge import Judge
from edgeproof.compare.kinds.kind import total
from edgeproof.errors import Incomplete
from edgeproof.graphs import Graph
from edgeproof.graphs.precision import PRECISIONS
from edgeproof.graphs.sizes import listed
from edgeproof.proof.result import Proof
from edgeproof.running.examination import Examination
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step

_SHOWN_MEANINGS = 6


def name_precision(step: Step, graph: Graph, claimed: str | None) -> str:
    """The user's claim. With none, the graph's own precision stands in, and the report says so."""
    precision = claimed or graph.inferred_precision
    step.subject.update(precision=precision, precision_source="claimed" if claimed else "inferred")
    if not claimed:
        step.notes.append(
            f"The precision, {precision}, was inferred from the graph, so one that was "
            "quantized by mistake would go unnoticed. PRECISION= claims one."
        )
    return precision


def conclude(step: Step, result: CheckResult) -> None:
    """Raises `Incomplete` if runs remain and nothing has failed yet."""
    examined, judge = result.examined, result.judge
    step.checks += examined.whole.checks
    step.controls += examined.controls
    step.fields["meanings"] = {name: str(meaning) for name, meaning in judge.meanings.items()}
    step.fields["rounding"] = {
        "max_excess": judge.limits.max_excess,
        "cases_with_noise_runs": len(examined.copies),
        "nudged_copies": max(examined.copies.values(), default=0),
        "outputs": examined.whole.outputs,
    }
    if PRECISIONS[judge.limits.precision].quantizes and not result.proof:
        result = replace(result, proof=_no_proof(examined))
    if result.proof:
        add_proof(step, result.proof, result)
    _add_sizes_and_stream(step, result)
    if examined.unfinished and examined.whole.passed:
        raise Incomplete(f"{examined.unfinished} Run it again to go on.")

    if result.stores_two_bits:
        step.checks.append(Check("two_bit_weights", True, "==", False))
    step.finding, step.conclusion = conclusion_of(result)
    if scores := (result.stream and result.stream.examined.scores) or examined.scores:
        step.fields["scores"] = scores
        step.conclusion += f"; {budget.told(scores)}"
    step.notes += [*_inferred_meanings(judge), *_near_ties(judge, examined)]


def add_proof(step: Step, proof: Proof, result: CheckResult) -> None:
    step.checks[:0] = proof.checks  # a failure of these is the cause of the others
    step.fields.update(proof=proof.describe(), weights_at_fault=list(proof.at_fault))
    if proof.restored or PRECISIONS[result.judge.limits.precision].quantizes:
        step.told.insert(0, str(proof))
    if proof.explained:
        step.told.insert(1, f"done to it on purpose: {'; '.join(proof.explained)}")
    if result.costliest:
        step.fields["costliest"] = list(map(asdict, result.costliest))


def _add_sizes_and_stream(step: Step, result: CheckResult) -> None:
    step.checks += result.other_cases.checks()
    if sizes := result.other_cases.describe():
        step.fields["sizes"] = sizes
        step.told.append(f"sizes compared: {listed(sizes)}")
    if refused := listed(sizes, "refused_by_graph"):
        step.notes.append(f"The graph raises an error at {refused}, which the model takes.")
    if ends := result.other_cases.ends_not_compared():
        step.notes.append(f"These ends of SIZES= were not compared: {', '.join(ends)}.")
    if stream := result.stream:
        checks = stream.examined.whole.checks
        step.checks += [replace(check, name=f"stream_{check.name}") for check in checks]
        step.fields["stream"] = stream.describe()
        pairs = " ".join(f"{output}={name}" for output, name in stream.state.items())
        step.told.append(f"stream: {len(stream.examined.cases)} steps on its own state, {pairs}")


def _no_proof(examined: Examination) -> Proof:
    if examined.unfinished:
        return Proof(open="the proof is not finished; to close that, run it again")
    return Proof(open="only its outputs were compared")


def _inferred_meanings(judge: Judge) -> Iterator[str]:
    if inferred := [f"{name}={judge.meanings[name]}" for name in judge.inferred]:
        listed = "; ".join(inferred[:_SHOWN_MEANINGS])
        more = " and more" if len(inferred) > _SHOWN_MEANINGS else ""
        yield f"Inferred, and --meaning overrides it: {listed}{more}."


def _near_ties(judge: Judge, examined: Examination) -> Iterator[str]:
    for name in judge.meanings:
        measured = [case.outputs[name] for case in examined.cases.values()]
        ties, labels = total(measured, "ties"), total(measured, "samples")
        if ties and labels:
            share = ties / labels
            yield f"In {name}, {ties} of {labels} labels ({share:.2%}) changed within a near-tie."
        elif ties:
            yield f"In {name}, {ties} places changed within a near-tie."
