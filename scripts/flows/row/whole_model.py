"""A model of a family whose layers we do not know, with all of it in memory."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from edgeproof.errors import require
from edgeproof.storage.arrays import Arrays
from flows.models.loading import load_model
from flows.models.sources import Source
from flows.row.layerwise import Quiet

torch = require("torch", "litert-export")


class Whole:
    """It has the methods of `Layerwise`."""

    is_resident = True

    def __init__(self, source: Source, quiet: Quiet = nullcontext) -> None:
        self._model = load_model(source, "AutoModelForCausalLM", optional="lm_head")
        self._quiet, self.is_whole = quiet, self._model.is_whole
        self.vocabulary = self._model.get_input_embeddings().num_embeddings

    def batch_size(self, lengths: Sequence[int]) -> int:
        return 1

    def compute(
        self, records: Sequence[Sequence[int]], with_layers: Sequence[bool], saved: Path | None
    ) -> list[Arrays]:
        return list(map(self._compute, records, with_layers))

    def _compute(self, ids: Sequence[int], with_layers: bool = False) -> Arrays:
        # By hooks, because the last of transformers' own `hidden_states` is already normed.
        decoder, states = self._model.get_decoder(), []
        watched = [decoder.embed_tokens, *decoder.layers] if with_layers else []
        hooks = [
            module.register_forward_hook(lambda _, __, output: states.append(output[0].numpy()))
            for module in (*watched, decoder.norm)
        ]
        try:
            with torch.no_grad(), self._quiet():
                output = self._model(torch.tensor([ids]), use_cache=False, logits_to_keep=1)
        finally:
            for hook in hooks:
                hook.remove()
        layers = {"layers": np.stack(states[:-1])} if with_layers else {}
        return {"hidden": states[-1], "logits": output.logits[0, -1].numpy(), **layers}

    def in_float64(self, records: Sequence[Sequence[int]]) -> list[np.ndarray]:
        weights = sum(weight.nbytes for weight in self._model.parameters())
        if 1.5 * weights > require("psutil", "torch").virtual_memory().available:
            raise MemoryError
        try:
            self._model.double()
            return [self._compute(ids)["hidden"] for ids in records]
        finally:
            self._model.float()  # with the very bits that it had
