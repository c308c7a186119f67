"""Step through LiteRT's prefill and decode signatures, which share two sets of cache buffers.

Where the graph only writes slices into its cache, one buffer is both a call's input and its output,
as in LiteRT-LM. That gives the same values, and spares each call a copy of the whole cache.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.calls import Context, inputs_of_a_call
from edgeproof.backends.litert import compiled
from edgeproof.backends.litert.reading import read_updates
from edgeproof.backends.options import RunOptions
from edgeproof.graphs import Graph
from edgeproof.graphs.kv_cache import CacheTensor, Layout

_SCORED_AT_ONCE = 32  # tokens of a prefill, whose logits are held

Buffers = list[Any]  # one for each tensor of the cache


class LiteRTStepper(compiled.CompiledGraph):
    def __init__(self, graph: Graph, options: RunOptions, log: Path, layout: Layout) -> None:
        super().__init__(graph, options, log)
        self._layout, self._slots = layout, layout.slots or 0
        self._sizes = {size: name for name, size in layout.prefills.items()}
        take, give = (
            self._model.create_input_buffer_by_name,
            self._model.create_output_buffer_by_name,
        )
        self._cache, self._spare = (
            [take(self._signature, tensor.input) for tensor in layout.cache] for _ in range(2)
        )
        carried = {tensor.output for tensor in layout.cache}
        self._others = {
            signature: (
                {name: take(signature, name) for name in layout.roles},
                {n: give(signature, n) for n in names["outputs"] if n not in carried},
            )
            for signature, names in self._model.get_signature_list().items()
            if signature in (self._signature, *layout.prefills)
        }
        pairs = {(tensor.input, tensor.output) for tensor in layout.cache}
        self._in_place = options.on_cpu and all(
            pairs <= read_updates(graph.path, signature) for signature in self._others
        )
        self._tokens, self.context = np.zeros(self._slots, np.int64), Context()
        self.reset()
        self.decode(0, 0)
        self._axes = [
            self._slot_axis(*pair) for pair in zip(layout.cache, self._cache, strict=True)
        ]

    def _slot_axis(self, tensor: CacheTensor, buffer: Any) -> int:
        """Where a head is as long as the cache, one decoded token shows which axis is which."""
        written = self._values(tensor, buffer) != 0
        axes = [axis for axis, size in enumerate(tensor.shape) if size == self._slots]
        return min(axes, key=lambda axis: np.moveaxis(written, axis, 0)[1:].sum())

    def _values(self, tensor: CacheTensor, buffer: Any) -> np.ndarray:
        dtype = np.dtype(self._graph.inputs[tensor.input].dtype)
        raw = buffer.read(math.prod(tensor.shape) * dtype.itemsize, np.uint8)
        return raw.view(dtype).reshape(tensor.shape)

    def reset(self) -> None:
        for tensor, buffer in zip(self._layout.cache, self._cache, strict=True):
            zeros = np.zeros(math.prod(tensor.shape), self._graph.inputs[tensor.input].dtype)
            buffer.write(zeros.view(np.uint8))

    def _call(self, signature: str, slots: slice, source: Buffers, target: Buffers) -> None:
        inputs, outputs = self._others[signature]
        call = self.context, self._tokens[None, slots], slots.start, np.arange(self._slots)
        for name, values in inputs_of_a_call(self._graph.inputs, self._layout.roles, *call).items():
            inputs[name].write(values.reshape(-1).view(np.uint8))
        tensors = self._layout.cache
        self._model.run_by_name(
            signature,
            inputs | {t.input: buffer for t, buffer in zip(tensors, source, strict=True)},
            outputs | {t.output: buffer for t, buffer in zip(tensors, target, strict=True)},
        )

    def _advance(self, signature: str, slots: slice) -> None:
        self._call(signature, slots, self._cache, self._cache if self._in_place else self._spare)
        if not self._in_place:
            self._cache, self._spare = self._spare, self._cache

    def prefill(
        self, tokens: np.ndarray, slot: int, chunk: int, scored: np.ndarray
    ) -> Iterator[np.ndarray]:
        at, end = slot, slot + len(tokens)
        self._tokens[slot:end], self._tokens[end:] = tokens, 0
        while at < end:
            fitting = min(
                (size for size in self._sizes if size >= end - at), default=max(self._sizes)
            )
            size = chunk if chunk in self._sizes else fitting
            # A chunk that overhung the cache would be written elsewhere, with no error.
            at = min(at, self._slots - size)
            self._advance(self._sizes[size], slice(at, at + size))
            at += size
        places = (slot + np.flatnonzero(scored)).tolist()
        for start in range(0, len(places), _SCORED_AT_ONCE):
            yield from self._logits_at(places[start : start + _SCORED_AT_ONCE])

    def _logits_at(self, places: list[int]) -> Iterator[np.ndarray]:
        """Prefill gives none, so each token is decoded against the cache that it left. The last
        comes first, as no token sees the slots that later ones have written again."""
        found, source = [], self._cache
        for place in reversed(places):
            self._call(self._signature, slice(place, place + 1), source, self._spare)
            found.append(self._logits())
            source = self._spare if self._in_place else self._cache
        return reversed(found)

    def decode(self, token: int, slot: int) -> np.ndarray:
        self._tokens[slot] = token
        self._advance(self._signature, slice(slot, slot + 1))
        return self._logits()

    def _logits(self) -> np.ndarray:
        name = self._layout.logits
        logits = self._read(name, self._others[self._signature][1][name])
        if quantization := self._graph.outputs[name].quantization:
            logits = (logits.astype(np.float32) - quantization[1]) * quantization[0]
        return logits.reshape(-1)

    def cache(self, filled: int) -> Iterator[np.ndarray]:
        for tensor, buffer, axis in zip(self._layout.cache, self._cache, self._axes, strict=True):
            yield np.moveaxis(self._values(tensor, buffer), axis, 0)[:filled]

    def close(self) -> None:
        others = (b for sides in self._others.values() for side in sides for b in side.values())
        for buffer in (*self._cache, *self._spare, *others):
            buffer.destroy()
        super().close()
