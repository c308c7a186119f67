"""Decide what a check has found, and say it in one sentence. Each sentence is written whole."""

import math

from edgeproof.backends.processors import traits_of
from edgeproof.check.result import CheckResult
from edgeproof.check.sizes import OtherCases, in_words
from edgeproof.check.stream import Stream
from edgeproof.compare import budget
from edgeproof.compare.kinds.registry import KINDS
from edgeproof.compare.limits import IF_TOO_COARSE, Limits
from edgeproof.graphs.precision import PRECISIONS, is_coarser
from edgeproof.graphs.sizes import listed
from edgeproof.proof.result import Proof
from edgeproof.running.examination import Examination
from edgeproof.running.noise_runs import REPEATS
from edgeproof.steps.findings import Conclusion, Finding
from edgeproof.storage.unseen_file import STREAM

# Coarser arithmetic on the provider can cause each of these.
_OF_ARITHMETIC = (Finding.BUG, Finding.TOO_COARSE, Finding.OVER_LIMIT)


def conclusion_of(result: CheckResult) -> Conclusion:
    proof, limits = result.proof, result.judge.limits
    if result.stores_two_bits:
        return Conclusion(
            Finding.OTHER_PRECISION,
            f"Not as exact as {limits.precision}: the graph stores weights in 2 bits, for which "
            "there are no default gates; give limits of your own, with --min-row-snr-db",
        )
    if proof and proof.fault:
        return Conclusion(Finding.BUG, f"A bug: {proof.fault}")
    if proof and proof.fails_on_other_weights(limits.tuned):
        return _other_weights(proof, limits.tuned)
    if proof and proof.operators == "differs":
        return _operator_differs(proof)
    if result.other_cases.wrong or result.other_cases.demanded:
        return _wrong_beyond_the_samples(result.other_cases)
    if result.in_fp16:
        return result.in_fp16
    if result.stream and not result.stream.examined.whole.passed:
        return _wrong_on_its_own_state(result.stream)
    if proof and proof.approximated and not result.examined.whole.unexplained:
        return _approximated(proof, result)
    if result.examined.whole.passed:
        return _agreement(result)
    failure = _failure(result)
    if failure.finding in _OF_ARITHMETIC:
        return _coarser_provider(result) or failure
    return failure


def _wrong_beyond_the_samples(found: OtherCases) -> Conclusion:
    right = listed(found.describe())
    if not found.wrong:
        sentence = (
            f"A bug: the graph raises an error at {in_words(found.demanded[0])}, within SIZES="
        )
        return Conclusion(Finding.BUG, f"{sentence}. It is right at {right}")
    assert found.reference
    case = next(iter(found.wrong))
    if case.startswith(STREAM):
        sentence = (
            "A bug: right on the samples, but wrong from a state that the model itself reaches"
        )
        return Conclusion(Finding.BUG, sentence)
    shapes = ", ".join(
        f"{name} {list(x.shape)}" for name, x in found.reference.inputs(case).items()
    )
    return Conclusion(
        Finding.BUG,
        f"A bug: right on the samples, but wrong at {shapes}. It is right at {right}. If no other "
        "size matters, say so with SIZES=",
    )


def _wrong_on_its_own_state(stream: Stream) -> Conclusion:
    examined = stream.examined
    failed = [check.name for check in examined.whole.checks if not check.passed]
    if examined.scores and failed == [budget.DROP_BOUND]:
        return Conclusion(Finding.TOO_FEW_SAMPLES, budget.too_few_in_words(examined.scores))
    return Conclusion(
        Finding.TOO_COARSE,
        f"Each single step holds, but on its own state the graph drifts, to "
        f"{_lowest_db(examined):.0f} dB over {len(examined.cases)} steps; keep "
        f"{', '.join(stream.state)} in float or in 16 bits",
    )


def _operator_differs(proof: Proof) -> Conclusion:
    first, *others = proof.replay.differing
    more = f" (and {len(others)} more)" if others else ""
    return Conclusion(
        Finding.OPERATOR_DIFFERS,
        f"Not proven: the runtime computes {first.operator}{more} otherwise than the proof reads "
        f"it: {first.fault}. Either the graph or our reading of that operator is at fault; leave "
        "it in float, or quantize to plain QDQ",
    )


