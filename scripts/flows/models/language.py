"""A transformers language model, whole in memory, as each kind of reference is recorded from it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import StepError, require
from edgeproof.storage.arrays import Arrays
from flows.sources.checkpoints import Source
from flows.sources.families import FINAL_NORMS
from flows.sources.loading import load_model

Quiet = Callable[[], AbstractContextManager[None]]
_CHUNK = 256  # tokens in one call with a cache, which bounds the logits in memory


class LanguageModel:
    """For a prefill check it stands in for `Layerwise`, where we do not know a family's layers."""

    is_resident = True

    def __init__(self, source: Source, quiet: Quiet = nullcontext, needs_head: bool = True) -> None:
        self._name, self._quiet, self._torch = source.name, quiet, require("torch", "torch")
        self.module = load_model(source, "AutoModelForCausalLM", None if needs_head else "lm_head")
        self.is_whole = self.module.is_whole
        self.vocabulary = self.module.get_input_embeddings().num_embeddings

    def _call(self, ids: Any, **options: Any) -> Any:
        with self._torch.no_grad(), self._quiet():
            return self.module(self._torch.tensor(ids).long()[None], **options)

    def in_chunks(self, ids: Any, cache: Any = None) -> Iterator[tuple[np.ndarray, Any]]:
        """The logits of the tokens that follow `cache`, each chunk's with the cache after it."""
        for start in range(0, len(ids), _CHUNK):
            result = self._call(ids[start : start + _CHUNK], cache=cache, use_cache=True)
            yield result.logits[0].numpy(), (cache := result.cache)

    def states(self, ids: Sequence[int], with_layers: bool = False, **options: Any) -> Arrays:
        """The `logits`, what the final norm takes (`unnormed`) and gives (`hidden`), and perhaps
        the `layers`. By hooks, as the last of transformers' `hidden_states` is already normed."""
        base = self.module.base_model
        decoder, found, layers = getattr(base, "language_model", base), Arrays(), []
        norms = (getattr(decoder, name, None) for name in FINAL_NORMS)
        norm = next((module for module in norms if module is not None), None)
        if norm is None:
            raise StepError(
                f"{self._name} has no final norm named {' or '.join(FINAL_NORMS)}. Record it "
                "yourself, in the format of docs/npu.md for a head, or of docs/row-check.md."
            )

        def around_norm(_: Any, inputs: Any, output: Any) -> None:
            found.update(unnormed=inputs[0][0].numpy(), hidden=output[0].numpy())

        def after_layer(_: Any, inputs: Any, output: Any) -> None:
            layers.append(output[0].numpy())

        with ExitStack() as hooks:
            hooks.enter_context(norm.register_forward_hook(around_norm))
            for part in [decoder.embed_tokens, *decoder.layers] if with_layers else []:
                hooks.enter_context(part.register_forward_hook(after_layer))
            found["logits"] = self._call(ids, use_cache=False, **options).logits[0].numpy()
        if with_layers:
            found["layers"] = np.stack(layers)
        return found

    def batch_size(self, lengths: Sequence[int]) -> int:
        return 1

    def compute(
        self, records: Sequence[Sequence[int]], with_layers: Sequence[bool], saved: Path | None
    ) -> list[Arrays]:
        results = []
        for ids, layers_too in zip(records, with_layers, strict=True):
            found = self.states(ids, layers_too, logits_to_keep=1)
            del found["unnormed"]
            results.append(found | {"logits": found["logits"][-1]})
        return results

    def in_float64(self, records: Sequence[Sequence[int]]) -> list[np.ndarray]:
        weights = sum(weight.nbytes for weight in self.module.parameters())
        if 1.5 * weights > require("psutil", "torch").virtual_memory().available:
            raise MemoryError
        try:
            self.module.double()
            return [self.states(ids, logits_to_keep=1)["hidden"] for ids in records]
        finally:
            self.module.float()  # with the very bits that it had
