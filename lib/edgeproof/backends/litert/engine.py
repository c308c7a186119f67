"""LiteRT-LM, which runs a .litertlm package."""

from pathlib import Path
from typing import Any

from edgeproof.backends.engines import Messages
from edgeproof.errors import require


class LiteRTLM:
    takes_ids = False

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
