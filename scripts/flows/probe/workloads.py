"""What a probe feeds, and its report's keys: for a head's activations, or for any reference."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgeproof.backends.protocol import OnCpu
from edgeproof.check import placement
from edgeproof.check.graph_check import begin_plain, finish_plain
from edgeproof.check.reporting import add_proof, name_precision
from edgeproof.check.result import CheckResult
from edgeproof.check.stream import with_state_as_intermediate
from edgeproof.compare.cases import OutputOptions
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import ENCODER_ON_DEVICE, Limits
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.running.examination import Examination
from edgeproof.running.loop import CheckLoop
from edgeproof.running.workload import Workload
from edgeproof.steps.gates import Check
from edgeproof.steps.report import CaseCount
from edgeproof.steps.step import Step
from flows.head import gates
from flows.head.activations import CPU_SESSION, REMEDY, Activations, HeadWork, head_row
from flows.head.note import Note
from flows.head.originals import originals_of
from flows.references.fixtures import is_fixtures, open_cases


class HeadRows:
    """The report has the keys of an external one."""

    cpu_session: Mapping[str, str] = CPU_SESSION

    def __init__(
        self,
        step: Step,
        graph: Graph,
        path: Path,
        model: str | None = None,
        is_restored: bool = False,
    ) -> None:
        """It is proven if its `model` is given, or if it `is_restored` already."""
        self._step, self._graph, self._file = step, graph, step.input(path, REMEDY)
        self._activations = Activations.read(path)
        step.subject["precision"] = "a16w8" if graph.precision == "int8" else graph.precision
        self.work: Workload = HeadWork(graph, self._activations)
        self.work.is_provable = bool(model or is_restored)
        if model:
            self._activations.weight_files = [originals_of(step.root, graph, model)]
        self.judge = self._activations.judge
        # The rows must give the whole vocabulary, so no shard can be missing.
        normed = any(op == "Sqrt" or "Normalization" in op for op in graph.operators)
        step.fields.update(
            scope="output head only; no prefill, decode, KV cache or sampling",
            composite_with_norm=normed,
            composite_shards=False,
            matmul_only=not normed,
            flatten_input=False,
            batch_repeats=1,
            vocab_shard_size=self._activations.logits.shape[1],
            vocab_shard_offset=0,
            quantized_sha256=step.input(graph.path).sha256,
            calibration_sha256=self._file.sha256,
            input_shape=self._activations.x[0].shape,
            output_shape=next(iter(graph.outputs.values())).shape,
            npu_rows=[],
        )

    def loaded(self, facts: dict[str, Any]) -> None:
        """Put into the step what is known once the graph has loaded."""
        step, digests = self._step, self._activations.digests()
        step.checks.append(Check("distinct_rows", len(set(digests)), ">=", gates.MIN_ROWS))
        if "exporter_note" not in facts:
            step.fields["held_out"] = None
            step.notes.append("The graph does not say which rows calibrated it: it may be these.")
            return
        note = Note.decode(facts["exporter_note"], self._graph.path)
        seen = len(set(digests) & set(map(str, note.calibration_rows)))
        remedy = "probe with the held-out activations" if seen else ""
        step.checks.append(Check("rows_seen_in_calibration", seen, "==", 0, remedy))
        step.subject["model"] = note.model
        step.fields.update(
            held_out=not seen,
            checkpoint_revision=note.checkpoint_revision,
            source=note.source or None,
            recipe=note.recipe,
            quantization=note.quantization,
            onnx_version=note.onnx_version,
        )
        if note.held_out_sha256 == self._file.sha256:
            step.fields["source_cpu_reference"] = note.source_cpu_reference

    def _rows(self, found: Examination) -> list[gates.Row]:
        return [
            {
                "index": int(case),
                **head_row(c.outputs["logits"]),
                "wall_s": found.entries[case]["seconds"],
            }
            for case, c in found.cases.items()
        ]

    def value_checks(self, result: CheckResult) -> list[Check]:
        return gates.value_checks(self._rows(result.examined))

    def finish(self, loop: CheckLoop, result: CheckResult, on_cpu: OnCpu) -> None:
        step, rows = self._step, self._rows(result.examined)
        if result.proof:
            add_proof(step, result.proof, result)
        step.checks += gates.value_checks(rows)
        step.controls += result.examined.controls
        step.fields.update(gates.summary(rows), npu_rows=rows)
        step.count = CaseCount(len(self.work.cases), len(rows))
        placement.judge(step, self._graph, loop.options, [loop.sessions[0].facts], on_cpu)
        if step.placement and not loop.options.on_cpu:
            step.checks.append(gates.shards_check(step.placement["heavy_nodes_on_cpu"]))


class ReferenceCases:
    """The gates of `check_graph`; an encoder's fixtures are held to their relative L2 instead."""

    cpu_session: Mapping[str, str] = {}

    def __init__(
        self,
        step: Step,
        graph: Graph,
        path: Path,
        precision: str | None,
        options: OutputOptions,
        tuned: bool,
    ) -> None:
        self._step, self._graph = step, graph
        reference = open_cases(step, path, graph, options)
        if extra := reference.unmatched:
            raise StepError(
                f"{path} has {extra[0]!r}, which {graph.path} lacks. Record this graph's tensors, "
                "or leave that one out with --exclude."
            )
        limits = Limits.of(name_precision(step, graph, precision))
        if is_fixtures(path, graph) and not precision:
            limits = replace(ENCODER_ON_DEVICE, precision=limits.precision)
            options = replace(options, logits=[])
        options = with_state_as_intermediate(graph, options)
        self.work = Workload(graph, reference)
        self.judge = Judge(graph.outputs, reference, replace(limits, tuned=tuned), options)
        begin_plain(step, self.judge, self.work, options)

    def loaded(self, facts: dict[str, Any]) -> None:
        """A reference says all that is needed before the graph loads."""

    def value_checks(self, result: CheckResult) -> list[Check]:
        return [*result.examined.whole.checks, *(result.proof.checks if result.proof else ())]

    def finish(self, loop: CheckLoop, result: CheckResult, on_cpu: OnCpu) -> None:
        finish_plain(self._step, loop, result, on_cpu)
        if self.judge.limits.max_relative_l2:
            for case in self._step.fields["cases"]:
                case["relative_l2"] = next(iter(case["outputs"].values())).get("relative_l2")


Probed = HeadRows | ReferenceCases