def _approximated(proof: Proof, result: CheckResult) -> Conclusion:
    first, *others = proof.approximated
    named = f"{first} and {len(others)} more approximate" if others else f"{first} approximates"
    way_out = "Convert it without that, or say what may be lost, with MAX_DROP="
    if result.judge.limits.max_drop:
        way_out = "That stays within the budget"
        if not result.examined.whole.passed:
            way_out = "That misses the budget; convert it without the approximation"
    return Conclusion(Finding.APPROXIMATED, f"The model, but {named} its exact GELU. {way_out}")


def _other_weights(proof: Proof, is_claimed_tuned: bool) -> Conclusion:
    way_out = (
        "If the graph is of another checkpoint, convert this one; if a tool tuned them, as GPTQ "
        "does, say so with TUNED=1"
    )
    if is_claimed_tuned:
        way_out = "TUNED=1 accepts those only where the computation is proven"
    sentence = f"Other weights than the model's: {proof.open}. {way_out}"
    return Conclusion(Finding.OTHER_WEIGHTS, sentence)


def _agreement(result: CheckResult) -> Conclusion:
    """A quantized graph is the same model only once it is proven."""
    limits, proof, figures = result.judge.limits, result.proof, _error_in_words(result.examined)
    within = "within the limit that you gave" if limits.fixed_by_user else "within the limits"
    unseen = ""
    if _is_judged_by_noise(result):
        within = f"within {limits.precision} rounding"
        unseen = f", and a fault of under {limits.max_excess:g} times that noise would not show"
    if figures:
        within += f": {figures}"
    if result.costliest:
        within += f", though its ranges cost more than rounding: {result.costliest[0]}"
    elif proof and proof.rounds_in_long_sums:
        within += f": the runtime's long sums round to {_lowest_db(result.examined):.0f} dB"

    if proof and proof.proven and limits.precision != "fp32":
        return Conclusion(Finding.SAME, f"Proven to be the same model, {within}")
    if proof and PRECISIONS[limits.precision].quantizes:
        sentence = f"Close, but not proven: the outputs are {within}{unseen}. Open: {proof.open}"
        return Conclusion(Finding.CLOSE, sentence)
    left_open = f". Not proven: {proof.open}" if proof and proof.open else ""
    return Conclusion(Finding.SAME, f"The same model, {within}{unseen}{left_open}")


def _failure(result: CheckResult) -> Conclusion:
    examined, limits = result.examined, result.judge.limits
    figures = _in_brackets(_error_in_words(examined))
    if stored := _coarser_storage(result):
        return Conclusion(
            Finding.OTHER_PRECISION,
            f"Not as exact as {limits.precision}: the graph stores or computes in {stored}"
            f"{figures}; if that is meant, check it with PRECISION={stored}",
        )
    if result.saturates:
        return _saturation(result)
    if examined.whole.unexplained:
        return _beyond_rounding(result)
    failed = [check.name for check in examined.whole.checks if not check.passed]
    if examined.scores and failed == [budget.DROP_BOUND]:
        return Conclusion(Finding.TOO_FEW_SAMPLES, budget.too_few_in_words(examined.scores))
    if limits.fixed_by_user or not (result.costs_more_than_noise or examined.has_noise):
        whose = "a limit that you gave" if limits.given else "a limit"
        return Conclusion(Finding.OVER_LIMIT, f"The graph misses {whose}{figures}")
    return _too_coarse(result)


def _coarser_storage(result: CheckResult) -> str | None:
    """The graph's own precision, if that is coarser than the claim and accounts for the failure."""
    claim, examined = result.judge.limits.precision, result.examined
    if not (result.graph and examined.copies):
        return None
    stored = result.graph.inferred_precision
    if not is_coarser(stored, than=claim):
        return None
    noise_covers_it = set(PRECISIONS[stored].weight_types) <= set(PRECISIONS[claim].rounds)
    if noise_covers_it and examined.whole.unexplained:
        return None
    return stored


def _saturation(result: CheckResult) -> Conclusion:
    assert result.proof
    first, *others = result.proof.replay.saturated
    more = f" and {len(others)} more" if others else ""
    return Conclusion(
        Finding.SATURATION,
        f"Wrong on this processor: with no VNNI, its sums of 8-bit products saturate in "
        f"{first.operator}{more}; keep the weights to 7 bits, as `make quantize` does, or check on "
        "the processor that you ship to",
    )


