"""Record the unmodified transformers model on chats, texts and one text as long as the context."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from edgeproof.backends.tokens import log_probabilities
from edgeproof.console import chatter_to, excerpt, progress, say
from edgeproof.errors import StepError, first_line, require
from edgeproof.proof.restoring import pointers
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import ArrayFile, write_arrays
from edgeproof.storage.files import exclusive
from flows.decode import reference
from flows.decode.answers import answer_length
from flows.decode.reference import BANDS, LOG_PROBS, WATCHED, Case, DecodeReference, Plan, Prompt
from flows.inputs.texts import Text, read_texts
from flows.models.language import LanguageModel
from flows.sources.loading import load_tokenizer

_PROMPTS = 3
_SAMPLE_CHARACTERS = 4000

Named = Iterator[tuple[str, Any]]


def record_if_missing(step: Step, plan: Plan) -> None:
    with exclusive(plan.path):
        with suppress(StepError), ArrayFile(plan.path) as arrays:
            DecodeReference(arrays)
            for name in arrays.names:  # a damaged one shows only as it is read
                arrays[name]
            return
        texts = read_texts(plan.records, chats=True, column=plan.column)
        require("torch", "torch")
        say(f"recording {plan.source.name}: {len(texts)} records, and {plan.context} tokens")
        with chatter_to(step.log("record_decode.log")):
            recorder = _Recorder(plan, plan.source.identity(Step("", None, step.root)))
        write_arrays(plan.path, recorder.arrays(texts), compress=True)


def _as_bytes(value: Any) -> np.ndarray:
    return np.frombuffer(strict_json.encode(value, indent=None), np.uint8)


class _Recorder:
    def __init__(self, plan: Plan, identity: dict[str, Any]) -> None:
        self._identity = identity
        self._plan, self._torch = plan, require("torch", "torch")
        self._tokenizer = load_tokenizer(plan.source)
        self._language = LanguageModel(plan.source)
        self._model = self._language.module
        self._random = np.random.default_rng(0)
        stops = self._model.generation_config.eos_token_id
        stops = self._tokenizer.eos_token_id if stops is None else stops
        self._stop_ids = [] if stops is None else np.atleast_1d(stops).tolist()
        self._vocabulary = self._model.get_output_embeddings().weight.shape[0]
        self._cases: list[Case] = []
        self._cut: list[str] = []
        self._used: set[int] = set()

    def arrays(self, texts: list[Text]) -> Named:
        plan, chats = self._plan, bool(self._tokenizer.chat_template)
        built_in = [self._known_words(text) for text in read_texts(reference.CHATS, chats=True)]
        texts = built_in if plan.records == reference.CHATS else texts
        prompts: list[Prompt] = []
        with progress("reference", len(texts) + 1) as advance:
            for text in texts:
                ids, prompt = self._tokens(text)
                yield from self._scored(
                    ids,
                    [(f"record {text.id}", 0, min(len(prompt.ids), len(ids) - 1), len(ids) - 1)],
                    excerpt(prompt.text),
                )
                if (
                    len(prompts) < _PROMPTS
                    and bool(text.messages) == chats
                    and text.id not in self._cut
                ):
                    prompts.append(prompt)
                advance(1)
            sample = self._known_words(
                Text("", "\n\n".join(t.text for t in read_texts(reference.LONG_TEXT)))
            ).text
            long_text = self._long_text(sample)
            yield "long_text", long_text[:-1]
            windows = [(f"positions {a}:{b}", a, a, b) for a, b in plan.windows]
            yield from self._scored(long_text, windows)
            advance(1)
        if not prompts:  # an engine is tried on the kind of prompt that the model is meant for
            prompts = [self._tokens(text)[1] for text in built_in[:_PROMPTS]]
        sample = sample[:_SAMPLE_CHARACTERS]
        yield "pieces", _as_bytes(self._pieces())
        if plan.embeddings:
            used = sorted(self._used.union(*(p.ids + p.answer_ids for p in prompts)))
            yield "embedded_ids", np.array(used, np.int32)
            yield "embeddings", self._model.get_input_embeddings()(self._torch.tensor(used)).numpy()
        about = {
            "format": reference.FORMAT,
            "model": plan.source.name,
            "revision": plan.source.revision,
            "source": self._identity,
            "weights": pointers(plan.source.weight_files, plan.path),
            "vocabulary": self._vocabulary,
            "context": plan.context,
            "windows": plan.windows,
            "cases": [asdict(case) for case in self._cases],
            "prompts": [asdict(prompt) for prompt in prompts],
            "stop_ids": self._stop_ids,
            "turn_ends": self._turn_ends(),
            "suppressed": self._model.generation_config.suppress_tokens or [],
            "clock": reference.clock_of(plan.source.folder),
            "left_out": plan.left_out,
            "sample": [sample, self._encode(sample, special=False)],
            "cut": self._cut,
        }
        yield "about", _as_bytes(about)
        if changed := [file.path for file in plan.inputs if not file.unchanged()]:
            raise StepError(f"{changed[0]} changed while the step ran. Run it again.")

    def _encode(self, text: str, special: bool = True) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=special, verbose=False).input_ids)

    def _turn_ends(self) -> list[int]:
        """Exporters add these to the stop tokens: the tokenizer's and the config's end, and the
        added token that the template writes right after a message."""
        tokenizer = self._tokenizer
        stated: Any = getattr(self._model.config.get_text_config(), "eos_token_id", None)
        ends = {tokenizer.eos_token_id, *np.atleast_1d(stated).tolist()}
        for roles in (["user"], ["user", "assistant"]) if tokenizer.chat_template else ():
            with suppress(Exception):  # a template may raise anything
                chat = [{"role": role, "content": f"{role} says"} for role in roles]
                written = tokenizer.apply_chat_template(chat, tokenize=False)
                after = self._encode(written.rpartition(" says")[2].lstrip(), special=False)
                ends |= set(after[:1]) & set(tokenizer.added_tokens_decoder)
        return sorted(ends - {None})

    def _known_words(self, text: Text) -> Text:
        """Our samples for any tokenizer: a run of unknown tokens would hide a wrong position."""
        tokenizer = self._tokenizer

        def known(content: str) -> str:
            if tokenizer.unk_token_id not in (ids := self._encode(content, special=False)):
                return content
            plain = np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)
            ids = [
                int(self._random.choice(plain)) if i == tokenizer.unk_token_id else i for i in ids
            ]
            return str(tokenizer.decode(ids))

        if text.messages and tokenizer.chat_template:
            messages = [{**m, "content": known(m["content"])} for m in text.messages]
            if messages[0]["role"] == "system" and not self._takes_a_system_message():
                del messages[0]
            return Text(text.id, messages[-1]["content"], messages)
        return Text(text.id, known(text.text))

    def _takes_a_system_message(self) -> bool:
        try:
            self._chat([{"role": role, "content": "x"} for role in ("system", "user")], True, "")
        except StepError:
            return False
        return True

    def _chat(self, messages: list[dict[str, str]], to_answer: bool, name: str) -> list[int]:
        try:
            written = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=to_answer
            )
        except Exception as error:  # a template may raise anything
            raise StepError(
                f"{self._plan.records}: the chat {name!r} does not fit the chat template of "
                f"{self._plan.source.name} ({first_line(error)}). Fix it, or give it as a text."
            ) from error
        return self._encode(written, special=False)

    def _tokens(self, text: Text) -> tuple[np.ndarray, Prompt]:
        """All that is scored, ending in the record's own answer or the model's greedy one."""
        messages, whole = text.messages, None
        if messages and len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages, whole = messages[:-1], self._chat(messages, False, text.id)
        ids = self._chat(messages, True, text.id) if messages else self._encode(text.text)
        if not ids:
            raise StepError(f"{self._plan.records}: {text.id!r} has no tokens. Remove it.")
        room = self._plan.context - answer_length(self._plan.context)
        if len(ids) > room or len(whole or ()) > self._plan.context:
            self._cut.append(text.id)
        cut = len(ids) > room
        answer = self._greedy(ids := ids[:room], self._plan.context - room)
        shown = self._tokenizer.decode(answer, skip_special_tokens=True)
        last = messages[-1]["content"] if messages else text.text
        scored = (whole or ids + answer)[: self._plan.context]
        return np.array(scored, np.int32), Prompt(text.id, ids, messages, last, answer, shown, cut)

    def _long_text(self, sample: str) -> np.ndarray:
        ids, needed = self._encode(sample), self._plan.context + 1
        parts = sample.split("\n\n")
        while len(ids) < needed:  # in another order, as a model would copy a plain repeat
            ids += self._encode("\n\n".join(self._random.permutation(parts)), special=False)
        return np.array(ids[:needed], np.int32)

    def _in_chunks(self, ids: Any, cache: Any = None) -> Iterator[tuple[np.ndarray, Any]]:
        try:
            yield from self._language.in_chunks(ids, cache)
        except (IndexError, RuntimeError) as error:
            raise StepError(
                f"{self._plan.source.name} does not run on {self._plan.context} tokens "
                f"({first_line(error)}). Check the model, or give a smaller --context."
            ) from error

    def _greedy(self, ids: list[int], steps: int) -> list[int]:
        answer: list[int] = []
        cache = None
        while len(answer) < steps and not set(answer[-1:]) & set(self._stop_ids):
            logits, cache = deque(self._in_chunks(answer[-1:] or ids, cache), maxlen=1).pop()
            answer.append(int(logits[-1].argmax()))
        return answer

    def _scored(
        self, ids: np.ndarray, spans: list[tuple[str, int, int, int]], text: str = ""
    ) -> Named:
        """Each span is a case: its id, its first scored and first decoded token, and its end."""
        rows = enumerate(row for logits, _ in self._in_chunks(ids[:-1]) for row in logits)
        self._used.update(ids.tolist())
        for name, start, prefilled, end in spans:
            self._cases.append(case := Case(name, f"c{len(self._cases)}", start, prefilled, text))
            found: list[tuple[Any, ...]] = []
            for place, logits in rows:
                if place >= start:
                    watched = np.argpartition(-logits, min(WATCHED, len(logits)) - 1)[:WATCHED]
                    watched = watched[np.argsort(-logits[watched], kind="stable")]
                    kept, offset = log_probabilities(logits, watched, BANDS)
                    found.append(
                        (watched.astype(np.int32), kept, float(logits[ids[place + 1]]) - offset)
                    )
                if place + 1 == end:
                    break
            yield f"{case.stored}_tokens", ids[: end + 1]
            for part, values in zip(
                ("watched", LOG_PROBS, "following"), zip(*found, strict=True), strict=True
            ):
                yield f"{case.stored}_{part}", np.array(values)

    def _pieces(self) -> list[str]:
        """After another token, as a tokenizer drops the space before a text's first."""
        anchor = (self._encode("a", special=False) or [0])[:1]
        lead = len(self._tokenizer.decode(anchor))
        texts = self._tokenizer.batch_decode(
            [[*anchor, id_] for id_ in range(len(self._tokenizer))]
        )
        return [text[lead:] for text in texts] + [""] * (self._vocabulary - len(texts))
