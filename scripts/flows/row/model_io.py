"""What surrounds a prefill graph in deployment, in NumPy: embeddings, rope tables and the head."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.keys import content_key
from flows.row.rope import rope_parameters, rope_tables
from flows.sources.families import EMBEDDINGS, Config
from flows.sources.weights import Weights


@dataclass(frozen=True)
class PrefillShape:
    length: int
    width: int
    rope_widths: dict[str, int]  # by the suffix of `cos` and `sin`

    @classmethod
    def of(cls, graph: Graph) -> "PrefillShape":
        tensors = {**graph.inputs, **graph.outputs}
        found = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
        try:
            _, length, width = map(int, tensors["embeds"].shape or ())
            suffixes = ["", "_local"] if "cos_local" in tensors else [""]
            ropes = {s: int((tensors[f"cos{s}"].shape or ())[2]) for s in suffixes}
            shapes = {**cls(length, width, ropes).inputs, "hidden": (1, length, width)}
            contract = {name: ("float32", shape) for name, shape in shapes.items()}
            if found == contract and list(graph.outputs) == ["hidden"]:
                return cls(length, width, ropes)
        except (LookupError, ValueError):
            pass
        listed = ", ".join(f"{name} {t.dtype} {list(t.shape or ())}" for name, t in tensors.items())
        raise StepError(
            f"{graph.path} is no prefill graph (float32 embeds, valid, cos, sin -> hidden): it "
            f"has {listed}. Export it with export_row.py, or check it with check_graph.py."
        )

    @property
    def inputs(self) -> dict[str, tuple[int, ...]]:
        shapes = {"embeds": (1, self.length, self.width), "valid": (1, self.length)}
        for suffix, width in self.rope_widths.items():
            shapes[f"cos{suffix}"] = shapes[f"sin{suffix}"] = (1, self.length, width)
        return shapes


class ModelIO:
    """The part of a model that stays outside its prefill graph."""

    def __init__(self, folder: Path) -> None:
        self.config, self._weights = Config.read(folder), Weights(folder)
        self.ropes = rope_parameters(self.config)
        table = self._weights.find(*EMBEDDINGS)
        if table is None:
            raise StepError(f"{folder} has no embed_tokens.weight. Give the language model itself.")
        self._table = table
        self.vocabulary, self.width = self._weights.shape(table)
        self._head = self.config.head_in(self._weights) or table
        self._tables: dict[tuple[str, int, int], tuple[np.ndarray, np.ndarray]] = {}
        self._input_keys: dict[tuple[int, ...], str] = {}

    @property
    def files(self) -> list[Path]:
        """All that a check host needs of the model."""
        return [self.config.path, *{self._weights.file(n): 0 for n in (self._table, self._head)}]

    def refuse_misfit(self, shape: PrefillShape, graph: Path) -> None:
        if shape.width != self.width or shape.rope_widths.keys() != self.ropes.keys():
            raise StepError(
                f"{graph} (width {shape.width}, {len(shape.rope_widths)} rope tables) is not of "
                f"the model in {self.config.path.parent} (width {self.width}, {len(self.ropes)} "
                "rope tables). Give its model with --model."
            )

    def input_key(self, ids: Sequence[int]) -> str:
        if (tokens := tuple(ids)) not in self._input_keys:
            embeds = self._weights.read(self._table, list(ids))
            self._input_keys[tokens] = content_key(embeds=embeds, ropes=self.ropes)
        return self._input_keys[tokens]

    def feed(self, shape: PrefillShape, records: Sequence[Sequence[int]]) -> Arrays:
        """For one run. Each record gets its own number in `valid`, and positions from 0."""
        feed = {name: np.zeros(sizes, np.float32) for name, sizes in shape.inputs.items()}
        positions, at = np.arange(shape.length), 0
        for number, ids in enumerate(records, start=1):
            span = slice(at, at := at + len(ids))
            feed["embeds"][0, span] = self._weights.read(self._table, list(ids))
            feed["valid"][0, span] = number
            positions[span] = np.arange(len(ids))
        for suffix, width in shape.rope_widths.items():
            if (key := (suffix, shape.length, width)) not in self._tables:
                self._tables[key] = rope_tables(self.ropes[suffix], shape.length, width)
            feed[f"cos{suffix}"][0], feed[f"sin{suffix}"][0] = (
                table[positions] for table in self._tables[key]
            )
        return feed

    def logits(self, hidden: np.ndarray, token_ids: Sequence[int]) -> np.ndarray:
        """The model's own head on one position, for some tokens."""
        with np.errstate(all="ignore"):
            logits = self._weights.read(self._head, list(token_ids)) @ hidden.astype(np.float64)
        cap = self.config.values.get("final_logit_softcapping")
        return cap * np.tanh(logits / cap) if cap else logits
