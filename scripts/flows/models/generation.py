"""An encoder-decoder as two graphs, with the decoder's cases taken from `generate`.

The encoder's graph gives the keys and values of the cross-attention, and the decoder's carries its
own cache. A graph of fixed shapes, or another exporter's, has no cache, and takes hidden states.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare.cases import is_unlabelled
from edgeproof.console import progress
from edgeproof.errors import StepError, require
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import write_arrays
from flows.models.parts import Case, Feed, Feeds, Lazy, Part, Wanted, as_module
from flows.models.pretrained import Pretrained

HIDDEN, MASK = "last_hidden_state", "encoder_attention_mask"
_KINDS = ("key", "value")
_SHORT, _LONG = 32, 200  # new tokens that are checked: on built-in inputs, and on the user's
_PROMPT_ROOM = 8  # Whisper's has four tokens
_CASES_OF_A_PART = 8  # each is large; the whole is judged on every input
_GREEDY = {
    "do_sample": False, "num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "sequence_bias": None,
    "encoder_no_repeat_ngram_size": 0, "exponential_decay_length_penalty": None, "min_length": 0,
    "min_new_tokens": None, "remove_invalid_values": False, "forced_eos_token_id": None,
    "guidance_scale": None, "length_penalty": 1.0, "early_stopping": False,
}  # fmt: skip


class Generation:
    def __init__(self, pretrained: Pretrained, wanted: Wanted) -> None:
        self._pretrained, self._model, self._wanted = pretrained, pretrained.model, wanted
        self._torch, self._library = require("torch", "torch"), require("transformers", "torch")
        self.has_cache = wanted.together and not wanted.fixed
        self._model.generation_config = settings = copy.deepcopy(self._model.generation_config)
        vars(settings).update(_GREEDY)
        text = self._model.config.get_text_config(decoder=True)
        stated = ("max_target_positions", "max_position_embeddings")
        self.positions = next(filter(None, (getattr(text, key, None) for key in stated)), 512)
        # The most tokens that the decoder's graph takes.
        self._width = self.positions
        if wanted.fixed:
            self._width = min(max(wanted.length or 0, _SHORT + _PROMPT_ROOM), self.positions)
        new_tokens = _LONG if wanted.inputs and wanted.together else _SHORT
        self._new_tokens = max(min(new_tokens, self._width - _PROMPT_ROOM), 2)
        self._form: Any = None  # of the encoder's output
        self.rules: dict[str, Any] = {}
        self.encoder = as_module(self._encode, self._model)
        self.decoder = as_module(self._step if self.has_cache else self._decode, self._model)

    def _encode(self, **inputs: Any) -> dict[str, Any]:
        encoded = self._model.get_encoder()(**inputs)
        if self._form is None:
            self._form = type(encoded), encoded[0].shape[-1], "attention_mask" in encoded
        mask = encoded.get("attention_mask")
        mask = inputs.get("attention_mask") if "input_ids" in inputs else mask
        # An operator must compute it, or LiteRT's CompiledModel would leave it unwritten.
        masks = {} if mask is None else {MASK: (mask != 0).long()}
        if not self.has_cache:
            return {HIDDEN: encoded[0], **(masks if self._wanted.together else {})}
        # The exporter keeps only what these need of the decoder.
        start = self._torch.zeros_like(encoded[0][:, :1, 0]).long()
        cache = self._call(encoded[0], mask, start, self._cache({})).cache.cross_attention_cache
        return {**_named("cross", cache), **masks}

    def _call(self, states: Any, mask: Any, ids: Any, cache: Any = None) -> Any:
        kind, _, has_own_mask = self._form
        masks = {} if mask is None else {"attention_mask": mask}
        encoded = kind(last_hidden_state=states, **(masks if has_own_mask else {}))
        more = {"use_cache": cache is not None, **({} if has_own_mask else masks)}
        return self._model(encoder_outputs=encoded, decoder_input_ids=ids, cache=cache, **more)

    def _decode(self, decoder_input_ids: Any, encoder_hidden_states: Any, **mask: Any) -> Feed:
        given = next(iter(mask.values()), None)
        return {"logits": self._call(encoder_hidden_states, given, decoder_input_ids).logits}

    def _step(self, decoder_input_ids: Any, **state: Any) -> dict[str, Any]:
        rows, _, length, _ = (keys := state["cross.0.key"]).shape
        unread = keys.new_zeros(rows, length, self._form[1])  # the cache has all that came of them
        result = self._call(unread, state.get(MASK), decoder_input_ids, self._cache(state))
        return {"logits": result.logits, **_named("present", result.cache.self_attention_cache)}

    def _cache(self, state: Mapping[str, Any]) -> Any:
        halves = []
        for prefix in ("past_key_values", "cross"):
            halves.append(half := self._library.DynamicCache())
            while f"{prefix}.{len(half.layers)}.key" in state:  # `update` would copy them
                pair = [state[f"{prefix}.{len(half.layers)}.{kind}"] for kind in _KINDS]
                half.layers.append(layer := self._library.DynamicLayer())
                layer.lazy_initialization(*pair)
                layer.keys, layer.values = pair
        return self._library.EncoderDecoderCache(*halves)

    def parts(self, feeds: Feeds) -> list[Part]:
        self._feeds = feeds

        def few(cases: Mapping[str, Case], count: int) -> Lazy[Case]:
            names = islice(cases, count if self._wanted.together else None)
            return Lazy(names, lambda name: replace(cases[name], labels=()))

        def decoded(cases: Mapping[str, Case]) -> Lazy[Case]:
            later = set(list(cases)[1::2])
            kept = lru_cache(_CASES_OF_A_PART)  # each costs several runs of the encoder
            return Lazy(cases, kept(lambda name: self._decoder_case(cases[name], name in later)))

        sets = few(feeds.search, _CASES_OF_A_PART // 2), few(feeds.held_out, _CASES_OF_A_PART)
        first = replace(feeds, search=sets[0], held_out=sets[1], about_labels={})
        tokens = None if self._wanted.fixed else 11
        example = self._decoder_case(Case(feeds.example), True, tokens).feed
        second = replace(first, search=decoded(sets[0]), held_out=decoded(sets[1]), example=example)
        # Where the graphs are also checked as one, that check judges what their rounding costs.
        kinds = {HIDDEN: "values", "logits": "logits,valid=none"}
        with self._torch.no_grad():
            outputs = {**self.encoder(**feeds.example), **self.decoder(**example)}
        if self._wanted.together:
            kinds = {name: "intermediate,valid=none" for name in outputs if name != MASK}
        return [
            Part("encoder", self.encoder, first, kinds),
            Part("decoder", self.decoder, second, kinds, self._unmodified),
        ]

    def _decoder_case(self, case: Case, goes_on: bool, tokens: int | None = None) -> Case:
        """With `goes_on`, a third of its tokens are in the cache already."""
        torch, feed = self._torch, case.feed
        with torch.no_grad():
            encoded, count = self.encoder(**feed), len(next(iter(feed.values())))
            if tokens:
                ids = torch.arange(1, tokens + 1).repeat(count, 1)
            else:
                rows = [self._generated(row, _SHORT)[0] for row in _rows(feed, count)]
                width = self._width if self._wanted.fixed else max(*map(len, rows), 4) - 1
                ids = torch.tensor([[*row[:-1], *[row[-1]] * width][:width] for row in rows])
            if not self.has_cache:
                own = {"decoder_input_ids": ids, "encoder_hidden_states": encoded[HIDDEN]}
                mask = feed.get("attention_mask") if "input_ids" in feed else None
                mask = encoded.get(MASK, mask)
                return replace(case, feed=own | ({} if mask is None else {"attention_mask": mask}))
            cut = ids.shape[1] // 3
            start = self.decoder(decoder_input_ids=ids[:, :cut], **encoded)
        cut *= goes_on
        past = {
            name.replace("present", "past_key_values"): x[:, :, :cut].clone()
            for name, x in start.items()
            if name != "logits"
        }
        own = {"decoder_input_ids": ids[:, cut:].clone(), **past, **encoded}
        return replace(case, feed=own, texts=[feed, ids])

    def _unmodified(self, case: Case) -> dict[str, Any]:
        """The model on its own inputs, with no cache."""
        if not self.has_cache:
            return {}
        feed, ids = case.texts
        logits = self._model(**feed, decoder_input_ids=ids, use_cache=False).logits
        return {"logits": logits[:, -case.feed["decoder_input_ids"].shape[1] :]}

    def _generated(self, feed: Feed, most: int) -> tuple[list[int], list[np.ndarray]]:
        """The tokens, and at each step those that `generate` ruled out."""
        result = self._model.generate(
            **feed,
            max_new_tokens=min(most, self._new_tokens),
            return_dict_in_generate=True,
            output_scores=True,
        )
        ruled_out = [np.isneginf(scores.reshape(-1).numpy()) for scores in result.scores]
        return result.sequences[0].tolist(), ruled_out

    def record_whole(self, path: Path) -> None:
        """Each held-out input alone, with what `generate` makes of it."""
        cases, samples = self._feeds.held_out, list[dict[str, Any]]()

        def arrays() -> Iterator[tuple[str, Any]]:
            with progress("generating", len(cases)) as advance:
                for case in cases.values():
                    for row, feed in enumerate(_rows(case.feed, len(case.names))):
                        ids, ruled_out = self._generated(feed, self._new_tokens)
                        self._learn_rules(ids, ruled_out)
                        yield from (
                            (f"{len(samples)}_{name}", x.numpy()) for name, x in feed.items()
                        )
                        label = self._label(case, row, ids)
                        samples.append({"name": case.names[row], "ids": ids, "label": label})
                    advance(1)
            about = {"rules": self.rules, "samples": samples, "positions": self.positions}
            about["vocabulary"] = len(ruled_out[0])
            yield "about", np.frombuffer(strict_json.encode(about), np.uint8)
            tokenizer = getattr(self._pretrained.tokenizer, "backend_tokenizer", None)
            if tokenizer:
                yield "tokenizer", np.frombuffer(tokenizer.to_str().encode(), np.uint8)

        write_arrays(path, arrays())

    def _label(self, case: Case, row: int, ids: list[int]) -> str | None:
        """An output that our limit on its tokens cut short is no answer to a whole label."""
        was_cut = ids[-1] not in self.rules["stop"]
        if not case.labels or is_unlabelled(case.labels[row]) or was_cut:
            return None
        return str(case.labels[row])

    @property
    def rules_for_an_app(self) -> dict[str, Any]:
        """The check stops early, to save time. An application goes on as far as the graph can."""
        stated = self._model.generation_config.max_new_tokens
        room = self._width - len(self.rules["start"])
        return {**self.rules, "max_new_tokens": min(stated or room, room)}

    def _learn_rules(self, ids: list[int], ruled_out: list[np.ndarray]) -> None:
        """How `generate` picks, as seen in what it did: all that an application must do too."""
        settings = self._model.generation_config
        free = [out for out in ruled_out if (~out).sum() > 1]
        languages = sorted((getattr(settings, "lang_to_id", None) or {}).values())
        detects = not getattr(settings, "language", None)
        stops = settings.eos_token_id
        rules = {
            "start": [
                languages if detects and token in languages else [token]
                for token in ids[: len(ids) - len(free)]
            ],
            "stop": [] if stops is None else np.atleast_1d(stops).tolist(),
            "max_new_tokens": self._new_tokens - (len(ruled_out) - len(free)),
        }
        seen: list[tuple[str, Any]] = list(rules.items())
        for step, out in enumerate(free):
            seen.append(("ruled_out" if step else "ruled_out_first", np.flatnonzero(out).tolist()))
        if any(self.rules.setdefault(key, value) != value for key, value in seen):
            raise StepError(
                f"{self._pretrained.name} rules out or forces tokens in a way that is not known. "
                "Remove such settings, as bad_words_ids, from its generation_config.json."
            )


def _named(prefix: str, cache: Any) -> dict[str, Any]:
    return {
        f"{prefix}.{number}.{kind}": values
        for number, layer in enumerate(cache.layers)
        for kind, values in zip(_KINDS, (layer.keys, layer.values), strict=True)
    }


def _rows(feed: Feed, count: int) -> Iterator[Feed]:
    return ({name: x[row : row + 1] for name, x in feed.items()} for row in range(count))
