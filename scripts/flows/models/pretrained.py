"""A transformers checkpoint as the architecture that it names, with its own processor."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from edgeproof.console import chatter_to
from edgeproof.errors import StepError, first_line, require
from edgeproof.storage import strict_json
from flows.models import tasks
from flows.models.hub import Source
from flows.models.loading import SAFELY, load_model, load_tokenizer
from flows.models.pooling import pooling

_LONGEST_TEXT = 2048
_LENGTH_IF_UNSTATED = 512
_MEDIA = {"pixel_values": "image", "input_values": "audio", "input_features": "audio"}


def as_module(forward: Callable[..., dict[str, Any]], *parts: Any) -> Any:
    """`forward` takes keyword tensors, gives named ones, and uses the weights of `parts`."""
    torch = require("torch", "torch")

    class Named(torch.nn.Module):  # type: ignore[name-defined]
        def forward(self, **inputs: Any) -> dict[str, Any]:
            return forward(**inputs)

    module = Named()
    module.parts = torch.nn.ModuleList(parts)
    return module.eval()


class Pretrained:
    """Each part is loaded once there is work for it."""

    def __init__(self, source: Source, log: Path) -> None:
        self.source, self.log, self.task = source, log, tasks.task_of(source)

    @cached_property
    def model(self) -> Any:
        name = tasks.architecture_of(tasks.read_config(self.source))
        bare = self.task is tasks.EMBEDDING and not name.endswith("Model")
        with chatter_to(self.log):
            return load_model(
                self.source,
                "AutoModel" if bare else name,
                "pooler" if bare or name.endswith("Model") else None,
            )

    @cached_property
    def tokenizer(self) -> Any:
        with chatter_to(self.log):
            tokenizer = load_tokenizer(self.source)
        # A decoder finds its last token by the id in its config, so that one comes first.
        ids = (
            getattr(self.model.config, "pad_token_id", None),
            tokenizer.pad_token_id,
            tokenizer.eos_token_id,
        )
        if (padding := next((found for found in ids if found is not None), None)) is None:
            raise StepError(
                f"{self.source.name} has no padding token. Set pad_token_id in its config."
            )
        tokenizer.pad_token_id = padding
        return tokenizer

    @cached_property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.model.forward).parameters)

    @cached_property
    def medium(self) -> str | None:
        """What it takes beside text, or in its place."""
        return next((medium for name, medium in _MEDIA.items() if name in self.parameters), None)

    @property
    def takes_text(self) -> bool:
        return "input_ids" in self.parameters

    @cached_property
    def processor(self) -> Any:
        kind = "AutoImageProcessor" if self.medium == "image" else "AutoFeatureExtractor"
        self.source.fetch_unless(["*processor_config.json"])
        try:
            with chatter_to(self.log):
                return getattr(require("transformers", "torch"), kind).from_pretrained(
                    self.source.folder, **SAFELY
                )
        except (OSError, ValueError, ImportError) as error:
            raise StepError(
                f"{self.source.name} has no {self.medium} processor ({first_line(error)}). "
                "Put it into the model's folder, with save_pretrained()."
            ) from error

    @cached_property
    def longest(self) -> int:
        positions = (
            getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or -1
        )
        embeddings = getattr(self.model.base_model, "embeddings", None)
        # RoBERTa and its kin count positions from just past the padding id.
        reserved = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        positions -= 0 if reserved is None else reserved + 1
        limits = [
            positions if positions > 0 else _LENGTH_IF_UNSTATED,
            self.tokenizer.model_max_length,
        ]
        if (path := self.source.folder / "sentence_bert_config.json").is_file():
            limits.append(strict_json.read(path).get("max_seq_length") or _LONGEST_TEXT)
        return int(min(*limits, _LONGEST_TEXT))

    def tokenized(
        self, texts: Sequence[str], seconds: Sequence[str] | None, length: int
    ) -> dict[str, Any]:
        padded = {"padding": "max_length", "truncation": True, "max_length": length}
        given = self.tokenizer(
            list(texts),
            seconds and list(seconds),
            return_attention_mask=True,
            return_tensors="pt",
            **padded,
        )
        return {
            name: x
            for name, x in given.items()
            if name in ("input_ids", "attention_mask", *self.parameters)
        }

    @cached_property
    def module(self) -> Any:
        """The model as its graph will be: named tensors in, and its task's outputs out."""
        model, task, torch = self.model, self.task, require("torch", "torch")
        no_cache = {"use_cache": False} if "use_cache" in self.parameters else {}
        if task is tasks.EMBEDDING:
            pool, after = pooling(self.source)

            def embed(**inputs: Any) -> dict[str, Any]:
                hidden = model(**inputs, **no_cache)[0]
                return {"sentence_embedding": after(pool(hidden, inputs["attention_mask"]))}

            return as_module(embed, model, after)

        def forward(**inputs: Any) -> dict[str, Any]:
            given = {
                name: x for name, x in model(**inputs, **no_cache).items() if torch.is_tensor(x)
            }
            if not model.is_whole:  # its pooler would be random
                given.pop("pooler_output", None)
            return {name: given[name] for name in task.meanings if name in given} or given

        return as_module(forward, model)
