"""Encode chat text piece by piece, so that the turns which requests share are encoded once.

A tokenizer takes out its special tokens before anything else, so no merge crosses one. Each piece
keeps the token that opens it: encoded without, it would count as the start of a text, which
SentencePiece-style tokenizers mark with a space.
"""

import re
from array import array
from collections.abc import Sequence
from typing import Any

CACHE_CHARACTERS = 2 << 20  # in each of two generations


def encode_whole(backend: Any, texts: Sequence[str], special: bool = False) -> list[bytes]:
    """Each text's ids, as native 32-bit integers."""
    encodings = backend.encode_batch_fast(texts, add_special_tokens=special) if texts else []
    return [array("I", encoding.ids).tobytes() for encoding in encodings]


def cut_tokens(tokenizer: Any) -> list[str]:
    """The template's special tokens before which a cut cannot change the ids."""
    added = list(tokenizer.backend_tokenizer.get_added_tokens_decoder().values())
    if tokenizer.split_special_tokens or any(t.lstrip or t.rstrip or t.single_word for t in added):
        return []
    used = f"{tokenizer.chat_template} {tokenizer.bos_token} {tokenizer.eos_token}"
    tails = {token.content[k:] for token in added for k in range(1, len(token.content))}
    return [
        token.content
        for token in added
        if token.special
        and not token.normalized
        and token.content in used
        # Another added token could reach across the cut.
        and not any(token.content.startswith(t) or t.startswith(token.content) for t in tails)
    ]


class SegmentCache:
    """Bounded: a piece that is not met again within two generations is dropped."""

    def __init__(self, backend: Any, tokens: Sequence[str]) -> None:
        self._backend = backend
        self._split = re.compile(f"({'|'.join(map(re.escape, tokens))})").split
        self._recent: dict[str, bytes] = {}
        self._older: dict[str, bytes] = {}
        self._characters = 0

    def encode(self, texts: Sequence[str]) -> list[bytes]:
        if self._characters > CACHE_CHARACTERS:
            self._older, self._recent, self._characters = self._recent, {}, 0
        pieces = [self._pieces(text) for text in texts]
        missing = set().union(*pieces).difference(self._recent)
        self._characters += sum(map(len, missing))
        self._recent.update({piece: self._older[piece] for piece in missing & self._older.keys()})
        new = list(missing.difference(self._older))
        self._recent.update(zip(new, encode_whole(self._backend, new), strict=True))
        return [b"".join(map(self._recent.__getitem__, of_text)) for of_text in pieces]

    def _pieces(self, text: str) -> list[str]:
        parts = self._split(text)
        return [parts[0], *map(str.__add__, parts[1::2], parts[2::2])]
