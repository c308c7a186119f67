"""Are a quantized graph's weights the checkpoint's, and is its computation the model's?

What its rounding costs is the third question, which the check of the graph as it ships answers.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import backend_of, is_graph
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import Limits
from edgeproof.console import say
from edgeproof.errors import Incomplete, StepError, first_line
from edgeproof.graphs import Graph
from edgeproof.graphs.precision import PRECISIONS
from edgeproof.graphs.quantized import NotUnderstood
from edgeproof.proof.restoring import Restored, Weights, restore
from edgeproof.proof.result import Proof
from edgeproof.proof.weights import judge_weights, odd_folds
from edgeproof.running.examination import Examination
from edgeproof.running.examine import examine
from edgeproof.running.loop import CheckLoop
from edgeproof.running.workers import Schedule
from edgeproof.running.workload import Workload
from edgeproof.steps.files import Files
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.files import sha256_file

GIVE_THE_MODEL = "to close that, give its checkpoint as MODEL=, or use record_reference"
_GIVE_THE_FLOAT_GRAPH = "to close that, give a REFERENCE= with the float graph as MODEL="


@dataclass(frozen=True)
class _Jittered:
    """A copy in which each weight that has no original is moved as its rounding moved it."""

    graph: Graph = field(compare=False)
    stored: Graph = field(compare=False)
    places: dict[str, Any] = field(compare=False)
    copy: int
    inputs_only = False

    @property
    def name(self) -> str:
        return f"jittered-{self.copy}"

    def feed(self, feed: Arrays) -> Arrays:
        return feed

    def write(self, folder: Path) -> Graph:
        copied, random = self.graph.copy_to(folder), np.random.default_rng(self.copy)
        weights = (
            w
            for one in backend_of(self.stored).in_float(self.stored)
            for w in one.weights
            if w.name in self.places
        )
        for weight in weights if self.copy else ():
            file, offset, dtype = self.places[weight.name]
            values = np.memmap(folder / file, dtype, "r+", offset, weight.shape or 1)
            values += (random.random(values.shape, np.float32) - 0.5) * weight.read().steps
            values.flush()
        return copied


def prove(
    step: Step,
    judge: Judge,
    work: Workload,
    shipped: Examination,
    options: RunOptions,
    schedule: Schedule,
) -> Proof | None:
    """None unless the claim is a quantized one, and the graph as it ships has run."""
    if not (PRECISIONS[judge.limits.precision].quantizes and work.is_provable):
        return None
    if shipped.unfinished:
        return None
    try:
        proof = Prover(step, judge, work, options, schedule).prove()
    except Incomplete as stop:
        shipped.unfinished = str(stop)
        return None
    stored = work.graph.inferred_precision
    if proof.fault and not PRECISIONS[stored].quantizes:
        cause = f"it stores {stored}, and is not the model at that precision, as if it was rounded"
        return Proof(open=f"{cause}; to close that, check the graph that holds the integers")
    if proof.fails_on_other_weights(judge.limits.tuned):
        proof.checks.append(Check("other_weights", True, "==", False, proof.open))
    return proof


def send_restored(declared: Files, graph: Graph, weights: Weights) -> None:
    """For a host, which gets the restored graph in place of the model's weights."""
    if weights.files and PRECISIONS[graph.inferred_precision].quantizes:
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
    if facts["has_originals"]:
        named = ", ".join(list(proof.at_fault)[:3])
        proof.checks.append(Check("weights_at_fault", len(proof.at_fault), "==", 0, named))
    return proof


