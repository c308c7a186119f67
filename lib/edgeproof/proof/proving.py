"""Are a graph's weights the checkpoint's, is its computation the model's, and does the runtime
compute its quantized operators as we read them?

What its rounding costs is a further question, which the check of the graph as it ships answers.
"""

from contextlib import suppress
from dataclasses import replace

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import backend_of, is_graph
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import Limits
from edgeproof.console import say
from edgeproof.errors import Incomplete, StepError, first_line
from edgeproof.graphs import Graph
from edgeproof.graphs.precision import PRECISIONS, is_coarser
from edgeproof.graphs.quantized import NotUnderstood, Reading
from edgeproof.proof.biases import MOST_CORRECTION, USUAL_INPUT_STEPS
from edgeproof.proof.computation import Computation, Computed
from edgeproof.proof.replaying import Replayer
from edgeproof.proof.restoring import Restored, Variant, Weights, restore
from edgeproof.proof.result import Proof
from edgeproof.proof.weights import judge_weights, odd_folds
from edgeproof.running.examination import Examination
from edgeproof.running.workers import Schedule
from edgeproof.running.workload import Workload
from edgeproof.steps.files import Files
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.files import sha256_file

GIVE_THE_MODEL = "to close that, give its checkpoint as MODEL=, or use record_reference"
_GIVE_THE_FLOAT_GRAPH = "to close that, give a REFERENCE= with the float graph as MODEL="
_SUMS_MAY_EXPLAIN_DB = 60
_NAMED = 3


def prove(
    step: Step,
    judge: Judge,
    work: Workload,
    shipped: Examination,
    options: RunOptions,
    schedule: Schedule,
) -> Proof | None:
    """None where the claim needs none, or the graph as it ships has not run."""
    if shipped.unfinished or not _needs_a_proof(judge.limits, work):
        return None
    try:
        proof = Prover(step, judge, work, options, schedule).prove(shipped)
    except Incomplete as stop:
        shipped.unfinished = str(stop)
        return None
    limits, stored = judge.limits, work.graph.inferred_precision
    if _may_be_rounded_in_floats(proof, stored, limits.precision):
        cause = f"it stores {stored}, and is not the model at that precision, as if it was rounded"
        return Proof(open=f"{cause}; to close that, check the graph that holds the rounded values")
    if proof.fails_on_other_weights(limits.tuned):
        proof.checks.append(Check("other_weights", True, "==", False, proof.open))
    if proof.approximated and not limits.max_drop:
        named = ", ".join(proof.approximated[:_NAMED])
        proof.checks.append(Check("approximated", len(proof.approximated), "==", 0, named))
    return proof


def _may_be_rounded_in_floats(proof: Proof, stored: str, claim: str) -> bool:
    """Whether its fault may be the claimed rounding, done beforehand and stored in finer floats."""
    if not proof.fault or PRECISIONS[stored].quantizes or not is_coarser(claim, stored):
        return False
    if stored == "fp32" and proof.computation == "same":
        return False
    return PRECISIONS[claim].quantizes or proof.weights not in ("same", "rounded")


def _needs_a_proof(limits: Limits, work: Workload) -> bool:
    """A float graph needs none if fixed limits say how far it may be off, or if it is coarser than
    its claim, which fails it anyway."""
    if not work.is_provable or PRECISIONS[limits.precision].quantizes:
        return work.is_provable
    return limits.gates_by_default and not is_coarser(
        work.graph.inferred_precision, limits.precision
    )


def send_restored(declared: Files, graph: Graph, weights: Weights) -> None:
    """For a host, which gets the restored graph in place of the model's weights."""
    if weights.files:
        with suppress(NotUnderstood):  # the host will say so
            hashes = list(map(sha256_file, graph.files))
            declared.flags["--restored"] = restore(declared.root, graph, hashes, weights).folder
            declared.reads.append(declared.flags["--restored"])


