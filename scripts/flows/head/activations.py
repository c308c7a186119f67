"""Recorded hidden states before the final norm and the logits that they gave, as cases to judge."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare.cases import Cases
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import HEAD
from edgeproof.errors import GateFailure, StepError
from edgeproof.graphs import Graph, Tensor
from edgeproof.running.workers import Run
from edgeproof.running.workload import Workload
from edgeproof.storage.arrays import ArrayFile, Arrays, write_arrays
from flows.head.gates import Row

REMEDY = "Record it with capture_activations.py."
# With QDQ fusions on, the CPU would run other arithmetic than the graph under test.
CPU_SESSION = {"session.disable_quant_qdq": "1"}
_EXACT_DB = 300.0  # so that an exact row still has a number in JSON


@dataclass
class Activations(Cases):
    path: Path
    x: np.ndarray  # [rows, 1, 1, hidden]
    logits: np.ndarray  # [rows, vocabulary]

    def __post_init__(self) -> None:
        self.cases, self.output_names = [str(place) for place in range(len(self.x))], ["logits"]

    @classmethod
    def read(cls, path: Path) -> "Activations":
        with ArrayFile(path, REMEDY) as arrays:
            x, logits = arrays["x"], arrays["hidden_out"]  # users' files call the logits that
        shaped = x.ndim == 4 and x.shape[1:3] == (1, 1) and logits.shape[:-1] == (len(x), 1)
        if not (shaped and x.size and logits.size and x.dtype == logits.dtype == np.float32):
            raise StepError(
                f"{path} holds x as {x.dtype} {list(x.shape)} and hidden_out as {logits.dtype} "
                f"{list(logits.shape)}; they must be float32 [N,1,1,H] and [N,1,V], with N > 0. "
                f"{REMEDY}"
            )
        for place, (hidden, row) in enumerate(zip(x, logits, strict=True)):
            if not (np.isfinite(hidden).all() and np.isfinite(row).all()):
                raise StepError(f"{path}: row {place} itself is not finite. {REMEDY}")
        return cls(path, x, logits[:, 0])

    def write(self) -> None:
        write_arrays(self.path, [("x", self.x), ("hidden_out", self.logits[:, None])])

    def digests(self) -> list[str]:
        """A mark for each row, by which it is known again in another file."""
        return [hashlib.sha256(row.tobytes()).hexdigest()[:12] for row in self.x]

    def output(self, case: str, name: str) -> np.ndarray:
        return self.logits[None, int(case)]

    def stated_meaning(self, name: str) -> dict[str, Any]:
        return {"kind": "logits", "axis": -1}

    @cached_property
    def judge(self) -> Judge:
        return Judge({"logits": Tensor("float32", None)}, self, HEAD)


def head_row(measures: dict[str, Any]) -> Row:
    """The judge's measures, under the keys that an external report has."""
    return {
        "snr_db": min(measures.get("snr_db", -np.inf), _EXACT_DB),
        "centered_snr_db": min(measures.get("centered_snr_db", -np.inf), _EXACT_DB),
        "max_abs_diff": measures.get("max_abs_difference", np.inf),
        "top1_match": measures.get("argmax_disagreements") == measures.get("ties") == 0,
        "top1_gap": measures.get("top_label_gap", np.inf),
        "finite": not measures["nonfinite"],
    }


class HeadWork(Workload):
    """A head takes one state, under any name, and gives the whole vocabulary."""

    corrupts_outputs = False
    is_provable = False  # unless its model's weights are at hand

    def __init__(self, graph: Graph, activations: Activations, count: int | None = None) -> None:
        super().__init__(graph, activations, activations.cases[:count])
        self.activations = activations
        takes = [(tensor.dtype, list(tensor.shape or ())) for tensor in graph.inputs.values()]
        if takes != [("float32", list(activations.x[0].shape))] or len(graph.outputs) != 1:
            raise StepError(
                f"{graph.path} takes {takes}, but a head for {activations.path} takes one float32 "
                f"{list(activations.x[0].shape)} and has one output. Give this graph's own "
                "activations, or probe it with --reference."
            )

    def feed(self, case: str) -> Arrays:
        return dict.fromkeys(self.graph.inputs, self.activations.x[int(case)])

    def runs(self, cases: Sequence[str]) -> list[Run]:
        return [replace(run, split=self._logits) for run in super().runs(cases)]

    def wrong_runs(self) -> Iterator[tuple[str, str, Run]]:
        for name, case, run in super().wrong_runs():
            yield name, case, replace(run, split=self._logits)

    def _logits(self, outputs: Arrays) -> list[Arrays]:
        (logits,), size = outputs.values(), self.activations.logits.shape[1]
        if logits.shape not in ((1, size), (1, 1, size)) or logits.dtype != "f4":
            raise GateFailure(
                f"the graph gives {logits.dtype} {list(logits.shape)}, but the logits in "
                f"{self.activations.path} are float32 {[1, size]}. Export the whole head."
            )
        return [{"logits": logits.reshape(1, size)}]
