"""Say in one sentence what an examination found, and put its evidence into the step."""

import math
from typing import Any

import numpy as np

from edgeproof.backends.processors import traits_of
from edgeproof.compare import budget, tasks
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import PRECISIONS
from edgeproof.errors import Incomplete
from edgeproof.graphs import Graph
from edgeproof.proof.result import Proof
from edgeproof.running.examine import Examination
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


def conclude(
    step: Step, graph: Graph | None, judge: Judge, found: Examination, target: str = "cpu"
) -> None:
    """Raises `Incomplete` if runs remain and nothing has failed yet."""
    step.checks += found.whole.checks
    step.controls += found.controls
    step.fields["meanings"] = {name: str(meaning) for name, meaning in judge.meanings.items()}
    step.fields["rounding"] = {
        "max_excess": judge.limits.max_excess,
        "cases_with_noise_runs": len(found.copies),
        "nudged_copies": max(found.copies.values(), default=0),
        "outputs": found.whole.outputs,
    }
    proof = found.proof
    if PRECISIONS[judge.limits.precision].quantizes:
        stopped = "the proof is not finished; to close that, run it again"
        proof = proof or Proof(
            open=stopped if found.unfinished else "only its outputs were compared"
        )
        step.checks[:0] = proof.checks  # a failure of these is the cause of the others
        step.fields.update(proof=proof.describe(), weights_at_fault=list(proof.at_fault))
    if found.unfinished and found.whole.passed:
        raise Incomplete(f"{found.unfinished} Run it again to go on.")
    finding = found.finding or _finding(graph, judge, found, step.env.get("cpu"))
    if proof:
        finding = _with_proof(finding, proof, judge.limits.tuned)
        step.told.insert(0, str(proof))
    if graph and graph.has_two_bit_weights and not judge.limits.fixed_by_user:
        step.checks.append(Check("two_bit_weights", True, "==", False))
        finding = "other_precision", (
            f"Not as exact as {judge.limits.precision}: the graph stores weights in 2 bits, for "
            "which there are no default gates; give limits of your own, with --min-row-snr-db"
        )  # fmt: skip
    if finding[0] in ("bug", "too_coarse", "over_limit") and not (proof and proof.fault):
        finding = _coarser_arithmetic(target, judge, found) or finding
    step.finding, step.conclusion = finding
    if found.scores:
        step.fields["scores"] = found.scores
        step.conclusion += f"; {budget.told(found.scores)}"
    if inferred := [f"{name}={judge.meanings[name]}" for name in judge.inferred]:
        more = " and more" if len(inferred) > _SHOWN_MEANINGS else ""
        listed = "; ".join(inferred[:_SHOWN_MEANINGS])
        step.notes.append(f"Inferred, and --meaning overrides it: {listed}{more}.")
    for name in judge.meanings:
        measures = [case.outputs[name] for case in found.cases.values()]
        ties, labels = (sum(m.get(key, 0) for m in measures) for key in ("ties", "samples"))
        if ties:
            share = f" of {labels} labels ({ties / labels:.2%})" if labels else " places"
            step.notes.append(f"In {name}, {ties}{share} changed within a near-tie.")


def _with_proof(finding: tuple[str, str], proof: Proof, is_claimed_tuned: bool) -> tuple[str, str]:
    """A quantized graph is the same model, or is called sound, only once it is proven."""
    word, sentence = finding
    if proof.fault:
        return "bug", f"A bug: {proof.fault}"
    if proof.has_other_weights and not is_claimed_tuned:
        return "other_weights", (
            f"Other weights than the model's: {proof.open}. If the graph is of another "
            "checkpoint, convert this one; if a tool tuned them, as GPTQ does, say so with TUNED=1"
        )
    if proof.fails_on_other_weights(is_claimed_tuned):
        return "other_weights", (
            f"Other weights than the model's: {proof.open}. TUNED=1 accepts those only where "
            "the computation is proven"
        )
    if proof.proven and word == "same":
        return word, f"Proven to be t{sentence[1:].partition(', and a fault of')[0]}"
    if proof.proven and word == "saturation":
        return word, sentence.replace("A bug, or", "The model, but a range clips, or it is")
    if proof.proven and word == "bug":
        return word, f"{sentence}, so an activation's range clips or a kernel is wrong"
    if word == "same":
        told = sentence.removeprefix("The same model, ")
        return "close", f"Close, but not proven: the outputs are {told}. Open: {proof.open}"
    if word == "too_coarse" and not proof.proven:
        told = sentence.partition(": rounding explains")[2]
        return word, f"Too coarse, and not proven: rounding may explain{told}. Open: {proof.open}"
    return finding


