"""What a probe feeds and how it judges the answers: a head's activations, or any reference."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from edgeproof import metrics
from edgeproof.errors import StepError
from edgeproof.feeds import feed_for
from edgeproof.gates import Check, worst_of
from edgeproof.graph_check import open_reference
from edgeproof.graphs import Graph
from edgeproof.judge import Judge, Limits
from edgeproof.reference import ArrayFile, Arrays, Reference
from edgeproof.step import Step
from flows.head import gates
from flows.head.activations import CPU_SESSION, REMEDY, Activations
from flows.head.gates import Row
from flows.head.note import Note

MAX_ENCODER_RELATIVE_L2 = 1e-3
_STRUCTURE = ("shape_matches", "dtype_matches", "nonfinite_mismatches")


class Workload(Protocol):
    ids: Sequence[str]
    cpu_session: Mapping[str, str]
    min_snr_db: float

    def feed(self, place: int) -> Arrays: ...

    def measure(self, place: int, outputs: Arrays) -> Row: ...

    def value_checks(self, rows: Sequence[Row]) -> list[Check]: ...

    def begin(self, facts: dict[str, Any]) -> None:
        """Put into the step what is known once the graph has loaded."""

    def record(self, rows: Sequence[Row]) -> None:
        """Put the rows into the report."""

    def placement_checks(self, found: dict[str, Any]) -> list[Check]:
        """Gates beyond those of any graph."""


class HeadRows:
    """The report has the keys that users' own probes write."""

    cpu_session: Mapping[str, str] = CPU_SESSION
    min_snr_db = gates.MIN_SNR_DB

    def __init__(self, step: Step, graph: Graph, path: Path) -> None:
        self._step, self._graph, self._file = step, graph, step.input(path, REMEDY)
        self._activations = Activations.read(path)
        self.ids: Sequence[str] = [str(place) for place in range(len(self._activations.x))]
        step.subject["precision"] = "a16w8" if graph.precision == "int8" else graph.precision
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
            input_shape=next(iter(self.feed(0).values())).shape,
            output_shape=next(iter(graph.outputs.values())).shape,
            npu_rows=[],
        )

    def feed(self, place: int) -> Arrays:
        return self._activations.feed(self._graph, place)

    def measure(self, place: int, outputs: Arrays) -> Row:
        return {"index": place, **self._activations.measure(place, outputs)}

    def value_checks(self, rows: Sequence[Row]) -> list[Check]:
        return gates.value_checks(rows)

    def begin(self, facts: dict[str, Any]) -> None:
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
            recipe=note.recipe,
            quantization=note.quantization,
            onnx_version=note.onnx_version,
        )
        if note.held_out_sha256 == self._file.sha256:
            step.fields["source_cpu_reference"] = note.source_cpu_reference

    def record(self, rows: Sequence[Row]) -> None:
        self._step.fields.update(gates.summary(rows), npu_rows=rows)

    def placement_checks(self, found: dict[str, Any]) -> list[Check]:
        return [gates.shards_check(found["heavy_nodes_on_cpu"])]


def open_cases(step: Step, path: Path, graph: Graph, exclude: Collection[str] = ()) -> Reference:
    """A reference, or an encoder's fixtures: `<name>_pixels` and `<name>_reference`."""
    step.input(path)
    aliases = None
    if is_fixtures(path, graph):
        aliases = dict.fromkeys(graph.inputs, "pixels") | dict.fromkeys(graph.outputs, "reference")
    return open_reference(step, path, graph, exclude, aliases)


def is_fixtures(path: Path, graph: Graph) -> bool:
    with ArrayFile(path) as arrays:
        tensors = {name.rpartition("_")[2] for name in arrays.names}
    return tensors == {"pixels", "reference"} and len(graph.inputs) == len(graph.outputs) == 1


class ReferenceCases:
    """The gates of `check_graph`; an encoder's fixtures are held to their relative L2 instead."""

    cpu_session: Mapping[str, str] = {}

    def __init__(self, step: Step, graph: Graph, path: Path, precision: str | None) -> None:
        self._step, self._graph = step, graph
        self._reference = open_cases(step, path, graph)
        if extra := self._reference.unmatched:
            raise StepError(
                f"{path} has {extra[0]!r}, which {graph.path} lacks. Record this graph's tensors."
            )
        self._by_relative_l2 = is_fixtures(path, graph) and not precision
        limits = Limits.of(precision or graph.precision)
        self._judge = Judge(graph, self._reference, limits)
        self.ids: Sequence[str] = self._reference.cases
        self.min_snr_db = 60.0 if self._by_relative_l2 else limits.min_row_snr_db
        step.subject["precision"] = limits.precision
        by_l2 = {"max_relative_l2": MAX_ENCODER_RELATIVE_L2}
        step.fields.update(
            graph=graph.describe(), gates=by_l2 if self._by_relative_l2 else asdict(limits)
        )

    def feed(self, place: int) -> Arrays:
        return feed_for(self._graph, self._reference, self.ids[place])

    def measure(self, place: int, outputs: Arrays) -> Row:
        case = self.ids[place]
        comparison = self._judge.compare(case, outputs)
        row: Row = {"id": case, "outputs": comparison.outputs, "checks": comparison.checks}
        if self._by_relative_l2:
            checks = row["checks"] = [c for c in comparison.checks if c.name in _STRUCTURE]
            if all(check.passed for check in checks):
                ((name, expected),) = self._reference.outputs(case).items()
                error = row["relative_l2"] = metrics.relative_l2(expected, outputs[name])
                checks.append(Check("relative_l2", error, "<=", MAX_ENCODER_RELATIVE_L2, case))
        return row

    def value_checks(self, rows: Sequence[Row]) -> list[Check]:
        return worst_of(check for row in rows for check in row["checks"])

    def begin(self, facts: dict[str, Any]) -> None:
        self._step.fields["cases"] = []

    def record(self, rows: Sequence[Row]) -> None:
        cases = [{**row, "passed": all(check.passed for check in row["checks"])} for row in rows]
        self._step.fields["cases"] = [{k: c[k] for k in c if k != "checks"} for c in cases]

    def placement_checks(self, found: dict[str, Any]) -> list[Check]:
        return []
