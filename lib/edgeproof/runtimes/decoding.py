"""Run a language model's graph through a list of prefill and decode calls, inside the child.

The cache never leaves the child. What comes back is small: each scored token's kept distribution,
and a few random projections of every slot of the cache.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from edgeproof.compare.tokens import log_probabilities
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.graphs.kv_cache import Layout
from edgeproof.runtimes.options import RunOptions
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
    `generate` after the last call, and `sketch` to ask for the cache."""
    calls = [call for call in calls if len(call.tokens)]
    feed = {
        "calls": [(call.decode, len(call.tokens), call.slot, call.chunk) for call in calls],
        "token_ids": np.concatenate([call.tokens for call in calls]),
        "scored": np.concatenate([np.broadcast_to(c.scored, len(c.tokens)) for c in calls]),
        "bands": bands,
    }
    return {name: np.asarray(values, np.int32) for name, values in {**feed, **more}.items()}


class Stepper(Protocol):
    facts: dict[str, Any]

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


class Model:
    def __init__(self, graph: Graph, options: RunOptions, log: Path) -> None:
        backend: Any
        if graph.format == "onnx":
            from edgeproof.runtimes import onnx_cache as backend
        else:
            from edgeproof.runtimes import litert_cache as backend

        self._stepper: Stepper = backend.Stepper(graph, options, log, Layout.of(options.decoder))
        self.facts = self._stepper.facts
        self.end_profile, self.close = self._stepper.end_profile, self._stepper.close

    def run(self, feed: Arrays) -> tuple[Arrays, float]:
        self._stepper.reset()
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
        filled = int(feed["calls"][-1, 1:3].sum())
        if "generate" in feed:
            outputs["first_token_seconds"] = np.array(time.perf_counter() - started)
            outputs |= self._generate(logits, filled, int(feed["generate"]))
        if "sketch" in feed:
            outputs["cache"] = np.stack([_sketch(x, filled) for x in self._stepper.cache(filled)])
        outputs |= getattr(self._stepper, "take_ranges", dict)()
        return outputs, time.perf_counter() - started

    def _scored_logits(self, feed: Arrays) -> Iterator[np.ndarray]:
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

    def _generate(self, logits: np.ndarray, slot: int, steps: int) -> Arrays:
        rivals, gaps, seconds = [], [], []
        for step in range(steps):
            likeliest = np.sort(np.argpartition(-logits, RIVALS)[:RIVALS])
            rivals.append(likeliest[np.argsort(-logits[likeliest], kind="stable")])
            gaps.append(logits.max() - logits[rivals[-1]])
            if step + 1 < steps:
                started = time.perf_counter()
                logits = self._stepper.decode(int(rivals[-1][0]), slot + step)
                seconds.append(time.perf_counter() - started)
        return {
            "rivals": np.array(rivals),
            "gaps": np.array(gaps),
            "step_seconds": np.array(seconds),
        }


def _sketch(slots: np.ndarray, filled: int) -> np.ndarray:
    """With a last column that is 1 for the slots that the cache still holds."""
    held = slots[-filled:].reshape(min(filled, len(slots)), int(np.prod(slots.shape[1:])))
    directions = np.random.default_rng(0).standard_normal((held.shape[1], _PROJECTIONS))
    sketch = np.zeros((filled, _PROJECTIONS + 1), np.float32)
    with np.errstate(all="ignore"):
        sketch[filled - len(held) :] = np.hstack([held @ directions, np.ones((len(held), 1))])
    return sketch
