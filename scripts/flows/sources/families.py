"""All that is known of each family of language models. A new one is a line in FAMILIES."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from flows.sources.weights import Weights

# What families call the same part, in the order in which the names are tried.
FINAL_NORMS = ("norm", "final_layernorm", "final_norm", "ln_f")
FINAL_NORM_WEIGHTS = ("language_model.norm.weight", "model.norm.weight", "norm.weight")
EMBEDDINGS = ("language_model.embed_tokens.weight", "embed_tokens.weight", "embedding.weight")
_EPSILONS = ("rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon")
_UNSUPPORTED = ("quantization_config", "use_bidirectional_attention")
# The rope tables, the embeddings and the head stay outside the graph. Its tables' width does not.
_NOT_OF_THE_STRUCTURE = {
    "_name_or_path", "architectures", "attention_dropout", "dtype", "initializer_range",
    "is_llama_config", "max_position_embeddings", "pretraining_tp", "rope_interleaved",
    "rope_parameters", "rope_scaling", "rope_theta", "text_config", "tie_word_embeddings",
    "torch_dtype", "transformers.js_config", "use_cache", "vision_config", "vocab_size",
}  # fmt: skip


@dataclass(frozen=True)
class Family:
    rope_theta: float = 10_000.0  # transformers' default, for a config that leaves it out
    local_rope_theta: float | None = None  # set if sliding layers have a rope table of their own
    norm_gain_offset: float = 0.0  # 1 where a norm stores its gain less 1
    has_prefill_graph: bool = True


# By the `model_type` of the text config.
FAMILIES = {
    "llama": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "qwen3_5_text": Family(norm_gain_offset=1.0),
    "qwen3_5_moe_text": Family(norm_gain_offset=1.0, has_prefill_graph=False),
    "qwen3_next": Family(norm_gain_offset=1.0, has_prefill_graph=False),
    "gemma": Family(norm_gain_offset=1.0),
    "gemma2": Family(norm_gain_offset=1.0),
    "gemma3_text": Family(1_000_000.0, local_rope_theta=10_000.0, norm_gain_offset=1.0),
}


@dataclass(frozen=True)
class Config:
    """A config.json, read without transformers. The text model's values stand for the whole's."""

    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Config":
        path = folder / "config.json"
        whole = strict_json.read(path, "Give the folder of a transformers model.")
        if not isinstance(whole, dict):
            raise StepError(f"{path} is no model's config. Give a transformers model.")
        model_type = str(whole.get("model_type"))
        if isinstance(text := whole.get("text_config"), dict):
            own = {"architectures": whole.get("architectures")}
            return cls(path, {**whole, "model_type": f"{model_type}_text", **text, **own})
        return cls(path, {**whole, "model_type": model_type})

    @property
    def architecture(self) -> str:
        named = self.values.get("architectures")
        return str(named[0]) if isinstance(named, list) and named else "AutoModel"

    def size(self, *keys: str) -> int | None:
        sizes = (self.values.get(key) for key in keys)
        return next((size for size in sizes if type(size) is int and size > 0), None)

    @property
    def positions(self) -> int | None:
        return self.size("max_position_embeddings", "n_positions")

    @property
    def window(self) -> int | None:
        """Of its sliding attention."""
        return self.size("sliding_window") if self.values.get("use_sliding_window", True) else None

    def slides_within(self, tokens: int) -> bool:
        """Whether no layer looks further back than that."""
        is_full = "full_attention" in (self.values.get("layer_types") or ())
        return not is_full and 0 < (self.window or 0) <= tokens

    @property
    def rope_switch(self) -> int | None:
        """The length past which LongRoPE gives other keys to the earlier positions too."""
        rope = self.values.get("rope_parameters") or self.values.get("rope_scaling") or {}
        if rope.get("rope_type", rope.get("type")) not in ("longrope", "su"):
            return None
        key = "original_max_position_embeddings"
        return self.size(key) or rope.get(key)

    @property
    def family(self) -> Family:
        """Another family's prefill graph can still be checked, if it has the same tensors."""
        return FAMILIES.get(self.values["model_type"], Family(has_prefill_graph=False))

    def head_in(self, weights: Weights) -> str | None:
        """The name of the output projection, which may be the embedding table."""
        own = [] if self.values.get("tie_word_embeddings") else ["lm_head.weight"]
        return weights.find(*own, *EMBEDDINGS, "lm_head.weight")

    def norm_epsilon(self) -> float:
        for key in _EPSILONS:
            if key in self.values:
                return strict_json.field(self.values, key, float, self.path)
        raise StepError(f"{self.path} does not give the final norm's epsilon. Add rms_norm_eps.")

    def refuse_unsupported(self) -> None:
        if not self.family.has_prefill_graph:
            supported = (name for name, family in FAMILIES.items() if family.has_prefill_graph)
            raise StepError(
                f"{self.path}: the family {self.values['model_type']!r} is not supported "
                f"(supported: {', '.join(supported)}). docs/architecture.md shows how to add one."
            )
        for key in _UNSUPPORTED:
            if self.values.get(key):
                raise StepError(
                    f"{self.path} sets {key}, which is not supported. Give the causal, "
                    "unquantized model."
                )

    @property
    def is_supported(self) -> bool:
        return self.family.has_prefill_graph and not any(map(self.values.get, _UNSUPPORTED))

    def structure(self) -> dict[str, Any]:
        """All that may shape a prefill graph: what fine-tuning and saving change is left out."""
        heads = self.values.get("num_attention_heads") or 1
        implied = {"head_dim": self.values.get("hidden_size", 0) // heads}  # saving spells it out
        implied = implied if self.values["model_type"] in ("llama", "qwen2") else {}
        ropes = (self.values.get(key) or {} for key in ("rope_parameters", "rope_scaling"))
        shares = [
            rope["partial_rotary_factor"] for rope in ropes if "partial_rotary_factor" in rope
        ]
        return {
            key: value
            for key, value in {**implied, **self.values, "rotated_shares": shares}.items()
            if key not in _NOT_OF_THE_STRUCTURE and not key.endswith(("_token_id", "_version"))
        }
