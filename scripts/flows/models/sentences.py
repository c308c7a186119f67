"""A sentence-transformers model, as that library loads, feeds and runs it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from edgeproof.console import chatter_to
from edgeproof.errors import StepError, first_line, require
from edgeproof.storage import strict_json
from edgeproof.storage.files import inside
from edgeproof.storage.safetensors import read_header
from flows.inputs.texts import Text
from flows.models import tasks
from flows.models.parts import Case, as_module
from flows.models.pretrained import Pretrained
from flows.sources.loading import SAFELY

OUTPUT, TOKENS = "sentence_embedding", "token_embeddings"
_REMEDY = "Load it in a function of yours, and give MODEL=<file>.py:<function>."


def _make_exportable(pooling: Any) -> None:
    """Only an export takes these forms, so the reference stays the library's, and tests them."""
    is_exporting = require("torch", "torch").compiler.is_exporting
    with_a_branch = pooling._exclude_prompt_from_mask

    def without_prompt(mask: Any, length: int) -> Any:
        return mask * (mask.cumsum(1) > length) if is_exporting() else with_a_branch(mask, length)

    def narrow_mask(_: Any, inputs: Any) -> None:
        if is_exporting():  # LiteRT has no argmax of int64, by which the last token is found
            inputs[0]["attention_mask"] = inputs[0]["attention_mask"].int()

    pooling._exclude_prompt_from_mask = without_prompt
    pooling.register_forward_pre_hook(narrow_mask)


class SentenceModel(Pretrained):
    @cached_property
    def whole(self) -> Any:
        self._refuse_what_is_not_run()
        settings = {"attn_implementation": "eager", "use_safetensors": True, "dtype": "float32"}
        with chatter_to(self.log):
            library = require("sentence_transformers", "qualify")
            try:
                whole = library.SentenceTransformer(
                    str(self.source.folder), device="cpu", model_kwargs=settings, **SAFELY
                )
            except Exception as error:  # it raises whatever its modules do
                raise StepError(
                    f"sentence-transformers cannot load {self.name} ({first_line(error)}). "
                    "Check that its folder is whole."
                ) from error
        if not hasattr(whole[0], "auto_model"):
            raise StepError(f"{self.name} starts with a {type(whole[0]).__name__}. {_REMEDY}")
        for module in whole:
            if hasattr(module, "_exclude_prompt_from_mask"):
                _make_exportable(module)
        return whole.float().eval().requires_grad_(False)

    def _refuse_what_is_not_run(self) -> None:
        for file in ("config.json", "tokenizer_config.json"):
            self.source.refuse_own_code(file)
        listing = self.source.folder / "modules.json"
        for module in tasks.sentence_modules(self.source):
            folder = inside(self.source.folder, str(module.get("path") or "."), listing)
            path = folder / "config.json"
            settings = strict_json.read(path) if path.is_file() else {}
            # The library would put Tanh in the place of an activation that it does not trust.
            for code in (module.get("type"), settings.get("activation_function", "torch.")):
                own = "." in str(code) or code is module.get("type")
                if own and not str(code).startswith(("sentence_transformers.", "torch.")):
                    raise StepError(f"{self.name} needs {code}, which is never run. {_REMEDY}")
            if (folder / "pytorch_model.bin").exists() and not any(folder.glob("*.safetensors")):
                raise StepError(f"{folder} has pickled weights. Save the model as safetensors.")

    @cached_property
    def model(self) -> Any:
        model = self.whole[0].auto_model
        # transformers marks each weight that it did not draw at random, but the library loads it.
        stored = [name for file in self.source.weight_files for name in read_header(file)]
        tails = {tuple(name.split(".")[-3:]) for name in stored}
        tails |= {tail[1:] for tail in tails}
        names = [name for name, _ in model.named_parameters() if "norm" not in name.lower()]
        absent = [name for name in names if tuple(name.split(".")[-3:]) not in tails]
        if missing := [name for name in absent if "pooler" not in name]:
            raise StepError(
                f"{self.name} lacks {len(missing)} weights, such as {missing[0]}, which would be "
                "random. Give a whole checkpoint."
            )
        model.is_whole = not absent
        return model

    @cached_property
    def tokenizer(self) -> Any:
        return self.whole.tokenizer

    @cached_property
    def longest(self) -> int:
        return int(min(self.whole.max_seq_length or super().longest, super().longest))

    @property
    def prompts(self) -> dict[str, str]:
        named = self.whole.prompts
        every = {**named, "default": named.get(self.whole.default_prompt_name)}
        return {name: prompt for name, prompt in every.items() if prompt}

    def _preprocessed(self, texts: Sequence[Text], **settings: Any) -> dict[str, Any]:
        if any(text.second for text in texts):
            raise StepError(f"{self.name} embeds single texts, and these are pairs. Give texts.")
        prompt = self.prompts.get("default")
        given = [text.text for text in texts]
        return dict(self.whole.preprocess(given, prompt, processing_kwargs={"text": settings}))

    def token_ids(self, text: Text, longest: int) -> list[int]:
        return list(self._preprocessed([text], max_length=longest)["input_ids"][0].tolist())

    def tokenized(self, texts: Sequence[Text], length: int) -> dict[str, Any]:
        given = self._preprocessed(texts, padding="max_length", max_length=length)
        return {name: x for name, x in given.items() if hasattr(x, "shape")}

    @cached_property
    def _settings(self) -> dict[str, Any]:
        """What the library hands its modules beside tensors, such as the length of its prompt."""
        given = self._preprocessed([Text("", "a")])
        return {name: x for name, x in given.items() if not hasattr(x, "shape")}

    @cached_property
    def module(self) -> Any:
        whole, settings = self.whole, self._settings

        def forward(**inputs: Any) -> dict[str, Any]:
            return {OUTPUT: whole({**inputs, **settings})[OUTPUT][..., : whole.truncate_dim]}

        return as_module(forward, whole)

    def library(self, case: Case) -> dict[str, Any]:
        length = case.feed["input_ids"].shape[1]  # a graph of fixed size cuts a text there
        texts, settings = [text.text for text in case.texts], {"max_length": length}
        if self.tokenizer.padding_side == "left":  # it moves the tokens, and so may change them
            settings["padding"] = "max_length"
        options = {"show_progress_bar": False, "processing_kwargs": {"text": settings}}
        return {OUTPUT: self.whole.encode(texts, **options)}

    def use_a_fixed_length(self) -> None:
        """Padding on the right leaves each text's embedding as it is for that text alone."""
        self.tokenizer.padding_side = "right"

    def pooled(self, tokens: Any, mask: Any) -> Any:
        """What the modules after the transformer make of its output."""
        features = {TOKENS: tokens, "attention_mask": mask, **self._settings}
        for module in list(self.whole)[1:]:
            features = module(features)
        return features[OUTPUT][..., : self.whole.truncate_dim]
