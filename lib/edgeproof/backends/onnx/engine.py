"""onnxruntime-genai, which runs a folder with a decoder, its config and its tokenizer."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.engines import Messages
from edgeproof.backends.onnx.decoder_layout import GENAI_CONFIG
from edgeproof.errors import require

_GREEDY = {
    "do_sample": False, "num_beams": 1, "num_return_sequences": 1, "no_repeat_ngram_size": 0,
    "repetition_penalty": 1.0, "min_length": 0,
}  # fmt: skip


class GenAI:
    takes_ids = True

    def __init__(self, path: Path, threads: int) -> None:
        self._api, self._folder = require("onnxruntime_genai", "onnx-engine"), path.parent
        config = self._api.Config(str(path.parent))
        config.clear_providers()  # a package for a GPU is not wrong because this build has none
        options = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
        self._model, self._tokenizer = self._api.Model(config), None

    def _stated(self) -> Any:
        return json.loads((self._folder / GENAI_CONFIG).read_bytes())["model"]

    def own_providers(self) -> list[str]:
        stated = self._stated()["decoder"].get("session_options", {}).get("provider_options", [])
        return [name for provider in stated for name in provider if name.lower() != "cpu"]

    def stop_ids(self) -> list[int]:
        return list(np.atleast_1d(self._stated().get("eos_token_id", [])).tolist())

    def _loaded_tokenizer(self) -> Any:
        self._tokenizer = self._tokenizer or self._api.Tokenizer(self._model)
        return self._tokenizer

    def tokenize(self, text: str, special: bool = False) -> list[int]:
        tokenizer = self._loaded_tokenizer()
        tokenizer.update_options(add_special_tokens=json.dumps(special))
        return list(tokenizer.encode(text).tolist())

    def prompt_ids(self, messages: Messages, text: str) -> list[int]:
        if not messages:
            return self.tokenize(text, special=True)
        template = self._loaded_tokenizer().apply_chat_template
        return self.tokenize(template(json.dumps(messages), add_generation_prompt=True))

    def generate(self, ids: list[int], steps: int) -> list[int]:
        settings = self._api.GeneratorParams(self._model)
        settings.set_search_options(**_GREEDY, max_length=len(ids) + steps)
        generator = self._api.Generator(self._model, settings)
        generator.append_tokens(np.array(ids, np.int32))
        while not generator.is_done():
            generator.generate_next_token()
        return list(generator.get_sequence(0)[len(ids) :].tolist())
