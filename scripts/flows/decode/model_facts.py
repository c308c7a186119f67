"""What a language model's config says of its context, read without transformers."""

from dataclasses import dataclass

from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from flows.models.hub import Source

DEFAULT_CAP = 2048  # tokens, where neither the graph nor a flag ends the context sooner
_PAST_THE_WINDOW = 256


@dataclass(frozen=True)
class ModelFacts:
    positions: int | None
    window: int | None  # of its sliding attention

    @classmethod
    def of(cls, source: Source) -> "ModelFacts":
        config = strict_json.read(path := source.folder / "config.json")
        if not isinstance(config, dict):
            raise StepError(f"{path} is no model's config. Write it with save_pretrained().")
        text = config["text_config"] if isinstance(config.get("text_config"), dict) else config

        def size(*keys: str) -> int | None:
            return next(
                (text[key] for key in keys if type(text.get(key)) is int and text[key] > 0), None
            )

        slides = text.get("use_sliding_window", True)
        return cls(
            size("max_position_embeddings", "n_positions"),
            size("sliding_window") if slides else None,
        )

    def context(self, slots: int | None, allowed: int | None, asked: int | None) -> int:
        """How far a check goes: to the end of a fixed cache, or else of the model or of the cap."""
        if slots:
            return min(slots, asked or slots)
        most = min(filter(None, (self.positions, allowed)), default=1 << 30)
        window = self.window if self.window and self.window < most else 0
        return min(most, asked or max(DEFAULT_CAP, window + _PAST_THE_WINDOW))
