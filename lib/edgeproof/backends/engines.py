"""The engines that run a language model's whole package, inside the runner's child.

A feed is one request as JSON: the name of a method here, and its arguments.
"""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.options import RunOptions
from edgeproof.errors import require
from edgeproof.graphs import Graph
from edgeproof.graphs.kv_cache import GENAI_CONFIG
from edgeproof.storage.arrays import Arrays

Messages = list[dict[str, str]] | None
_GREEDY = {
    "do_sample": False, "num_beams": 1, "num_return_sequences": 1, "no_repeat_ngram_size": 0,
    "repetition_penalty": 1.0, "min_length": 0,
}  # fmt: skip


class Model:
    def __init__(self, graph: Graph, options: RunOptions, log: Path) -> None:
        kind = _GenAI if graph.format == "onnx" else _LiteRTLM
        self._engine = kind(graph.path, options.threads)
        self.facts: dict[str, Any] = {"own_providers": self._engine.own_providers()}

    def run(self, feed: Arrays) -> tuple[Arrays, float]:
        started = time.perf_counter()
        action, *arguments = json.loads(str(feed["request"]))
        reply = json.dumps(getattr(self._engine, action)(*arguments))
        return {"reply": np.array(reply)}, time.perf_counter() - started

    def end_profile(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        del self._engine


class _LiteRTLM:
    def __init__(self, path: Path, threads: int) -> None:
        api = require("litert_lm", "litert-engine")
        # It would write a cache of its weights beside the package, and might read a stale one.
        self._engine = api.Engine(
            str(path), backend=api.Backend.CPU(thread_count=threads), cache_dir=":nocache"
        )
        self._greedy = api.SamplerConfig(top_k=1, top_p=1.0, temperature=0.0)
        self.tokenize, self.detokenize = self._engine.tokenize, self._engine.detokenize

    def own_providers(self) -> list[str]:
        return []

    def stop_ids(self) -> list[int]:
        return [ids[0] for ids in self._engine.eos_token_ids if len(ids) == 1]

    def _conversation(self, messages: list[dict[str, str]], steps: int) -> Any:
        return self._engine.create_conversation(
            messages=messages[:-1], sampler_config=self._greedy, max_output_tokens=steps
        )

    def prompt_ids(self, messages: Messages, text: str) -> list[int]:
        start = self._engine.bos_token_id
        if not messages:
            return [*([] if start is None else [start]), *self.tokenize(text)]
        with self._conversation(messages, 1) as conversation:
            ids = self.tokenize(conversation.render_message_to_string(messages[-1]))
            conversation.send_message(messages[-1])
            # It does not show what it prefills, but counts that and its answer's one token.
            return [start] * (conversation.token_count - 1 - len(ids)) + ids

    def answer(self, messages: Messages, text: str, steps: int) -> str:
        if messages:
            with self._conversation(messages, steps) as conversation:
                reply = conversation.send_message(messages[-1])
            return "".join(part.get("text", "") for part in reply.get("content", ()))
        settings = {"sampler_config": self._greedy, "max_output_tokens": steps}
        with self._engine.create_session(apply_prompt_template=False, **settings) as session:
            session.run_prefill([text])
            return "".join(session.run_decode().texts)


class _GenAI:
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
