"""From prompts to block ids: a 64-bit key for each whole block, and a trie that numbers them.

A key is only ever compared with keys under the same parent, so two different blocks are taken for
one with a chance of 2^-64 a comparison. Keys can confirm a guessed prompt, so they stay private.
"""

from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from flows.frontier import BLOCK_TOKENS

Keys = NDArray[np.uint64]
_BLOCK = np.dtype((np.void, 4 * BLOCK_TOKENS))
_REMEMBERED_BLOCKS = 1 << 15


class _Digests(dict[bytes, bytes]):
    """Looking a block up is several times quicker than hashing it, and most blocks recur."""

    def __missing__(self, block: bytes) -> bytes:
        if len(self) >= _REMEMBERED_BLOCKS:
            self.clear()
        digest = self[block] = blake2b(block, digest_size=8).digest()
        return digest


class KeyMaker:
    def __init__(self) -> None:
        self._digests = _Digests()

    def of_tokens(self, ids: bytes) -> Keys:
        blocks = np.frombuffer(ids, _BLOCK, len(ids) // _BLOCK.itemsize).tolist()
        return np.frombuffer(b"".join(map(self._digests.__getitem__, blocks)), np.uint64)

    def of_hash_ids(self, ids: Sequence[int | str], tokens_per_id: int, length: int) -> Keys:
        # `person` keeps these apart from the keys of tokens.
        digests = (blake2b(ascii(i).encode(), digest_size=8, person=b"id").digest() for i in ids)
        which, part = np.divmod(np.arange(length // BLOCK_TOKENS), tokens_per_id // BLOCK_TOKENS)
        return np.frombuffer(b"".join(digests), np.uint64)[which] + part.astype(np.uint64)


class PrefixTrie:
    """Gives each distinct prefix the next id from 0.

    The blocks that a row adds get consecutive ids, so they are held as one run, and the trie grows
    by one entry a row.
    """

    def __init__(self) -> None:
        self.size = 0
        self._runs: dict[tuple[int, int], tuple[int, Keys]] = {}  # by parent id and first key

    def add(self, keys: Keys) -> tuple[list[range], int]:
        """A row's ids, and how many of them an earlier row has."""
        ids, parent, seen = [], -1, 0
        while seen < len(keys) and (run := self._runs.get((parent, int(keys[seen])))):
            first, held = run
            most = min(len(held), len(keys) - seen)
            # The first keys are equal, so 0 means that none differs.
            shared = int((held[:most] != keys[seen : seen + most]).argmax()) or most
            ids.append(range(first, first + shared))
            parent, seen = first + shared - 1, seen + shared
        if seen < len(keys):
            self._runs[parent, int(keys[seen])] = self.size, keys[seen:]
            ids.append(self.add_unshared(len(keys) - seen))
        return ids, seen

    def add_unshared(self, count: int) -> range:
        self.size += count
        return range(self.size - count, self.size)


def hit_blocks(seen: int, length: int) -> int:
    """The last token is always computed, so a prompt that is cached whole misses a block."""
    return max(0, min(seen, (length - 1) // BLOCK_TOKENS))