def _finding(graph: Graph | None, judge: Judge, found: Examination, cpu: Any) -> tuple[str, str]:
    limits, whole = judge.limits, found.whole
    claim, measured = limits.precision, _measured(found)
    by_noise = bool(measured) and not limits.fixed_by_user
    if whole.passed and by_noise:
        hidden = f"a fault of under {limits.max_excess:g} times that noise would not show"
        return "same", f"The same model, within {claim} rounding: {measured}, and {hidden}"
    if whole.passed:
        whose = "the limit that you gave" if limits.fixed_by_user else "the limits"
        return "same", f"The same model, within {whose}" + (f": {measured}" if measured else "")
    own = graph.inferred_precision if graph else claim
    order, figures = list(PRECISIONS), f" ({measured})" if measured else ""
    coarser = order.index(own) > order.index(claim)
    uncovered = not set(PRECISIONS[own].weight_types) <= set(PRECISIONS[claim].rounds)
    if coarser and found.copies and (uncovered or not whole.unexplained):
        return "other_precision", (
            f"Not as exact as {claim}: the graph stores or computes in {own}{figures}; "
            f"if that is meant, check it with PRECISION={own}"
        )
    if any(check.name == "repeat_snr_db" for check in whole.unexplained):
        return "bug", "A bug: the graph draws random numbers, so export it in eval mode"
    if whole.unexplained:
        first = whole.unexplained[0]
        seen = figures if first.name == "excess" else f" ({first.name}, {first.detail})"
        if graph and cpu and first.name == "excess" and _may_saturate(graph, cpu):
            return "saturation", (
                f"A bug, or this processor: {claim} rounding does not explain the difference{seen}"
                ", but with no VNNI its sums of 8-bit products can saturate; keep the weights to "
                "7 bits, as `make quantize` does, or check on the processor that you ship to"
            )
        return "bug", f"A bug: {claim} rounding does not explain the difference{seen}"
    failed = [check.name for check in whole.checks if not check.passed]
    if found.scores and failed == [budget.DROP_BOUND]:
        return "too_few_samples", budget.too_few_in_words(found.scores)
    if not by_noise:
        whose = "a limit that you gave" if limits.given else "a limit"
        return "over_limit", f"The graph misses {whose}{figures}"
    sound = f"Sound, but too coarse: rounding explains the difference{figures}, yet it matters"
    losses = (
        tasks.what_was_lost([case.outputs[name] for case in found.cases.values()], measures)
        for name, measures in whole.outputs.items()
    )
    if lost := next(filter(None, losses), ""):
        sound += f": {lost}"
    remedy = PRECISIONS[claim].if_too_coarse
    if PRECISIONS[claim].quantizes and not (
        limits.max_drop or found.scores and "drop_bound" in found.scores
    ):
        remedy += "; or say what may be lost, with MAX_DROP="
    return "too_coarse", f"{sound}; {remedy}"


def _coarser_arithmetic(target: str, judge: Judge, found: Examination) -> tuple[str, str] | None:
    """If the provider may compute below the claimed precision, and the error is of that size."""
    traits, claim, order = traits_of(target), judge.limits.precision, list(PRECISIONS)
    own, outputs = traits.computes_in, found.whole.outputs.values()
    if not own or order.index(own) <= order.index(claim) or len(outputs) < len(judge.meanings):
        return None
    snr = min(measures["snr_db"] for measures in outputs)
    if not snr >= PRECISIONS[own].limits.min_rounding_snr_db:
        return None
    way = f"PROVIDER_OPTIONS='{traits.exact_with}' turns that off" if traits.exact_with else ""
    return "other_precision", (
        f"Not as exact as {claim} ({snr:.0f} dB), and the likely cause is that {target} computes "
        f"in {own}: {way or 'no option turns that off'}; if it is meant, claim PRECISION={own}"
    )


def _may_saturate(graph: Graph, cpu: dict[str, Any]) -> bool:
    """onnxruntime's AVX2 kernels add pairs of products in 16 bits, which 7-bit weights fit."""
    features = cpu["features"]
    at_risk = graph.format == "onnx" and "AVX2" in features and "AVX512VNNI" not in features
    stored = (c for c in graph.constants if c.dtype == "int8" and len(c.shape) > 1)
    starts = (
        np.fromfile(graph.path.parent / c.file, "i1", min(len(c.span), 1 << 16), offset=c.span[0])
        for c in stored
        if c.span
    )
    return at_risk and graph.quantizes_activations and any(x.max(initial=0) > 64 for x in starts)


def _measured(found: Examination) -> str:
    """Of the output that is nearest to being a bug."""
    outputs = {name: m for name, m in found.whole.outputs.items() if "excess" in m}
    if not found.copies or not outputs:
        return ""
    name = max(outputs, key=lambda name: outputs[name]["excess"])
    excess, noise = outputs[name]["excess"], outputs[name]["noise_snr_db"]
    level = (
        f"which lies {noise:.0f} dB below the signal" if math.isfinite(noise) else "which is nil"
    )
    times = f"{excess:.0f}" if excess >= 10 else f"{excess:.1f}"
    return f"the error in {name} is {times} times the rounding noise, {level}"
