"""A transformers checkpoint as the architecture that it names, with its own processor."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from edgeproof.console import chatter_to
from edgeproof.errors import StepError, first_line, require
from edgeproof.storage import strict_json
from flows.inputs.texts import Text
from flows.models import tasks
from flows.models.parts import Case, as_module
from flows.sources.checkpoints import Source
from flows.sources.loading import SAFELY, load_model, load_tokenizer

LONGEST_TEXT = 2048
_LENGTH_IF_UNSTATED = 512
_MEDIA = {"pixel_values": "image", "input_values": "audio", "input_features": "audio"}


class Pretrained:
    """Each part is loaded once there is work for it."""

    def __init__(self, source: Source, log: Path) -> None:
        self.source, self.log, self.task = source, log, tasks.task_of(source)
        self.name = source.name
        self._knew_padding = True

    @cached_property
    def model(self) -> Any:
        name = self.source.config.architecture
        name = name.replace("T5WithLMHeadModel", "T5ForConditionalGeneration")  # its name today
        with chatter_to(self.log):
            return load_model(self.source, name, "pooler" if name.endswith("Model") else None)

    @cached_property
    def tokenizer(self) -> Any:
        with chatter_to(self.log):
            tokenizer = load_tokenizer(self.source)
        # A decoder finds its last token by the id in its config, so that one comes first.
        ids = (
            getattr(self.model.config.get_text_config(), "pad_token_id", None),
            tokenizer.pad_token_id,
            tokenizer.eos_token_id,
        )
        if (padding := next((found for found in ids if found is not None), None)) is None:
            raise StepError(
                f"{self.source.name} has no padding token. Set pad_token_id in its config."
            )
        tokenizer.pad_token_id = padding
        if ids[0] is None:  # without it, a decoder would read the last position, padded or not
            self._knew_padding, self.model.config.pad_token_id = False, padding
            tokenizer.padding_side = "right"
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
        self.source.refuse_own_code("preprocessor_config.json")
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
    def processor_settings(self) -> dict[str, Any]:
        """With the keys of its file that the processor's class has dropped."""
        path = self.source.folder / "preprocessor_config.json"
        return {**vars(self.processor), **(strict_json.read(path) if path.is_file() else {})}

    @cached_property
    def longest(self) -> int:
        positions = (
            getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or -1
        )
        embeddings = getattr(self.model.base_model, "embeddings", None)
        # RoBERTa and its kin count positions from just past the padding id.
        reserved = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        positions -= 0 if reserved is None else reserved + 1
        most = positions if positions > 0 else _LENGTH_IF_UNSTATED
        return int(min(most, self.tokenizer.model_max_length, LONGEST_TEXT))

    def use_a_fixed_length(self) -> None:
        """Called where our own export will pad every text to one length."""

    def token_ids(self, text: Text, longest: int) -> list[int]:
        given = self.tokenizer(text.text, text.second, truncation=True, max_length=longest)
        return list(given.input_ids)

    def encoded(self, texts: Sequence[Text], length: int) -> Any:
        return self.tokenizer(
            [text.text for text in texts],
            [text.second for text in texts] if texts[0].second else None,
            return_attention_mask=True,
            return_tensors="pt",
            padding="max_length",
            truncation=True,
            max_length=length,
        )

    def tokenized(self, texts: Sequence[Text], length: int) -> dict[str, Any]:
        taken = "input_ids", "attention_mask", *self.parameters
        return {name: x for name, x in self.encoded(texts, length).items() if name in taken}

    @property
    def prompts(self) -> dict[str, str]:
        """By their names. The `default` one goes before every text."""
        return {}

    @property
    def sampling_rate(self) -> int:
        return int(getattr(self.processor, "sampling_rate", 16000))

    @cached_property
    def label_names(self) -> list[str]:
        """Of CTC, the text that each label adds. Empty for a task with no labels."""
        if "blank" in self.task.meanings.get("logits", ""):
            with suppress(StepError):  # without a tokenizer, its labels are compared as numbers
                tokenizer = self.tokenizer
                pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
                space = getattr(tokenizer, "word_delimiter_token", None) or "\u2581"
                return [piece.replace(space, " ") for piece in pieces]
            return []
        named = self.task.labels not in (None, "transcript") and self.model.config.id2label
        return [str(named[number]) for number in sorted(named)] if named else []

    def about_labels(self, kind: str | None) -> dict[str, Any]:
        names = self.label_names
        if kind == "tags" and all(name == "O" or name[:2] in ("B-", "I-") for name in names):
            kind = "entities"
        about: dict[str, Any] = {key: x for key, x in (("kind", kind), ("names", names)) if x}
        if self.task is tasks.MASKED_WORDS:
            about["mask_token"] = self.tokenizer.mask_token_id
        return about

    @property
    def meanings(self) -> dict[str, str]:
        settings = self.model.config.to_dict()
        return {name: text.format(**settings) for name, text in self.task.meanings.items()}

    def tensors_of(self, result: Any) -> dict[str, Any]:
        given = {name: x for name, x in result.items() if hasattr(x, "shape")}
        if not self.model.is_whole:  # its pooler would be random
            given.pop("pooler_output", None)
        return given

    @cached_property
    def module(self) -> Any:
        """The model as its graph will be: named tensors in, and its task's outputs out."""
        no_cache = {"use_cache": False} if "use_cache" in self.parameters else {}

        def forward(**inputs: Any) -> dict[str, Any]:
            given = self.tensors_of(self.model(**inputs, **no_cache))
            return {name: given[name] for name in self.task.meanings if name in given} or given

        return as_module(forward, self.model)

    def library(self, case: Case) -> dict[str, Any]:
        """A classifier whose config has no padding token is run by its users a text at a time."""
        if self._knew_padding or "SequenceClassification" not in self.source.config.architecture:
            return {}
        config, masks = self.model.config, case.feed["attention_mask"].bool()
        padding, config.pad_token_id = config.pad_token_id, None
        alone = (
            {name: x[row][mask][None] for name, x in case.feed.items()}
            for row, mask in enumerate(masks)
        )
        logits = [self.model(**feed).logits for feed in alone]
        config.pad_token_id = padding
        return {"logits": require("torch", "torch").cat(logits)}
