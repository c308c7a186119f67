"""An encoder-decoder as two graphs, with the decoder's cases taken from `generate`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from edgeproof.console import progress
from edgeproof.errors import require
from flows.models.parts import Case, Feed, Feeds, Part, as_module
from flows.models.pretrained import Pretrained

NEW_TOKENS = 32
_FIXED_TOKENS = NEW_TOKENS + 8  # with room for a prompt, such as Whisper's of four
_GREEDY = {
    "do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0,
    "min_length": 0, "forced_eos_token_id": None, "max_new_tokens": NEW_TOKENS,
    "return_dict_in_generate": True, "output_scores": True,
}  # fmt: skip


class Generation:
    def __init__(self, pretrained: Pretrained, fixed: bool) -> None:
        self._pretrained, self._fixed, model = pretrained, fixed, pretrained.model
        self._torch, self.transcripts = require("torch", "torch"), list[dict[str, Any]]()
        encoded = require("transformers.modeling_outputs", "torch").BaseModelOutput

        def encode(**inputs: Any) -> dict[str, Any]:
            return {"last_hidden_state": model.get_encoder()(**inputs)[0]}

        def decode(encoder_hidden_states: Any, **inputs: Any) -> dict[str, Any]:
            states = encoded(last_hidden_state=encoder_hidden_states)
            return {"logits": model(encoder_outputs=states, use_cache=False, **inputs).logits}

        self.encoder, self.decoder = (
            as_module(encode, model.get_encoder()),
            as_module(decode, model),
        )

    def parts(self, feeds: Feeds) -> list[Part]:
        with progress("generating", len(feeds.search) + len(feeds.held_out)) as advance:

            def decoded(case: Case, name: str = "") -> Case:
                made = replace(case, feed=self._decoder_feed(case.feed, name))
                advance(1)
                return made

            search = {name: decoded(case) for name, case in feeds.search.items()}
            held_out = {name: decoded(case, name) for name, case in feeds.held_out.items()}
        example = self._decoder_feed(feeds.example, tokens=None if self._fixed else 5)
        own = replace(feeds, search=search, held_out=held_out, example=example)
        facts = {"transcripts": self.transcripts}
        return [
            Part("encoder", self.encoder, feeds, {"last_hidden_state": "values"}),
            Part("decoder", self.decoder, own, {"logits": "logits,valid=none"}, facts=facts),
        ]

    def _decoder_feed(self, feed: Feed, case: str = "", tokens: int | None = None) -> Feed:
        torch = self._torch
        with torch.no_grad():
            states = self.encoder(**feed)["last_hidden_state"]
        if tokens:
            ids = torch.arange(1, tokens + 1).repeat(len(states), 1)
        else:
            rows = list(self._generated(feed, case))
            width = _FIXED_TOKENS if self._fixed else max(map(len, rows)) - 1
            ids = torch.tensor([[*row[:-1], *[row[-1]] * width][:width] for row in rows])
        masked = (
            "attention_mask" in feed
            and "input_ids" in feed
            and "attention_mask" in self._pretrained.parameters
        )
        mask = {"attention_mask": feed["attention_mask"]} if masked else {}
        return {"decoder_input_ids": ids, "encoder_hidden_states": states, **mask}

    def _generated(self, feed: Feed, case: str) -> Iterator[list[int]]:
        """Row by row, so that each transcript ends where the model ends it."""
        for row in range(len(next(iter(feed.values())))):
            result = self._pretrained.model.generate(
                **{n: x[row : row + 1] for n, x in feed.items()}, **_GREEDY
            )
            ids = result.sequences[0].tolist()
            if case:
                # What `generate` rules out or forces at each step, the graph's user must too.
                ruled_out = [
                    np.flatnonzero(np.isneginf(s.reshape(-1).numpy())) for s in result.scores
                ]
                size = result.scores[0].shape[-1]
                steps = [None if len(out) == size - 1 else out.tolist() for out in ruled_out]
                text = self._pretrained.tokenizer.decode(ids, skip_special_tokens=True).strip()
                self.transcripts.append(
                    {"case": case, "row": row, "ids": ids, "ruled_out": steps, "text": text}
                )
            yield ids
