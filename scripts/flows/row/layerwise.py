"""A transformers decoder with one layer's weights in memory at a time.

The layers are the model's own, and get the arguments that its own `forward` gives them, so the
results have the bits of the whole model's.
"""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.console import progress
from edgeproof.errors import StepError, require
from edgeproof.storage.arrays import ArrayFile, write_arrays
from flows.models.language import Quiet
from flows.row.sizes import BATCH_BYTES, HEAD_BLOCK_BYTES, RESIDENT_BYTES
from flows.sources.checkpoints import Source
from flows.sources.loading import load_structure
from flows.sources.weights import DecoderWeights

torch = require("torch", "litert-export")

SAVE_EVERY_S = 20.0
Read = Callable[[str, tuple[int, ...]], Any]


class Layerwise:
    def __init__(self, source: Source, quiet: Quiet = nullcontext) -> None:
        self.module, self._quiet = load_structure(source), quiet
        self._weights = DecoderWeights(source.folder)
        shapes = {name: tuple(weight.shape) for name, weight in self.module.named_parameters()}
        self._weights.refuse_unless(shapes)
        self.vocabulary, self._width = self._weights.shape("embed_tokens.weight")
        self.is_whole = self._weights.has_head or self.module.config.tie_word_embeddings
        self.is_resident = 4 * sum(map(math.prod, shapes.values())) <= RESIDENT_BYTES
        self._kept: dict[Any, Any] = {}

    def filled(self, name: str, read: Read | None = None) -> Any:
        """A copy of a submodule, with the checkpoint's weights or with those that `read` gives."""
        config = self.module.config
        part = copy.deepcopy(self.module.get_submodule(name), {id(config): config})
        shapes = {key: tuple(weight.shape) for key, weight in part.named_parameters()}
        values = {key: (read or self._read)(f"{name}.{key}", shapes[key]) for key in shapes}
        part.load_state_dict(values, assign=True)
        return part

    def _read(self, name: str, shape: tuple[int, ...]) -> Any:
        return _tensor(self._weights.blocks(name), shape)

    def _keep(self, key: Any, load: Callable[[], Any]) -> Any:
        if self.is_resident and key not in self._kept:
            self._kept[key] = load()
        return self._kept[key] if self.is_resident else load()

    def batch_size(self, lengths: Sequence[int]) -> int:
        """How many of these records to take at once. Each batch reads all the weights."""
        held = np.cumsum([4 * (n * (self._width + 2 * n) + self.vocabulary) for n in lengths[:512]])
        return min(max(int((held <= BATCH_BYTES).sum()), 1), 8 if self.is_resident else 512)

    @torch.no_grad()
    def compute(
        self, records: Sequence[Sequence[int]], with_layers: Sequence[bool], saved: Path | None
    ) -> list[dict[str, np.ndarray]]:
        """`hidden`, `logits` and perhaps `layers` of each. A killed run goes on from `saved`."""
        states = self._states(records, torch.float32, with_layers, saved)
        norm = self.filled("norm")
        hidden = [norm(kept[-1]) for kept in states]
        results = []
        for final, logits, kept, whole in zip(
            hidden, self._logits(hidden), states, with_layers, strict=True
        ):
            layers = {"layers": torch.cat(kept).numpy()} if whole else {}
            results.append({"hidden": final[0].numpy(), "logits": logits, **layers})
        return results

    @torch.no_grad()
    def in_float64(self, records: Sequence[Sequence[int]]) -> list[np.ndarray]:
        states = self._states(records, torch.float64, [False] * len(records), None)
        norm = self.filled("norm").double()
        return [norm(kept[-1])[0].numpy() for kept in states]

    def _states(
        self,
        records: Sequence[Sequence[int]],
        dtype: Any,
        with_layers: Sequence[bool],
        saved: Path | None,
    ) -> list[list[Any]]:
        """For each record, the last layer's output; before it the earlier states, if asked for."""
        with self._quiet():
            begun = [self._begin(ids, dtype) for ids in records]
        count = len(self.module.layers)
        first, states = _restore(saved, len(records)) or (0, [[state] for state, _ in begun])
        arguments, saved_at = [calls for _, calls in begun], time.monotonic()
        del begun
        with progress("" if self.is_resident else "layers", count, first) as advance:
            for n in range(first, count):
                with self._quiet():
                    layer = self._layer(n, dtype)
                    for kept, calls, whole in zip(states, arguments, with_layers, strict=True):
                        kept[len(kept) if whole else 0 :] = [calls[n](layer, kept[-1])]
                    del layer
                if saved and time.monotonic() - saved_at >= SAVE_EVERY_S:
                    arrays = ((str(i), torch.cat(kept).numpy()) for i, kept in enumerate(states))
                    write_arrays(saved, [("next_layer", n + 1), *arrays])
                    saved_at = time.monotonic()
                advance(1)
        return states

    def _layer(self, n: int, dtype: Any) -> Any:
        if dtype == torch.float32:
            return self._keep(n, partial(self.filled, f"layers.{n}"))
        layer = self.filled(f"layers.{n}")
        for part in layer.modules():
            if isinstance(part, torch.nn.Linear):
                part.forward = partial(_wide_linear, part.weight, part.bias)
            else:
                for weight in part.parameters(recurse=False):
                    weight.data = weight.data.double()
        return layer

    def _begin(self, ids: Sequence[int], dtype: Any) -> tuple[Any, list[Callable[[Any, Any], Any]]]:
        """A record's embeddings, and how the model calls each layer: with its masks and rope."""
        table = self.module.embed_tokens
        calls: list[Callable[[Any, Any], Any]] = []
        rows = torch.from_numpy(self._weights.read("embed_tokens.weight", list(ids))).to(dtype)
        table.weight, table.padding_idx = torch.nn.Parameter(rows, requires_grad=False), None
        embeds = table(torch.arange(len(ids))[None])

        def note(state: Any, *args: Any, **named: Any) -> Any:
            calls.append(lambda layer, hidden: layer(hidden, *args, **named))
            return state

        stand_ins: dict[Any, Any] = {
            **dict.fromkeys(self.module.layers, note),
            self.module.norm: lambda x: x,
        }
        for part, forward in stand_ins.items():
            part.forward = forward
        try:
            return self.module(inputs_embeds=embeds, use_cache=False).last_hidden_state, calls
        finally:
            for part in stand_ins:
                del part.forward

    def _logits(self, hidden: Sequence[Any]) -> list[np.ndarray]:
        logits = torch.empty(len(hidden), self.vocabulary)
        # Round blocks, so that each row falls to the same part of the kernel as in one product.
        size = max(HEAD_BLOCK_BYTES // (4 * self._width) // 1024, 1) * 1024
        for start in range(0, self.vocabulary, size):
            rows = range(start, min(start + size, self.vocabulary))
            blocks = self._weights.blocks("lm_head.weight", rows)
            block = self._keep(rows, partial(_tensor, blocks, (len(rows), self._width)))
            for row, states in zip(logits, hidden, strict=True):
                row[start : rows.stop] = torch.nn.functional.linear(states[:, -1:], block)[0, 0]
            del block
        if cap := getattr(self.module.config, "final_logit_softcapping", None):
            return [(torch.tanh(row / cap) * cap).numpy() for row in logits]
        return list(logits.numpy())


def _tensor(blocks: Iterator[np.ndarray], shape: tuple[int, ...]) -> Any:
    """In NumPy's memory, whose huge pages fill three times as fast, aligned as PyTorch's own."""
    count, at = math.prod(shape), 0
    room = np.empty(count + 16, np.float32)
    whole = room[-room.ctypes.data % 64 // 4 :][:count].reshape(shape)
    for block in blocks:
        whole[at : (at := at + len(block))] = block
    return torch.from_numpy(whole)


def _wide_linear(weight: Any, bias: Any, values: Any) -> Any:
    """In float64, without a second copy of the matrix."""
    product = torch.cat([values @ rows.double().T for rows in weight.split(512)], -1)
    return product if bias is None else product + bias


def _restore(saved: Path | None, count: int) -> tuple[int, list[list[Any]]] | None:
    with suppress(StepError):
        if saved and saved.exists():
            with ArrayFile(saved) as arrays:
                states = [torch.tensor(arrays[str(i)]).split(1) for i in range(count)]
                return int(arrays["next_layer"]), [[x.clone() for x in kept] for kept in states]
    return None
