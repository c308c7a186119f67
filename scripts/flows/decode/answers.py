"""The graph's own greedy answers to a few prompts, and how fast they came."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeproof.backends.decoding import Call, feed_of
from edgeproof.errors import Incomplete
from edgeproof.running.loop import CheckLoop
from edgeproof.running.workers import Run
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.keys import content_key
from edgeproof.storage.store import CaseKey
from flows.decode.reference import BANDS, DecodeReference, Prompt

ANSWER_TOKENS = 24


@dataclass(frozen=True)
class Answer:
    prompt: Prompt
    rivals: np.ndarray  # for each step, the likeliest tokens
    gaps: np.ndarray  # by which their logits lie below the first's
    first_token_seconds: float
    step_seconds: np.ndarray

    @property
    def ids(self) -> list[int]:
        return list(self.rivals[:, 0].tolist())


def answer_length(context: int) -> int:
    return min(ANSWER_TOKENS, context // 4)


def prompt_feed(ids: list[int], **more: Any) -> Arrays:
    """As engines do, all but the last token are prefilled."""
    *start, last = ids
    return feed_of(
        [Call(start, 0), Call([last], len(start), decode=True, scored=True)], BANDS, **more
    )


def answer(loop: CheckLoop, reference: DecodeReference) -> list[Answer]:
    runs = []
    for prompt in reference.prompts:
        rules = {"ruled_out": reference.suppressed} if loop.graph.section else {}  # as its engine
        feed = prompt_feed(prompt.ids, generate=answer_length(reference.context), **rules)
        feed = reference.completed(feed, prompt.answer_ids)
        runs.append(Run([CaseKey(f"answer {prompt.id}", content_key(feed=feed))], feed.copy))
    if missing := [run for run in runs if loop.missing(run.keys)]:
        warm_up = reference.completed(prompt_feed(reference.prompts[0].ids))  # for a fair timing
        loop.run([Run([CaseKey("warm-up", "", control=True)], warm_up.copy), *missing], "answers")
    answers = []
    for prompt, run in zip(reference.prompts, runs, strict=True):
        if not (out := loop.store.read(run.keys[0])):
            raise Incomplete("the greedy answers are still to come. Run it again to go on.")
        seconds = float(out["first_token_seconds"]), out["step_seconds"]
        answers.append(Answer(prompt, out["rivals"], out["gaps"], *seconds))
    return answers


def describe(answers: list[Answer], reference: DecodeReference) -> list[dict[str, Any]]:
    described = []
    for found in answers:
        prompt = found.prompt
        same = reference.until_stop(found.ids) == reference.until_stop(prompt.answer_ids)
        ours = prompt.answer if same else reference.shown(found.ids)
        texts = {"prompt": prompt.text, "transformers": prompt.answer, "graph": ours}
        described.append(
            {"id": prompt.id, "same": same, **{k: v.strip() for k, v in texts.items()}}
        )
    return described


def speed(answers: list[Answer], sessions: list[dict[str, Any]]) -> dict[str, Any]:
    middle = sorted(answers, key=lambda found: found.first_token_seconds)[len(answers) // 2]
    moments = (s.get(key) or {} for s in sessions for key in ("memory_after_compile", "memory_end"))
    steps = np.concatenate([found.step_seconds for found in answers])
    return {
        "prompt_tokens": len(middle.prompt.ids),
        "first_token_ms": 1000 * middle.first_token_seconds,
        "tokens_per_second": float(1 / np.median(steps)) if len(steps) else None,
        "memory_bytes": max((moment.get("rss") or 0 for moment in moments), default=0) or None,
    }
