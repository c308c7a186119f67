"""Token ids for rows of text: by the fastest path that agrees with transformers' own."""

import hashlib
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from edgeproof.console import chatter_to
from edgeproof.errors import StepError, require
from edgeproof.machine import package_version
from flows.frontier import chat
from flows.frontier.rows import Row
from flows.frontier.segments import SegmentCache, cut_tokens, encode_whole
from flows.sources.checkpoints import Source
from flows.sources.loading import load_tokenizer

ID_BYTES = array("I").itemsize
CHECK_EVERY = 50
_BATCH_ROWS, _BATCH_CHARACTERS = 256, 1 << 19

T = TypeVar("T")


class _PathDiffers(Exception):
    """A checked row differs from the reference path, so the rows before it are suspect too."""


@contextmanager
def torch_hidden() -> Iterator[None]:
    """transformers imports torch wherever it finds it, which takes seconds and is not needed."""
    hide = not {"torch", "transformers"} & sys.modules.keys()
    if hide:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hide:
            del sys.modules["torch"]


class Encoder:
    """Loads the tokenizer at the first row that has text, and never downloads."""

    def __init__(self, folder: Path | None, log: Path) -> None:
        self._folder, self._log = folder, log
        self.paths = ["segments", "whole texts", "reference"]  # the first is in use

    @cached_property
    def tokenizer(self) -> Any:
        with chatter_to(self._log):
            require("transformers", "fixtures").logging.set_verbosity_error()
            require("jinja2", "fixtures")
            try:
                tokenizer = load_tokenizer(Source("", "--tokenizer", self._folder or Path(), None))
                tokenizer.backend_tokenizer.no_truncation()
                tokenizer.backend_tokenizer.no_padding()
            except (StepError, AttributeError) as error:  # its cause may hold a private path
                raise StepError(
                    "--tokenizer holds no fast tokenizer that loads. Give a folder written by "
                    "save_pretrained(), with a tokenizer.json and no code of its own (auto_map)."
                ) from error
        return tokenizer

    @cached_property
    def _segments(self) -> SegmentCache | None:
        tokens = cut_tokens(self.tokenizer)
        return SegmentCache(self.tokenizer.backend_tokenizer, tokens) if tokens else None

    def describe(self) -> dict[str, Any] | None:
        """None if no row needed the tokenizer."""
        if "tokenizer" not in vars(self):
            return None

        def digest(text: Any) -> str | None:
            return hashlib.sha256(str(text).encode()).hexdigest() if text else None

        template = self.tokenizer.chat_template
        return {
            "backend_sha256": digest(self.tokenizer.backend_tokenizer.to_str()),
            "chat_template_sha256": digest(
                sorted(template.items()) if isinstance(template, dict) else template
            ),
            "transformers_version": package_version("transformers"),
        }

    def settled(self, work: Callable[[], T]) -> T:
        """Run `work`, which calls `encode`; start it again on a slower path if a check fails."""
        while True:
            try:
                return work()
            except _PathDiffers:
                del self.paths[0]

    def encode(
        self, rows: Iterable[Row], wanted: Callable[[Row], bool] = Row.has_text
    ) -> Iterator[tuple[Row, bytes | None]]:
        """Every row in order, with the ids of the wanted ones as native 32-bit integers."""
        count, unchecked = 0, None
        for batch in _batches(rows):
            chosen = [wanted(row) for row in batch]
            encoded = iter(self._encode([r for r, c in zip(batch, chosen, strict=True) if c]))
            for row, is_chosen in zip(batch, chosen, strict=True):
                ids = next(encoded) if is_chosen else None
                if ids is not None:
                    unchecked = row, ids
                    if count % CHECK_EVERY == 0:
                        self._check(*unchecked)
                        unchecked = None
                    count += 1
                yield row, ids
        if unchecked:
            self._check(*unchecked)

    def count(self, text: str, row: Row) -> int:
        self._need_tokenizer(row)
        return (
            len(encode_whole(self.tokenizer.backend_tokenizer, [_whole(text, row)])[0]) // ID_BYTES
        )

    def _need_tokenizer(self, row: Row) -> None:
        if self._folder is None:
            raise StepError(
                f"{row.where} holds text, which needs the served model's tokenizer. "
                "Give TOKENIZER=."
            )

    def _encode(self, rows: list[Row]) -> list[bytes]:
        if not rows:
            return []
        self._need_tokenizer(rows[0])
        # With this setting, only transformers can tell a quoted special token from a real one.
        if self.paths[0] == "reference" or getattr(
            self.tokenizer, "sanitize_control_tokens", False
        ):
            return [self._reference(row) for row in rows]
        backend = self.tokenizer.backend_tokenizer
        chats = [_whole(self._template(row, False), row) for row in rows if _is_chat(row)]
        prompts = [_whole(row.fields["prompt"], row) for row in rows if not _is_chat(row)]
        segments = self._segments if chats and self.paths[0] == "segments" else None
        chat_ids = iter(segments.encode(chats) if segments else encode_whole(backend, chats))
        prompt_ids = iter(encode_whole(backend, prompts, special=True))
        return [next(chat_ids if _is_chat(row) else prompt_ids) for row in rows]

    def _check(self, row: Row, ids: bytes) -> None:
        if self.paths[0] != "reference" and self._reference(row) != ids:
            raise _PathDiffers

    def _reference(self, row: Row) -> bytes:
        if _is_chat(row):
            return array("I", self._template(row, True)).tobytes()
        return array("I", self.tokenizer.encode(_whole(row.fields["prompt"], row))).tobytes()

    def _template(self, row: Row, tokenize: bool) -> Any:
        messages, tools = chat.renderable(row), chat.tools(row)
        if not self.tokenizer.chat_template:
            raise StepError(
                f"{row.where} has 'messages', but --tokenizer has no chat template. "
                "Give the tokenizer of the served chat model."
            )
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=True,
                tokenize=tokenize,
                return_dict=False,
            )
        except Exception as error:  # a template raises what it likes, and may quote the prompt
            raise StepError(
                f"{row.where}: the chat template refuses these 'messages' "
                f"({type(error).__name__}). Fix the row, or give the served model's tokenizer."
            ) from error


def _is_chat(row: Row) -> bool:
    return row.has("messages")


def _whole(text: str, row: Row) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise StepError(
            f"{row.where}: the text holds half of a surrogate pair. Fix or remove that character."
        ) from None
    return text


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += row.size
        if len(batch) >= _BATCH_ROWS or size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch
