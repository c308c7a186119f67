"""Recorded hidden states before the final norm, the logits that they gave, and a row's measures."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeproof import metrics
from edgeproof.errors import GateFailure, StepError
from edgeproof.graphs import Graph
from edgeproof.reference import ArrayFile, Arrays, write_arrays
from flows.head.gates import Row

REMEDY = "Record it with capture_activations.py."
# With QDQ fusions on, the CPU would run other arithmetic than the graph under test.
CPU_SESSION = {"session.disable_quant_qdq": "1"}


@dataclass(frozen=True)
class Activations:
    path: Path
    x: np.ndarray  # [rows, 1, 1, hidden]
    logits: np.ndarray  # [rows, vocabulary]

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

    def feed(self, graph: Graph, place: int) -> Arrays:
        takes = [(tensor.dtype, list(tensor.shape or ())) for tensor in graph.inputs.values()]
        x = self.x[place]
        if takes != [("float32", list(x.shape))] or len(graph.outputs) != 1:
            raise StepError(
                f"{graph.path} takes {takes}, but a head for {self.path} takes one float32 "
                f"{list(x.shape)} and has one output. Give this graph's own activations, or "
                "probe it with --reference."
            )
        return dict.fromkeys(graph.inputs, x)

    def measure(self, place: int, outputs: Arrays) -> Row:
        (logits,) = outputs.values()
        expected = self.logits[place]
        if logits.shape not in ((1, expected.size), (1, 1, expected.size)) or logits.dtype != "f4":
            raise GateFailure(
                f"the graph gives {logits.dtype} {list(logits.shape)}, but the logits in "
                f"{self.path} are float32 {[1, expected.size]}. Export the whole head."
            )
        return measure_row(expected, logits.ravel())


def measure_row(expected: np.ndarray, got: np.ndarray) -> Row:
    expected, got = expected.astype(np.float64), got.astype(np.float64)
    with np.errstate(all="ignore"):
        return {
            "snr_db": _snr_db(expected, got),
            # Softmax ignores the logits' common offset, which plain SNR counts as signal.
            "centered_snr_db": _snr_db(expected - expected.mean(), got - got.mean()),
            "max_abs_diff": metrics.max_abs_difference(expected, got),
            "top1_match": bool(expected.argmax() == got.argmax()),
            "top1_gap": float(metrics.top_label_gap(expected, got)),
            "finite": bool(np.isfinite(got).all()),
        }


def _snr_db(expected: np.ndarray, got: np.ndarray) -> float:
    """With a floor under the error, so that an exact row still has a number in JSON."""
    noise = np.maximum(np.square(expected - got).sum(), 1e-24)
    return float(metrics.decibels(np.square(expected).sum(), noise))
