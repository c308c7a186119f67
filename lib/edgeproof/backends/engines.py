"""An engine that runs a language model's whole package, inside the runner's child.

A feed is one request as JSON: the name of a method of the engine, and its arguments.
"""

import json
import time
from typing import Any, Protocol

import numpy as np

from edgeproof.storage.arrays import Arrays

Messages = list[dict[str, str]] | None


class Engine(Protocol):
    """Its further methods are the requests that a check of the package makes."""

    takes_ids: bool  # it generates from token ids, and not only from text

    def own_providers(self) -> list[str]:
        """Those that its package asks for, though it runs on the CPU here."""


class EngineGraph:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.facts: dict[str, Any] = {
            "own_providers": engine.own_providers(),
            "takes_ids": engine.takes_ids,
        }

    def run(self, feed: Arrays) -> tuple[Arrays, float]:
        started = time.perf_counter()
        action, *arguments = json.loads(str(feed["request"]))
        reply = json.dumps(getattr(self._engine, action)(*arguments))
        return {"reply": np.array(reply)}, time.perf_counter() - started

    def end_profile(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        del self._engine
