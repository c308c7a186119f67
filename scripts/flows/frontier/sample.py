"""The built-in workload: a support desk's chats, as made-up token ids, so it needs no tokenizer.

Conversations open with one of three system prompts, some quote one of a dozen help articles, and
each turn repeats the turns before it. A few requests are retried unchanged.
"""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from edgeproof.storage.files import write_bytes

CONVERSATIONS = 400


def rows(conversations: int = CONVERSATIONS) -> Iterator[dict[str, Any]]:
    draw = random.Random(5).random  # the one method whose stream Python keeps across versions

    def between(low: int, high: int) -> int:
        return low + int(draw() * (high - low + 1))

    def text(shortest: int, longest: int) -> list[int]:
        return [between(0, 31999) for _ in range(between(shortest, longest))]

    system_prompts = [text(64, 160) for _ in range(3)]
    articles = [text(80, 200) for _ in range(12)]
    opened_ms = 0
    for number in range(conversations):
        now_ms = opened_ms = opened_ms + between(0, 12_000)
        history = system_prompts[between(0, 2)] + (articles[between(0, 11)] if draw() < 0.4 else [])
        for turn in range(between(1, 6)):
            history = history + text(8, 40)
            reply = text(10, 70)
            for attempt in range(2 if draw() < 0.03 else 1):
                yield {
                    "request_id": f"chat{number}-{turn}-{attempt}",
                    "session_id": f"chat{number}",
                    "timestamp": now_ms / 1000,
                    "prompt_token_ids": history,
                    "output_length": len(reply),
                }
                now_ms += between(15_000, 90_000)
            history = history + reply


def write(path: Path) -> Path:
    in_order = sorted(rows(), key=lambda row: row["timestamp"])
    write_bytes(path, "".join(json.dumps(row) + "\n" for row in in_order).encode())
    return path
