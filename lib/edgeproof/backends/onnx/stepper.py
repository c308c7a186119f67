"""Step through an ONNX decoder, handing the state that each call gives to the next."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edgeproof.backends.calls import Context, inputs_of_a_call
from edgeproof.backends.onnx import session
from edgeproof.backends.onnx.reading import read_onnx
from edgeproof.backends.options import RunOptions
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.graphs.copies import RANGES
from edgeproof.graphs.kv_cache import CacheTensor, Layout, cache_tensors, input_roles
from edgeproof.storage.arrays import Arrays

_TYPES = {"tensor(float)": "float32"}  # any other has NumPy's name


@dataclass
class _Slots:
    """Where a tensor of the state keeps each token."""

    tensor: CacheTensor
    axis: int
    shifts: bool = False  # the newest token is in its last slot, and not at its place in a ring

    @classmethod
    def of(cls, tensor: CacheTensor, first: np.ndarray | None = None) -> "_Slots":
        """`first` is what the graph gave for one token, which shows where a fixed one writes."""
        axes = [axis for axis, size in enumerate(tensor.shape) if size == tensor.slots] or [0]
        if first is None:
            return cls(tensor, axes[0])
        if first.shape != tensor.shape:
            axis = next((a for a in axes if first.shape[a] != tensor.shape[a]), axes[0])
            return cls(replace(tensor, gives_only_new=first.shape[axis] == 1), axis)
        written = {
            a: np.moveaxis(first != 0, a, 0).reshape(tensor.shape[a], -1).any(1) for a in axes
        }
        axis = min(axes, key=lambda axis: written[axis].sum())
        return cls(tensor, axis, bool(written[axis][-1] and not written[axis][0]))

    def held(self, end: int) -> np.ndarray:
        """The place in the text of each slot's token, once `end` went in. Under 0, it is empty."""
        if not (size := self.tensor.slots):
            return np.arange(end)
        slots = np.arange(size)
        return slots + end - size if self.shifts else slots + size * ((end - 1 - slots) // size)

    def after(self, before: np.ndarray, given: np.ndarray, slot: int) -> np.ndarray:
        if not self.tensor.gives_only_new:
            return given
        if not self.tensor.slots:
            return np.concatenate([before, given], self.axis)
        places, after = np.arange(slot, slot + given.shape[self.axis]), before.copy()
        np.moveaxis(after, self.axis, 0)[places % self.tensor.slots] = np.moveaxis(
            given, self.axis, 0
        )
        return after

    def in_order(self, values: np.ndarray, end: int) -> np.ndarray:
        """With its slots first, and the oldest token in the first."""
        slots = np.moveaxis(values, self.axis, 0)
        if not self.tensor.slots:
            return slots if self.tensor.slots == 0 else slots[:0]
        held = self.held(end)
        return slots[np.argsort(held)[(held < 0).sum() :]]


class OnnxStepper:
    def __init__(self, graph: Graph, options: RunOptions, log: Path, layout: Layout) -> None:
        self._layout, self.context = layout, Context()
        self._ranges: np.ndarray | None = None
        self._step = self._first = _Part(graph, options, log, layout.roles)
        if layout.prefill_file:
            if not options.on_cpu:
                raise StepError("a decoder in two files is checked on the CPU only")
            prefill = read_onnx(graph.path.with_name(layout.prefill_file))
            roles = input_roles(prefill.path, prefill.inputs)
            self._first = _Part(prefill, replace(options, profile=False), log, roles)
        self.facts, self.end_profile = self._step.facts, self._step.end_profile
        self._slots = {tensor.input: _Slots.of(tensor) for tensor in layout.cache}
        self._mask_covers = "the text"
        self.reset()
        if any(tensor.slots for tensor in layout.cache):
            self._see_where_it_writes()

    def _see_where_it_writes(self) -> None:
        """Also how wide its mask is, where the graph does not say."""
        token, choices = np.ones((1, 1), int), ["the text"]
        self.context = Context(embeddings={1: self._step.any_embedding()})
        if self._layout.slots:
            choices[:0] = "the slots", "the slots and the new tokens"
        for self._mask_covers in choices:
            with suppress(*[Exception] * (self._mask_covers != choices[-1])):
                outputs = self._outputs(self._first, token, 0)
                break
        for tensor in (tensor for tensor in self._layout.cache if tensor.slots):
            first = outputs[self._first.present[tensor.layer, tensor.kind]]
            self._slots[tensor.input] = _Slots.of(tensor, first)

    def reset(self, rows: int = 1) -> None:
        types, self._filled = self._step.types, 0
        self._past = {
            t.input: np.zeros((rows, *t.shape[1:]), types[t.input]) for t in self._layout.cache
        }

    def take_ranges(self) -> Arrays:
        """Of a copy that measures them: over all calls since the last were taken."""
        ends, self._ranges = self._ranges, None
        return {} if ends is None else {RANGES: ends}

    def _columns(self, slot: int, end: int) -> np.ndarray:
        if self._mask_covers == "the text":
            return np.arange(end)
        largest = max(self._slots.values(), key=lambda slots: slots.tensor.slots or 0)
        if self._mask_covers == "the slots":
            return largest.held(end)
        return np.concatenate([largest.held(slot), np.arange(slot, end)])

    def _outputs(
        self, part: "_Part", tokens: np.ndarray, slot: int, real: np.ndarray | None = None
    ) -> Arrays:
        columns = self._columns(slot, slot + tokens.shape[1])
        feed = inputs_of_a_call(part.inputs, part.roles, self.context, tokens, slot, columns, real)
        taken = {*part.inputs, *part.settings}
        return part.run({name: x for name, x in (feed | self._past).items() if name in taken})[0]

    def _call(self, tokens: np.ndarray, slot: int, real: np.ndarray | None = None) -> np.ndarray:
        """Of [row, token]. Returns the logits as [row, token, any]."""
        if not slot:  # a fixed cache keeps what an earlier text left: its mask must hide that
            stale = {n: x for n, x in self._past.items() if self._slots[n].tensor.slots}
            self.reset(len(tokens))
            self._past |= {name: x for name, x in stale.items() if len(x) == len(tokens)}
        while self._filled < slot:  # a place is skipped, on purpose
            self._call(np.zeros((1, 1), int), self._filled)
        part = self._step if slot else self._first
        outputs = self._outputs(part, tokens, slot, real)
        if (ends := outputs.get(RANGES)) is not None:
            known = ends if self._ranges is None else self._ranges
            self._ranges = np.where(np.abs(ends) > np.nan_to_num(np.abs(known)), ends, known)
        self._past = {
            name: s.after(
                self._past[name], outputs[part.present[s.tensor.layer, s.tensor.kind]], slot
            )
            for name, s in self._slots.items()
        }
        self._filled, logits = slot + tokens.shape[1], outputs[self._layout.logits]
        return logits.reshape(len(tokens), -1, logits.shape[-1])

    def prefill(
        self, tokens: np.ndarray, slot: int, chunk: int, scored: np.ndarray
    ) -> Iterator[np.ndarray]:
        if self._layout.prefill_file:  # which takes no past, and so only a first prompt
            chunk = 1 if slot else 0
        size = min(chunk or len(tokens), self._layout.most_tokens or len(tokens))
        for start in range(0, len(tokens), size):
            part, before = tokens[None, start : start + size], (self._past, self._filled)
            (logits,) = self._call(part, slot + start)
            after = self._past, self._filled
            for place in np.flatnonzero(scored[start : start + size]):
                if len(logits) == part.size:
                    yield logits[place]
                else:  # it gives the last token's logits alone
                    self._past, self._filled = before
                    yield self._call(part[:, : place + 1], slot + start)[0, -1]
            self._past, self._filled = after

    def decode(self, token: int, slot: int) -> np.ndarray:
        return self._call(np.array([[token]]), slot)[0, -1]

    def batch(self, tokens: np.ndarray, prompt: int) -> Iterator[np.ndarray]:
        """The first `prompt` columns are prefilled, and the others decoded. Padding is under 0.
        Yields the logits of the decoded tokens, row by row."""
        real, tokens = tokens >= 0, tokens.clip(0)
        for start in range(0, prompt, size := self._layout.most_tokens or prompt):
            self._call(tokens[:, start : (end := min(start + size, prompt))], start, real[:, :end])
        places = range(prompt, tokens.shape[1])
        steps = [self._call(tokens[:, n : n + 1], n, real[:, : n + 1])[:, -1] for n in places]
        return iter(np.stack(steps, 1).reshape(-1, steps[0].shape[-1]))

    def cache(self, filled: int) -> Iterator[np.ndarray]:
        return (self._slots[name].in_order(x, filled) for name, x in self._past.items())

    def close(self) -> None:
        for part in {self._step, self._first}:
            part.close()


class _Part(session.OnnxSession):
    def __init__(
        self, graph: Graph, options: RunOptions, log: Path, roles: Mapping[str, str]
    ) -> None:
        super().__init__(graph, options, log)
        self.inputs, self.roles, self.present = graph.inputs, roles, cache_tensors(graph.outputs)
        # As loaded: in a copy with float activations, a quantized cache is float too.
        self.types = {x.name: _TYPES.get(x.type, x.type[7:-1]) for x in self._session.get_inputs()}

    def any_embedding(self) -> np.ndarray:
        shapes = (self.inputs[n].shape for n, role in self.roles.items() if role == "embeddings")
        width = (next(shapes, None) or (1,))[-1]
        return np.linspace(-1, 1, width if isinstance(width, int) else 1)