def _beyond_rounding(result: CheckResult) -> Conclusion:
    unexplained = result.examined.whole.unexplained
    if any(check.name == REPEATS for check in unexplained):
        sentence = "A bug: the graph draws random numbers, so export it in eval mode"
        return Conclusion(Finding.BUG, sentence)
    first = unexplained[0]
    evidence = f"{first.name}, {first.detail}"
    if first.name == "excess":
        evidence = _error_in_words(result.examined)
    claim = result.judge.limits.precision
    sentence = f"A bug: {claim} rounding does not explain the difference{_in_brackets(evidence)}"
    if result.proof and result.proof.proven:
        sentence += ". The graph is proven, so the fault lies in how this processor runs it"
    return Conclusion(Finding.BUG, sentence)


def _too_coarse(result: CheckResult) -> Conclusion:
    examined, limits, proof = result.examined, result.judge.limits, result.proof
    figures = _error_in_words(examined) or f"{_lowest_db(examined):.0f} dB"
    cost = f"the difference ({figures}), yet it matters"
    if loss := _loss_in_words(result):
        cost += f": {loss}"
    remedy = IF_TOO_COARSE[limits.precision]
    if result.costliest:
        remedy = f"{result.costliest[0]}: {result.costliest[0].remedy}"
    has_a_budget = limits.max_drop or "drop_bound" in (examined.scores or {})
    if PRECISIONS[limits.precision].quantizes and not has_a_budget:
        remedy += "; or say what may be lost, with MAX_DROP="

    if proof and not proof.proven:
        return Conclusion(
            Finding.TOO_COARSE,
            f"Too coarse, and not proven: rounding may explain {cost}; {remedy}. "
            f"Open: {proof.open}",
        )
    causes = (
        "rounding and clipping explain" if result.costs_more_than_noise else "rounding explains"
    )
    sentence = f"Sound, but too coarse: {causes} {cost}; {remedy}"
    return Conclusion(Finding.TOO_COARSE, sentence)


def _coarser_provider(result: CheckResult) -> Conclusion | None:
    """If the provider may compute below the claimed precision, and the error is of that size."""
    traits, claim = traits_of(result.target), result.judge.limits.precision
    own, outputs = traits.computes_in, result.examined.whole.outputs
    if not (own and is_coarser(own, than=claim)) or len(outputs) < len(result.judge.meanings):
        return None
    snr_db = min(measures["snr_db"] for measures in outputs.values())
    if not snr_db >= Limits.of(own).min_rounding_snr_db:
        return None
    switch = f"PROVIDER_OPTIONS='{traits.exact_with}'" if traits.exact_with else "no option"
    return Conclusion(
        Finding.OTHER_PRECISION,
        f"Not as exact as {claim} ({snr_db:.0f} dB), and the likely cause is that {result.target} "
        f"computes in {own}: {switch} turns that off; if it is meant, claim PRECISION={own}",
    )


def _is_judged_by_noise(result: CheckResult) -> bool:
    return result.examined.has_noise and not result.judge.limits.fixed_by_user


def _error_in_words(examined: Examination) -> str:
    """Of the output that is nearest to being a bug. Empty if no noise was measured."""
    if not examined.has_noise:
        return ""
    outputs = {name: m for name, m in examined.whole.outputs.items() if "excess" in m}
    name = max(outputs, key=lambda name: outputs[name]["excess"])
    excess, noise_db = outputs[name]["excess"], outputs[name]["noise_snr_db"]
    times = f"{excess:.0f}" if excess >= 10 else f"{excess:.1f}"
    level = f"lies {noise_db:.0f} dB below the signal" if math.isfinite(noise_db) else "is nil"
    return f"the error in {name} is {times} times the rounding noise, which {level}"


def _lowest_db(examined: Examination) -> float:
    return min((measures["snr_db"] for measures in examined.whole.outputs.values()), default=0)


def _loss_in_words(result: CheckResult) -> str:
    """Of the first output whose task has words for it."""
    for name, whole in result.examined.whole.outputs.items():
        cases = [case.outputs[name] for case in result.examined.cases.values()]
        if loss := KINDS[result.judge.meanings[name].kind].loss_in_words(cases, whole):
            return loss
    return ""


def _in_brackets(words: str) -> str:
    return f" ({words})" if words else ""