def of_weights(restored: Restored) -> Proof:
    """The answer to the first question."""
    facts, measured = restored.facts, restored.measured
    at_fault, tuned = judge_weights(measured, facts["ours"])
    proof = Proof("rounded", at_fault=at_fault | facts["lost"], restored=restored)
    proof.matrices = len({found.name for found in measured})
    if tuned:
        proof.weights = "tuned"
        proof.open = f"{len(tuned)} matrices lie more than half a step from the model's"
    if proof.at_fault:
        proof.weights = "at fault"
    return proof


class Prover:
    def __init__(
        self,
        step: Step,
        judge: Judge,
        work: Workload,
        options: RunOptions,
        schedule: Schedule,
        excuses_approximations: bool = True,
    ) -> None:
        self._excuses_approximations = excuses_approximations
        self._step, self._judge, self._work = step, judge, work
        self._schedule = schedule = replace(schedule, cluster=None)
        self._computation = Computation(step, judge, work, options, schedule)
        self._replayer = Replayer(step, judge, work, options, schedule)
        reference = work.reference
        self._hashes = [step.input(file).sha256 for file in work.graph.files]
        self._weights = Weights.of(reference.path, reference.about, reference.weight_files)
        self._may_ask_for_floats = not any(map(is_graph, reference.weight_files))

    def prove(self, shipped: Examination | None = None) -> Proof:
        """Raises `Incomplete` if runs remain."""
        stored = self._work.graph.inferred_precision
        try:
            proof = self._of_fp32(shipped) if stored == "fp32" else self._of_a_rounded_graph()
        except NotUnderstood as error:
            return Proof(open=error.with_remedy)
        if not PRECISIONS[stored].quantizes:
            proof.operators = "same"  # none is quantized
        elif proof.restored and not proof.fault:
            self._add_replay(proof, shipped)
        if proof.restored and proof.restored.facts["has_originals"]:
            named = ", ".join(list(proof.at_fault)[:_NAMED])
            proof.checks.insert(0, Check("weights_at_fault", len(proof.at_fault), "==", 0, named))
            proof.explained = _what_a_tool_did(proof.restored)
        return proof

    def on_other_cases(self, proof: Proof) -> Computed | None:
        """Whether the computation that `proof` has shown holds on this prover's cases too. None
        where the rounding cannot be taken out."""
        graph = self._work.graph
        is_exact_itself = graph.inferred_precision == "fp32" and proof.computation != "open"
        if not (proof.restored or is_exact_itself):
            return None
        given = self._step, self._judge, self._work, self._computation.options, self._schedule
        trial = Computation(*given, is_a_trial=True)
        with suppress(NotUnderstood):
            found = trial.of(proof.restored, proof.settings)
            has_long_sums = backend_of(graph).inexact_operators(graph).exact_sums
            if found.unexplained and has_long_sums and (found.snr_db or 0) > _SUMS_MAY_EXPLAIN_DB:
                variant = Variant(reading=Reading(bool(proof.approximated), exact_sums=True))
                exact = restore(self._step.root, graph, self._hashes, self._weights, variant)
                found = trial.of(exact, proof.settings)
            return found
        return None

    @property
    def _no_weights(self) -> str:
        return f"{self._weights.why_none}; {GIVE_THE_MODEL}"

    @property
    def _has_weights(self) -> bool:
        return bool(self._weights.files or self._schedule.restored)

    def _of_fp32(self, shipped: Examination | None) -> Proof:
        """Its outputs show its computation, but not the weights that no input reaches."""
        proof = Proof("same", "same")
        if not shipped or self._judge.limits.precision != "fp32":  # a device may round it
            self._add_computation(proof, self._computation.of(None))
        elif shipped.whole.unexplained:
            proof = Proof("same", open="its outputs are not the model's")
        if proof.computation != "same":
            rounds_little = not shipped or _lowest_db(shipped) > _SUMS_MAY_EXPLAIN_DB
            proof = self._with_exact_operators(Weights(), rounds_little) or proof
        if proof.computation == "same":
            self._add_fp32_weights(proof)
        elif not (proof.fault and self._has_weights and self._holds_plain_copies()):
            proof.weights = "open"
        return proof

    def _holds_plain_copies(self) -> bool:
        return not self._restored().measured

    def _add_fp32_weights(self, proof: Proof) -> None:
        """A matrix that differs is a fault if its original gives the model's outputs too. If it
        does not, something that we do not know was merged into it."""
        if not self._has_weights:
            proof.leave_open(self._no_weights)
            return
        restored = self._restored()
        found, unpaired = of_weights(restored), restored.facts["unpaired_count"]
        if restored.hashed and found.at_fault and self._computation.of(restored).is_the_model:
            proof.weights, proof.at_fault, proof.restored = "at fault", found.at_fault, restored
        elif found.at_fault or not restored.facts["few_floats_are_unpaired"]:
            count = len(found.at_fault) or unpaired
            proof.leave_open(
                f"{count} matrices have no original in the checkpoint, as after a merge"
            )

    def _of_a_rounded_graph(self) -> Proof:
        _refuse_a_rounded_reference(self._work, self._judge.limits)
        if not (self._has_weights or self._work.graph.quantizes_activations):
            return Proof(open=self._no_weights)
        proof = self._attempt(restored := self._restored())
        if proof.computation == "same" or self._schedule.restored:
            return proof
        with suppress(NotUnderstood):
            return self._otherwise(restored, proof) or proof
        return proof

    def _otherwise(self, restored: Restored, first: Proof) -> Proof | None:
        """The proof by another variant, where the plain restored graph is not the model."""
        if odd := odd_folds(restored.measured):
            proof = self._attempt(self._restored(Variant(unfolded=odd)))
            if proof.computation == "same":  # so those factors were the fault
                return proof
        may_be_sums = (first.snr_db or 0) > _SUMS_MAY_EXPLAIN_DB
        if self._weights.files and (
            exact := self._with_exact_operators(self._weights, may_be_sums)
        ):
            return exact
        return self._as_it_is_stored(restored) if first.computation == "differs" else None

    def _as_it_is_stored(self, restored: Restored) -> Proof | None:
        """If weights that are no plain rounding give the model's outputs as they are, it was we who
        broke the computation, by putting the originals back."""
        off_their_grid = sorted({found.name for found in restored.measured if not found.is_on_grid})
        if not (off_their_grid or restored.corrections):
            return None
        proof = self._attempt(self._restored(Variant(kept=off_their_grid, corrects_biases=False)))
        if proof.computation == "differs":
            return None
        if off_their_grid:
            cause = f"{len(off_their_grid)} matrices are not the checkpoint's, as after a merge"
            proof.open = f"{cause}; {_GIVE_THE_FLOAT_GRAPH}"
            quantizes = PRECISIONS[self._work.graph.inferred_precision].quantizes
            proof.weights = "tuned" if quantizes else "open"
        return proof

    def _with_exact_operators(self, weights: Weights, may_be_sums: bool) -> Proof | None:
        """If the graph is the model once its long sums, or its approximations, are exact."""
        graph = self._work.graph
        held = backend_of(graph).inexact_operators(graph)
        readings = [Reading(exact_sums=True)] * (held.exact_sums and may_be_sums)
        readings += [Reading(exact_functions=True)] * (
            held.exact_functions and self._excuses_approximations
        )
        for reading in readings:
            with suppress(NotUnderstood):
                restored = restore(
                    self._step.root, graph, self._hashes, weights, Variant(reading=reading)
                )
                if not restored.facts["replaced"]:
                    continue
                if (proof := self._attempt(restored)).computation != "same":
                    continue
                proof.weights = proof.weights if weights.files else "same"
                proof.rounds_in_long_sums = reading.exact_sums
                if reading.exact_functions:
                    proof.computation, proof.approximated = (
                        "approximated",
                        restored.facts["replaced"],
                    )
                return proof
        return None

    def _restored(self, variant: Variant | None = None) -> Restored:
        if not (sent := self._schedule.restored):
            restored = restore(
                self._step.root, self._work.graph, self._hashes, self._weights, variant
            )
        elif (restored := Restored.read(sent)).facts["graph_sha256"] != self._hashes:
            raise StepError(f"{sent} is the restored form of another graph. Leave --restored out.")
        self._step.stores.append(restored.folder.name)
        return restored

    def _attempt(self, restored: Restored) -> Proof:
        proof, facts = of_weights(restored), restored.facts
        try:
            if restored.graph(self._work.graph).inferred_precision != "fp32":
                raise NotUnderstood("a part of it is rounded in a way that is not known")
            self._add_computation(proof, computed := self._computation.of(restored))
        except NotUnderstood as error:
            proof.leave_open(error.with_remedy)
            return proof
        if not (computed.is_the_model or facts["few_floats_are_unpaired"]):
            cause = f"{facts['unpaired_count']} rounded tensors have no original in the checkpoint"
            if not facts["has_originals"]:
                cause = self._no_weights
            elif self._may_ask_for_floats:
                cause += f"; {_GIVE_THE_FLOAT_GRAPH}"
            proof.leave_open(cause)
        return proof

    def _add_computation(self, proof: Proof, computed: Computed) -> None:
        proof.snr_db, proof.settings = computed.snr_db, computed.settings
        if computed.is_the_model:
            proof.computation = "same"
            proof.checks.append(Check("restored_graph_is_the_model", True, "==", True))
        elif wrong := computed.unexplained:
            proof.computation, proof.failing = "differs", computed.examined.failing()
            proof.checks.append(replace(wrong[0], name=f"restored_{wrong[0].name}"))

    def _add_replay(self, proof: Proof, shipped: Examination | None) -> None:
        try:
            proof.replay = replay = self._replayer.replay(shipped)
        except StepError as error:
            say(f"note: the replay did not run: {first_line(error, 400)}")
            cause = "its operators could not be replayed; to close that, check it on a CPU"
            proof.open = proof.open or cause
            return
        if self._work.graph.quantizes_activations and not replay.tensors:
            cause = "none of its quantized operators was found in the graph that the runtime runs"
            proof.open = proof.open or f"{cause}; to close that, quantize it to plain QDQ"
            return
        proof.operators = "differs" if replay.differing else "same"
        named = ", ".join(tensor.operator for tensor in replay.differing[:_NAMED])
        proof.checks.append(Check("operators_that_differ", len(replay.differing), "==", 0, named))
        assert proof.restored
        sizes = {tensor.tensor: tensor.rms for tensor in replay.tensors}
        for bias in proof.restored.corrections:
            times = bias.times_the_rounding(
                sizes.get(bias.input, USUAL_INPUT_STEPS * bias.input_step)
            )
            if times > MOST_CORRECTION:
                proof.at_fault[bias.name] = (
                    f"it moved by {times:.1f} times its layer's rounding error"
                )
                proof.weights = "at fault"


