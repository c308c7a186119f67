"""The model families that have a row graph. A new one is a line in FAMILIES."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError
from edgeproof.storage import strict_json

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Family:
    rope_theta: float = 10_000.0  # transformers' default, for a config that leaves it out
    local_rope_theta: float | None = None  # set if sliding layers have a rope table of their own


# By the `model_type` of the text config.
FAMILIES = {
    "llama": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "qwen3_5_text": Family(),
    "gemma": Family(),
    "gemma2": Family(),
    "gemma3_text": Family(rope_theta=1_000_000.0, local_rope_theta=10_000.0),
}


@dataclass(frozen=True)
class Config:
    """The text model's part of a config.json, read without transformers."""

    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Config":
        path = folder / "config.json"
        whole = strict_json.read(path, "Give the folder of a transformers model.")
        model_type = strict_json.field(whole, "model_type", str, path)
        if isinstance(text := whole.get("text_config"), dict):
            return cls(path, {**whole, "model_type": f"{model_type}_text", **text})
        return cls(path, whole)

    @property
    def family(self) -> Family:
        """Graphs of other families can still be checked, if they keep to the row contract."""
        return FAMILIES.get(self.values["model_type"], Family())

    def refuse_unsupported(self) -> None:
        if self.values["model_type"] not in FAMILIES:
            raise StepError(
                f"{self.path}: the family {self.values['model_type']!r} is not supported "
                f"(supported: {', '.join(FAMILIES)}). docs/architecture.md shows how to add one."
            )
        for key in ("quantization_config", "use_bidirectional_attention"):
            if self.values.get(key):
                raise StepError(
                    f"{self.path} sets {key}, which is not supported. Give the causal, "
                    "unquantized model."
                )

    def parameters(self) -> int:
        """About how many there are, known before any weight is downloaded."""
        width, layers, inner = (
            strict_json.field(self.values, key, int, self.path)
            for key in ("hidden_size", "num_hidden_layers", "intermediate_size")
        )
        tables = 1 if self.values.get("tie_word_embeddings", True) else 2
        vocabulary = self.values.get("vocab_size", 0)
        return width * (layers * (3 * inner + 3 * width) + tables * vocabulary)