class Prover:
    def __init__(
        self, step: Step, judge: Judge, work: Workload, options: RunOptions, schedule: Schedule
    ) -> None:
        self._step, self._judge, self._work = step, judge, work
        self._schedule = replace(schedule, cluster=None)
        self._options = RunOptions(options.threads, decoder=options.decoder)
        self._hashes = [step.input(file).sha256 for file in work.graph.files]
        self._no_weights = f"{Weights.why_none}; {GIVE_THE_MODEL}"
        given = work.reference.weight_files
        self._may_ask_for_floats = not any(is_graph(file) for file in given)

    def prove(self) -> Proof:
        """Raises `Incomplete` if runs remain."""
        graph, reference = self._work.graph, self._work.reference
        try:
            if not PRECISIONS[graph.inferred_precision].quantizes:  # a device may round it
                return self._judged(Proof("rounded"), graph, None)
            _refuse_quantized_reference(self._work)
            if self._schedule.restored:
                return self._from(self._sent(self._schedule.restored), None)
            weights = Weights.of(reference.path, reference.about, reference.weight_files)
            self._no_weights = f"{weights.why_none}; {GIVE_THE_MODEL}"
            if not (weights.files or graph.quantizes_activations):
                return Proof(open=self._no_weights)
            return self._from(restore(self._step.root, graph, self._hashes, weights), weights)
        except NotUnderstood as error:
            return Proof(open=error.with_remedy)

    def _sent(self, folder: Path) -> Restored:
        if (restored := Restored.read(folder)).facts["graph_sha256"] != self._hashes:
            raise StepError(
                f"{folder} is the restored form of another graph. Leave --restored out."
            )
        return restored

    def _from(self, restored: Restored, weights: Weights | None) -> Proof:
        proof = self._attempt(restored)
        odd = odd_folds(restored.measured)
        if proof.computation == "same" or not odd:
            return proof
        if weights:  # if it is the model without those factors, they were the fault
            with suppress(NotUnderstood):
                plain = restore(self._step.root, self._work.graph, self._hashes, weights, odd)
                if (without := self._attempt(plain)).computation == "same":
                    return without
        fitted = [found for found in restored.measured if found.fold == "fitted"]
        if 8 * len(fitted) > len(restored.measured) and not proof.at_fault:
            cause = f"{len(fitted)} matrices were rescaled by channel in a way that is not known"
            return Proof("tuned", open=cause)
        return proof

    def _attempt(self, restored: Restored) -> Proof:
        self._step.stores.append(restored.folder.name)
        graph, proof = restored.graph(self._work.graph), of_weights(restored)
        try:
            if PRECISIONS[graph.inferred_precision].quantizes:
                raise NotUnderstood("a part of it is quantized in a way that is not known")
            return self._judged(proof, graph, restored)
        except NotUnderstood as error:
            proof.leave_open(error.with_remedy)
            return proof

    def _judged(self, proof: Proof, graph: Graph, restored: Restored | None) -> Proof:
        work, unpaired = self._work.on(graph), restored.facts["unpaired"] if restored else {}
        exact = Limits.of(graph.inferred_precision)
        files = restored.hashed if restored else list(map(self._step.input, graph.files))
        try:
            with CheckLoop(self._step, graph, self._options, self._schedule, aside=files) as loop:
                # Those of fp32 are the only fixed limits that lie far below the noise of int8.
                in_halves = exact.precision != "fp32"
                found = self._examine(loop, work, exact, noise=in_halves)
                is_exact = not found.whole.unexplained if in_halves else found.whole.passed
                if not is_exact and unpaired:
                    work = work.with_copies(partial(_Jittered, graph, self._work.graph, unpaired))
                    found = self._examine(loop, work, Limits.of(self._judge.limits.precision))
                elif not (is_exact or in_halves):
                    found = self._examine(loop, work, exact)
                    is_exact = not found.whole.unexplained
        except StepError as error:
            # Not in the report, which a bundle carries: it names paths.
            say(f"note: the proof did not run: {first_line(error, 400)}")
            remedy = "check it where its runtime is installed, or quantize it to QDQ"
            raise NotUnderstood("it does not run in float on the CPU", remedy) from error
        measures = found.whole.outputs.values()
        proof.snr_db = min((measure["snr_db"] for measure in measures), default=None)
        wrong = [] if is_exact else found.whole.unexplained
        held = Check("restored_graph_is_the_model", True, "==", True)
        proof.checks += [replace(check, name=f"restored_{check.name}") for check in wrong[:1]]
        if is_exact:
            proof.computation, proof.checks = "same", [*proof.checks, held]
        elif wrong:
            proof.computation, proof.failing = "differs", found.failing()
        if unpaired and not is_exact and restored:
            cause = f"{len(unpaired)} quantized tensors have no original in the checkpoint"
            if not restored.facts["has_originals"]:
                cause = self._no_weights
            elif self._may_ask_for_floats:
                cause += f"; {_GIVE_THE_FLOAT_GRAPH}"
            proof.leave_open(cause)
        return proof

    def _examine(
        self, loop: CheckLoop, work: Workload, limits: Limits, noise: bool = True
    ) -> Examination:
        """Only whether rounding explains the difference counts here."""
        allowed = {name: getattr(self._judge.limits, name) for name in ("atol", "mask_below")}
        judge = self._judge.for_graph(self._judge.tensors, replace(limits, **allowed))
        found = examine(loop, judge, work, noise=noise, with_controls=False, in_float=True)
        if found.unfinished:
            raise Incomplete(f"the restored graph is still being checked: {found.unfinished}")
        return found


def _refuse_quantized_reference(work: Workload) -> None:
    graph, reference, case = work.graph, work.reference, work.cases[0]
    recorded = {**reference.inputs(case), **reference.outputs(case)}
    for name, tensor in {**graph.inputs, **graph.outputs}.items():
        if tensor.quantization and name in recorded and recorded[name].dtype.kind in "iu":
            raise NotUnderstood(f"the reference holds {name} as quantized integers, not as floats")