def _lowest_db(examined: Examination) -> float:
    return min(measures.get("snr_db", 0) for measures in examined.measures())


def _what_a_tool_did(restored: Restored) -> list[str]:
    counts = {
        "matrices had their channels equalized": sum(
            m.fold == "equalized" for m in restored.measured
        ),
        "biases were corrected for the rounding": len(restored.corrections),
        "biases do not fit their 32 bits, and are cut": restored.facts["overflowed_biases"],
        "constants were rounded": sum(bool(setting.interval) for setting in restored.settings),
    }
    told = [f"{count} {what}" for what, count in counts.items() if count]
    return told + ["its steps are powers of two"] * restored.facts["steps_are_powers_of_two"]


def _refuse_a_rounded_reference(work: Workload, limits: Limits) -> None:
    graph, reference, case = work.graph, work.reference, work.cases[0]
    recorded = {**reference.inputs(case), **reference.outputs(case)}
    for name, tensor in {**graph.inputs, **graph.outputs}.items():
        if tensor.quantization and name in recorded and recorded[name].dtype.kind in "iu":
            raise NotUnderstood(f"the reference holds {name} as quantized integers, not as floats")
    is_in_16_bits = any(reference.mantissa_bits(case, name) < 23 for name in reference.output_names)
    if is_in_16_bits and not PRECISIONS[limits.precision].quantizes:
        raise NotUnderstood("the reference is in 16 bits", "record it from the model in fp32")
