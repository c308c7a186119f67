"""The unmodified transformers model in fp32, and what it computes for one record."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeproof.compare.noise import Rounding
from edgeproof.errors import require
from flows.models.hub import Source
from flows.models.loading import load_model

torch = require("torch", "litert-export")


def load_decoder(source: Source) -> Any:
    """A checkpoint may come without its head."""
    return load_model(source, "AutoModelForCausalLM", optional="lm_head")


@dataclass(frozen=True)
class Computed:
    hidden: np.ndarray  # [T, D], after the final norm
    logits: np.ndarray  # of the last position
    layers: np.ndarray | None  # [layers + 1, T, D], before the final norm


def compute(model: Any, ids: Sequence[int], with_layers: bool = False) -> Computed:
    # By hooks, because the last of transformers' own `hidden_states` is already normed.
    decoder, states = model.get_decoder(), []
    watched = [decoder.embed_tokens, *decoder.layers] if with_layers else []
    hooks = [
        module.register_forward_hook(lambda _, __, output: states.append(output[0].numpy()))
        for module in (*watched, decoder.norm)
    ]
    try:
        with torch.no_grad():
            output = model(input_ids=torch.tensor([ids]), use_cache=False, logits_to_keep=1)
    finally:
        for hook in hooks:
            hook.remove()
    layers = np.stack(states[:-1]) if with_layers else None
    return Computed(states[-1], output.logits[0, -1].numpy(), layers)


def own_rounding(model: Any, records: Sequence[Sequence[int]]) -> list[Rounding]:
    """How far each record's hidden states lie from float64's. Empty if the memory is too small."""
    weights = sum(weight.nbytes for weight in model.parameters())
    if 1.5 * weights > require("psutil", "torch").virtual_memory().available:
        return []
    recorded = [compute(model, ids).hidden for ids in records]
    try:
        exact = [compute(model.double(), ids).hidden for ids in records]
    except RuntimeError:  # a layer that computes in float32 by itself
        return []
    finally:
        model.float()  # with the very bits that it had
    pairs = zip(recorded, exact, strict=True)
    return [Rounding.between(ours, theirs, np.isfinite(ours)) for ours, theirs in pairs]
