"""A transformers decoder with a prefill graph's tensors, in operators that XNNPACK takes."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers

from flows.row.delta_net import DeltaNet
from flows.row.layerwise import Layerwise, Read
from flows.row.model_io import PrefillShape

_MASKED = -1e9  # not -inf, which a product with 0 would turn into NaN
_ATTENTION = "edgeproof_row"


def _grouped_attention(
    module: Any, query: Any, key: Any, value: Any, mask: Any, scaling: float, **options: Any
) -> tuple[Any, None]:
    """Queries that share a key head are stacked as rows. Repeating the keys instead would need
    BROADCAST_TO, which XNNPACK leaves to the CPU."""
    _, heads, length, width = query.shape
    groups = key.shape[1]
    scores = (query * scaling).reshape(1, groups, -1, width) @ key.transpose(2, 3)
    if cap := options.get("softcap"):
        scores = torch.tanh(scores / cap) * cap
    weights = (scores.reshape(1, heads, length, length) + mask).softmax(-1)
    mixed = weights.reshape(1, groups, -1, length) @ value
    return mixed.reshape(1, heads, length, -1).transpose(1, 2), None


def rewritten_layers(decoder: Layerwise, read: Read | None = None) -> Iterator[Any]:
    """Each is read as it is asked for."""

    def rewritten(layer: Any) -> Any:
        if hasattr(layer, "linear_attn"):
            layer.linear_attn = DeltaNet(layer.linear_attn)
        return layer

    transformers.AttentionInterface.register(_ATTENTION, _grouped_attention)
    decoder.module.config._attn_implementation = _ATTENTION
    return (
        rewritten(decoder.filled(f"layers.{n}", read)) for n in range(len(decoder.module.layers))
    )


class PrefillModule(torch.nn.Module):
    def __init__(
        self, decoder: Any, layers: Iterable[Any], norm: Any, length: int, two_ropes: bool
    ) -> None:
        super().__init__()
        config = decoder.config
        self.layers, self.norm = layers, norm
        self.kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(
            decoder.layers
        )
        self.embed_scale = float(getattr(decoder.embed_tokens, "embed_scale", 1.0))

        frequencies = next(b for n, b in decoder.rotary_emb.named_buffers() if "inv_freq" in n)
        ropes = dict.fromkeys(["", "_local"] if two_ropes else [""], 2 * len(frequencies))
        self.shape = PrefillShape(length, config.hidden_size, ropes)
        behind = torch.arange(length)[:, None] - torch.arange(length)
        for kind in sorted(set(self.kinds)):
            window = config.sliding_window if kind == "sliding_attention" else length
            visible = (behind >= 0) & (behind < window)
            self.register_buffer(kind, torch.where(visible, 0.0, _MASKED)[None, None])

    def forward(
        self,
        embeds: Any,
        valid: Any,
        cos: Any,
        sin: Any,
        cos_local: Any = None,
        sin_local: Any = None,
    ) -> dict[str, Any]:
        # Tokens see only those with the same number in `valid`, so records can share a run.
        apart = (valid.reshape(1, 1, -1, 1) - valid.reshape(1, 1, 1, -1)).abs() * _MASKED
        masks = {kind: apart + getattr(self, kind) for kind in sorted(set(self.kinds))}
        hidden = embeds if self.embed_scale == 1 else embeds * self.embed_scale
        layers = iter(self.layers)
        for kind in self.kinds:
            local = kind == "sliding_attention" and cos_local is not None
            rope = (cos_local, sin_local) if local else (cos, sin)
            hidden = next(layers)(hidden, attention_mask=masks[kind], position_embeddings=rope)
        return {"hidden": self.norm(hidden)}
