"""Step through an ONNX decoder, handing each call's present tensors to the next as its past."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgeproof.errors import StepError
from edgeproof.graphs import Graph, read_graph
from edgeproof.graphs.fp16_copy import RANGES
from edgeproof.graphs.kv_cache import Layout, cache_tensors, input_roles
from edgeproof.runtimes import onnx_runtime
from edgeproof.runtimes.options import RunOptions
from edgeproof.storage.arrays import Arrays


class Stepper:
    def __init__(self, graph: Graph, options: RunOptions, log: Path, layout: Layout) -> None:
        self._layout = layout
        self._ranges: np.ndarray | None = None
        self._step = self._first = _Part(graph, options, log, layout.roles)
        if layout.prefill_file:
            if not options.on_cpu:
                raise StepError("a decoder in two files is checked on the CPU only")
            prefill = read_graph(graph.path.with_name(layout.prefill_file))
            self._first = _Part(
                prefill,
                replace(options, profile=False),
                log,
                input_roles(prefill.path, prefill.inputs),
            )
        self.facts, self.end_profile = self._step.facts, self._step.end_profile
        self._empty = {
            t.input: np.zeros(t.shape, graph.inputs[t.input].dtype) for t in layout.cache
        }
        self.reset()

    def reset(self) -> None:
        self._past, self._filled = self._empty, 0

    def take_ranges(self) -> Arrays:
        """Of a copy that measures them: over all calls since the last were taken."""
        ends, self._ranges = self._ranges, None
        return {} if ends is None else {RANGES: ends}

    def _call(self, tokens: np.ndarray, slot: int) -> np.ndarray:
        if not slot:
            self.reset()
        if skipped := slot - self._filled:
            gap = ((0, 0), (0, 0), (0, skipped), (0, 0))
            self._past = {name: np.pad(values, gap) for name, values in self._past.items()}
        part = self._step if slot else self._first
        outputs = part.call(tokens, slot, self._past)
        if (ends := outputs.get(RANGES)) is not None:
            known = ends if self._ranges is None else self._ranges
            self._ranges = np.where(np.abs(ends) > np.nan_to_num(np.abs(known)), ends, known)
        self._past = {t.input: outputs[part.present[t.layer, t.kind]] for t in self._layout.cache}
        self._filled = slot + len(tokens)
        logits = outputs[self._layout.logits]
        return logits.reshape(-1, logits.shape[-1])

    def prefill(
        self, tokens: np.ndarray, slot: int, chunk: int, scored: np.ndarray
    ) -> Iterator[np.ndarray]:
        if self._layout.prefill_file:  # which takes no past, and so only a first prompt
            chunk = 1 if slot else 0
        for start in range(0, len(tokens), size := chunk or len(tokens)):
            part, before = tokens[start : start + size], (self._past, self._filled)
            logits = self._call(part, slot + start)
            after = self._past, self._filled
            for place in np.flatnonzero(scored[start : start + size]):
                if len(logits) == len(part):
                    yield logits[place]
                else:  # it gives the last token's logits alone
                    self._past, self._filled = before
                    yield self._call(part[: place + 1], slot + start)[-1]
            self._past, self._filled = after

    def decode(self, token: int, slot: int) -> np.ndarray:
        return self._call(np.array([token]), slot)[-1]

    def cache(self, filled: int) -> Iterator[np.ndarray]:
        return (np.moveaxis(values, 2, 0) for values in self._past.values())

    def close(self) -> None:
        for part in {self._step, self._first}:
            part.close()


class _Part(onnx_runtime.Model):
    def __init__(
        self, graph: Graph, options: RunOptions, log: Path, roles: Mapping[str, str]
    ) -> None:
        super().__init__(graph, options, log)
        self._roles, self.present = roles, cache_tensors(graph.outputs)

    def call(self, tokens: np.ndarray, slot: int, past: Arrays) -> Arrays:
        end, inputs = slot + len(tokens), self._graph.inputs
        feed = {name: values for name, values in past.items() if name in inputs}
        given = {
            "tokens": tokens,
            "positions": np.arange(slot, end),
            "mask": np.ones(end),
            "branch": [slot > 0],
        }
        for name, role in self._roles.items():
            batch = (1,) * (len(inputs[name].shape or "BT") - 1)
            feed[name] = np.asarray(given[role], inputs[name].dtype).reshape(*batch, -1)
        return self.run(feed)[0]
