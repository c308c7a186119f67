"""Run a language model's graph through a list of prefill and decode calls, inside the child.

The cache never leaves the child. What comes back is small: each scored token's kept distribution,
and a few random projections of every slot of the cache.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from edgeproof.backends.calls import Context
from edgeproof.backends.tokens import log_probabilities
from edgeproof.errors import StepError
from edgeproof.storage.arrays import Arrays

RIVALS = 4  # the likeliest tokens that are kept of each greedy step
_PROJECTIONS = 4


@dataclass(frozen=True)
class Call:
    """Tokens that go into the cache from `slot` on: in chunks, or with `decode` one at a time."""

    tokens: Sequence[int] | np.ndarray
    slot: int
    decode: bool = False
    scored: bool | np.ndarray = False  # for all of its tokens, or for each
    chunk: int = 0  # 0 leaves the size to the graph


def feed_of(calls: Sequence[Call], bands: int, **more: Any) -> Arrays:
    """`more` may hold `watched` and `following` tokens for each scored one, a number of steps to
    `generate` after the last call, with the rules of `allowed_logits` and the tokens at which to
    `stop`, and `sketch` or `levels` to ask about the cache."""
    calls = [call for call in calls if len(call.tokens)]
    feed = {
        "calls": [(call.decode, len(call.tokens), call.slot, call.chunk) for call in calls],
        "token_ids": np.concatenate([call.tokens for call in calls]),
        "scored": np.concatenate([np.broadcast_to(c.scored, len(c.tokens)) for c in calls]),
        "bands": bands,
    }
    return {name: as_fed(name, values) for name, values in {**feed, **more}.items()}


def batch_feed(rows: Sequence[np.ndarray], steps: int, side: str, bands: int) -> Arrays:
    """Of each row, the last `steps` tokens are decoded and scored. The rest is padded on `side`."""
    width = max(map(len, rows))
    padded = [
        np.insert(row, 0 if side == "left" else len(row) - steps, [-1] * (width - len(row)))
        for row in rows
    ]
    feed = {"token_ids": padded, "prompt": width - steps, "bands": bands}
    return {name: as_fed(name, values) for name, values in feed.items()}


def as_fed(name: str, values: Any) -> np.ndarray:
    return np.asarray(values, np.float32 if name == "embeddings" else np.int32)


def allowed_logits(logits: np.ndarray, step: int, feed: Arrays) -> np.ndarray:
    """Each row of `start` has the tokens that one step may pick, and -1. After those steps, none
    may pick what is `ruled_out`, but the first has a list of its own."""
    start, kept = feed.get("start", ()), logits.astype(np.float32)
    if step < len(start):
        return np.where(np.isin(np.arange(len(kept)), start[step]), kept, -np.inf)
    first = feed.get("ruled_out_first") if step == len(start) else None
    kept[feed.get("ruled_out", np.zeros(0, int)) if first is None else first] = -np.inf
    return kept


class Stepper(Protocol):
    facts: dict[str, Any]
    context: Context

    def reset(self) -> None: ...

    def prefill(
        self, tokens: np.ndarray, slot: int, chunk: int, scored: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yield the logits of each scored token."""

    def decode(self, token: int, slot: int) -> np.ndarray: ...

    def cache(self, filled: int) -> Iterator[np.ndarray]:
        """Each tensor with its slots first. A sliding window may hold only the last ones."""

    def end_profile(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


class DecodingGraph:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self.facts = self._stepper.facts
        self.end_profile, self.close = self._stepper.end_profile, self._stepper.close

    def run(self, feed: Arrays) -> tuple[Arrays, float]:
        self._stepper.reset()
        self._stepper.context = Context.of(feed)
        started = time.perf_counter()
        rows: dict[str, list[Any]] = {"log_probs": [], "following": [], "top": []}
        for row, logits in enumerate(self._scored_logits(feed)):
            watched = feed["watched"][row] if "watched" in feed else np.zeros(0, int)
            if len(logits) != feed.get("vocabulary", len(logits)):
                raise StepError(
                    f"it gives {len(logits)} logits, and the model {feed['vocabulary']}"
                )
            kept, offset = log_probabilities(logits, watched, int(feed["bands"]))
            rows["log_probs"].append(kept)
            rows["top"].append(logits.argmax())
            if "following" in feed:
                rows["following"].append(float(logits[feed["following"][row]]) - offset)
        outputs = {name: np.array(values) for name, values in rows.items() if values}
        filled = int(feed["calls"][-1, 1:3].sum()) if "calls" in feed else 0
        if "generate" in feed:
            outputs["first_token_seconds"] = np.array(time.perf_counter() - started)
            outputs |= self._generate(logits, filled, feed)
        if "levels" in feed:
            outputs["levels"] = np.array(list(map(_levels, self._stepper.cache(filled))))
        if "sketch" in feed:
            outputs["cache"] = np.stack([_sketch(x, filled) for x in self._stepper.cache(filled)])
        outputs |= getattr(self._stepper, "take_ranges", dict)()
        return outputs, time.perf_counter() - started

    def _scored_logits(self, feed: Arrays) -> Iterator[np.ndarray]:
        if "calls" not in feed:
            yield from self._stepper.batch(feed["token_ids"], int(feed["prompt"]))  # type: ignore[attr-defined]
            return
        ends = np.cumsum(feed["calls"][:, 1])[:-1]
        parts = (np.split(feed[name], ends) for name in ("token_ids", "scored"))
        for (decode, _, slot, chunk), tokens, scored in zip(
            feed["calls"].tolist(), *parts, strict=True
        ):
            if not decode:
                yield from self._stepper.prefill(tokens, slot, chunk, scored != 0)
                continue
            for place, token in enumerate(tokens.tolist()):
                logits = self._stepper.decode(token, slot + place)
                yield from [logits] if scored[place] else []

    def _generate(self, logits: np.ndarray, slot: int, feed: Arrays) -> Arrays:
        """It also ends at a token whose embedding the run does not bring."""
        rivals, gaps, seconds = [], [], []
        embeddings = self._stepper.context.embeddings
        for step in range(steps := int(feed["generate"])):
            logits = allowed_logits(logits, step, feed)
            rivals.append(likeliest(logits))
            gaps.append(logits.max() - logits[rivals[-1]])
            token = int(rivals[-1][0])
            stops = step >= len(feed.get("start", ())) and token in feed.get("stop", ())
            if stops or step + 1 == steps or (embeddings and token not in embeddings):
                break
            started = time.perf_counter()
            logits = self._stepper.decode(token, slot + step)
            seconds.append(time.perf_counter() - started)
        return {
            "rivals": np.array(rivals),
            "gaps": np.array(gaps),
            "step_seconds": np.array(seconds),
        }


def likeliest(logits: np.ndarray) -> np.ndarray:
    found = np.sort(np.argpartition(-logits, RIVALS)[:RIVALS])
    return found[np.argsort(-logits[found], kind="stable")]


def _levels(slots: np.ndarray) -> tuple[float, float]:
    """Of a quantized tensor: the share of its range that it uses, and of its values at the ends."""
    if slots.dtype.kind == "f" or not slots.size:
        return 1.0, 0.0
    low, high = np.iinfo(slots.dtype).min, np.iinfo(slots.dtype).max
    at_an_end = (slots <= low + (low < 0)) | (slots == high)
    return (int(slots.max()) - int(slots.min())) / (high - low), float(at_an_end.mean())


def _sketch(slots: np.ndarray, filled: int) -> np.ndarray:
    """With a last column that is 1 for the slots that the cache still holds."""
    held = slots[-filled:].reshape(min(filled, len(slots)), int(np.prod(slots.shape[1:])))
    directions = np.random.default_rng(0).standard_normal((held.shape[1], _PROJECTIONS))
    sketch = np.zeros((filled, _PROJECTIONS + 1), np.float32)
    with np.errstate(all="ignore"):
        sketch[filled - len(held) :] = np.hstack([held @ directions, np.ones((len(held), 1))])
    return sketch
