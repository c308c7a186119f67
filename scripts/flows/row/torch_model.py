"""The unmodified transformers model in fp32, and what it computes for one record."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare.noise import Rounding
from edgeproof.errors import StepError, first_line, require

torch = require("torch", "litert-export")
transformers = require("transformers", "litert-export")


def load_model(folder: Path, attention: str = "eager") -> Any:
    """Eager attention, because the fused kinds leave out Gemma 2's soft cap."""
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation=attention,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    # transformers fills a missing weight with random values, and only warns.
    if missing := sorted(set(loading["missing_keys"]) - {"lm_head.weight"}):
        raise StepError(f"{folder} lacks {len(missing)} weights, as {missing[0]}. Get it again.")
    model.has_head = not loading["missing_keys"]
    return model.eval().requires_grad_(False)


def load_tokenizer(folder: Path) -> Any:
    remedy = "Save the model's tokenizer into that folder."
    if not any(folder.glob("tokenizer.*")) and not any(folder.glob("vocab.*")):
        raise StepError(f"{folder} has no tokenizer. {remedy}")
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise StepError(f"{folder}: bad tokenizer ({first_line(error)}). {remedy}") from error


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
